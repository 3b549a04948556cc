package federate_test

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/regional"
)

// spans counts admitted calls by the windows in which they began and ended.
type spans map[[2]int64]int64

// within is the count of those that lay wholly in the windows from first to last.
func (s spans) within(first, last int64) (calls int64) {
	for span, count := range s {
		if first <= span[0] && span[1] <= last {
			calls += count
		}
	}
	return calls
}

// The clock is real, as fake time never passes a boundary in the middle of a warm check. It
// trusts no verdict's window, and a slow machine only makes it take longer.
func TestCallersNeverSeeAFairLimitOrCapPassed(t *testing.T) {
	const limit, hardCap, window, windows, goroutines = 1200, 300, 100 * time.Millisecond, 10, 6
	tenants := []string{"big/a", "big/b", "trial/a", "/trial//b", "wide"}
	for _, reserve := range []federate.Reserve{federate.ReserveForecast, federate.ReserveWindow} {
		t.Run(fmt.Sprint("reserve ", reserve), func(t *testing.T) {
			t.Parallel()
			store, escrow := memcoord.New(), regional.NewMemory()
			var limiters [2]*federate.Limiter
			for i := range limiters {
				limiter, err := federate.New(store, federate.Config{
					Name: "p", Limit: limit, Window: window, Escrow: escrow,
					Fair: &federate.Fair{Separator: "/", Reserve: reserve, Caps: map[string]int64{"trial": hardCap}},
				})
				if err != nil {
					t.Fatal(err)
				}
				defer limiter.Close()
				limiters[i] = limiter
			}
			now := func() int64 { return time.Now().UnixMilli() / window.Milliseconds() }
			var mu sync.Mutex
			var callers sync.WaitGroup
			all, capped, first := spans{}, spans{}, now()
			for g := range goroutines {
				callers.Go(func() {
					myAll, myCapped := spans{}, spans{}
					for call := g; now() < first+windows || len(myAll) == 0; call++ {
						tenant, began := call%len(tenants), now()
						if decision, _ := limiters[g%2].Check(t.Context(), tenants[tenant], 1); decision.Allowed {
							span := [2]int64{began, now()}
							if myAll[span]++; tenant == 2 || tenant == 3 {
								myCapped[span]++
							}
						}
					}
					mu.Lock()
					defer mu.Unlock()
					for span, count := range myAll {
						all[span], capped[span] = all[span]+count, capped[span]+myCapped[span]
					}
				})
			}
			callers.Wait()
			for from, end := first, now(); from <= end; from++ {
				for to := from; to <= end; to++ {
					if n, calls, cappedCalls := to-from+1, all.within(from, to), capped.within(from, to); calls > n*limit || cappedCalls > n*hardCap {
						t.Errorf("windows %d to %d admitted %d calls, %d of them under the cap", from-first, to-first, calls, cappedCalls)
					}
				}
			}
		})
	}
}
