package federate_test

import (
	"context"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

const permitTTL = 10 * time.Second

func streams(limit int64) federate.Config {
	return federate.Config{Name: "streams", Algorithm: federate.Concurrency, Limit: limit, TTL: permitTTL}
}

func (w world) acquire(limiter *federate.Limiter, cost int64, want federate.Reason) federate.Permit {
	w.Helper()
	permit, decision, err := limiter.Acquire(w.Context(), "key", cost)
	if err != nil || decision.Reason != want || decision.Allowed != (permit.ID != "") {
		w.Fatalf("Acquire(%d) = %+v, %+v (%v), %v; want %v", cost, permit, decision, decision.Reason, err, want)
	}
	return permit
}

func (w world) renew(limiter *federate.Limiter, id string, want federate.Reason) federate.Permit {
	w.Helper()
	permit, err := limiter.Renew(id)
	if err != nil || permit.Reason != want {
		w.Fatalf("Renew = %+v (%v), %v; want %v", permit, permit.Reason, err, want)
	}
	return permit
}

func (w world) expectOpenPermits(limiter *federate.Limiter, want int64) {
	w.Helper()
	if got := limiter.Stats().OpenPermits; got != want {
		w.Fatalf("%d permits are open, want %d", got, want)
	}
}

func (w world) refuses(err, want error, part string) {
	w.Helper()
	if !errors.Is(err, want) || err != nil && !strings.Contains(err.Error(), part) {
		w.Errorf("error %v, want %v with %q", err, want, part)
	}
}

func (w world) put(group *federate.Group, config federate.Config) *federate.Limiter {
	w.Helper()
	limiter, err := group.Set(config)
	if err != nil {
		w.Fatal(err)
	}
	return limiter
}

func secondOf[T any](_ T, err error) error { return err }

func thirdOf[A, B any](_ A, _ B, err error) error { return err }

func TestAReleaseFreesItsPermitOnce(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		limiter := w.limiter(streams(3))
		first := w.acquire(limiter, 2, federate.ReasonOK)
		w.acquire(limiter, 1, federate.ReasonOK)
		w.acquire(limiter, 1, federate.ReasonOverLimit)
		w.acquire(limiter, 4, federate.ReasonCostTooLarge)
		w.expectOpenPermits(limiter, 2)
		for range 3 {
			w.refuses(limiter.Release(first.ID), nil, "")
		}
		w.refuses(secondOf(limiter.Renew(first.ID)), federate.ErrUnknownPermit, "released")
		w.acquire(limiter, 2, federate.ReasonOK)
		w.acquire(limiter, 1, federate.ReasonOverLimit)

		other := w.limiter(streams(3))
		w.refuses(other.Release(first.ID), federate.ErrUnknownPermit, "did not issue")
		w.refuses(secondOf(other.Renew(first.ID)), federate.ErrUnknownPermit, "did not issue")
	})
}

func TestAPermitEndsExactlyWhenItsCallerWasTold(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		limiter := w.limiter(streams(1))
		permit := w.acquire(limiter, 1, federate.ReasonOK)
		for range 20 {
			time.Sleep(permitTTL - time.Millisecond)
			permit = w.renew(limiter, permit.ID, federate.ReasonOK)
			if early := time.Now().Add(permitTTL).UnixMilli() - permit.ExpiresAtMs; permit.ExpiresIn != permitTTL || early < 0 || early > 200 {
				w.Fatalf("%+v is %d ms early", permit, early)
			}
		}
		time.Sleep(permitTTL - time.Millisecond)
		w.expectOpenPermits(limiter, 1)
		time.Sleep(2 * time.Millisecond)
		w.expectOpenPermits(limiter, 0)
		w.refuses(secondOf(limiter.Renew(permit.ID)), federate.ErrUnknownPermit, "expired")
		w.acquire(limiter, 1, federate.ReasonOK)
		w.refuses(limiter.Release(permit.ID), nil, "")
		w.acquire(limiter, 1, federate.ReasonOverLimit)
	})
}

