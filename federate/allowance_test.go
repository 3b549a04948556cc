package federate_test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/regional"
)

const farAway = 100 * time.Millisecond

// seatedWire is a wire to a coordinator that gives out seats.
type seatedWire struct{ *wire }

func (w seatedWire) WatchSeats(ctx context.Context, watch coordinator.SeatWatch) ([]coordinator.SeatReply, error) {
	if w.cut.Load() {
		<-ctx.Done()
		return nil, ctx.Err()
	}
	time.Sleep(w.roundTrip / 2)
	defer time.Sleep(w.roundTrip / 2)
	return w.store.Load().WatchSeats(ctx, watch)
}

// seated starts limiters, each on a link of its own, and gives them time to take seats.
func (w world) seated(count int, config federate.Config) (limiters []*federate.Limiter, links []*wire) {
	w.Helper()
	for i := range count {
		link := &wire{roundTrip: w.roundTrip, jitter: w.jitter}
		link.store.Store(w.store.Load())
		limiter, err := federate.New(seatedWire{link}, config)
		if err != nil {
			w.Fatal(err)
		}
		w.Cleanup(func() { _ = limiter.Close() })
		w.expect(limiter, "first"+strconv.Itoa(i), 1, federate.ReasonOK)
		limiters, links = append(limiters, limiter), append(links, link)
	}
	time.Sleep(2 * time.Second)
	return limiters, links
}

// expectLocal fails unless the call is admitted in no time at all.
func (w world) expectLocal(limiter *federate.Limiter, key string) federate.Decision {
	w.Helper()
	began, waited := time.Now(), limiter.Stats().Waited
	decision := w.expect(limiter, key, 1, federate.ReasonOK)
	if took := time.Since(began); took > 0 || limiter.Stats().Waited != waited {
		w.Fatalf("a call on %q waited %v", key, took)
	}
	return decision
}

// drain calls the limiters in turn until one denies, and counts the admissions.
func (w world) drain(key string, limiters ...*federate.Limiter) (admitted int64) {
	w.Helper()
	for ; ; admitted++ {
		decision, err := limiters[int(admitted)%len(limiters)].Check(w.Context(), key, 1)
		if err != nil || !decision.Allowed && decision.Reason != federate.ReasonOverLimit {
			w.Fatalf("after %d calls: %+v (%v), %v", admitted, decision, decision.Reason, err)
		}
		if !decision.Allowed {
			return admitted
		}
	}
}

// withAndWithoutEscrow gives the test a function that adds the escrow, if any, to a configuration.
func withAndWithoutEscrow(t *testing.T, test func(w world, in func(federate.Config) federate.Config)) {
	t.Helper()
	for _, shared := range []bool{false, true} {
		t.Run(fmt.Sprintf("escrow=%v", shared), func(t *testing.T) {
			inWorld(t, farAway, func(w world) {
				escrow := regional.NewMemory()
				test(w, func(config federate.Config) federate.Config {
					if shared {
						config.Escrow = escrow
					}
					return config
				})
			})
		})
	}
}

func TestUnseenAndSlowKeysDoNotWait(t *testing.T) {
	withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
		for name, period := range map[string]coordinator.Period{"short": coordinator.Every(20 * time.Second), "long": coordinator.Month} {
			limiters, _ := w.seated(3, in(federate.Config{Name: name, Limit: 10_000, Period: period}))
			// These pass several boundaries, and many times a monthly seat's allowance of 10.
			for i := range 500 {
				w.expectLocal(limiters[i%3], "new"+strconv.Itoa(i))
				w.expectLocal(limiters[i%3], "slow")
				time.Sleep(137 * time.Millisecond)
			}
		}
	})
}

func TestAllowanceOffAndOtherModesWait(t *testing.T) {
	for name, config := range map[string]federate.Config{
		"off": {Allowance: federate.AllowanceOff}, "strict": {Mode: federate.Strict}, "cached-deny": {Mode: federate.CachedDeny},
	} {
		inWorld(t, farAway, func(w world) {
			config.Limit, config.Window = 60, time.Minute
			limiters, _ := w.seated(1, config)
			w.expect(limiters[0], "new", 1, federate.ReasonOK)
			if waited := limiters[0].Stats().Waited; waited != 2 {
				w.Errorf("%s: %d of 2 first calls waited", name, waited)
			}
		})
	}
}

