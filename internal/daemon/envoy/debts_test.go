package envoy_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/tier"
	"github.com/tranche/tranche/regional"
)

const (
	closed = "OVER_LIMIT: OVER_LIMIT 0/1000"
	// settled is long enough for idle credit to go back and pay debts.
	settled = 10 * time.Second
)

var thousandAnHour = []string{"{key: k, rate_limit: {unit: hour, requests_per_unit: 1000}}"}

func expectEverywhere(want string, services ...*service) {
	services[0].w.Helper()
	for _, s := range services {
		s.expect(want, hits(0, "k=a"))
	}
}

func TestReturnedCreditDoesNotReopenABudget(t *testing.T) {
	for _, charges := range [][]uint64{{1200}, {941}, {400, 400, 400}, {900, 20, 20, 20}} {
		t.Run(fmt.Sprint(charges), func(t *testing.T) {
			inWorlds(t, "", thousandAnHour, func(w *world) {
				a, b, c := w.start(nil), w.start(nil), w.start(nil)
				b.holdCredit("k=a")
				for _, n := range charges {
					a.ask(hits(n, "k=a"))
				}
				time.Sleep(2 * time.Second)
				for range 50 {
					expectEverywhere(closed, a, b, c)
					time.Sleep(200 * time.Millisecond)
				}
				c.expect(closed, of("k=a"))
			})
		})
	}
}

// A minute's allowances are large enough to pay for b's charges, and an escrow holds credit of its own.
func TestADistantBudgetStaysClosedUntilItsWindowEnds(t *testing.T) {
	for name, escrow := range map[string]func() regional.RegionalEscrow{
		"no escrow": func() regional.RegionalEscrow { return nil }, "escrows": func() regional.RegionalEscrow { return regional.NewMemory() },
	} {
		t.Run(name, func(t *testing.T) {
			inWorlds(t, "", []string{"{key: k, rate_limit: {unit: minute, requests_per_unit: 1000}}"}, func(w *world) {
				w.roundTrip = 200 * time.Millisecond
				a, b, c := w.start(escrow()), w.start(escrow()), w.start(escrow())
				b.ask(of("k=first"))
				time.Sleep(2 * time.Second)
				for range 3 {
					b.ask(hits(20, "k=a"))
				}
				a.ask(hits(950, "k=a"))
				time.Sleep(settled)
				expectEverywhere(closed, a, b, c)
				time.Sleep(time.Minute)
				expectEverywhere("OK: OK 1000/1000", a, b, c)
			})
		})
	}
}

func TestReturnedCreditPaysADebtAndTheRestIsFree(t *testing.T) {
	inWorlds(t, "", thousandAnHour, func(w *world) {
		a, b, c := w.start(nil), w.start(nil), w.start(nil)
		b.holdCredit("k=a")
		a.expect(closed, hits(930, "k=a"))
		time.Sleep(settled)
		expectEverywhere("OK: OK 10/1000", a, b, c)
		c.expect("OK: OK 0/1000", hits(10, "k=a"))
		c.expect(closed, of("k=a"))
	})
}

func TestADebtOutlivesItsAgent(t *testing.T) {
	inWorlds(t, "", thousandAnHour, func(w *world) {
		a, b, c := w.start(nil), w.start(nil), w.start(nil)
		b.holdCredit("k=a")
		a.ask(hits(930, "k=a"))
		a.ask(hits(500, "k=a"))
		a.stop()
		time.Sleep(settled)
		expectEverywhere(closed, b, c)
		c.expect(closed, of("k=a"))
	})
}

func TestRefundsPayADebtBeforeTheyReopenTheBudget(t *testing.T) {
	for _, mode := range []string{"leased", "cached-deny", "strict"} {
		t.Run(mode, func(t *testing.T) {
			inWorlds(t, "mode: "+mode, thousandAnHour, func(w *world) {
				a, b, c := w.start(nil), w.start(nil), w.start(nil)
				b.ask(hits(100, "k=a"))
				a.expect(closed, hits(1100, "k=a"))
				for _, step := range []struct {
					at   *service
					hits uint64
					want string
				}{
					{a, 100, closed}, {b, 60, closed}, {a, 40, "OK: OK 0/1000"}, {b, 40, "OK: OK 40/1000"}, {a, 5000, "OK: OK 1000/1000"},
				} {
					step.at.ask(refund(step.hits, "k=a"))
					time.Sleep(settled)
					expectEverywhere(step.want, a, b, c)
				}
			})
		})
	}
}

