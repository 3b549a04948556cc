package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/ideal"
)

const (
	permitLimit, permitCallers = 20, 60
	permitTTL                  = 4 * time.Second
	permitLength               = 20 * time.Second
	// A caller waits about this long before it asks again, after a denial or its own work.
	permitPause         = 100 * time.Millisecond
	leastWork, mostWork = 200 * time.Millisecond, 5 * time.Second
)

var permitBudget = labelledBudget{"concurrency", fleet.Budget{Algorithm: coordinator.Concurrency, Limit: permitLimit, TTL: permitTTL}}

// permitPart measures how full a concurrency limit runs, and how soon the dead give way.
func permitPart() algorithmPart {
	return algorithmPart{[]labelledBudget{permitBudget}, func(ctx context.Context, agents []*fleet.Agent) (func(*lab.Lab) error, error) {
		doomed := agents[regions]
		var (
			running               sync.WaitGroup
			deadCaller, deadAgent time.Duration
			callerErr, agentErr   error
		)
		running.Go(func() { deadCaller, callerErr = untilUsable(ctx, agents[0], agents[1], func() {}) })
		running.Go(func() { deadAgent, agentErr = untilUsable(ctx, doomed, agents[1], doomed.Kill) })
		trace := crowd(ctx, agents[:regions])
		running.Wait()

		var held time.Duration
		for _, call := range trace.Admissions() {
			held += max(0, min(call.HeldUntil.Sub(call.Ended), trace.Ended.Sub(call.Ended)))
		}
		inTTLs := func(took time.Duration) string {
			return fmt.Sprintf("%.1f s, or %.2f × `ttl`", took.Seconds(), took.Seconds()/permitTTL.Seconds())
		}
		table := lab.Table{Header: []string{fmt.Sprintf("A limit of %d, with a `ttl` of %g s", permitLimit, permitTTL.Seconds()), "Measured"}}
		table.Add("most in progress", fmt.Sprint(fleet.Judge(trace, permitBudget.Budget).Worst.Admitted))
		table.Add("mean in progress", fmt.Sprintf("%.1f", held.Seconds()/permitLength.Seconds()))
		table.Add("until all of a dead caller's permits are in use elsewhere", inTTLs(deadCaller))
		table.Add("until all of a dead agent's are", inTTLs(deadAgent))
		return func(l *lab.Lab) error { return l.Table("algorithm-permits", table) }, errors.Join(callerErr, agentErr, sound(trace, permitBudget))
	}}
}

// crowd is a closed loop of more callers than permits.
func crowd(ctx context.Context, agents []*fleet.Agent) fleet.Trace {
	trace := fleet.Trace{Began: time.Now(), Ended: time.Now().Add(permitLength)}
	ctx, cancel := context.WithDeadline(ctx, trace.Ended)
	defer cancel()
	calls := make([][]fleet.Call, permitCallers)
	var callers sync.WaitGroup
	for i := range calls {
		callers.Go(func() {
			target, check := agents[i%len(agents)].Target(0), fleet.Check{Policy: policyName(permitBudget.Budget), Key: "crowd", Cost: 1}
			for fleet.Sleep(ctx, rand.N(2*permitPause)) == nil {
				calls[i] = append(calls[i], target.Hold(ctx, check, fleet.Work{For: leastWork + rand.N(mostWork-leastWork)}, algorithmTimeout))
			}
		})
	}
	callers.Wait()
	trace.Calls = slices.Concat(calls...)
	return trace
}

// untilUsable takes every permit at one agent, and at once abandons them and calls die. It
// returns how long it then takes until callers at another agent hold them all.
func untilUsable(ctx context.Context, first, second *fleet.Agent, die func()) (time.Duration, error) {
	check := fleet.Check{Policy: policyName(permitBudget.Budget), Key: "dead-" + first.Region, Cost: permitLimit}
	abandoned := first.Target(0).Hold(ctx, check, fleet.Work{Dies: true}, algorithmTimeout)
	if !abandoned.Last.Allowed {
		return 0, errors.Join(abandoned.Err, fmt.Errorf("an unused concurrency limit answered %v", abandoned.Reasons))
	}
	died := time.Now()
	die()
	// The heirs keep what they get, so the one that fills the limit marks the end.
	heirs := fleet.Load{
		Policy: check.Policy, Key: check.Key, Targets: []fleet.Target{second.Target(100)}, For: 3 * permitTTL,
		Work: func() fleet.Work { return fleet.Work{For: time.Hour} },
	}
	trace := heirs.Run(ctx)
	admitted := trace.Admissions()
	if len(admitted) < permitLimit {
		return 0, fmt.Errorf("only %d of %s's permits were usable within %v", len(admitted), first.Region, heirs.For)
	}
	// Any later ones took what the heirs released at the end.
	slices.SortFunc(admitted, func(a, b ideal.Call) int { return a.Ended.Compare(b.Ended) })
	took := admitted[permitLimit-1].Ended.Sub(died)
	trace.Calls = append(trace.Calls, abandoned)
	return took, sound(trace, permitBudget)
}
