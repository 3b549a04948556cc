package federate_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/regionpool"
)

// fairWorld is a coordinator with a board, behind a link that a test can cut.
type fairWorld struct {
	*testing.T
	*memcoord.Coordinator
	roundTrip time.Duration
	cut       *atomic.Bool
}

func inFairWorld(t *testing.T, roundTrip time.Duration, test func(w fairWorld)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(10 * time.Millisecond) // Fake time starts on every window's boundary.
		test(fairWorld{t, memcoord.New(), roundTrip, &atomic.Bool{}})
	})
}

func overLink[Reply any](w fairWorld, serve func() (Reply, error)) (reply Reply, err error) {
	if w.cut.Load() {
		return reply, errors.New("the link is cut")
	}
	time.Sleep(w.roundTrip / 2)
	defer time.Sleep(w.roundTrip / 2)
	return serve()
}

func (w fairWorld) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	return overLink(w, func() (coordinator.Result, error) { return w.Coordinator.Lease(ctx, batch) })
}

func (w fairWorld) Exchange(ctx context.Context, exchange coordinator.Exchange) (coordinator.Notices, error) {
	return overLink(w, func() (coordinator.Notices, error) { return w.Coordinator.Exchange(ctx, exchange) })
}

func (w fairWorld) join(config federate.Config) *federate.Limiter { return w.joinOn(w, config) }

func (w fairWorld) joinOn(coord coordinator.GlobalCoordinator, config federate.Config) *federate.Limiter {
	w.Helper()
	limiter, err := federate.New(coord, config)
	if err != nil {
		w.Fatal(err)
	}
	w.Cleanup(func() { _ = limiter.Close() })
	return limiter
}

func (w fairWorld) check(limiter *federate.Limiter, tenant string, cost int64, want federate.Reason) federate.Decision {
	w.Helper()
	decision, err := limiter.Check(w.Context(), tenant, cost)
	if err != nil || decision.Reason != want {
		w.Fatalf("Check(%q, %d) = %+v (%v), %v; want %v", tenant, cost, decision, decision.Reason, err, want)
	}
	return decision
}

// caller is one tenant calling one limiter.
type caller struct {
	limiter *federate.Limiter
	tenant  string
}

// compete has the callers take turns at cost 1, with a pause after each round.
func (w fairWorld) compete(rounds int, pause time.Duration, callers ...caller) map[string]int64 {
	w.Helper()
	admitted := map[string]int64{}
	for range rounds {
		for _, c := range callers {
			decision, err := c.limiter.Check(w.Context(), c.tenant, 1)
			if err != nil {
				w.Fatal(err)
			}
			if decision.Reason == federate.ReasonOK {
				admitted[c.tenant]++
			}
		}
		time.Sleep(pause)
	}
	return admitted
}

func (w fairWorld) expectShares(got, want map[string]int64) {
	w.Helper()
	if !maps.Equal(got, want) {
		w.Errorf("admitted %v, want %v", got, want)
	}
}

func sleepIntoNext(window time.Duration) {
	time.Sleep(time.Until(time.Now().Truncate(window).Add(window + 10*time.Millisecond)))
}

func forEachReserve(t *testing.T, roundTrip time.Duration, test func(w fairWorld, reserve federate.Reserve)) {
	t.Helper()
	for name, reserve := range map[string]federate.Reserve{"forecast": federate.ReserveForecast, "window": federate.ReserveWindow} {
		t.Run(name, func(t *testing.T) { inFairWorld(t, roundTrip, func(w fairWorld) { test(w, reserve) }) })
	}
}

func threeToOne(reserve federate.Reserve) federate.Config {
	return federate.Config{Limit: 1000, Window: time.Minute, Fair: &federate.Fair{Weights: map[string]int64{"gold:*": 3}, Reserve: reserve}}
}

func TestFairTenantAloneGetsTheWholeBudget(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(threeToOne(reserve))
		for range 3 {
			w.expectShares(w.compete(1500, 0, caller{limiter, "a"}), map[string]int64{"a": 1000})
			if d := w.check(limiter, "a", 1, federate.ReasonOverLimit); d.Limit != 1000 || d.Remaining != 0 || d.RetryAfter < 59*time.Second {
				w.Errorf("the denial is %+v", d)
			}
			sleepIntoNext(time.Minute)
		}
		w.check(limiter, "a", 1001, federate.ReasonCostTooLarge)
		w.check(limiter, "a", 1000, federate.ReasonOK)
	})
}

