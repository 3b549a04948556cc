package federate_test

import (
	"errors"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
)

func (w world) groupOf(configs ...federate.Config) []*federate.Limiter {
	w.Helper()
	group, err := federate.NewGroup(w.wire, federate.GroupConfig{})
	if err != nil {
		w.Fatal(err)
	}
	w.Cleanup(func() { _ = group.Close() })
	limiters := make([]*federate.Limiter, len(configs))
	for i, config := range configs {
		if limiters[i], err = group.Set(config); err != nil {
			w.Fatal(err)
		}
	}
	return limiters
}

func perHour(name string, limit int64) federate.Config {
	return federate.Config{Name: name, Limit: limit, Window: time.Hour, Allowance: federate.AllowanceOff}
}

// reserveUnder reserves for the key "acme" under each limiter.
func (w world) reserveUnder(cost int64, limiters ...*federate.Limiter) federate.Reservation {
	w.Helper()
	estimate := federate.Estimate{Key: "acme", Cost: cost}
	for _, l := range limiters[1:] {
		estimate.Also = append(estimate.Also, federate.Budget{Limiter: l, Key: "acme"})
	}
	reservation, err := limiters[0].Reserve(w.Context(), estimate)
	if err != nil {
		w.Fatal(err)
	}
	return reservation
}

func (w world) expectGranted(l *federate.Limiter, id string, cost, want int64, reason federate.Reason) {
	w.Helper()
	if granted, decision, err := l.DebitReservation(w.Context(), id, cost); err != nil || granted != want || decision.Reason != reason {
		w.Errorf("debiting %d granted %d, %v, %v; want %d, %v", cost, granted, decision.Reason, err, want, reason)
	}
}

func (w world) expectSettlement(l *federate.Limiter, id string, cost int64, want federate.Settlement) {
	w.Helper()
	if got, err := l.Settle(w.Context(), id, cost); err != nil || got != want {
		w.Errorf("settling %d gave %+v, %v; want %+v", cost, got, err, want)
	}
}

// expectLedger waits until credit that is only held has gone back. The windows are hours.
func (w world) expectLedger(policy, key string, want int64) {
	w.Helper()
	time.Sleep(15 * time.Second)
	window := coordinator.Every(time.Hour).At(time.Now().UnixMilli())
	usage, err := w.store.Load().Inspect(w.Context(), policy, key, window)
	if err != nil || usage.Out != want {
		w.Errorf("the ledger of %q under %s has %d, %v; want %d", key, policy, usage.Out, err, want)
	}
}

// capOf1000 runs a test with a shared budget of 10,000 and a cap of 1,000, once as a second
// budget and once as a cap of the fair policy. charged checks both ledgers.
func capOf1000(t *testing.T, test func(w world, budgets []*federate.Limiter, charged func(int64))) {
	shared := perHour("shared", 10_000)
	shared.Fair = &federate.Fair{}
	capped := shared
	capped.Fair = &federate.Fair{Caps: map[string]int64{"acme": 1000}}
	for ledger, configs := range map[string][]federate.Config{"cap": {shared, perHour("cap", 1000)}, "caps:shared": {capped}} {
		t.Run(ledger, func(t *testing.T) {
			inWorld(t, 20*time.Millisecond, func(w world) {
				time.Sleep(time.Minute)
				test(w, w.groupOf(configs...), func(want int64) {
					w.Helper()
					w.expectLedger("shared", "", want)
					w.expectLedger(ledger, "acme", want)
				})
			})
		})
	}
}

func TestADebitGrantsWhatTheTightestBudgetCanPay(t *testing.T) {
	capOf1000(t, func(w world, budgets []*federate.Limiter, charged func(int64)) {
		id := w.reserveUnder(100, budgets...).ID
		w.expectGranted(budgets[0], id, 2000, 1000, federate.ReasonOverLimit)
		w.expectGranted(budgets[0], id, 1, 0, federate.ReasonOverLimit)
		w.expectSettlement(budgets[0], id, 1000, federate.Settlement{})
		charged(1000)
	})
}

func TestSettlingRefundsEveryBudget(t *testing.T) {
	capOf1000(t, func(w world, budgets []*federate.Limiter, charged func(int64)) {
		id := w.reserveUnder(100, budgets...).ID
		charged(100)
		w.expectSettlement(budgets[0], id, 10, federate.Settlement{Refunded: 90})
		w.expectSettlement(budgets[0], id, 0, federate.Settlement{Refunded: 90})
		charged(10)
	})
}

func TestADeniedReservationChargesNoBudget(t *testing.T) {
	capOf1000(t, func(w world, budgets []*federate.Limiter, charged func(int64)) {
		w.reserveUnder(950, budgets...)
		if r := w.reserveUnder(100, budgets...); r.ID != "" || r.Decision.Reason != federate.ReasonOverLimit || r.Decision.Limit != 1000 {
			w.Errorf("past the cap the reservation is %+v", r)
		}
		charged(950)
	})
}

