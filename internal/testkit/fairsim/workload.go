// Package fairsim runs fair policies in fake time: production members, ledger
// and board, joined by a seeded network that can misbehave. One seed replays a
// whole run.
package fairsim

import (
	_ "embed"
	"encoding/json"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
)

// Limit is the budget that the named and random workloads are sized for.
const Limit = 6000

// Flow offers Calls checks at uniformly random times between two fractions of
// every window. Each Region is one member.
type Flow struct {
	Tenant, Region string
	Calls          int
	From, To       float64
}

// Workload is a set of flows, and the weights of their tenants.
type Workload struct {
	Name    string
	Weights map[string]int64
	Flows   []Flow
	// With a Separator, Weights and Caps are those of nodes. No ledger enforces the caps.
	Separator string
	Caps      map[string]int64
	// Ideal is the flat max-min allocation of Limit. Random workloads have none.
	Ideal map[string]int64
}

//go:embed workloads.json
var namedJSON []byte

// Named returns five workloads that each defeat a simpler rule.
func Named() []Workload {
	var file struct{ Workloads []Workload }
	if err := json.Unmarshal(namedJSON, &file); err != nil {
		panic(err) // The file is compiled in.
	}
	return file.Workloads
}

// Random draws a workload that asks for at least 1.1 × Limit: 2 to 8 tenants
// with weights 1 to 8, each with flows in 1 to 3 of 4 regions. A flow has 100 to
// 12,000 calls, and half of the flows cover only part of the window.
func Random(seed uint64) Workload {
	random := rand.New(rand.NewPCG(seed, 1))
	for {
		w, total := Workload{Name: fmt.Sprint("random ", seed), Weights: map[string]int64{}}, 0
		for i := range 2 + random.IntN(7) {
			tenant := string(rune('a' + i))
			w.Weights[tenant] = 1 + random.Int64N(8)
			for _, region := range random.Perm(4)[:1+random.IntN(3)] {
				f := Flow{Tenant: tenant, Region: fmt.Sprint("r", region), Calls: int(100 * math.Pow(120, random.Float64())), To: 1}
				if random.IntN(2) == 0 {
					length := 0.1 + 0.8*random.Float64()
					f.From = (1 - length) * random.Float64()
					f.To = f.From + length
				}
				w.Flows, total = append(w.Flows, f), total+f.Calls
			}
		}
		if 10*total >= 11*Limit {
			return w
		}
	}
}

func (w *Workload) capOf(node string) (limit int64, capped bool) {
	limit, capped = w.Caps[node]
	return limit, capped
}

// Tenants lists the tenants in order.
func (w *Workload) Tenants() []string { return w.distinct(func(f Flow) string { return f.Tenant }) }

// Regions lists the regions in order.
func (w *Workload) Regions() []string { return w.distinct(func(f Flow) string { return f.Region }) }

func (w *Workload) distinct(field func(Flow) string) []string {
	var names []string
	for _, f := range w.Flows {
		names = append(names, field(f))
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// Traffic says how a flow's calls vary.
type Traffic uint8

const (
	// Repeating makes the same number of calls in each window, at cost 1.
	Repeating Traffic = iota
	// Poisson draws the number of calls anew for each window.
	Poisson
	// HeavyTailed is Poisson with Pareto costs (shape 1.1) cut off at a twentieth
	// of the limit, and fewer calls, so that a flow's expected cost is unchanged.
	HeavyTailed
)

const paretoShape = 1.1

func paretoCost(random *rand.Rand, most int64) int64 {
	return int64(min(math.Pow(1-random.Float64(), -1/paretoShape), float64(most)))
}

func paretoMean(most int64) (mean float64) {
	for cost := range most {
		mean += math.Pow(float64(cost+1), -paretoShape)
	}
	return mean
}

// poisson uses the normal approximation, which suits counts in the tens and up.
func poisson(random *rand.Rand, mean float64) int {
	return max(int(math.Round(mean+math.Sqrt(mean)*random.NormFloat64())), 0)
}
