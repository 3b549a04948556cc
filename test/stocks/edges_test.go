package stocks

import (
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/regional"
)

// eachSlowRate runs a test on a bucket and a sliding window that get nothing back while it lasts.
func eachSlowRate(t *testing.T, limit int64, test func(*testing.T, federate.Config)) {
	const window = 50 * time.Minute
	for _, config := range []federate.Config{{Algorithm: federate.Bucket, Limit: limit, Window: time.Duration(limit) * window}, sliding(limit, window)} {
		t.Run(describe(config), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { test(t, config) })
		})
	}
}

// wantLeft takes all that is left of a key.
func (w *world) wantLeft(key string, want int64) {
	w.t.Helper()
	if got, _, err := w.agents[0].Debit(w.t.Context(), key, w.config.Limit); err != nil || got != want {
		w.t.Errorf("key %q: %d credits are left, want %d (error: %v)", key, got, want, err)
	}
}

func (w *world) reconfigure(config federate.Config) {
	w.config = config
	for _, a := range w.agents {
		if _, err := a.Group().Set(config); err != nil {
			w.t.Fatal(err)
		}
	}
}

func TestMoreAgentsThanSeats(t *testing.T) {
	eachSlowRate(t, 24, func(t *testing.T, config federate.Config) {
		w := newWorld(t, 1, config, make([]regional.RegionalEscrow, 20)...)
		w.seat()
		time.Sleep(3 * time.Second)
		for _, a := range w.agents {
			w.running.Go(func() {
				if decision := w.check(a, "key", 1); !decision.Allowed {
					t.Errorf("a call within the limit got %+v", decision)
				}
			})
		}
		w.running.Wait()
		time.Sleep(2 * time.Second)
		w.wantLeft("key", 4)
	})
}

func TestMoreKeysThanAnAgentHolds(t *testing.T) {
	eachSlowRate(t, 60, func(t *testing.T, config federate.Config) {
		const keys, rounds = 40, 3
		config.MaxHeldKeys = 8
		w := newWorld(t, 1, config)
		w.seat()
		for range rounds {
			for key := range keys {
				for _, a := range w.agents {
					w.running.Go(func() { w.check(a, fmt.Sprint(key), 1) })
				}
				time.Sleep(20 * time.Millisecond)
			}
		}
		w.running.Wait()
		time.Sleep(2 * time.Second)
		for key := range keys {
			w.wantLeft(fmt.Sprint(key), 60-rounds*3)
		}
	})
}

// The seat that is cut off misses recalls which the ledger then drops from its list.
func TestAFloodOfRecalls(t *testing.T) {
	eachSlowRate(t, 60, func(t *testing.T, config federate.Config) {
		const keys = 1200
		w := newWorld(t, 1, config)
		w.seat()
		rival, absent := w.agents[0], w.agents[1]
		eachKey := func(do func(key string)) {
			for key := range keys {
				w.running.Go(func() { do(fmt.Sprint(key)) })
			}
			w.running.Wait()
		}
		absent.link.cut.Store(true)
		eachKey(func(key string) {
			if !w.check(absent, key, 1).Allowed {
				t.Errorf("key %q: the seat did not pay", key)
			}
		})
		eachKey(func(key string) { w.check(rival, key, 50) })
		absent.link.cut.Store(false)
		time.Sleep(5 * time.Second)
		eachKey(func(key string) { w.wantLeft(key, 60-w.spent(key)) })
		eachKey(func(key string) {
			if w.check(absent, key, 1).Allowed {
				t.Errorf("key %q: the seat paid after the whole stock was spent", key)
			}
		})
	})
}

func TestALimitIsLoweredAndRaised(t *testing.T) {
	eachSlowRate(t, 60, func(t *testing.T, config federate.Config) {
		w := newWorld(t, 1, config)
		w.seat()
		for i := range 18 {
			w.check(w.agents[i%3], "key", 1)
		}
		spent := int64(18)
		for _, limit := range []int64{30, 10, 120} {
			config.Limit = limit
			w.reconfigure(config)
			time.Sleep(2 * time.Second)
			w.wantLeft("key", max(limit-spent, 0))
			spent = max(spent, limit)
			for _, a := range w.agents {
				if decision := w.check(a, "key", 1); decision.Reason != federate.ReasonOverLimit || decision.Limit != limit {
					t.Errorf("at a limit of %d, all spent, a call got %+v", limit, decision)
				}
			}
		}
	})
}