func TestEveryAgentEndsWithTheSumOfChargesAndRefunds(t *testing.T) {
	for seed := range tier.Pick[uint64](6, 30) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			inWorlds(t, "", thousandAnHour, func(w *world) {
				random := rand.New(rand.NewPCG(seed, 0)) //nolint:gosec // It must repeat.
				w.roundTrip = time.Duration(1+random.IntN(200)) * time.Millisecond
				services := []*service{w.start(nil), w.start(nil), w.start(nil)}
				var charged [3]uint64
				for range 4 {
					for range 8 {
						i := random.IntN(len(services))
						if n := 1 + random.Uint64N(200); random.IntN(3) > 0 {
							services[i].ask(markedLate(n, "k=a"))
							charged[i] += n
						} else {
							services[i].ask(refund(2*n, "k=a"))
							charged[i] -= min(2*n, charged[i])
						}
						time.Sleep(time.Duration(random.IntN(300)) * time.Millisecond)
					}
					time.Sleep(settled)
					want := closed
					if sum := charged[0] + charged[1] + charged[2]; sum <= 1000 {
						want = fmt.Sprintf("OK: OK %d/1000", 1000-sum)
					}
					expectEverywhere(want, services...)
				}
			})
		})
	}
}

func TestABusyKeyFollowsItsAccountWithFewWaits(t *testing.T) {
	inWorlds(t, "", thousandAnHour, func(w *world) {
		a, b := w.start(nil), w.start(nil)
		keepChecking := func(want string) {
			waits := 0
			for range 300 {
				began := time.Now()
				if b.ask(hits(0, "k=a")); time.Since(began) > 0 {
					waits++
				}
				time.Sleep(10 * time.Millisecond)
			}
			b.expect(want, hits(0, "k=a"))
			if waits > 3 {
				w.Errorf("%d of 300 checks in 3 s waited for a trip", waits)
			}
		}
		keepChecking("OK: OK 1000/1000")
		a.ask(hits(1200, "k=a"))
		keepChecking(closed)
		a.ask(refund(300, "k=a"))
		time.Sleep(2 * time.Second)
		keepChecking("OK: OK 100/1000")
	})
}

func TestARaisedLimitKeepsOnlyDebtsThatAreKnownToBeLate(t *testing.T) {
	inWorlds(t, "", thousandAnHour, func(w *world) {
		a, b := w.start(nil), w.start(nil)
		a.ask(markedLate(1200, "k=a"))
		a.ask(hits(5000, "k=a"))
		w.set.Policies[0].Limit = 1500
		a.reload()
		b.reload()
		time.Sleep(settled)
		expectEverywhere("OK: OK 300/1500", a, b)
	})
}

func TestDeniedHitsThatOutliveTheirAgentCostARaisedLimitNoMoreThanTheOld(t *testing.T) {
	inWorlds(t, "", thousandAnHour, func(w *world) {
		a, b := w.start(nil), w.start(nil)
		b.ask(hits(100, "k=a"))
		a.ask(hits(1_000_000, "k=a"))
		a.stop()
		b.ask(refund(100, "k=a"))
		time.Sleep(settled)
		b.expect(closed, hits(0, "k=a"))
		w.set.Policies[0].Limit = 5000
		b.reload()
		time.Sleep(settled)
		if !b.allows(hits(0, "k=a")) || !b.allows(hits(2900, "k=a")) {
			w.Error("the raised limit did not reopen the budget")
		}
	})
}

func TestKeysPastMaxKeysLeaveNothingInTheStore(t *testing.T) {
	inWorlds(t, "max_keys: 1", thousandAnHour, func(w *world) {
		a := w.start(nil)
		a.ask(hits(900, "k=first"))
		for i := range 20 {
			a.expect(closed, hits(5000, fmt.Sprint("k=", i)))
		}
		time.Sleep(settled)
		for _, name := range []string{"envoy:@debt/1h", "envoy:@over/1h"} {
			if granted := a.group.Limiter(name).Stats().Granted; granted != 0 {
				w.Errorf("%s counted %d", name, granted)
			}
		}
	})
}

func TestBudgetsCloseUnderACoordinatorWithNoDebtPolicies(t *testing.T) {
	inWorlds(t, "", thousandAnHour, func(w *world) {
		w.forgetDebtPolicies()
		a, b := w.start(nil), w.start(nil)
		b.holdCredit("k=a")
		a.ask(hits(1200, "k=a"))
		time.Sleep(settled)
		expectEverywhere(closed, a, b)
	})
}

func TestAgentsShareADebtThroughARealCoordinator(t *testing.T) {
	coordinator := startCoordinator(t, noPolicies, folder(t, thousandAnHour...))
	a, b := startAgent(t, coordinator, agent.Config{}), startAgent(t, coordinator, agent.Config{})
	b.expect("OK: OK 0/1000", hits(1000, "k=a"))
	a.expect(closed, hits(300, "k=a"))
	a.stop()
	b.overGRPC(request(refund(400, "k=a")))
	b.await("OK: OK 100/1000", hits(0, "k=a"))
}

