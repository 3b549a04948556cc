package fairsim

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
)

// spread has each tenant ask for calls in a window, spread over regions.
func spread(regions, calls int, tenants ...string) (flows []Flow) {
	for _, tenant := range tenants {
		for r := range regions {
			flows = append(flows, Flow{Tenant: tenant, Region: fmt.Sprint("r", r), Calls: calls / regions, To: 1})
		}
	}
	return flows
}

func teams(organisation string, count int) (names []string) {
	for i := range count {
		names = append(names, fmt.Sprint(organisation, "/t", i))
	}
	return names
}

// expectNodes holds each node's total to within 1% of the limit, in every settled window.
func expectNodes(t *testing.T, r Result, want map[string]int64) {
	t.Helper()
	var worst int64
	for i, w := range r.Settled() {
		for node, amount := range want {
			var got int64
			for at, tenant := range r.Tenants {
				if tenant == node || strings.HasPrefix(tenant, node+"/") {
					got += w.Admitted[at]
				}
			}
			if worst = max(worst, got-amount, amount-got); max(got-amount, amount-got) > Limit/100 {
				t.Errorf("window %d: %s got %d, want %d", settledFrom+i, node, got, amount)
			}
		}
	}
	t.Logf("the worst error is %.2f%% of the limit", 100*float64(worst)/Limit)
}

func TestNestedShares(t *testing.T) {
	big, wide := map[string]int64{"big": 3}, teams("wide", 6)
	apart := spread(1, 9000, "big/one")
	for i, team := range wide {
		apart = append(apart, Flow{Tenant: team, Region: fmt.Sprint("r", i%3), Calls: 1500, To: 1})
	}
	for _, c := range []struct {
		name         string
		flows        []Flow
		weights      map[string]int64
		caps, want   map[string]int64
		maxTenants   int
		forecastOnly bool
	}{
		{
			name: "one region", flows: append(spread(1, 9000, "big/one"), spread(1, 1500, wide...)...), weights: big,
			want: map[string]int64{"big": 4500, "wide": 1500, "wide/t0": 250},
		},
		{
			name: "each team in three regions", flows: append(spread(3, 9000, "big/one"), spread(3, 1500, wide...)...), weights: big,
			want: map[string]int64{"big": 4500, "wide": 1500, "wide/t0": 250},
		},
		{name: "teams in different regions", flows: apart, weights: big, want: map[string]int64{"big": 4500, "wide": 1500, "wide/t0": 250}},
		{
			name: "three levels, and calls to a node itself", flows: spread(2, 4000, "big", "big/search/a", "big/search/b", "small"),
			weights: map[string]int64{"big": 3, "big/search": 2},
			want:    map[string]int64{"big": 4500, "big/search": 3000, "big/search/a": 1500, "small": 1500},
		},
		{
			name: "a light team leaves its share to its sibling", flows: append(spread(3, 6000, "big/busy", "wide/t0"), spread(1, 300, "big/light")...),
			weights: big, want: map[string]int64{"big/busy": 4200, "big/light": 300, "wide": 1500}, forecastOnly: true,
		},
		{
			name: "a capped team leaves its share to its sibling", flows: spread(3, 6000, "big/batch", "big/search", "wide/t0"),
			weights: big, caps: map[string]int64{"big/batch": 500}, want: map[string]int64{"big/batch": 500, "big/search": 4000, "wide": 1500},
		},
		{
			name: "a capped organisation leaves its share to the others", flows: append(spread(1, 3000, "big/a", "big/b"), spread(3, 6000, "wide/t0")...),
			weights: big, caps: map[string]int64{"big": 1000}, want: map[string]int64{"big/a": 500, "big/b": 500, "wide": 5000},
		},
		{
			name: "200 teams", flows: append(spread(2, 9000, "big/one"), spread(2, 60, teams("wide", 200)...)...), weights: big,
			want: map[string]int64{"big": 4500, "wide": 1500},
		},
		{
			name:  "teams past max_tenants, before another organisation calls",
			flows: append(spread(2, 800, teams("wide", 40)...), Flow{"big/one", "r0", 9000, 0.02, 1}), weights: big, maxTenants: 4,
			want: map[string]int64{"big": 4500, "wide": 1500},
		},
	} {
		for _, window := range []bool{false, true} {
			if window && c.forecastOnly {
				continue
			}
			t.Run(fmt.Sprintf("%s, window=%t", c.name, window), func(t *testing.T) {
				workload := Workload{Separator: "/", Weights: c.weights, Caps: c.caps, Flows: c.flows}
				expectNodes(t, sound(t, Run(Config{Seed: 1, Workload: workload, Windows: 4, ReserveWindow: window, MaxTenants: c.maxTenants})), c.want)
			})
		}
	}
}

func TestATeamThatStopsLeavesItsShareToItsSiblings(t *testing.T) {
	for _, window := range []bool{false, true} {
		workload := Workload{Separator: "/", Weights: map[string]int64{"big": 3}, Flows: spread(3, 6000, "big/a", "big/b", "wide/a")}
		r := sound(t, Run(Config{Seed: 1, Workload: workload, Windows: 4, ReserveWindow: window, StopTenant: "big/b", StopAt: 1}))
		expectNodes(t, r, map[string]int64{"big/a": 4500, "wide": 1500})
	}
}

func TestAFlatCapIsLeftToTheOthers(t *testing.T) {
	for _, window := range []bool{false, true} {
		// The second and third regions know of the cap only from reports.
		workload := Workload{Caps: map[string]int64{"trial": 600}, Flows: append(spread(1, 6000, "trial"), spread(3, 6000, "a", "b")...)}
		r := sound(t, Run(Config{Seed: 1, Workload: workload, Windows: 4, ReserveWindow: window}))
		expectNodes(t, r, map[string]int64{"trial": 600, "a": 2700, "b": 2700})
	}
}

// nest puts the tenants of a random workload into two organisations.
func nest(seed uint64, random *rand.Rand) Workload {
	w := Random(seed)
	organisations, weights := map[string]string{}, map[string]int64{"x": 1 + random.Int64N(4)}
	for _, tenant := range w.Tenants() {
		organisations[tenant] = []string{"x/", "y/", "y/z/"}[random.IntN(3)]
		weights[organisations[tenant]+tenant] = w.Weights[tenant]
	}
	for i := range w.Flows {
		w.Flows[i].Tenant = organisations[w.Flows[i].Tenant] + w.Flows[i].Tenant
	}
	w.Separator, w.Weights = "/", weights
	return w
}

func TestRandomNestedWorkloads(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64, random *rand.Rand) {
		r := sound(t, Run(Config{Seed: seed, Workload: nest(seed, random), Windows: 5}))
		expectFair(t, r.Settled(), 0.99, 0.01)
		t.Logf("%+v", Summarize(r.Settled()))
	})
}

func TestNestedSafetyUnderFaults(t *testing.T) {
	forEachSeed(t, func(t *testing.T, seed uint64, random *rand.Rand) {
		workload := nest(seed, random)
		workload.Caps = map[string]int64{"y/z": random.Int64N(2000)}
		for _, window := range []bool{false, true} {
			sound(t, Run(Config{Seed: seed, Workload: workload, Windows: 4, Faults: everyFault, ReserveWindow: window, MaxTenants: 1 + random.IntN(4)}))
		}
	})
}