func TestAcquireIsAllOrNothingAndLastsTheShortestTTL(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		brief := federate.Config{Name: "brief", Algorithm: federate.Concurrency, Limit: 1, TTL: 2 * time.Second}
		long, short := w.limiter(streams(2)), w.limiter(brief)
		rate := w.limiter(federate.Config{Limit: 2, Window: time.Hour})
		checks := []federate.Check{{Limiter: rate, Key: "key", Cost: 1}, {Limiter: long, Key: "key", Cost: 1}, {Limiter: short, Key: "key", Cost: 1}}
		first, err := federate.Acquire(w.Context(), checks)
		if err != nil || !first.Allowed || first.Permit.ExpiresIn != brief.TTL {
			w.Fatalf("%+v, %v", first, err)
		}
		second, err := federate.Acquire(w.Context(), checks)
		if err != nil || second.Allowed || second.Permit.ID != "" || !second.Decisions[1].Allowed || second.Decisions[2].Allowed {
			w.Fatalf("%+v, %v", second, err)
		}
		w.refuses(long.Release(first.Permit.ID), nil, "")
		w.acquire(long, 2, federate.ReasonOK)
		w.acquire(short, 1, federate.ReasonOK)

		if plain, err := federate.Acquire(w.Context(), checks[:1]); err != nil || !plain.Allowed || plain.Permit != (federate.Permit{}) {
			w.Errorf("with no concurrency policy: %+v, %v", plain, err)
		}
		w.expect(rate, "key", 1, federate.ReasonOverLimit)
	})
}

func TestOtherCallsOnlyLookAtAConcurrencyLimit(t *testing.T) {
	inWorld(t, 0, func(w world) {
		limiter, ctx := w.limiter(streams(1)), w.Context()
		rate := w.put(limiter.Group(), federate.Config{Limit: 1, Window: time.Hour})
		checks := []federate.Check{{Limiter: rate, Key: "key", Cost: 1}, {Limiter: limiter, Key: "key", Cost: 1}}
		for _, err := range []error{
			secondOf(limiter.Check(ctx, "key", 1)), thirdOf(limiter.Debit(ctx, "key", 1)), secondOf(limiter.Refund("key", 1)),
			secondOf(federate.CheckBatch(ctx, checks)), thirdOf(federate.CheckAll(ctx, checks)),
			secondOf(federate.DebitBatch(ctx, checks)), secondOf(federate.Collect(ctx, checks)),
			secondOf(limiter.Reserve(ctx, federate.Estimate{Key: "key"})),
		} {
			w.refuses(err, federate.ErrInvalid, `"streams"`)
			w.refuses(err, federate.ErrNeedsPermit, "Acquire")
		}
		w.expectRemaining(limiter, "key", 1)
		w.expect(rate, "key", 1, federate.ReasonOK)
		w.acquire(limiter, 1, federate.ReasonOK)
	})
}

func TestACallerWhoseContextEndsHoldsNothing(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		limiter := w.limiter(streams(1))
		ctx, cancel := context.WithTimeout(w.Context(), 10*time.Millisecond)
		defer cancel()
		w.refuses(thirdOf(limiter.Acquire(ctx, "key", 1)), context.DeadlineExceeded, "")
		time.Sleep(time.Second)
		w.refuses(limiter.Release(w.acquire(limiter, 1, federate.ReasonOK).ID), nil, "")
		w.refuses(thirdOf(limiter.Acquire(ctx, "key", 1)), context.DeadlineExceeded, "")
		w.expectOpenPermits(limiter, 0)
		w.acquire(limiter, 1, federate.ReasonOK)
	})
}

// holdUntilLost renews a permit every 100 ms, and returns the last expiry that it was told.
func (w world) holdUntilLost(limiter *federate.Limiter, id string) (toldUntil time.Time, last federate.Reason) {
	for range 1000 {
		permit, err := limiter.Renew(id)
		if err != nil {
			return toldUntil, last
		}
		toldUntil, last = time.Now().Add(permit.ExpiresIn), permit.Reason
		time.Sleep(100 * time.Millisecond)
	}
	w.Error("the permit was never lost")
	return toldUntil, last
}

func TestAPermitEndsBeforeAnotherProcessGetsItsPlace(t *testing.T) {
	for name, leave := range map[string]func(world, *federate.Limiter){
		"an outage": func(w world, _ *federate.Limiter) { w.cut.Store(true) },
		"a shorter ttl, then an outage": func(w world, l *federate.Limiter) {
			brief := streams(1)
			brief.TTL = time.Second
			w.put(l.Group(), brief)
			_, _, _ = l.Acquire(w.Context(), "key", 1)
			time.Sleep(permitTTL * 3 / 4)
			w.cut.Store(true)
		},
		"a close": func(_ world, l *federate.Limiter) { _ = l.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			inWorld(t, 100*time.Millisecond, func(w world) {
				far := world{w.T, &wire{roundTrip: w.roundTrip}}
				far.store.Store(w.store.Load())
				holder, rival := w.limiter(streams(1)), far.limiter(streams(1))
				permit := w.acquire(holder, 1, federate.ReasonOK)
				began := time.Now()
				toldUntil := began.Add(permit.ExpiresIn)
				leave(w, holder)
				var renewing sync.WaitGroup
				renewing.Go(func() {
					if until, _ := w.holdUntilLost(holder, permit.ID); until.After(toldUntil) {
						toldUntil = until
					}
				})
				for time.Since(began) < 3*permitTTL {
					if _, decision, _ := rival.Acquire(w.Context(), "key", 1); decision.Allowed {
						break
					}
					time.Sleep(50 * time.Millisecond)
				}
				replaced := time.Now()
				if renewing.Wait(); replaced.Before(toldUntil) || replaced.Sub(began) > 2*permitTTL {
					w.Errorf("held for %v, and replaced after %v", toldUntil.Sub(began), replaced.Sub(began))
				}
			})
		})
	}
}

