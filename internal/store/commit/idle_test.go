package commit_test

import (
	"errors"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/commit"
	"github.com/tranche/tranche/internal/testkit/committest"
)

func (d *mapDriver) ids(prefix string) (ids []string) {
	d.edit(func(state *commit.Snapshot) { ids = slices.Collect(maps.Keys(state.Values)) })
	return slices.DeleteFunc(ids, func(id string) bool { return !strings.HasPrefix(id, prefix) })
}

func permits(prefix string, leaseMs int64) []coordinator.StockRequest {
	requests := make([]coordinator.StockRequest, coordinator.MaxBatchRequests)
	for i := range requests {
		requests[i] = committest.Permit(prefix+strconv.Itoa(i), leaseMs)
	}
	return requests
}

func TestOneEmptyBatchSweepsABacklog(t *testing.T) {
	inBubble(t, time.Millisecond, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		for batch := range 5 {
			committest.Steps(t, store, permits(strconv.Itoa(batch)+"/", 60_000<<batch)...)
		}
		if marks := len(driver.ids("idle/")); marks != 5*coordinator.MaxBatchRequests+1 {
			t.Fatalf("there are %d marks, want one for each key and the roster", marks)
		}
		time.Sleep(time.Hour)
		committest.Send(t, store)
		time.Sleep(time.Second)
		if left := driver.ids(""); len(left) > 0 {
			t.Errorf("%d entries are left, such as %q", len(left), left[0])
		}
	})
}

func TestSweepingKeepsPaceWithAFlood(t *testing.T) {
	inBubble(t, 500*time.Millisecond, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		var callers sync.WaitGroup
		for caller := range 4 {
			callers.Go(func() {
				for batch := range 4 {
					if _, err := store.Lease(t.Context(), coordinator.Batch{Stocks: permits(strconv.Itoa(10*caller+batch)+"/", 1)}); err != nil {
						t.Error(err)
					}
				}
			})
		}
		callers.Wait()
		// A mark is due within two seconds, and found within two more, which is eight rounds.
		if left := len(driver.ids("stocks/")); left > 5*coordinator.MaxBatchRequests {
			t.Errorf("%d of %d keys are left", left, 16*coordinator.MaxBatchRequests)
		}
	})
}

func TestASweepSparesAKeyThatWasRewrittenAfterItsSearch(t *testing.T) {
	inBubble(t, time.Millisecond, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		found, rewritten := make(chan struct{}), make(chan struct{})
		driver.searched = sync.OnceFunc(func() {
			close(found)
			<-rewritten
		})
		committest.Steps(t, store, committest.Permit("key", 1), committest.Permit("other", 1))
		time.Sleep(time.Minute)
		committest.Send(t, store)
		<-found
		committest.Steps(t, store, committest.Step(coordinator.Concurrency, "key", 2, committest.Limit))
		close(rewritten)
		time.Sleep(time.Second)

		requests := []coordinator.StockRequest{committest.Permit("key", 1), committest.Permit("second", 1), committest.Permit("third", 1)}
		for i := range requests {
			requests[i].Terms.MaxKeys = 2
		}
		if got := committest.Steps(t, store, requests...); got[0].Granted != 0 || got[1].Granted != 1 || got[2].Outcome != coordinator.TooManyKeys {
			t.Errorf("the full key and two new ones under a cap of two got %+v", got)
		}
		if marks := driver.ids("idle/"); len(marks) != 3 {
			t.Errorf("two keys and a roster have the marks %q", marks)
		}
	})
}

func TestANewerStockRecordIsRefusedByNameAndNeverSwept(t *testing.T) {
	inBubble(t, time.Millisecond, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		committest.Steps(t, store, committest.Permit("newer", 1))
		id := driver.ids("stocks/3/0/5:a/1:b/newer")[0]
		driver.edit(func(state *commit.Snapshot) { state.Values[id][0] = 9 })
		time.Sleep(time.Minute)
		committest.Steps(t, store, committest.Permit("other", 1))
		time.Sleep(time.Second)
		_, err := store.Lease(t.Context(), coordinator.Batch{Stocks: []coordinator.StockRequest{committest.Permit("newer", 1)}})
		if !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "stock record version 9") {
			t.Errorf("got %v", err)
		}
	})
}

func TestTheFirstLevelStoresNoStock(t *testing.T) {
	atFirstLevel(t, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		before := len(driver.ids(""))
		result, err := store.Lease(t.Context(), coordinator.Batch{Stocks: permits("", 1000)})
		if err != nil || len(result.Stocks) > 0 || len(driver.ids("")) != before {
			t.Errorf("got %d replies and the entries %q; error %v", len(result.Stocks), driver.ids(""), err)
		}
	})
}

func TestLargeStockRecordsAreSplitAmongRounds(t *testing.T) {
	inBubble(t, time.Millisecond, func(t *testing.T, _ *mapDriver, store *commit.Store) {
		// Each record grows to 3 KB, so the last batch rewrites over 1.2 MB. The driver checks each update's size.
		requests := permits("", 60_000)[:400]
		for holder := range coordinator.HolderID(30) {
			for i := range requests {
				requests[i].Holder = holder + 1
			}
			if last := committest.Steps(t, store, requests...)[len(requests)-1]; last.Granted != 1 || last.Elsewhere != int64(holder) {
				t.Fatalf("holder %d got %+v", holder+1, last)
			}
		}
	})
}