func TestAFairBudgetStaysClosedUntilItsLimitIsRaised(t *testing.T) {
	routed := func(limit int) string {
		return fmt.Sprintf("policies: [{name: p, limit: %d, window: 1h, fair: {}}]\nenvoy: [{domain: d, routes: [{descriptor: [k], policies: [p]}]}]", limit)
	}
	coordinator := startCoordinator(t, routed(1000), folder(t, daily("other", 1)))
	a, b := startAgent(t, coordinator, agent.Config{}), startAgent(t, coordinator, agent.Config{})
	b.overGRPC(request(hits(60, "k=a")))
	a.overGRPC(request(hits(5000, "k=a")))
	b.overGRPC(request(refund(60, "k=a")))
	awaitCode := func(want rlsv3.RateLimitResponse_Code) {
		fleettest.Eventually(t, patience, func(context.Context) error {
			if got := b.overGRPC(request(hits(0, "k=a"))); got.GetOverallCode() != want {
				return fmt.Errorf("got %s, want %s", summary(got), want)
			}
			return nil
		})
	}
	awaitCode(rlsv3.RateLimitResponse_OVER_LIMIT)
	coordinator.SetPolicies(routed(2000))
	awaitCode(rlsv3.RateLimitResponse_OK)
}

func TestACapStopsItsTenantAndNoOther(t *testing.T) {
	const routed = "policies: [{name: p, limit: 1000, window: 1h, fair: {caps: {'*a': 100}}}]\nenvoy: [{domain: d, routes: [{descriptor: [k], policies: [p]}]}]"
	a := startAgent(t, startCoordinator(t, routed, folder(t, daily("other", 1))), agent.Config{})
	a.expect("OK: OK 0/100", hits(100, "k=a"))
	a.expect("OVER_LIMIT: OVER_LIMIT 0/100", hits(1, "k=a"))
	a.overGRPC(request(refund(30, "k=a")))
	a.await("OK: OK 30/100", hits(0, "k=a"))
	if got := a.overGRPC(request(hits(500, "k=b"))); got.GetOverallCode() != rlsv3.RateLimitResponse_OK {
		t.Errorf("a tenant with no cap got %s", summary(got))
	}
}

func TestALateChargePastACapClosesEveryNameBeneathIt(t *testing.T) {
	const routed = "policies: [{name: p, limit: 1000, window: 1h, fair: {separator: /, caps: {trial: 100, big/batch: 100}}}]\n" +
		"envoy: [{domain: d, routes: [{descriptor: [k], policies: [p]}]}]"
	coordinator := startCoordinator(t, routed, folder(t, daily("other", 1)))
	a, b := startAgent(t, coordinator, agent.Config{}), startAgent(t, coordinator, agent.Config{})
	a.overGRPC(request(markedLate(150, "k=trial/a"), markedLate(150, "k=big/batch")))
	for tenant, closed := range map[string]bool{
		"trial": true, "trial/new": true, "/trial//a": true, "big/batch/new": true, "big/search": false, "other": false,
	} {
		for _, at := range []*region{a, b} {
			fleettest.Eventually(t, patience, func(context.Context) error {
				if got := at.overGRPC(request(hits(0, "k="+tenant))); closed != (got.GetOverallCode() == rlsv3.RateLimitResponse_OVER_LIMIT) {
					return fmt.Errorf("%s got %s", tenant, summary(got))
				}
				return nil
			})
		}
	}
}

func TestClosingFollowsTheLimitInEachRequest(t *testing.T) {
	given := func(limit uint32, d *descriptor) *descriptor {
		d.Limit = &commonv3.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: limit, Unit: typev3.RateLimitUnit_DAY}
		return d
	}
	coordinator := startCoordinator(t, noPolicies, folder(t, daily("other", 1)))
	a, b := startAgent(t, coordinator, agent.Config{}), startAgent(t, coordinator, agent.Config{})
	a.expect("OVER_LIMIT: OVER_LIMIT 0/100", given(100, hits(150, "k=over")))
	a.overGRPC(request(given(1000, hits(150, "k=within"))))
	for _, r := range []*region{a, b} {
		for _, entry := range []string{"k=over", "k=within"} {
			r.await("OK: OK 50/200", given(200, hits(0, entry)))
			r.await("OK: OK 0/150", given(150, hits(0, entry)))
			r.expect("OVER_LIMIT: OVER_LIMIT 0/149", given(149, hits(0, entry)))
			r.expect("OVER_LIMIT: OVER_LIMIT 0/50", given(50, hits(0, entry)))
		}
	}
}
