package stocks

import (
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/regional"
)

// eachRate runs a test on buckets and sliding windows of many sizes, alone and through escrows.
func eachRate(t *testing.T, test func(*testing.T, *world)) {
	strict, off := bucket(2, 10), sliding(30, 3*time.Second)
	strict.Mode, off.Allowance = federate.Strict, federate.AllowanceOff
	for _, config := range []federate.Config{
		bucket(1, 20), bucket(10, 50), bucket(100, 100), bucket(20, 10), bucket(1, 1), strict, off,
		{Algorithm: federate.Bucket, Limit: 100, Window: 2 * time.Minute},
		sliding(60, 20*time.Second), sliding(5, 2*time.Minute), sliding(100, 2*time.Second), sliding(1, time.Second),
	} {
		for name, escrows := range map[string]func() []regional.RegionalEscrow{"alone": func() []regional.RegionalEscrow { return nil }, "escrow": regions} {
			t.Run(describe(config)+" "+name, func(t *testing.T) {
				t.Parallel()
				synctest.Test(t, func(t *testing.T) {
					w := newWorld(t, 1, config, escrows()...)
					w.seat()
					test(t, w)
					w.judge()
				})
			})
		}
	}
}

func TestAnIdleKeyGetsItsWholeStock(t *testing.T) {
	eachRate(t, func(t *testing.T, w *world) {
		size := w.rule().Stock()
		for _, a := range w.agents[:3] {
			if admitted, denial := w.drain(a, "key"); admitted < size || denial.Reason != federate.ReasonOverLimit {
				t.Fatalf("calls in a row got %d of %d, and then %+v", admitted, size, denial)
			}
			time.Sleep(w.refill() + w.refill()/50 + 2*time.Second)
		}
		if decision := w.check(w.agents[0], "at once", size); !decision.Allowed {
			t.Errorf("one call for the whole stock got %+v", decision)
		}
	})
}

func TestACallIsAdmittedWhenItsDenialSaid(t *testing.T) {
	eachRate(t, func(t *testing.T, w *world) {
		size := w.rule().Stock()
		for round := range 12 {
			key := fmt.Sprint("key ", round/4)
			for _, a := range w.agents[:1+round%3] {
				w.running.Go(func() { w.drain(a, key) })
			}
			w.running.Wait()
			cost, denial := min(1+int64(round%4*round), size), federate.Decision{Allowed: true}
			for tries := 1; denial.Allowed && tries <= 200; tries++ {
				// Calls that each wait for a trip can be slower than the refill, so the cost grows until one is denied.
				if tries%20 == 0 {
					cost = min(2*cost, size)
				}
				denial = w.check(w.agents[0], key, cost)
			}
			if longest := w.refill() + w.refill()/50 + 1500*time.Millisecond; denial.RetryAfter <= 0 || denial.RetryAfter > longest {
				t.Fatalf("round %d: the denial %+v should give a time up to %v", round, denial, longest)
			}
			time.Sleep(denial.RetryAfter)
			again := w.check(w.agents[0], key, cost)
			if contested := round%3 > 0; contested && !again.Allowed {
				// The first denial could not count what other agents admitted after its last news. This one can.
				denial = again
				time.Sleep(denial.RetryAfter)
				again = w.check(w.agents[0], key, cost)
			}
			if !again.Allowed {
				t.Fatalf("round %d: a cost of %d got %+v, and after that wait %+v", round, cost, denial, again)
			}
		}
	})
}

func TestTheWholeStockIsBackAtTheResetTime(t *testing.T) {
	eachRate(t, func(t *testing.T, w *world) {
		_, denial := w.drain(w.agents[0], "key")
		wait := time.Until(time.UnixMilli(denial.ResetAtMs))
		if longest := w.refill() + w.refill()/25 + 3*roundTrip; wait > longest {
			t.Errorf("the reset is %v away, want at most %v", wait, longest)
		}
		time.Sleep(wait)
		if decision := w.check(w.agents[0], "key", w.rule().Stock()); !decision.Allowed {
			t.Errorf("at the reset, the whole stock got %+v", decision)
		}
	})
}

func TestALargeCostIsToldNearlyWhenItFits(t *testing.T) {
	for _, c := range []struct {
		config       federate.Config
		spent, asked int64
		fitsAfter    time.Duration
	}{
		{bucket(1, 50), 21, 35, 6 * time.Second},
		{bucket(10, 1_000_000), 100, 1_000_000, 10 * time.Second},
		{sliding(50, time.Minute), 11, 40, time.Minute},
	} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 1, c.config)
			w.seat()
			for range c.spent {
				w.check(w.agents[0], "key", 1)
			}
			denial := w.check(w.agents[0], "key", c.asked)
			if denial.Allowed || denial.RetryAfter > c.fitsAfter+2*time.Second {
				t.Fatalf("%s: got %+v, want a denial for about %v", describe(c.config), denial, c.fitsAfter)
			}
			time.Sleep(denial.RetryAfter)
			if again := w.check(w.agents[0], "key", c.asked); !again.Allowed {
				t.Errorf("%s: after %v, got %+v", describe(c.config), denial.RetryAfter, again)
			}
		})
	}
}

func TestCallsInARowCountDownAllThatIsLeft(t *testing.T) {
	for _, limit := range []int64{5, 10, 40} {
		for _, escrows := range [][]regional.RegionalEscrow{nil, regions()} {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, 1, federate.Config{Algorithm: federate.Bucket, Limit: limit, Window: time.Hour}, escrows...)
				w.seat()
				// The first call may make its agent lease a part, which the other must then wait for.
				w.check(w.agents[2], "key", 1)
				time.Sleep(2 * roundTrip)
				for left := limit - 2; left >= 0; left-- {
					if decision := w.check(w.agents[0], "key", 1); !decision.Allowed || decision.Remaining < left {
						t.Fatalf("limit %d, escrows %v: with %d left, got %+v", limit, escrows != nil, left, decision)
					}
				}
				w.judge()
			})
		}
	}
}