func TestFairSharesFollowWeights(t *testing.T) {
	for _, regions := range []int{1, 2} {
		for _, pause := range []time.Duration{0, 20 * time.Millisecond} {
			t.Run(fmt.Sprintf("%d regions, calls %v apart", regions, pause), func(t *testing.T) {
				forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
					first := w.join(threeToOne(reserve))
					second := first
					if regions == 2 {
						second = w.join(threeToOne(reserve))
					}
					for range 3 {
						got := w.compete(2500, pause, caller{first, "free"}, caller{second, "gold:a"})
						w.expectShares(got, map[string]int64{"gold:a": 750, "free": 250})
						if d := w.check(first, "free", 1, federate.ReasonOverShare); d.Limit != 250 || d.Remaining != 0 {
							w.Errorf("the denial is %+v", d)
						}
						sleepIntoNext(time.Minute)
					}
				})
			})
		}
	}
}

func TestFairSpreadingOverAgentsGainsNothing(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		callers := []caller{{w.join(threeToOne(reserve)), "stays"}}
		for range 5 {
			callers = append(callers, caller{w.join(threeToOne(reserve)), "spreads"})
		}
		for range 2 {
			got := w.compete(1000, 50*time.Millisecond, callers...)
			if got["spreads"] > 503 || got["stays"] < 497 {
				w.Errorf("admitted %v, want 500 each", got)
			}
			sleepIntoNext(time.Minute)
		}
	})
}

func TestABurstAtOneAgentLeavesRoomForATenantsCallsAtAnother(t *testing.T) {
	forEachReserve(t, 4*time.Millisecond, func(w fairWorld, reserve federate.Reserve) {
		config := federate.Config{Limit: 100_000, Window: 24 * time.Hour, Fair: &federate.Fair{Reserve: reserve}}
		agents := []*federate.Limiter{w.join(config), w.join(config), w.join(config)}
		for place, agent := range agents {
			time.Sleep(time.Second)
			for range 5 {
				if decision := valueOf(agent.Check(w.Context(), "acme", 200)); !decision.Allowed {
					w.Fatalf("agent %d answered %+v with the budget almost untouched", place, decision)
				}
			}
		}
	})
}

func TestFairPolicyNeedsNoBoard(t *testing.T) {
	inFairWorld(t, 0, func(w fairWorld) {
		onlyLeases := struct{ coordinator.GlobalCoordinator }{w}
		config := threeToOne(federate.ReserveForecast)
		got := w.compete(2000, time.Millisecond, caller{w.joinOn(onlyLeases, config), "free"}, caller{w.joinOn(onlyLeases, config), "gold:a"})
		w.expectShares(got, map[string]int64{"gold:a": 750, "free": 250})
	})
}

func TestFairWeightsChangeLive(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		var weightOfA atomic.Int64
		config := federate.Config{Limit: 1000, Window: time.Minute, Fair: &federate.Fair{Reserve: reserve, Weight: func(tenant string) int64 {
			if tenant == "a" {
				return weightOfA.Load()
			}
			return 0
		}}}
		limiter := w.join(config)
		both := []caller{{limiter, "a"}, {limiter, "b"}}
		w.expectShares(w.compete(100, time.Millisecond, both...), map[string]int64{"a": 100, "b": 100})
		weightOfA.Store(4)
		time.Sleep(time.Second)
		w.expectShares(w.compete(2000, 20*time.Millisecond, both...), map[string]int64{"a": 700, "b": 100})

		// A reload keeps what was spent, and a raised limit is shared by the new weights.
		config.Limit, config.Fair = 2000, &federate.Fair{Reserve: reserve}
		if _, err := limiter.Group().Set(config); err != nil {
			w.Fatal(err)
		}
		w.expectShares(w.compete(1500, 10*time.Millisecond, both...), map[string]int64{"a": 200, "b": 800})
	})
}

func TestFairLargeCallsAreNotStarved(t *testing.T) {
	inFairWorld(t, 0, func(w fairWorld) {
		// Each call is larger than a fifth of the tenant's share, and lands anywhere.
		var limiters []*federate.Limiter
		for range 5 {
			limiters = append(limiters, w.join(threeToOne(federate.ReserveForecast)))
		}
		for range 3 {
			var large, small int64
			for i := range 50 {
				if d, _ := limiters[i%5].Check(w.Context(), "large", 160); d.Allowed {
					large += 160
				}
				small += w.compete(50, 23*time.Millisecond, caller{limiters[0], "small"})["small"]
			}
			if large != 480 || small < 500 || small > 520 {
				w.Errorf("large calls got %d and small ones %d, want 480 and 500 to 520", large, small)
			}
			sleepIntoNext(time.Minute)
		}
	})
}

