package fairload

import (
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fairsim"
)

// TracePlan returns the deployment to replay a trace on. The caller adds Binaries.
func TracePlan(trace fairsim.Trace) fleet.Plan { return traceRun(trace).Plan() }

func traceRun(trace fairsim.Trace) Run {
	return Run{Workloads: []fairsim.Workload{trace.Workload()}, Windows: trace.Minutes, budget: trace.Limit}
}

// Replay makes each call at its region's agent, with a window of 4 s for each minute,
// and returns the windows. One that is over its limit is an error.
func Replay(ctx context.Context, d *fleet.Deployment, trace fairsim.Trace) ([]fairsim.Window, error) {
	r, agents := traceRun(trace), map[string]*fleet.Agent{}
	for _, agent := range d.Agents {
		agents[agent.Region] = agent
	}
	start, t := begin(d)
	calls, ctx := errgroup.WithContext(ctx)
	calls.SetLimit(maxInFlight)
	for _, c := range trace.Calls {
		if err := fleet.Sleep(ctx, time.Until(start.Add(fairsim.Offset(c, window)))); err != nil {
			calls.Go(func() error { return err })
			break
		}
		checks := []fleet.Check{{Policy: r.Workloads[0].Name, Key: c.Key, Cost: c.Cost}}
		calls.Go(func() error { return t.send(ctx, agents[fairsim.RegionName(c.Region)], checks) })
	}
	if err := calls.Wait(); err != nil {
		return nil, err
	}
	scored, err := r.score(t)
	if err != nil {
		return nil, err
	}
	return scored[0], nil
}
