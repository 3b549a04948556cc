package commit_test

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/commit"
	"github.com/tranche/tranche/internal/testkit/committest"
)

// mapDriver is a store whose updates take a set time.
type mapDriver struct {
	mu      sync.Mutex
	state   commit.Snapshot
	latency time.Duration
	ahead   time.Duration
	// searched is called when a Range has found something, before it returns.
	searched func()
}

func (d *mapDriver) Read(context.Context, []string) (commit.Snapshot, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	snapshot := d.state
	snapshot.Now, snapshot.Values = time.Now().Add(d.ahead), maps.Clone(d.state.Values)
	return snapshot, nil
}

func (d *mapDriver) Update(ctx context.Context, ids []string, decide commit.Decide) (bool, error) {
	select {
	case <-time.After(d.latency):
	case <-ctx.Done():
		return false, ctx.Err()
	}
	snapshot, _ := d.Read(ctx, ids)
	// A first decision is thrown away, as after a lost swap.
	if _, err := decide(snapshot); err != nil {
		return false, err
	}
	change, err := decide(snapshot)
	if err := checkSize(ids, &change); err != nil {
		panic(err)
	}
	d.edit(func(state *commit.Snapshot) {
		state.Header, state.Updates = change.Header, state.Updates+1
		for i, id := range change.IDs {
			state.Values[id] = change.Values[i]
		}
		for _, id := range change.Deleted {
			delete(state.Values, id)
		}
	})
	return false, err
}

// checkSize refuses what etcd would: a request that nears its 1.5 MiB, too many entries, or an id written twice.
func checkSize(read []string, change *commit.Change) error {
	written := slices.Concat(change.IDs, change.Deleted)
	bytes := len(change.Header)
	for _, id := range slices.Concat(read, written) {
		bytes += commit.MaxPrefixBytes + len(id)
	}
	for _, value := range change.Values {
		bytes += len(value)
	}
	slices.Sort(written)
	if count := len(written); bytes > 1200<<10 || max(count, len(read)) > commit.MaxEntries || len(slices.Compact(written)) < count {
		return fmt.Errorf("an update of %d bytes reads %d ids and writes %d, perhaps one twice", bytes, len(read), count)
	}
	return nil
}

func (d *mapDriver) Range(_ context.Context, span commit.Span, limit int, _ bool) (entries []commit.Entry, _ error) {
	d.edit(func(state *commit.Snapshot) {
		for id, value := range state.Values {
			if id >= span.From && id < span.To {
				entries = append(entries, commit.Entry{ID: id, Value: value})
			}
		}
	})
	slices.SortFunc(entries, func(a, b commit.Entry) int { return strings.Compare(a.ID, b.ID) })
	if d.searched != nil && len(entries) > 0 {
		d.searched()
	}
	return entries[:min(len(entries), limit)], nil
}

func (d *mapDriver) edit(change func(*commit.Snapshot)) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change(&d.state)
}

func inBubble(t *testing.T, latency time.Duration, test func(*testing.T, *mapDriver, *commit.Store)) {
	synctest.Test(t, func(t *testing.T) {
		// The bubble's clock starts in 2000, before the window that Need names.
		driver := &mapDriver{latency: latency, ahead: 30 * 365 * 24 * time.Hour, state: commit.Snapshot{Values: map[string][]byte{}}}
		store, err := commit.Start(t.Context(), driver)
		if err != nil {
			t.Fatal(err)
		}
		defer store.Close()
		test(t, driver, store)
	})
}

func TestConcurrentBatchesShareUpdates(t *testing.T) {
	inBubble(t, time.Millisecond, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		var callers sync.WaitGroup
		for holder := range coordinator.HolderID(committest.Limit) {
			callers.Go(func() {
				if replies, err := committest.Try(t.Context(), store, committest.Need("key", holder+1, 1)); err != nil || replies[0].Granted != 1 {
					t.Errorf("got %+v and %v", replies, err)
				}
			})
		}
		callers.Wait()
		if updates := driver.state.Updates; updates > 2 {
			t.Errorf("%d batches took %d updates", committest.Limit, updates)
		}
		committest.Granted(t, store, committest.Need("key", 1000, 1), 0)
	})
}

