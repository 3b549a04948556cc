package fairsim

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"reflect"
	"slices"
	"testing"
	"time"
)

var seeds = flag.Uint64("seeds", 3, "the number of seeds for each property")

// forEachSeed runs a property. Its seeds are apart from those that the rules were tuned on.
func forEachSeed(t *testing.T, property func(t *testing.T, seed uint64, random *rand.Rand)) {
	t.Helper()
	for seed := uint64(5000); seed < 5000+*seeds; seed++ {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) { property(t, seed, rand.New(rand.NewPCG(seed, 9))) })
	}
}

func sound(t *testing.T, r Result) Result {
	t.Helper()
	if r.Overshoot > 0 || r.Invalid != nil {
		t.Fatalf("overshoot %d, invalid message: %v", r.Overshoot, r.Invalid)
	}
	return r
}

func expectFair(t *testing.T, windows []Window, used, off float64) {
	t.Helper()
	for _, w := range windows {
		if w.Used < used || w.Error > off {
			t.Errorf("want %v used and %v error at most, got %+v", used, off, w)
		}
	}
}

func TestNamedWorkloads(t *testing.T) {
	for _, workload := range Named() {
		t.Run(workload.Name, func(t *testing.T) {
			r := sound(t, Run(Config{Seed: 1, Workload: workload}))
			expectFair(t, r.Settled(), 0.99, 0.01)
			for _, w := range r.Settled() {
				for i, tenant := range r.Tenants {
					if off := w.Admitted[i] - workload.Ideal[tenant]; max(off, -off) > Limit/100 {
						t.Errorf("%s got %d, want %d", tenant, w.Admitted[i], workload.Ideal[tenant])
					}
				}
			}
		})
	}
}

func TestRandomWorkloads(t *testing.T) {
	pooled := map[string][]Window{}
	forEachSeed(t, func(t *testing.T, seed uint64, _ *rand.Rand) {
		for _, scenario := range []Scenario{Steady, Noisy, Lumpy, TenantStops, RegionDies} {
			windows, result := scenario.Run(seed, false)
			sound(t, result)
			pooled[scenario.Name] = append(pooled[scenario.Name], windows...)
			if scenario.Name == Steady.Name {
				expectFair(t, windows, 0.99, 0.01)
			}
		}
	})
	for name, most := range map[string]float64{Noisy.Name: 0.01, Lumpy.Name: 0.02, TenantStops.Name: 0.02, RegionDies.Name: 0.05} {
		if score := Summarize(pooled[name]); score.MedianUsed < 1-most || score.MedianError > most {
			t.Errorf("%s: %+v, want medians within %v", name, score, most)
		}
	}
}

func TestOneSeedReplaysARun(t *testing.T) {
	config := Config{Seed: 7, Workload: Random(7), Windows: 2, Faults: everyFault}
	if first, second := Run(config), Run(config); !reflect.DeepEqual(first.Windows, second.Windows) || first.Trips != second.Trips {
		t.Errorf("%+v, then %+v", first.Windows, second.Windows)
	}
}

var everyFault = Faults{
	Loss: 0.03, Repeat: 0.1, Delay: 0.03, Lies: 0.3, Drift: true,
	Restarts: 1, Pauses: 0.5, Partitions: 0.5, StateLosses: 0.1, Reloads: 2,
}

func TestSafetyUnderFaultsLiesAndReloads(t *testing.T) {
	var nearlyFull int
	forEachSeed(t, func(t *testing.T, seed uint64, random *rand.Rand) {
		for _, faults := range []Faults{everyFault, {Lies: 1}, {Reloads: 10}} {
			config := Config{
				Seed: seed, Workload: Random(seed), Windows: 6, Faults: faults, Traffic: Traffic(random.IntN(3)),
				Window: time.Duration(100+random.IntN(3000)) * time.Millisecond, RoundTrip: time.Duration(2+random.IntN(200)) * time.Millisecond,
				ReserveWindow: random.IntN(2) == 0, NoBoard: random.IntN(8) == 0, RideThrough: time.Duration(random.IntN(2)) * 3 * time.Second,
				Tills: int(seed % 3),
			}
			for _, w := range sound(t, Run(config)).Windows {
				if w.Used > 0.99 {
					nearlyFull++
				}
			}
		}
	})
	if nearlyFull == 0 {
		t.Error("no window came near its limit, so the runs show nothing")
	}
}