func TestCallsInARowGetTheWholeLimit(t *testing.T) {
	for _, limit := range []int64{1, 2, 5, 10, 100, 10_000} {
		for _, window := range []time.Duration{10 * time.Minute, 24 * time.Hour} {
			withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
				limiters, _ := w.seated(3, in(federate.Config{Limit: limit, Window: window}))
				if admitted := w.drain("one", limiters[0]); admitted != limit {
					w.Errorf("one limiter admitted %d of %d in %v", admitted, limit, window)
				}
				admitted := w.drain("dealt", limiters...)
				for deadline := time.Now().Add(2 * time.Second); time.Now().Before(deadline); time.Sleep(20 * time.Millisecond) {
					for _, limiter := range limiters {
						admitted += w.drain("dealt", limiter)
					}
				}
				if admitted != limit {
					w.Errorf("three limiters admitted %d of %d in %v", admitted, limit, window)
				}
			})
		}
	}
}

func TestRemainingCountsDownAtOneLimiter(t *testing.T) {
	for _, gap := range []time.Duration{0, 30 * time.Millisecond, 300 * time.Millisecond} {
		withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
			limiters, _ := w.seated(3, in(federate.Config{Limit: 60, Window: time.Minute}))
			for want := int64(59); want >= 0; want-- {
				if got := w.expect(limiters[0], "key", 1, federate.ReasonOK).Remaining; got != want {
					w.Fatalf("with calls %v apart, %d remain, want %d", gap, got, want)
				}
				// A reply that lands during a call may leave the next estimate one too high.
				synctest.Wait()
				time.Sleep(gap)
			}
		})
	}
}

func TestALookCountsWhatTheAllowancePaid(t *testing.T) {
	inWorld(t, farAway, func(w world) {
		limiters, _ := w.seated(1, federate.Config{Limit: 60, Window: time.Minute})
		w.expectLocal(limiters[0], "key")
		w.expectLocal(limiters[0], "key")
		w.expectRemaining(limiters[0], "key", 58)
		w.expectLocal(limiters[0], "key")
		w.expectRemaining(limiters[0], "key", 57)
	})
}

func TestRideThroughServesUnseenKeys(t *testing.T) {
	withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
		limiters, links := w.seated(3, in(federate.Config{Limit: 60, Window: 10 * time.Second, RideThrough: 30 * time.Second}))
		for _, link := range links {
			link.cut.Store(true)
		}
		for i := range 290 {
			w.expectLocal(limiters[i%3], "new"+strconv.Itoa(i))
			time.Sleep(100 * time.Millisecond)
		}
		w.expectRemaining(limiters[0], "looked at", 60)
		for _, link := range links {
			link.cut.Store(false)
		}
	})
}

func TestASilentSeatCostsItsShareAndIsNoOutage(t *testing.T) {
	inWorld(t, farAway, func(w world) {
		limiters, links := w.seated(2, federate.Config{Limit: 10_000, Period: coordinator.Month, OnOutage: federate.FailOpen})
		links[1].cut.Store(true)
		for range 10 {
			w.expectLocal(limiters[1], "key")
		}
		if admitted := w.drain("key", limiters[0]); admitted != 9990 {
			w.Errorf("%d were admitted beside a silent seat that spent 10", admitted)
		}
		if admitted := w.drain("untouched", limiters[0]); admitted != 9990 {
			w.Errorf("%d were admitted beside a silent seat", admitted)
		}
		links[1].cut.Store(false)
		time.Sleep(3 * time.Second)
		if spent, untouched := w.drain("key", limiters...), w.drain("untouched", limiters[0]); spent != 0 || untouched != 10 {
			w.Errorf("once the seat answered, the keys got %d and %d more, want 0 and 10", spent, untouched)
		}
	})
}

func TestARollingRestartCostsNothing(t *testing.T) {
	withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
		config := in(federate.Config{Limit: 600, Window: 50 * time.Minute})
		limiters, _ := w.seated(3, config)
		for i := range 30 {
			w.expectLocal(limiters[i%3], "key")
			_ = limiters[i%3].Close()
			next, _ := w.seated(1, config)
			limiters[i%3] = next[0]
		}
		if admitted := w.drain("key", limiters[0]); admitted != 570 {
			w.Errorf("%d were admitted after 30 of 600", admitted)
		}
	})
}

