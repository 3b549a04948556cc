package drill

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
)

// shortestWindow is the least that a policy's window may be.
const shortestWindow = 100 * time.Millisecond

// ParseAlgorithm reads the value of --algorithm.
func ParseAlgorithm(name string) (coordinator.Algorithm, error) {
	for algorithm := coordinator.FixedWindow; algorithm <= coordinator.Concurrency; algorithm++ {
		if algorithm.String() == name {
			return algorithm, nil
		}
	}
	return 0, fmt.Errorf("--algorithm is fixed, bucket, sliding or concurrency, not %+q", name)
}

func (w Watch) checkBound() error {
	bucket, sliding := w.Algorithm == coordinator.TokenBucket, w.Algorithm == coordinator.SlidingWindow
	switch {
	case bucket && (w.Limit < 1 || w.Limit > coordinator.MaxLimit):
		return errors.New("replies do not tell a bucket's rate, so give its policy's --limit, from 1 to 10^15, and --window")
	case (bucket || sliding) && w.Window < shortestWindow:
		return fmt.Errorf("--algorithm %s needs its policy's --window, of %v or more", w.Algorithm, shortestWindow)
	case !bucket && w.Limit != 0:
		return errors.New("--limit is only for --algorithm bucket; any other limit is read from the replies")
	case !bucket && !sliding && w.Window != 0:
		return errors.New("--window is only for --algorithm bucket or sliding")
	}
	return nil
}

// requireAlgorithm refuses a policy that would be judged by the wrong bound, as far as
// replies can tell. They cannot tell a bucket from a sliding window.
func (w Watch) requireAlgorithm(ctx context.Context, load fleet.Load) error {
	if w.Algorithm == coordinator.Concurrency {
		return requirePermits(ctx, w.Agents[0], load)
	}
	// Without fixed windows an unused key is whole now, so its reset moves with the clock.
	var ends windowEnds
	answered := true
	for range 4 {
		look, err := lookAt(ctx, w.Agents[0], load)
		if err != nil {
			return fmt.Errorf("%s: %w", w.Agents[0].URL, err)
		}
		if answered = answered && decisive(look); decisive(look) {
			ends.add(look.ResetAtMs)
		}
		if err := fleet.Sleep(ctx, 7*time.Millisecond); err != nil {
			return err
		}
	}
	switch fixed, moves := w.Algorithm == coordinator.FixedWindow, ends.length > 0 && ends.length < shortestWindow; {
	case fixed && moves:
		return fmt.Errorf("the policy %q has no fixed windows; give its --algorithm", load.Policy)
	case !fixed && !moves && answered:
		return fmt.Errorf("the policy %q has fixed windows; leave out --algorithm", load.Policy)
	}
	return nil
}

// requirePermits relies on a concurrency limit's refusal of a plain check.
func requirePermits(ctx context.Context, agent fleet.Client, load fleet.Load) error {
	ctx, cancel := context.WithTimeout(ctx, load.Timeout)
	defer cancel()
	if _, err := agent.Check(ctx, fleet.Check{Policy: load.Policy, Key: load.Key, Cost: 1}); err == nil {
		return fmt.Errorf("the policy %q issues no permits, so its algorithm is not concurrency", load.Policy)
	}
	return nil
}

// paceStock aims twice what the policy can admit at the agents, in calls of one cost.
func (w Watch) paceStock(ctx context.Context, load *fleet.Load) error {
	var stock int64
	for _, agent := range w.Agents {
		look, err := lookAt(ctx, agent, *load)
		if err != nil {
			return fmt.Errorf("%s: %w", agent.URL, err)
		}
		stock = max(stock, look.Limit)
	}
	var perSecond float64
	switch w.Algorithm {
	case coordinator.TokenBucket:
		perSecond = float64(w.Limit)/w.Window.Seconds() + float64(stock)/w.For.Seconds()
	case coordinator.SlidingWindow:
		perSecond = float64(stock) / min(w.Window, w.For).Seconds()
	default:
		perSecond, load.Work = float64(stock)/meanWork.Seconds(), randomWork
	}
	// A small limit gets more than twice, so that every agent is asked throughout.
	load.Cost = int64(min(math.Ceil(overload*perSecond/(watchRate*float64(len(w.Agents)))), float64(stock)))
	load.Stagger = true
	for _, agent := range w.Agents {
		load.Targets = append(load.Targets, fleet.Target{Region: agent.URL, Limiter: agent, Rate: watchRate})
	}
	return nil
}

// stockBudget takes the stock from the replies, and the highest if it changed.
func (w Watch) stockBudget(trace fleet.Trace) fleet.Budget {
	budget := fleet.Budget{Algorithm: w.Algorithm, Window: w.Window}
	for _, call := range trace.Calls {
		if call.Last.Reason != fleet.Degraded {
			budget.Limit = max(budget.Limit, call.Last.Limit)
		}
	}
	if w.Algorithm == coordinator.TokenBucket {
		budget.Limit, budget.Burst = w.Limit, budget.Limit
	}
	return budget
}
