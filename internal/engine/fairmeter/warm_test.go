package fairmeter

import (
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/pool"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

const testLimit = 1_000_000

// rig is a meter on fake time, and what its tenant "a" was admitted and recorded as using.
type rig struct {
	*Meter
	store              *memcoord.Coordinator
	admitted, recorded atomic.Int64
}

func (r *rig) Record(_ string, _ coordinator.Window, cost int64) { r.recorded.Add(cost) }
func (*rig) Hold(string, coordinator.Window, int64)              {}
func (*rig) RecordDoubled(string, coordinator.Window, int64)     {}

func inRig(t *testing.T, test func(t *testing.T, r *rig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &rig{store: memcoord.New()}
		u := uplink.New(uplink.Config{
			Coordinator: r.store, Timeout: time.Second, Log: slog.New(slog.DiscardHandler), ShortestWindow: func() time.Duration { return time.Minute },
		})
		s := &meter.Settings{}
		s.Budget = wallet.Budget{Name: "p", Period: coordinator.Every(time.Minute), Terms: coordinator.Terms{Limit: testLimit}}
		s.Pool, s.Recorder = pool.New(r.store, s.Budget), r
		s.Fair = fair.Policy{Budget: s.Pool.Budget(0), DefaultWeight: 1, MaxTenants: 10}
		r.Meter = New(NewGossip(u, r.store), s, &meter.Counts{})
		defer u.Stop(t.Context(), r.Close)
		time.Sleep(time.Second)
		for range 5 {
			r.call(t, 2000)
			time.Sleep(200 * time.Millisecond)
		}
		test(t, r)
	})
}

func (r *rig) call(t *testing.T, times int) {
	for range times {
		if limit, _, _ := r.Admit("a", 1); limit == 0 {
			taken, waits := r.Take("a", check.Ask{Cost: 1}, nil)
			if waits != nil {
				if _, err := waits.Wait(t.Context(), 0, r.uplink); err != nil {
					t.Error(err)
				}
				taken = waits.Outcome(0)
			}
			if taken.Receipt.Taken != 1 {
				t.Errorf("a call got %+v", taken.Verdict)
				return
			}
		}
		r.admitted.Add(1)
	}
}

func TestWarmChecksGoOnWhileTheMemberIsBusy(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		// A till's loan may be about to run out, or be called in, so one try proves nothing.
		for range 20 {
			r.call(t, 1)
			synctest.Wait()
			if r.finishesUnderLock(func() { r.call(t, 20) }) {
				return
			}
		}
		t.Error("every run of checks waited for the member's lock")
	})
}

func (r *rig) finishesUnderLock(work func()) (finished bool) {
	var done atomic.Bool
	var worker sync.WaitGroup
	defer worker.Wait()
	r.mu.Lock()
	defer r.mu.Unlock()
	worker.Go(func() {
		work()
		done.Store(true)
	})
	for tries := 0; tries < 1_000_000 && !done.Load(); tries++ {
		runtime.Gosched()
	}
	return done.Load()
}

func TestTillsSpreadAndCloseWithNothingLost(t *testing.T) {
	inRig(t, func(t *testing.T, r *rig) {
		r.tills.collisions.Store(spreadAtCollisions)
		var callers sync.WaitGroup
		for range 4 {
			callers.Go(func() {
				for range 10 {
					r.call(t, 1000)
					time.Sleep(100 * time.Millisecond)
				}
			})
		}
		callers.Wait()
		if r.tills.spread.Load() == nil {
			t.Error("a crowded meter kept one till")
		}
		r.admitted.Add(-r.Refund("a", 500))
		r.call(t, 100)
		window, want := coordinator.Every(time.Minute).At(time.Now().UnixMilli()), int64(50_000-500+100)
		if used := r.Used("a", window); used != want || r.admitted.Load() != want {
			t.Errorf("the tenant used %d and was admitted %d, want %d", used, r.admitted.Load(), want)
		}
		time.Sleep(6 * time.Second)
		usage, err := r.store.Inspect(t.Context(), "p", "", window)
		if err != nil || usage.Out != want || r.recorded.Load() != want {
			t.Errorf("%d is out (%v) and %d recorded, want %d", usage.Out, err, r.recorded.Load(), want)
		}
		if r.tills.spread.Load() != nil {
			t.Error("a quiet meter kept its tills")
		}
	})
}