func TestTheLargestLimit(t *testing.T) {
	const limit = coordinator.MaxLimit
	for _, config := range []federate.Config{
		bucket(limit, limit), bucket(limit, limit/1000), {Algorithm: federate.Bucket, Limit: limit, Window: 3660 * 24 * time.Hour},
		sliding(limit, time.Second), sliding(limit, 3660*24*time.Hour),
	} {
		for _, escrows := range [][]regional.RegionalEscrow{nil, regions()} {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, 1, config, escrows...)
				w.seat()
				size := w.rule().Stock()
				for i := range 60 {
					w.running.Go(func() {
						if d := w.check(w.agents[i%3], "key", size/int64(1+i%5*400)); d.RetryAfter < 0 || !d.Allowed && d.Reason != federate.ReasonOverLimit {
							t.Errorf("%s: %+v", describe(config), d)
						}
					})
					time.Sleep(30 * time.Millisecond)
				}
				w.running.Wait()
				if w.judge(); w.spent("key") == 0 {
					t.Errorf("%s: nothing was admitted", describe(config))
				}
			})
		}
	}
}

// Each call comes after its holder has been forgotten, so it opens a new account.
func TestSlowCallsDoNotFillAKeyWithAccounts(t *testing.T) {
	rideThrough := sliding(2000, time.Hour)
	rideThrough.RideThrough, rideThrough.Allowance = time.Hour, federate.AllowanceOff
	for _, config := range []federate.Config{permits(5, time.Hour), rideThrough} {
		synctest.Test(t, func(t *testing.T) {
			w := newWorld(t, 1, config)
			for i := range 1100 {
				var decision federate.Decision
				if a := w.agents[i%3]; config.Algorithm == federate.Concurrency {
					_, decision = w.work(a, "key", 1, 0, false)
				} else {
					decision = w.check(a, "key", 1)
				}
				if !decision.Allowed {
					t.Fatalf("%s: call %d got %+v", describe(config), i, decision)
				}
				time.Sleep(500 * time.Millisecond)
			}
		})
	}
}

// blocks is a source of key settings that can only block.
type blocks struct {
	mu        sync.Mutex
	key       string
	listeners []keyterms.Listener
}

func (b *blocks) Terms(key string) (keyterms.Terms, bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return keyterms.Terms{Limit: 60, Standing: 60, Period: coordinator.Every(time.Hour), Blocked: true}, key == b.key
}

func (b *blocks) Watch(l keyterms.Listener) func() {
	b.listeners = append(b.listeners, l)
	return func() {}
}

func (*blocks) Cycles() []coordinator.Period { return nil }
func (*blocks) Stamp() uint64                { return 0 }

func (b *blocks) block(key string) {
	b.mu.Lock()
	b.key = key
	b.mu.Unlock()
	for _, l := range b.listeners {
		l.ReviseKeys()
	}
}

func TestABlockStopsAKeyAndCostsItNoCredit(t *testing.T) {
	eachSlowRate(t, 60, func(t *testing.T, config federate.Config) {
		var source blocks
		keyterms.ControlOf(&config).Source = &source
		w := newWorld(t, 1, config)
		w.seat()
		// The first agent has a part of the key, and the others only their seats.
		for _, index := range []int{1, 2, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0} {
			w.check(w.agents[index], "key", 1)
		}
		source.block("key")
		for _, a := range w.agents {
			if blocked, other := w.check(a, "key", 1), w.check(a, "other", 1); blocked.Reason != federate.ReasonBlocked || !other.Allowed {
				t.Errorf("the blocked key got %+v, and another %+v", blocked, other)
			}
		}
		time.Sleep(time.Second)
		source.block("")
		w.wantLeft("key", 60-14)
	})
}
