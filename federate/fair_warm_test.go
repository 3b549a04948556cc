package federate_test

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/federate"
)

func TestParallelFairChecksSpendExactlyTheBudget(t *testing.T) {
	const limit, goroutines = 40_000, 4
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		config := threeToOne(reserve)
		config.Limit = limit
		limiter := w.join(config)
		tenants := []string{"gold:a", "free"}
		for window := range int64(2) {
			var admitted [2]atomic.Int64
			var callers sync.WaitGroup
			for range goroutines {
				callers.Go(func() {
					for call := range 2 * limit / goroutines {
						if decision, _ := limiter.Check(w.Context(), tenants[call%2], 1); decision.Allowed {
							admitted[call%2].Add(1)
						}
						if call%2000 == 1999 {
							time.Sleep(100 * time.Millisecond)
						}
					}
				})
			}
			callers.Wait()
			// A caller that comes too late must find whatever the others left in a till.
			late := w.compete(100, 0, caller{limiter, tenants[0]}, caller{limiter, tenants[1]})
			if gold, free := admitted[0].Load(), admitted[1].Load(); gold != limit*3/4 || free != limit/4 || len(late) > 0 {
				w.Errorf("window %d admitted %d and %d, and then %v", window, gold, free, late)
			}
			if got := limiter.Stats().Admitted; got != (window+1)*limit {
				w.Errorf("after window %d, the stats have %d", window, got)
			}
			sleepIntoNext(time.Minute)
		}
	})
}

func TestWarmFairChecksCountDownExactly(t *testing.T) {
	const limit = 5000
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(federate.Config{Limit: limit, Window: time.Minute, Fair: &federate.Fair{Reserve: reserve}})
		for used := int64(0); used < limit; {
			if used++; w.check(limiter, "a", 1, federate.ReasonOK).Remaining != limit-used {
				w.Fatalf("call %d was not told of %d remaining", used, limit-used)
			}
			if used%100 == 0 {
				time.Sleep(70 * time.Millisecond)
			}
		}
		w.check(limiter, "a", 1, federate.ReasonOverLimit)
	})
}
