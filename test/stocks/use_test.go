package stocks

import (
	"math"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/ideal"
)

// offer makes the calls that next times and places, and returns the share that was admitted
// of what an ideal limiter admits, and the share of the calls that waited.
func (w *world) offer(lasts time.Duration, next func() (pause time.Duration, at *agent)) (used, waited float64) {
	central, ideally, calls := ideal.NewLimiter(w.rule()), 0, 0
	var slow atomic.Int64
	for end := time.Now().Add(lasts); time.Now().Before(end); calls++ {
		pause, a := next()
		time.Sleep(pause)
		began := time.Now()
		if central.Allow(began, 1) {
			ideally++
		}
		w.running.Go(func() {
			if w.check(a, "key", 1); time.Since(began) > 0 {
				slow.Add(1)
			}
		})
	}
	w.running.Wait()
	w.judge()
	return float64(w.spent("key")) / float64(ideally), float64(slow.Load()) / float64(calls)
}

func (w *world) poisson(perSecond float64) time.Duration {
	return time.Duration(-math.Log(1-w.float()) / perSecond * float64(time.Second))
}

func TestNearlyAllOfAnIdealLimitersCallsAreAdmitted(t *testing.T) {
	loads := map[string]func(w *world, rate float64) func() (time.Duration, *agent){
		"even": func(w *world, rate float64) func() (time.Duration, *agent) {
			return func() (time.Duration, *agent) { return w.poisson(3 * rate), w.anyAgent() }
		},
		"one region": func(w *world, rate float64) func() (time.Duration, *agent) {
			return func() (time.Duration, *agent) { return w.poisson(3 * rate), w.agents[0] }
		},
		"under the limit": func(w *world, rate float64) func() (time.Duration, *agent) {
			return func() (time.Duration, *agent) { return w.poisson(0.7 * rate), w.anyAgent() }
		},
		"bursts": func(w *world, rate float64) func() (time.Duration, *agent) {
			left, at := 0, w.agents[0]
			return func() (time.Duration, *agent) {
				if left--; left > 0 {
					return w.poisson(30 * rate), at
				}
				left, at = int(rate*(0.5+2*w.float())), w.anyAgent()
				return w.poisson(1), at
			}
		},
	}
	for _, c := range []struct {
		config federate.Config
		least  float64
	}{
		{bucket(100, 100), 0.97}, {bucket(20, 20), 0.97}, {bucket(100, 10), 0.9}, {bucket(20, 2), 0.9},
		{sliding(100, time.Second), 0.97}, {sliding(20, time.Second), 0.97}, {sliding(200, 5*time.Second), 0.97},
	} {
		for name, load := range loads {
			t.Run(describe(c.config)+" "+name, func(t *testing.T) {
				t.Parallel()
				synctest.Test(t, func(t *testing.T) {
					w, least, lasts := newWorld(t, 1, c.config), c.least, 30*time.Second
					if name == "bursts" || name == "under the limit" {
						least, lasts = 0.9, 90*time.Second
					}
					used, waited := w.offer(lasts, load(w, float64(c.config.Limit)/c.config.Window.Seconds()))
					if t.Logf("%s: %.1f%% of the ideal, and %.1f%% waited", t.Name(), 100*used, 100*waited); used < least {
						t.Errorf("want at least %.0f%%", 100*least)
					}
				})
			})
		}
	}
}

func TestAWarmBucketCheckDoesNotAllocate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := newWorld(t, 1, bucket(1_000_000, 1_000_000))
		w.seat()
		a, ctx := w.agents[0], t.Context()
		// One run of many checks, as the mean of many runs is rounded down.
		allocations := testing.AllocsPerRun(1, func() {
			for range 1000 {
				if decision, err := a.Check(ctx, "key", 1); err != nil || !decision.Allowed {
					t.Fatal(decision, err)
				}
			}
		})
		if allocations != 0 {
			t.Errorf("1,000 warm checks made %v allocations", allocations)
		}
	})
}