func TestCostAboveAReservationInAnOutageIsChargedToEveryBudgetLater(t *testing.T) {
	capOf1000(t, func(w world, budgets []*federate.Limiter, charged func(int64)) {
		id := w.reserveUnder(100, budgets...).ID
		charged(100)
		w.cut.Store(true)
		w.expectSettlement(budgets[0], id, 700, federate.Settlement{})
		w.cut.Store(false)
		charged(700)
		w.expectSettlement(budgets[0], id, 700, federate.Settlement{Charged: 600})
	})
}

func TestEachBudgetPaysWhatItCanOfAnOverrun(t *testing.T) {
	inWorld(t, 0, func(w world) {
		budgets := w.groupOf(perHour("wide", 5000), perHour("tight", 1000))
		w.expectSettlement(budgets[0], w.reserveUnder(100, budgets...).ID, 1500, federate.Settlement{Charged: 900, Shortfall: 500})
		w.expectLedger("wide", "acme", 1500)
		w.expectLedger("tight", "acme", 1000)
	})
}

func TestBucketsAndSlidingWindowsAreBudgetsToo(t *testing.T) {
	for _, algorithm := range []federate.Algorithm{federate.Bucket, federate.Sliding} {
		inWorld(t, 0, func(w world) {
			tight := perHour("tight", 1000)
			tight.Algorithm = algorithm
			budgets := w.groupOf(perHour("wide", 5000), tight)
			w.expectGranted(budgets[0], w.reserveUnder(100, budgets...).ID, 2000, 1000, federate.ReasonOverLimit)
			w.expectLedger("wide", "acme", 1000)
		})
	}
}

func TestAShadowBudgetChangesNoAnswer(t *testing.T) {
	inWorld(t, 0, func(w world) {
		shadow := perHour("shadow", 50)
		shadow.Shadow = true
		budgets := w.groupOf(perHour("real", 5000), shadow)
		id := w.reserveUnder(100, budgets...).ID
		w.expectGranted(budgets[0], id, 300, 300, federate.ReasonOK)
		w.expectSettlement(budgets[0], id, 400, federate.Settlement{Charged: 100})
		if r := w.reserveUnder(0, budgets...); r.Cost <= 50 {
			w.Errorf("the learned cost is %d after a call of 400", r.Cost)
		}
	})
}

func TestAFailOpenBudgetDoesNotOpenTheOthers(t *testing.T) {
	inWorld(t, 0, func(w world) {
		open := perHour("open", 5000)
		open.OnOutage = federate.FailOpen
		budgets := w.groupOf(open, perHour("closed", 5000))
		id := w.reserveUnder(100, budgets...).ID
		w.expectLedger("closed", "acme", 100)
		w.cut.Store(true)
		defer w.cut.Store(false)
		w.expectGranted(budgets[0], id, 300, 100, federate.ReasonUnavailable)
	})
}

func TestABudgetNamedTwicePaysOnce(t *testing.T) {
	inWorld(t, 0, func(w world) {
		budgets := w.groupOf(perHour("a", 1000), perHour("b", 1000))
		id := w.reserveUnder(600, budgets[0], budgets[1], budgets[0], budgets[1]).ID
		w.expectGranted(budgets[0], id, 2000, 1000, federate.ReasonOverLimit)
	})
}

func TestALearnedCostFitsEveryBudget(t *testing.T) {
	capOf1000(t, func(w world, budgets []*federate.Limiter, _ func(int64)) {
		lesson, err := budgets[0].Reserve(w.Context(), federate.Estimate{Key: "teacher", Cost: 3000})
		if err != nil {
			w.Fatal(err)
		}
		w.expectSettlement(budgets[0], lesson.ID, 3000, federate.Settlement{})
		if r := w.reserveUnder(0, budgets...); r.ID == "" || r.Cost != 1000 {
			w.Errorf("the reservation is %+v, want one of 1000", r)
		}
	})
}

func TestAReservationOutlivesOneOfItsPolicies(t *testing.T) {
	inWorld(t, 0, func(w world) {
		budgets := w.groupOf(perHour("a", 1000), perHour("b", 200))
		id := w.reserveUnder(100, budgets...).ID
		budgets[1].Group().Remove("b")
		w.expectGranted(budgets[0], id, 500, 500, federate.ReasonOK)
		w.expectSettlement(budgets[0], id, 600, federate.Settlement{Charged: 100})
	})
}

func TestBadBudgetsAreRefused(t *testing.T) {
	inWorld(t, 0, func(w world) {
		shared := perHour("shared", 1000)
		shared.Fair = &federate.Fair{}
		l := w.groupOf(shared, federate.Config{Name: "streams", Limit: 5, Algorithm: federate.Concurrency})
		for name, also := range map[string][]federate.Budget{
			"no limiter": {{Key: "acme"}}, "no key": {{Limiter: l[0]}}, "concurrency": {{Limiter: l[1], Key: "acme"}},
			"a second tenant": {{Limiter: l[0], Key: "globex"}}, "too many": make([]federate.Budget, 33),
		} {
			if _, err := l[0].Reserve(w.Context(), federate.Estimate{Key: "acme", Cost: 1, Also: also}); !errors.Is(err, federate.ErrInvalid) {
				w.Errorf("%s: the error is %v", name, err)
			}
		}
		w.expectLedger("shared", "", 0)
	})
}