// backlog draws tenants that each ask for more than the whole limit, in up to
// `span` regions each, all through the window.
func backlog(random *rand.Rand, limit int64, span int) (w Workload, totalWeight int64) {
	w.Weights = map[string]int64{}
	for i := range 2 + random.IntN(5) {
		tenant := string(rune('a' + i))
		w.Weights[tenant] = 1 + random.Int64N(8)
		totalWeight += w.Weights[tenant]
		for _, region := range random.Perm(4)[:1+random.IntN(span)] {
			w.Flows = append(w.Flows, Flow{Tenant: tenant, Region: fmt.Sprint("r", region), Calls: int(limit) + random.IntN(int(limit)), To: 1})
		}
	}
	return w, totalWeight
}

func flowsOf(w *Workload, tenant string) (count int64) {
	for _, f := range w.Flows {
		if f.Tenant == tenant {
			count++
		}
	}
	return count
}

// forEachBacklog runs both reserves with a random limit and lease size.
func forEachBacklog(t *testing.T, span int, property func(t *testing.T, c *Config, totalWeight int64, r *Result)) {
	t.Helper()
	forEachSeed(t, func(t *testing.T, seed uint64, random *rand.Rand) {
		c := Config{Seed: seed, Limit: 500 + random.Int64N(500), Batch: 1 + random.Int64N(8), Windows: 3, RoundTrip: 10 * time.Millisecond}
		var totalWeight int64
		c.Workload, totalWeight = backlog(random, c.Limit, span)
		for _, c.ReserveWindow = range []bool{true, false} {
			r := sound(t, Run(c))
			property(t, &c, totalWeight, &r)
		}
	})
}

func TestSharingIncentive(t *testing.T) {
	forEachBacklog(t, 1, func(t *testing.T, c *Config, totalWeight int64, r *Result) {
		for _, w := range r.Windows {
			for i, tenant := range r.Tenants {
				if guarantee := c.Limit * c.Workload.Weights[tenant] / totalWeight; c.ReserveWindow && w.Admitted[i] < guarantee {
					t.Errorf("%s got %d, under its guarantee of %d: %+v", tenant, w.Admitted[i], guarantee, w)
				}
			}
		}
	})
}

func TestWorkConservation(t *testing.T) {
	forEachBacklog(t, 3, func(t *testing.T, c *Config, _ int64, r *Result) {
		for _, w := range r.Windows {
			if w.Used != 1 && (c.ReserveWindow || w.Used < 0.99) {
				t.Errorf("reserve window %v: part of %d was not spent: %+v", c.ReserveWindow, c.Limit, w)
			}
		}
	})
}

func TestBoundedUnfairness(t *testing.T) {
	forEachBacklog(t, 1, func(t *testing.T, c *Config, _ int64, r *Result) {
		leases := float64(c.Batch) * float64(len(c.Workload.Regions()))
		for _, w := range r.Windows {
			for i, first := range r.Tenants {
				for j, second := range r.Tenants[:i] {
					wi, wj := float64(c.Workload.Weights[first]), float64(c.Workload.Weights[second])
					if gap := math.Abs(float64(w.Admitted[i])/wi - float64(w.Admitted[j])/wj); gap > leases*(1/wi+1/wj) {
						t.Errorf("reserve window %v: %s and %s are %v apart for each unit of weight: %+v", c.ReserveWindow, first, second, gap, w)
					}
				}
			}
		}
	})
}

