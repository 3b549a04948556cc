package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const (
	regions            = 3
	algorithmRoundTrip = 100 * time.Millisecond
	algorithmTimeout   = 5 * time.Second
	// seatingTime lets every agent take its seats before the load starts.
	seatingTime = 2 * time.Second
)

// A labelledBudget is a policy, and its row or line in the results.
type labelledBudget struct {
	label string
	fleet.Budget
}

func bucketOf(limit int64, window time.Duration, burst int64) labelledBudget {
	return labelledBudget{
		fmt.Sprintf("bucket, %d per %g s, %d at once", limit, window.Seconds(), burst),
		fleet.Budget{Algorithm: coordinator.TokenBucket, Limit: limit, Window: window, Burst: burst},
	}
}

func slidingOf(limit int64, window time.Duration) labelledBudget {
	return labelledBudget{
		fmt.Sprintf("sliding, %d in %g s", limit, window.Seconds()),
		fleet.Budget{Algorithm: coordinator.SlidingWindow, Limit: limit, Window: window},
	}
}

// policyName is the same for equal budgets, which then share a policy and need keys of their own.
func policyName(b fleet.Budget) string {
	return fmt.Sprintf("%v-%d-%d-%d", b.Algorithm, b.Limit, b.Burst, (b.Window + b.TTL).Milliseconds())
}

// An algorithmPart measures something on a deployment that others share. It returns a way to
// publish even with an error, and the results are then only printed.
type algorithmPart struct {
	budgets []labelledBudget
	measure func(context.Context, []*fleet.Agent) (publish func(*lab.Lab) error, err error)
}

// compareAlgorithms gives the heaviest loads a turn of their own.
func compareAlgorithms(ctx context.Context, l *lab.Lab) error {
	return errors.Join(
		runParts(ctx, l, idleKeyPart(), permitPart()),
		runParts(ctx, l, sharePart(20), plotPart()),
		runParts(ctx, l, sharePart(100)))
}

// runParts runs parts side by side, on one Raft node. They get an agent for each of three
// regions, and a fourth that one of them may kill.
func runParts(ctx context.Context, l *lab.Lab, parts ...algorithmPart) error {
	return withBinaries(ctx, func(f *fleet.Fleet, binaries fleet.Binaries) error {
		policies, listed := "policies:\n", map[string]bool{}
		for _, part := range parts {
			for _, b := range part.budgets {
				if name := policyName(b.Budget); !listed[name] {
					policies, listed[name] = policies+b.Policy(name), true
				}
			}
		}
		d, err := f.Deploy(ctx, fleet.Plan{
			Binaries: binaries, Policies: policies, Links: true, RoundTrip: algorithmRoundTrip,
			Regions: []string{"us-east", "eu-west", "ap-south", "doomed"},
		})
		if err != nil {
			return err
		}
		if err := takeSeats(ctx, d.Agents[:regions], listed); err != nil {
			return err
		}
		publishers, failures := make([]func(*lab.Lab) error, len(parts)), make([]error, len(parts))
		var running sync.WaitGroup
		for i, part := range parts {
			running.Go(func() { publishers[i], failures[i] = part.measure(ctx, d.Agents) })
		}
		running.Wait()
		for i, publish := range publishers {
			if failures[i] != nil {
				l = &lab.Lab{Out: l.Out}
			}
			failures[i] = errors.Join(failures[i], publish(l))
		}
		return errors.Join(failures...)
	})
}

// takeSeats calls each policy once at each agent, as an agent has no seat until it is called.
func takeSeats(ctx context.Context, agents []*fleet.Agent, policies map[string]bool) error {
	group, ctx := errgroup.WithContext(ctx)
	for policy := range policies {
		for _, agent := range agents {
			group.Go(func() error {
				return agent.Target(0).Hold(ctx, fleet.Check{Policy: policy, Key: "first", Cost: 1}, fleet.Work{}, algorithmTimeout).Err
			})
		}
	}
	group.Go(func() error { return fleet.Sleep(ctx, seatingTime) })
	return group.Wait()
}

// sound fails a trace that broke its bound, or that a busy machine has spoilt.
func sound(trace fleet.Trace, b labelledBudget) error {
	switch report := fleet.Judge(trace, b.Budget); {
	case report.Overshoot > 0:
		return fmt.Errorf("%s: the limit was exceeded: %v", b.label, report)
	case report.Faulted > 0:
		return fmt.Errorf("%s: checks went unserved with no fault injected; is the machine busy? %v", b.label, trace.Reasons())
	}
	return nil
}