func TestRefundsOfAllowanceComeBack(t *testing.T) {
	for _, pause := range []time.Duration{0, farAway / 2, 5 * time.Second, 7 * time.Minute} {
		withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
			config := in(federate.Config{Limit: 10_000, Window: 24 * time.Hour})
			if memory, shared := config.Escrow.(*regional.Memory); shared {
				// A reservation that the escrow keeps is always leased.
				config.Escrow = struct {
					regional.RegionalEscrow
					regional.SeatCounter
				}{memory, memory}
			}
			limiters, _ := w.seated(1, config)
			reservation, err := limiters[0].Reserve(w.Context(), federate.Estimate{Key: "key", Cost: 8})
			if err != nil || limiters[0].Stats().Waited != 1 {
				w.Fatalf("the reservation failed or waited: %v", err)
			}
			time.Sleep(pause)
			if settlement, err := limiters[0].Settle(w.Context(), reservation.ID, 3); err != nil || settlement.Refunded != 5 {
				w.Fatalf("Settle = %+v, %v", settlement, err)
			}
			time.Sleep(5 * time.Second)
			if out := w.out(coordinator.Every(24*time.Hour), "key"); out != 3 {
				w.Errorf("%d is charged for 3, settled after %v", out, pause)
			}
		})
	}
}

func TestTabsMakeWayWithoutLosingTheirSpending(t *testing.T) {
	withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
		const maxHeld = 320
		limiters, _ := w.seated(1, in(federate.Config{Limit: 60, Window: 30 * time.Minute, MaxHeldKeys: maxHeld}))
		for i := range 10 * maxHeld {
			w.expectLocal(limiters[0], strconv.Itoa(i))
			if held := limiters[0].Group().Stats().HeldKeys; held > maxHeld {
				w.Fatalf("%d keys are held", held)
			}
			time.Sleep(20 * time.Millisecond)
		}
		if admitted := w.drain("0", limiters[0]); admitted != 59 {
			w.Errorf("a forgotten key got %d more after 1 of 60", admitted)
		}
	})
}

func TestManyProcessesShareTheirRegionsSeat(t *testing.T) {
	inWorld(t, farAway, func(w world) {
		var limiters []*federate.Limiter
		for range 3 {
			region, _ := w.seated(10, federate.Config{Limit: 60, Window: 10 * time.Minute, Escrow: regional.NewMemory()})
			limiters = append(limiters, region...)
		}
		for i, limiter := range limiters {
			w.expectLocal(limiter, "new"+strconv.Itoa(i))
			w.expectLocal(limiter, "shared")
			time.Sleep(200 * time.Millisecond)
		}
		if admitted := w.drain("shared", limiters[0]); admitted != 30 {
			w.Errorf("%d were admitted after 30 of 60", admitted)
		}
	})
}

func TestAFenceStopsAllowances(t *testing.T) {
	inWorld(t, farAway, func(w world) {
		limiters, _ := w.seated(1, federate.Config{Limit: 60, Window: 10 * time.Minute})
		w.expectLocal(limiters[0], "key")
		fence := func(action coordinator.FenceAction) {
			if err := w.store.Load().Fence(w.Context(), coordinator.FenceOrder{Action: action}); err != nil {
				w.Fatal(err)
			}
			time.Sleep(5 * time.Second)
		}
		fence(coordinator.SetFence)
		w.expect(limiters[0], "new", 1, federate.ReasonFenced)
		fence(coordinator.LiftFence)
		w.expectLocal(limiters[0], "newer")
		if admitted := w.drain("key", limiters[0]); admitted != 59 {
			w.Errorf("%d were admitted after 1 of 60", admitted)
		}
	})
}

func TestADebitBesideASilentSeatTakesTheRest(t *testing.T) {
	inWorld(t, farAway, func(w world) {
		limiters, links := w.seated(3, federate.Config{Limit: 6000, Window: 30 * time.Minute})
		links[2].cut.Store(true)
		defer links[2].cut.Store(false)
		granted, decision, err := limiters[0].Debit(w.Context(), "key", 5500)
		if err != nil || granted != 5000 || decision.Reason != federate.ReasonOverLimit || decision.RetryAfter > 2*time.Second {
			w.Errorf("Debit = %d, %+v, %v", granted, decision, err)
		}
	})
}

func TestAPolicyWithOnlyBusyKeysKeepsItsSeats(t *testing.T) {
	inWorld(t, farAway, func(w world) {
		limiters, links := w.seated(1, federate.Config{Limit: 6000, Window: time.Second, RideThrough: 10 * time.Second})
		w.offer(limiters, []float64{50}, time.Second, 100*time.Second)
		links[0].cut.Store(true)
		defer links[0].cut.Store(false)
		time.Sleep(5 * time.Second)
		w.expectLocal(limiters[0], "new")
	})
}