func TestFlatAcrossRegions(t *testing.T) {
	forEachBacklog(t, 4, func(t *testing.T, c *Config, _ int64, r *Result) {
		for index, w := range r.Windows {
			lease := c.Batch
			if index == 0 {
				// With no history to split by, the calls that wait for a lease count as part of it.
				lease = r.LargestLease
			}
			for i, tenant := range r.Tenants {
				if off := w.Admitted[i] - w.Ideal[i]; max(off, -off) > flowsOf(&c.Workload, tenant)*(2*lease+1) {
					t.Errorf("reserve window %v, lease size %d, window %d: %s is off by %d: %+v", c.ReserveWindow, lease, index, tenant, off, w)
				}
			}
		}
	})
}

func TestSpreadingGainsNothing(t *testing.T) {
	for _, members := range []int{1, 3, 20} {
		w := Workload{Flows: []Flow{{Tenant: "stays", Region: "r0", Calls: 12_000, To: 1}}}
		for i := range members {
			w.Flows = append(w.Flows, Flow{Tenant: "spreads", Region: fmt.Sprint("r", i), Calls: 12_000 / members, To: 1})
		}
		for _, reserveWindow := range []bool{false, true} {
			expectFair(t, sound(t, Run(Config{Seed: 1, Workload: w, Windows: 3, ReserveWindow: reserveWindow})).Windows, 0.995, 0.005)
		}
	}
}

func TestOthersTakeOverADeadRegionsShare(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64, random *rand.Rand) {
		c := Config{Seed: seed, Limit: 2000, Windows: 5, KillAt: 2 + random.Float64()}
		for len(c.Workload.Regions()) < 2 {
			c.Workload, _ = backlog(random, c.Limit, 2)
		}
		c.KillRegion = c.Workload.Flows[0].Region
		for _, c.ReserveWindow = range []bool{true, false} {
			expectFair(t, sound(t, Run(c)).Windows[4:], 0.99, 0.01)
		}
	})
}

func TestNewWeightsApplyWithinTheWindow(t *testing.T) {
	for _, reserveWindow := range []bool{false, true} {
		r := sound(t, Run(Config{
			Seed: 1, Workload: Named()[0], Windows: 4, ReserveWindow: reserveWindow,
			NewWeights: map[string]int64{"a": 1, "b": 2, "c": 3}, ReweighAt: 2.05,
		}))
		for _, w := range r.Windows[2:] {
			if !slices.Equal(w.Admitted, []int64{1000, 2000, 3000}) {
				t.Errorf("reserve window %v: admitted %v", reserveWindow, w.Admitted)
			}
		}
	}
}

func TestRideThroughServesAnOutage(t *testing.T) {
	c := Config{Seed: 1, Workload: Named()[0], Windows: 8, OutageFrom: 3.5, OutageTo: 6}
	if w := sound(t, Run(c)).Windows[5]; w.Used != 0 {
		t.Errorf("with no advance the outage admitted %v", w.Admitted)
	}
	c.RideThrough = 12 * time.Second
	r := sound(t, Run(c))
	// Advances stop at 80% of a window.
	expectFair(t, r.Windows[3:6], 0.79, 0.13)
	expectFair(t, r.Windows[7:], 0.99, 0.01)
}

func TestThousandsOfTenants(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	w := Workload{Weights: map[string]int64{}}
	for i := range 1800 {
		tenant := fmt.Sprint("t", i)
		w.Weights[tenant] = 1 + random.Int64N(4)
		w.Flows = append(w.Flows, Flow{Tenant: tenant, Region: fmt.Sprint("r", i%3), Calls: int(math.Pow(100, random.Float64())), To: 1})
	}
	r := sound(t, Run(Config{Seed: 1, Workload: w, Limit: 25_000, Window: time.Second, RoundTrip: 10 * time.Millisecond, Windows: 3}))
	for _, w := range r.Settled() {
		if w.Used < 0.98 || w.Error > 0.005 {
			t.Errorf("used %v with error %v", w.Used, w.Error)
		}
	}
}