func TestAPermitOutlivesItsPolicy(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		old := w.limiter(streams(1))
		permit := w.acquire(old, 1, federate.ReasonOK)
		old.Group().Remove("streams")
		again := w.put(old.Group(), streams(1))
		w.acquire(again, 1, federate.ReasonOverLimit)
		w.refuses(secondOf(again.Renew(permit.ID)), nil, "")
		w.refuses(again.Release(permit.ID), nil, "")
		time.Sleep(permitTTL / 4)
		w.acquire(again, 1, federate.ReasonOK)
	})
}

func TestShadowAndFailOpenPermitsHoldNothingAndAreNotLost(t *testing.T) {
	for outside, adjust := range map[federate.Reason]func(*federate.Config){
		federate.ReasonShadow:   func(c *federate.Config) { c.Shadow = true },
		federate.ReasonDegraded: func(c *federate.Config) { c.OnOutage = federate.FailOpen },
	} {
		inWorld(t, 100*time.Millisecond, func(w world) {
			config := streams(1)
			adjust(&config)
			limiter := w.limiter(config)
			counted := w.acquire(limiter, 1, federate.ReasonOK)
			w.cut.Store(true)
			time.Sleep(permitTTL * 2 / 3)
			for range 10 {
				w.refuses(secondOf(limiter.Renew(counted.ID)), nil, "")
				time.Sleep(permitTTL / 3)
			}
			extra := w.acquire(limiter, 1, outside)
			w.renew(limiter, counted.ID, outside)
			w.cut.Store(false)
			time.Sleep(permitTTL / 2)
			w.renew(limiter, counted.ID, outside)
			w.renew(limiter, extra.ID, outside)

			w.acquire(limiter, 1, federate.ReasonOK)
			w.refuses(errors.Join(limiter.Release(counted.ID), limiter.Release(extra.ID)), nil, "")
			w.expectRemaining(limiter, "key", 0)
		})
	}
}

func TestABlockedKeysPermitIsNotRenewed(t *testing.T) {
	inWorld(t, 0, func(w world) {
		desk, config := newTenantDesk(), streams(1)
		config.Shadow, keyterms.ControlOf(&config).Source = true, desk
		limiter := w.limiter(config)
		permit, began := w.acquire(limiter, 1, federate.ReasonOK), time.Now()
		desk.set("key", keyterms.Terms{Blocked: true})
		w.acquire(limiter, 1, federate.ReasonBlocked)
		if until, reason := w.holdUntilLost(limiter, permit.ID); until.Sub(began) != permitTTL || reason != federate.ReasonBlocked {
			w.Errorf("it lasted %v, with the reason %v", until.Sub(began), reason)
		}
	})
}

func TestAReservationHoldsItsPermitUntilItIsSettledOrIdle(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		tokens, ctx := w.limiter(federate.Config{Limit: 1000, Window: time.Hour}), w.Context()
		group := tokens.Group()
		open := w.put(group, streams(1))
		reserve := func(allowed bool) federate.Reservation {
			w.Helper()
			r, err := tokens.Reserve(ctx, federate.Estimate{Key: "key", Cost: 100, With: []federate.Check{{Limiter: open, Key: "key", Cost: 1}}})
			if err != nil || r.Decision.Allowed != allowed || (r.Permit.ExpiresIn == permitTTL) != allowed {
				w.Fatalf("Reserve = %+v, %v", r, err)
			}
			return r
		}
		first := reserve(true)
		for range 5 {
			time.Sleep(permitTTL - time.Second)
			w.refuses(thirdOf(group.DebitReservation(ctx, first.ID, 1)), nil, "")
			if permit, err := group.ReservationPermit(first.ID); err != nil || permit.ExpiresIn != permitTTL {
				w.Fatalf("after a debit: %+v, %v", permit, err)
			}
		}
		reserve(false)
		w.refuses(secondOf(group.Settle(ctx, first.ID, 5)), nil, "")

		idle := reserve(true)
		time.Sleep(permitTTL + time.Millisecond)
		if granted, _, err := group.DebitReservation(ctx, idle.ID, 7); granted != 7 || err != nil {
			w.Errorf("after the loss, granted %d, %v", granted, err)
		}
		w.refuses(secondOf(group.ReservationPermit(idle.ID)), federate.ErrUnknownPermit, "expired")
		reserve(true)
		if settled, err := group.Settle(ctx, idle.ID, 7); err != nil || settled.Refunded != 93 {
			w.Errorf("Settle = %+v, %v", settled, err)
		}
		reserve(false)
	})
}