func TestARaisedLimitDropsAShareThatWasRoundedUp(t *testing.T) {
	withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
		limiters, links := w.seated(2, in(federate.Config{Limit: 10, Window: 24 * time.Hour}))
		for _, limiter := range limiters {
			if _, err := limiter.Group().Set(federate.Config{Limit: 1_000_000, Window: 24 * time.Hour}); err != nil {
				w.Fatal(err)
			}
			time.Sleep(2 * time.Second)
		}
		w.expectLocal(limiters[0], "new")
		links[1].cut.Store(true)
		defer links[1].cut.Store(false)
		if granted, _, err := limiters[0].Debit(w.Context(), "key", 1_000_000); err != nil || granted != 999_000 {
			w.Errorf("%d were granted beside a silent seat: %v", granted, err)
		}
	})
}

func TestABatchOfNewKeysIsPaidAndUndoneKeyByKey(t *testing.T) {
	withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
		limiters, _ := w.seated(1, in(federate.Config{Limit: 60, Window: time.Minute}))
		var checks []federate.Check
		for i := range int64(8) {
			checks = append(checks, federate.Check{Limiter: limiters[0], Key: strconv.FormatInt(i, 10), Cost: i + 1})
		}
		if _, err := federate.CheckBatch(w.Context(), checks); err != nil || limiters[0].Stats().Waited != 1 {
			w.Fatalf("the batch failed or waited: %v", err)
		}
		tooLarge := federate.Check{Limiter: limiters[0], Key: "last", Cost: 61}
		if allowed, _, err := federate.CheckAll(w.Context(), append(checks, tooLarge)); allowed || err != nil {
			w.Fatalf("CheckAll = %v, %v", allowed, err)
		}
		for _, c := range checks {
			if admitted := w.drain(c.Key, limiters[0]); admitted != 60-c.Cost {
				w.Errorf("%d were admitted after %d of 60", admitted, c.Cost)
			}
		}
	})
}

func TestAnEndedContextSpendsNoAllowance(t *testing.T) {
	withAndWithoutEscrow(t, func(w world, in func(federate.Config) federate.Config) {
		limiters, _ := w.seated(1, in(federate.Config{Limit: 60, Window: time.Minute}))
		ended, cancel := context.WithCancel(w.Context())
		cancel()
		_, one := limiters[0].Check(ended, "key", 1)
		_, batch := federate.CheckBatch(ended, slices.Repeat([]federate.Check{{Limiter: limiters[0], Key: "batch", Cost: 1}}, 5))
		if !errors.Is(one, context.Canceled) || !errors.Is(batch, context.Canceled) {
			w.Errorf("Check gave %v, and CheckBatch %v", one, batch)
		}
		w.expectRemaining(limiters[0], "key", 60)
		w.expectRemaining(limiters[0], "batch", 60)
	})
}

func TestARefundThatPassesALeaseLeavesRemainingExact(t *testing.T) {
	for seed := range uint64(100) {
		inWorld(t, time.Millisecond, func(w world) {
			var mu sync.Mutex
			random := rand.New(rand.NewPCG(seed, 0))
			w.jitter = func() time.Duration {
				mu.Lock()
				defer mu.Unlock()
				return time.Duration(random.Int64N(int64(10 * time.Millisecond)))
			}
			limiters, _ := w.seated(1, federate.Config{Limit: 10, Window: 24 * time.Hour})
			site, user := federate.Check{Limiter: limiters[0], Key: "site", Cost: 1}, federate.Check{Limiter: limiters[0], Key: "user", Cost: 10}
			w.expect(limiters[0], "user", 1, federate.ReasonOK)
			for range 1 + seed%20 {
				allowed, decisions, err := federate.CheckAll(w.Context(), []federate.Check{site, user})
				if err != nil || allowed || decisions[0].Remaining != 10 {
					w.Fatalf("seed %d: %+v, %v", seed, decisions, err)
				}
				time.Sleep(w.jitter())
			}
			if decision, err := limiters[0].Check(w.Context(), "site", 10); err != nil || !decision.Allowed {
				w.Fatalf("seed %d: the whole limit gave %+v, %v", seed, decision, err)
			}
		})
	}
}
