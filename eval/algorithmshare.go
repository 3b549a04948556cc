package main

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/ideal"
)

const (
	shareLength = 20 * time.Second
	// Each agent gets a burst this often on average, and its calls come within burstLength.
	burstEvery, burstLength = 3 * time.Second, 50 * time.Millisecond
)

// A schedule yields the times at which checks fall due, and how many.
type schedule = iter.Seq2[time.Duration, int]

// A shape gives an agent its arrivals, for a limit of perSecond.
type shape struct {
	name string
	due  func(random *rand.Rand, agent int, perSecond float64) schedule
}

var shapes = []shape{
	{"3×, even", func(random *rand.Rand, _ int, perSecond float64) schedule { return poisson(random, perSecond) }},
	{"3×, one region", func(random *rand.Rand, agent int, perSecond float64) schedule {
		if agent > 0 {
			return nil
		}
		return poisson(random, 3*perSecond)
	}},
	{"Sudden bursts", func(random *rand.Rand, _ int, perSecond float64) schedule { return bursts(random, int(perSecond)) }},
}

func poisson(random *rand.Rand, perSecond float64) schedule {
	return func(yield func(time.Duration, int) bool) {
		for at := time.Duration(0); ; {
			if at += time.Duration(random.ExpFloat64() / perSecond * float64(time.Second)); !yield(at, 1) {
				return
			}
		}
	}
}

// bursts are silent between times, so nothing foretells them.
func bursts(random *rand.Rand, size int) schedule {
	return func(yield func(time.Duration, int) bool) {
		for start := range poisson(random, 1/burstEvery.Seconds()) {
			for i := range size {
				if !yield(start+burstLength*time.Duration(i)/time.Duration(size), 1) {
					return
				}
			}
		}
	}
}

// offerShape gives every policy the same arrivals for the same shape.
func offerShape(agents []*fleet.Agent, b fleet.Budget, s shape, perSecond float64) fleet.Load {
	load := fleet.Load{Policy: policyName(b), Key: s.name}
	for i, agent := range agents[:regions] {
		due := s.due(rand.New(rand.NewPCG(1, uint64(i))), i, perSecond)
		load.Targets = append(load.Targets, fleet.Target{Region: agent.Region, Limiter: agent.Client, Due: due})
	}
	return load
}

// idealAdmissions returns when a central limiter with no delay would have admitted the
// trace's calls. Under a concurrency limit each works for the given time.
func idealAdmissions(trace fleet.Trace, b fleet.Budget, work time.Duration) (admitted []time.Time) {
	calls := slices.SortedFunc(slices.Values(trace.Calls), func(a, b fleet.Call) int { return a.Began.Compare(b.Began) })
	limiter, spent := ideal.NewLimiter(b.Rule()), map[int64]int64{}
	allow := func(at time.Time) bool {
		switch b.Algorithm {
		case coordinator.FixedWindow:
			spent[b.Index(at)]++
			return spent[b.Index(at)] <= b.Limit
		case coordinator.Concurrency:
			return limiter.Acquire(at, at.Add(work), 1)
		default:
			return limiter.Allow(at, 1)
		}
	}
	for _, call := range calls {
		for range call.Checks() {
			if allow(call.Began) {
				admitted = append(admitted, call.Began)
			}
		}
	}
	return admitted
}

// sharePart offers every policy every shape at once.
func sharePart(perSecond int64) algorithmPart {
	budgets := []labelledBudget{
		bucketOf(perSecond, time.Second, perSecond), bucketOf(perSecond, time.Second, perSecond/10),
		slidingOf(perSecond, time.Second), slidingOf(5*perSecond, 5*time.Second),
	}
	return algorithmPart{budgets, func(ctx context.Context, agents []*fleet.Agent) (_ func(*lab.Lab) error, err error) {
		traffic := make([][]*fleet.Traffic, len(budgets))
		for i, b := range budgets {
			for _, s := range shapes {
				load := offerShape(agents, b.Budget, s, float64(perSecond))
				load.For = shareLength
				traffic[i] = append(traffic[i], load.Start(ctx))
			}
			// The policies' bursts would otherwise coincide, and measure the machine.
			err = errors.Join(err, fleet.Sleep(ctx, 3*burstLength))
		}
		table := lab.Table{Header: []string{"Admitted, as a share of the ideal"}}
		for _, s := range shapes {
			table.Header = append(table.Header, s.name)
		}
		for i, b := range budgets {
			row := []string{b.label}
			for _, t := range traffic[i] {
				trace := t.Wait()
				row = append(row, fmt.Sprintf("%.1f%%", 100*float64(trace.Count(fleet.OK))/float64(len(idealAdmissions(trace, b.Budget, 0)))))
				err = errors.Join(err, sound(trace, b))
			}
			table.Add(row...)
		}
		return func(l *lab.Lab) error { return l.Table(fmt.Sprint("algorithm-share-", perSecond), table) }, err
	}}
}