func TestReservationsOnBucketsAndSlidingWindows(t *testing.T) {
	for _, config := range []federate.Config{
		{Algorithm: federate.Bucket, Limit: 1000, Burst: 100, Window: 1000 * time.Hour},
		{Algorithm: federate.Sliding, Limit: 100, Window: time.Hour},
	} {
		// The longer wait lets the ledger hear of the spending before it is refunded.
		for _, wait := range []time.Duration{0, time.Minute} {
			inWorld(t, 100*time.Millisecond, func(w world) {
				limiter := w.limiter(config)
				settle := func(reserved, cost int64, want federate.Settlement) {
					w.Helper()
					r, err := limiter.Reserve(w.Context(), federate.Estimate{Key: "key", Cost: reserved})
					if err != nil || !r.Decision.Allowed {
						w.Fatalf("%+v: Reserve(%d) = %+v, %v", config.Algorithm, reserved, r, err)
					}
					time.Sleep(wait)
					if got, err := limiter.Settle(w.Context(), r.ID, cost); err != nil || got != want {
						w.Fatalf("%+v, after %v: Settle(%d of %d) = %+v, %v", config.Algorithm, wait, cost, reserved, got, err)
					}
				}
				settle(100, 30, federate.Settlement{Refunded: 70})
				settle(20, 40, federate.Settlement{Charged: 20})
				settle(20, 5000, federate.Settlement{Charged: 10, Shortfall: 4970})
				w.expect(limiter, "key", 1, federate.ReasonOverLimit)

				if r, err := limiter.Reserve(w.Context(), federate.Estimate{Key: "other", PredictedCost: 5000}); err != nil || !r.Decision.Allowed {
					w.Errorf("a learned estimate must fit: %+v, %v", r, err)
				}
			})
		}
	}
}

func TestAReservationOutlivesItsPolicyBecomingAConcurrencyLimit(t *testing.T) {
	inWorld(t, 0, func(w world) {
		limiter := w.limiter(federate.Config{Name: "streams", Limit: 100, Window: time.Hour})
		r, err := limiter.Reserve(w.Context(), federate.Estimate{Key: "key", Cost: 10})
		w.refuses(err, nil, "")
		w.put(limiter.Group(), streams(5))
		if settled, err := limiter.Settle(w.Context(), r.ID, 13); err != nil || settled != (federate.Settlement{Shortfall: 3}) {
			w.Errorf("Settle = %+v, %v", settled, err)
		}
		w.acquire(limiter, 5, federate.ReasonOK)
	})
}

func TestTheBookOfPermitsIsBounded(t *testing.T) {
	inWorld(t, 0, func(w world) {
		limiter := w.limiter(streams(1e9))
		var last federate.Permit
		for range 100_000 {
			last, _, _ = limiter.Acquire(w.Context(), "key", 1)
		}
		w.refuses(thirdOf(limiter.Acquire(w.Context(), "key", 1)), federate.ErrTooManyPermits, `"streams" has 100000`)
		w.refuses(limiter.Release(last.ID), nil, "")
		w.acquire(limiter, 1, federate.ReasonOK)
	})
}

func TestRacingReleasesRenewalsAndExpiriesKeepTheLimit(t *testing.T) {
	inWorld(t, 100*time.Millisecond, func(w world) {
		const limit = 5
		limiters := w.limiters(2, streams(limit))
		var working, done atomic.Int64
		var callers sync.WaitGroup
		for caller := range 12 {
			callers.Go(func() {
				limiter := limiters[caller%2]
				for round := range 20 {
					permit, decision, _ := limiter.Acquire(w.Context(), "key", 1)
					if !decision.Allowed {
						time.Sleep(time.Second)
						continue
					}
					if now := working.Add(1); now > limit {
						w.Errorf("%d are at work", now)
					}
					time.Sleep(permit.ExpiresIn - 1)
					working.Add(-1)
					done.Add(1)
					time.Sleep(time.Duration(round % 3))
					callers.Go(func() { _, _ = limiter.Renew(permit.ID) })
					callers.Go(func() { _ = limiter.Release(permit.ID) })
					_ = limiter.Release(permit.ID)
				}
			})
		}
		if callers.Wait(); done.Load() < 20 {
			w.Errorf("only %d were served", done.Load())
		}
		time.Sleep(2 * permitTTL)
		w.acquire(limiters[0], limit, federate.ReasonOK)
	})
}