func TestRollbackUnderARunningWriterFences(t *testing.T) {
	inBubble(t, 0, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		committest.Granted(t, store, committest.Need("key", 1, 1), 1)
		backup, _ := driver.Read(t.Context(), nil)
		committest.Granted(t, store, committest.Need("key", 1, committest.Limit), committest.Limit)
		driver.edit(func(state *commit.Snapshot) { *state, driver.ahead = backup, driver.ahead+time.Hour })

		// Rounds in which the ledger refuses every batch must not hide the loss.
		for range 3 {
			if _, err := store.Lease(t.Context(), coordinator.Batch{EstimateMs: 1}); !errors.Is(err, coordinator.ErrClockJump) {
				t.Fatalf("got %v, want ErrClockJump", err)
			}
		}
		committest.Fenced(t, store)
		committest.Order(t, store, coordinator.LiftFence, "")
		committest.Granted(t, store, committest.Need("other", 1, 1), 1)
	})
}

func TestClockJumpIsRefusedAndNotStored(t *testing.T) {
	inBubble(t, 0, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		nowMs := committest.Status(t, store).NowMs
		shift := func(by time.Duration) { driver.edit(func(*commit.Snapshot) { driver.ahead += by }) }
		shift(time.Hour)
		committest.Status(t, store)
		if _, err := store.Lease(t.Context(), coordinator.Batch{EstimateMs: nowMs}); !errors.Is(err, coordinator.ErrClockJump) {
			t.Errorf("got %v, want ErrClockJump", err)
		}
		shift(-time.Hour)
		if result, err := store.Lease(t.Context(), coordinator.Batch{EstimateMs: nowMs}); err != nil || result.NowMs != nowMs {
			t.Errorf("the clock moved by %d ms; error %v", result.NowMs-nowMs, err)
		}
	})
}

func TestUnreadableRecordFailsOnlyItsBatch(t *testing.T) {
	inBubble(t, time.Millisecond, func(t *testing.T, driver *mapDriver, store *commit.Store) {
		committest.Granted(t, store, committest.Need("newer", 1, 1), 1)
		driver.edit(func(state *commit.Snapshot) {
			for id, value := range state.Values {
				if strings.HasSuffix(id, "/newer") {
					value[0] = 9
				}
			}
		})
		var callers sync.WaitGroup
		for _, key := range []string{"a", "newer", "b", "newer", "c"} {
			callers.Go(func() {
				_, err := committest.Try(t.Context(), store, committest.Need(key, 2, 1))
				if key == "newer" && !errors.Is(err, coordinator.ErrNewerFormat) || key != "newer" && err != nil {
					t.Errorf("key %s: error %v", key, err)
				}
			})
		}
		callers.Wait()
	})
}

func TestTimeoutGrowsToSuitASlowStore(t *testing.T) {
	inBubble(t, 1500*time.Millisecond, func(t *testing.T, _ *mapDriver, store *commit.Store) {
		// Only the first call has an attempt cut short.
		for _, want := range []time.Duration{2500 * time.Millisecond, 1500 * time.Millisecond, 1500 * time.Millisecond} {
			began := time.Now()
			if _, err := committest.Try(t.Context(), store); err != nil || time.Since(began) != want {
				t.Errorf("took %v, want %v; error %v", time.Since(began), want, err)
			}
		}
	})
}

func TestFrozenStoreFailsACallWithNoDeadline(t *testing.T) {
	inBubble(t, time.Hour, func(t *testing.T, _ *mapDriver, store *commit.Store) {
		began := time.Now()
		if _, err := committest.Try(t.Context(), store); !errors.Is(err, commit.ErrSlow) || time.Since(began) != 15*time.Second {
			t.Errorf("got %v after %v, want ErrSlow after 15s", err, time.Since(began))
		}
	})
}

func TestAbandonedBatchIsDropped(t *testing.T) {
	inBubble(t, 100*time.Millisecond, func(t *testing.T, _ *mapDriver, store *commit.Store) {
		go store.Lease(t.Context(), coordinator.Batch{}) //nolint:errcheck // It only keeps the writer busy.
		synctest.Wait()
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		if _, err := committest.Try(ctx, store, committest.Need("key", 1, committest.Limit)); !errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("got %v, want the caller's deadline", err)
		}
		committest.Granted(t, store, committest.Need("key", 2, committest.Limit), committest.Limit)
	})
}

func TestCloseFailsWaitingAndLaterCalls(t *testing.T) {
	inBubble(t, time.Hour, func(t *testing.T, _ *mapDriver, store *commit.Store) {
		time.AfterFunc(time.Millisecond, func() { store.Close() })
		for range 2 {
			if _, err := committest.Try(t.Context(), store); err == nil || !strings.Contains(err.Error(), "closed") {
				t.Errorf("got %v, want an error that says closed", err)
			}
		}
	})
}
