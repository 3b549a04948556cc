// Package fairload offers the simulator's workloads to real agents, and scores
// the answers in the same way.
package fairload

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fairsim"
	"github.com/tranche/tranche/regionpool"
)

const (
	window    = 4 * time.Second
	roundTrip = 50 * time.Millisecond
	// The checks that fall due in one tick go to an agent in one batch.
	tick          = 10 * time.Millisecond
	ticksInWindow = int(window / tick)
	maxBatch      = 1000
	maxInFlight   = 1000
)

// Run offers several workloads at once, each under a policy of its own, with
// 4 s windows and 50 ms between the agents and the coordinator.
type Run struct {
	Workloads     []fairsim.Workload
	ReserveWindow bool
	Windows       int
	// Shrink, at least 1, divides the limit and every flow.
	Shrink int
	Seed   uint64

	// budget, if set, is a trace's own limit.
	budget int64
}

func (r Run) limit() int64 { return cmp.Or(r.budget, fairsim.Limit/int64(max(r.Shrink, 1))) }

// Plan returns the deployment to offer the run to. The caller adds Binaries.
func (r Run) Plan() fleet.Plan {
	plan := fleet.Plan{Links: true}
	reserve := "forecast"
	if r.ReserveWindow {
		reserve = "window"
	}
	var file strings.Builder
	file.WriteString("policies:\n")
	for _, w := range r.Workloads {
		fmt.Fprintf(&file, "  - name: %q\n    limit: %d\n    window: %v\n    fair:\n      reserve: %s\n      weights:\n", w.Name, r.limit(), window, reserve)
		for _, tenant := range slices.Sorted(maps.Keys(w.Weights)) {
			fmt.Fprintf(&file, "        %q: %d\n", tenant, w.Weights[tenant])
		}
		plan.Regions = append(plan.Regions, w.Regions()...)
	}
	slices.Sort(plan.Regions)
	plan.Policies, plan.Regions = file.String(), slices.Compact(plan.Regions)
	return plan
}

// Offer returns each workload's windows. A window over its limit is an error.
func (r Run) Offer(ctx context.Context, d *fleet.Deployment) ([][]fairsim.Window, error) {
	start, t := begin(d)
	random := rand.New(rand.NewPCG(r.Seed, 4))
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(maxInFlight)
	var due [][][]fleet.Check
	// Traffic runs a little into one more window, so that the last one ends like the others.
	for i := range r.Windows*ticksInWindow + ticksInWindow/20 {
		if i%ticksInWindow == 0 {
			due = r.draw(random, d.Agents)
		}
		if err := fleet.Sleep(ctx, time.Until(start.Add(time.Duration(i)*tick+tick/2))); err != nil {
			calls.Go(func() error { return err })
			break
		}
		for a, agent := range d.Agents {
			checks := due[a][i%ticksInWindow]
			random.Shuffle(len(checks), func(i, j int) { checks[i], checks[j] = checks[j], checks[i] })
			for batch := range slices.Chunk(checks, maxBatch) {
				calls.Go(func() error { return t.send(ctx, agent, batch) })
			}
		}
	}
	if err := calls.Wait(); err != nil {
		return nil, err
	}
	return r.score(t)
}

// begin puts the agents at a distance, and returns the start of the first window.
func begin(d *fleet.Deployment) (time.Time, *tally) {
	for _, agent := range d.Agents {
		for _, link := range agent.Links {
			link.SetRoundTrip(roundTrip)
		}
	}
	start := time.Now().Add(time.Second + window).Truncate(window)
	return start, &tally{startMs: start.UnixMilli(), asked: map[cell]int64{}, admitted: map[cell]int64{}}
}

// draw returns one window's checks, by agent and tick.
func (r Run) draw(random *rand.Rand, agents []*fleet.Agent) [][][]fleet.Check {
	due := make([][][]fleet.Check, len(agents))
	for a, agent := range agents {
		due[a] = make([][]fleet.Check, ticksInWindow)
		for _, w := range r.Workloads {
			for _, f := range w.Flows {
				for i := 0; f.Region == agent.Region && i < f.Calls/r.Shrink; i++ {
					at := min(int((f.From+(f.To-f.From)*random.Float64())*float64(ticksInWindow)), ticksInWindow-1)
					due[a][at] = append(due[a][at], fleet.Check{Policy: w.Name, Key: f.Tenant, Cost: 1})
				}
			}
		}
	}
	return due
}

func (r Run) score(t *tally) ([][]fairsim.Window, error) {
	scored := make([][]fairsim.Window, len(r.Workloads))
	for i, w := range r.Workloads {
		for index := range int64(r.Windows) {
			var result fairsim.Window
			var demands []regionpool.Demand
			for _, tenant := range w.Tenants() {
				c := cell{w.Name, tenant, index}
				result.Asked, result.Admitted = append(result.Asked, t.asked[c]), append(result.Admitted, t.admitted[c])
				demands = append(demands, regionpool.Demand{Amount: t.asked[c], Weight: w.Weights[tenant]})
			}
			if overshoot := result.Judge(r.limit(), demands); overshoot > 0 {
				return nil, fmt.Errorf("%s admitted %d above its limit in window %d", w.Name, overshoot, index+1)
			}
			scored[i] = append(scored[i], result)
		}
	}
	return scored, nil
}

// tally counts each call in the window that its decision named.
type tally struct {
	startMs         int64
	mu              sync.Mutex
	asked, admitted map[cell]int64
}

type cell struct {
	policy, tenant string
	window         int64
}

func (t *tally) send(ctx context.Context, agent *fleet.Agent, checks []fleet.Check) error {
	decisions, err := agent.CheckBatch(ctx, checks...)
	if err != nil {
		return fmt.Errorf("%s: %w", agent.Region, err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	for i, decision := range decisions {
		c := cell{checks[i].Policy, checks[i].Key, (decision.ResetAtMs-t.startMs)/window.Milliseconds() - 1}
		t.asked[c] += checks[i].Cost
		if decision.Allowed {
			t.admitted[c] += checks[i].Cost
		}
	}
	return nil
}