func TestFairCallsLargerThanAnyShareStillUseTheBudget(t *testing.T) {
	inFairWorld(t, 0, func(w fairWorld) {
		limiter := w.join(threeToOne(federate.ReserveForecast))
		for window := range 3 {
			admitted := 0
			for i := range 50 {
				if d, _ := limiter.Check(w.Context(), fmt.Sprint("t", i%2), 600); d.Allowed {
					admitted++
				}
				time.Sleep(time.Second)
			}
			if admitted != 1 {
				w.Errorf("window %d admitted %d calls of 600 out of 1000", window, admitted)
			}
			sleepIntoNext(time.Minute)
		}
	})
}

func TestFairTokens(t *testing.T) {
	forEachReserve(t, 10*time.Millisecond, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(threeToOne(reserve))
		if d := w.check(limiter, "a", 0, federate.ReasonOK); d.Limit != 1000 || d.Remaining != 1000 {
			w.Errorf("a look at an idle budget gave %+v", d)
		}
		reservation, err := limiter.Reserve(w.Context(), federate.Estimate{Key: "a", Cost: 400})
		if err != nil || !reservation.Decision.Allowed {
			w.Fatal(reservation, err)
		}
		if settlement, err := limiter.Settle(w.Context(), reservation.ID, 100); err != nil || settlement.Refunded != 300 {
			w.Fatal(settlement, err)
		}
		if allowed, _, err := federate.CheckAll(w.Context(), []federate.Check{{limiter, "a", 500}, {limiter, "a", 500}}); allowed || err != nil {
			w.Fatal("1,100 of 1,000 was allowed", err)
		}
		if refunded, _ := limiter.Refund("b", 10); refunded != 0 {
			w.Errorf("a tenant that spent nothing got %d back", refunded)
		}
		if granted, d, err := limiter.Debit(w.Context(), "a", 5000); granted != 900 || d.Allowed || err != nil {
			w.Fatal(granted, d, err)
		}
		if refunded, _ := limiter.Refund("a", 5000); refunded != 1000 {
			w.Errorf("got %d back, want 1000", refunded)
		}
	})
}

func TestFairOutages(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		config := federate.Config{Limit: 1000, Window: time.Second, Fair: &federate.Fair{Reserve: reserve}}
		closed := w.join(config)
		config.Name, config.OnOutage = "open", federate.FailOpen
		open := w.join(config)
		config.Name, config.OnOutage, config.RideThrough = "riding", federate.FailClosed, 5*time.Second
		riding := w.join(config)
		all := []caller{{closed, "closed"}, {open, "open"}, {riding, "a"}, {riding, "b"}}
		w.compete(400, 10*time.Millisecond, all...)

		w.cut.Store(true)
		if got := w.compete(400, 10*time.Millisecond, all...); got["a"] != 400 || got["b"] != 400 || got["closed"] > 50 {
			w.Errorf("the outage admitted %v", got)
		}
		w.check(closed, "closed", 1, federate.ReasonUnavailable)
		w.check(open, "open", 1, federate.ReasonDegraded)

		w.cut.Store(false)
		time.Sleep(300 * time.Millisecond)
		w.check(closed, "closed", 1, federate.ReasonOK)
		w.check(open, "open", 1, federate.ReasonOK)
	})
}

func TestFairFence(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(threeToOne(reserve))
		w.check(limiter, "a", 1, federate.ReasonOK)
		if err := w.Fence(w.Context(), coordinator.FenceOrder{Action: coordinator.DeclareLoss}); err != nil {
			w.Fatal(err)
		}
		w.check(limiter, "a", 100, federate.ReasonFenced)
		w.check(limiter, "b", 100, federate.ReasonFenced)
		sleepIntoNext(time.Minute)
		w.check(limiter, "a", 100, federate.ReasonOK)
	})
}

func TestFairMemberGivesBackWhenIdleOrClosed(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(threeToOne(reserve))
		out := func() int64 {
			usage, err := w.Inspect(w.Context(), "default", "", coordinator.Every(time.Minute).At(time.Now().UnixMilli()))
			if err != nil {
				w.Fatal(err)
			}
			return usage.Out
		}
		w.compete(100, 10*time.Millisecond, caller{limiter, "a"})
		if out() <= 100 {
			w.Error("a busy member holds nothing ahead")
		}
		time.Sleep(3 * time.Second)
		if out() != 100 {
			w.Errorf("%d is out after an idle spell, want 100", out())
		}
		w.compete(100, 10*time.Millisecond, caller{limiter, "a"})
		_ = limiter.Close()
		if out() != 200 {
			w.Errorf("%d is out after Close, want 200", out())
		}
		// The closed member's tenant has no claim left on the window.
		w.expectShares(w.compete(1000, 0, caller{w.join(threeToOne(reserve)), "b"}), map[string]int64{"b": 800})
	})
}

func TestFairWindowsShorterThanTheRoundTrip(t *testing.T) {
	forEachReserve(t, 150*time.Millisecond, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(federate.Config{Limit: 10, Window: 100 * time.Millisecond, Fair: &federate.Fair{Reserve: reserve}})
		if got := w.compete(50, 30*time.Millisecond, caller{limiter, "a"}); got["a"] < 48 {
			w.Errorf("admitted %d of 50 calls, all well under the limit", got["a"])
		}
	})
}

func TestFairCancelledCallSpendsNothing(t *testing.T) {
	forEachReserve(t, 100*time.Millisecond, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(threeToOne(reserve))
		time.Sleep(time.Second)
		ctx, cancel := context.WithTimeout(w.Context(), 10*time.Millisecond)
		defer cancel()
		if _, err := limiter.Check(ctx, "a", 600); !errors.Is(err, context.DeadlineExceeded) {
			w.Fatal(err)
		}
		w.check(limiter, "a", 1000, federate.ReasonOK)
	})
}

func TestFairSharesCanBeReadFromThePool(t *testing.T) {
	inFairWorld(t, 0, func(w fairWorld) {
		config := threeToOne(federate.ReserveForecast)
		config.Region = "us"
		us := w.join(config)
		config.Region = "eu"
		eu := w.join(config)
		long := "gold:" + strings.Repeat("é", 100)
		w.compete(1000, 20*time.Millisecond, caller{us, long}, caller{eu, long}, caller{eu, "free"})
		pool, err := regionpool.New(w, regionpool.Config{Limit: 1000, Period: coordinator.Every(time.Minute)})
		if err != nil {
			w.Fatal(err)
		}
		time.Sleep(400 * time.Millisecond)
		shares, err := pool.Shares(w.Context())
		if err != nil || len(shares.Tenants) != 2 || shares.Tenants[1].Name != "free" {
			w.Fatal(shares, err)
		}
		gold, _ := shares.Find(long)
		if gold.Weight != 3 || gold.Asked != 2000 || gold.Used < 745 || gold.Used > 752 || len(gold.Name) > 64 ||
			len(gold.Regions) != 2 || gold.Regions[0].Region != "eu" || gold.Regions[0].Used+gold.Regions[1].Used != gold.Used {
			w.Errorf("the gold tenant's share is %+v", gold)
		}
		if _, found := shares.Find("stranger"); found {
			w.Error("found a tenant that never called")
		}
	})
}

func TestFairShareForms(t *testing.T) {
	inFairWorld(t, 0, func(w fairWorld) {
		equal, err := federate.FairShare(100, time.Minute)
		if err != nil {
			w.Fatal(err)
		}
		defer equal.Close()
		w.check(equal, "light", 1, federate.ReasonOK)
		w.expectShares(w.compete(100, 0, caller{equal, "a"}, caller{equal, "b"}), map[string]int64{"a": 34, "b": 33})
		w.expectShares(w.compete(100, 0, caller{equal, "light"}), map[string]int64{"light": 32})

		weighted, err := federate.WeightedFairShare(100, time.Minute, func(tenant string) int64 { return int64(len(tenant)) })
		if err != nil {
			w.Fatal(err)
		}
		defer weighted.Close()
		got := w.compete(100, 0, caller{weighted, "aaaa"}, caller{weighted, "b"}, caller{weighted, "c"}, caller{weighted, "d"})
		w.expectShares(got, map[string]int64{"aaaa": 57, "b": 15, "c": 14, "d": 14})
	})
}

func TestFairConfigurationIsChecked(t *testing.T) {
	for want, config := range map[string]federate.Config{
		`Weights["a"] is 0`: {Fair: &federate.Fair{Weights: map[string]int64{"a": 0}}},
		"DefaultWeight":     {Fair: &federate.Fair{DefaultWeight: -1}},
		"MaxTenants is":     {Fair: &federate.Fair{MaxTenants: 1_000_001}},
		"Reserve":           {Fair: &federate.Fair{Reserve: 9}},
		"both":              {Fair: &federate.Fair{Weights: map[string]int64{"a": 1}, Weight: func(string) int64 { return 1 }}},
		"Overrides":         {Fair: &federate.Fair{}, Overrides: map[string]int64{"a": 1}},
		"always Leased":     {Fair: &federate.Fair{}, Mode: federate.Strict},
		"MaxKeys":           {Fair: &federate.Fair{}, MaxKeys: 5},
	} {
		config.Limit, config.Window = 10, time.Second
		if _, err := federate.New(memcoord.New(), config); !errors.Is(err, federate.ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want an error with %q", err, want)
		}
	}
}
