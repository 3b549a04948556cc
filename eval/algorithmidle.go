package main

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const idleKeys, idleRetries = 6, 2

// An idleCaller is the only caller of its key, and makes one call at a time.
type idleCaller struct {
	budget labelledBudget
	key    string
	trace  fleet.Trace
	// inARow is what the key got before its first denial: when it was new, and after a rest.
	inARow          [2]int64
	retries, served int
}

// idleKeyPart measures what a caller who is alone can count on.
func idleKeyPart() algorithmPart {
	budgets := []labelledBudget{
		bucketOf(100, time.Second, 100), bucketOf(100, time.Second, 10), bucketOf(10, time.Second, 20), bucketOf(2, time.Second, 5),
		slidingOf(100, time.Second), slidingOf(5, 2*time.Second),
	}
	return algorithmPart{budgets, func(ctx context.Context, agents []*fleet.Agent) (_ func(*lab.Lab) error, err error) {
		callers := make([][idleKeys]idleCaller, len(budgets))
		var running sync.WaitGroup
		for i, b := range budgets {
			for k := range idleKeys {
				callers[i][k] = idleCaller{budget: b, key: fmt.Sprint("idle-", k)}
				running.Go(func() {
					// The keys start apart, so that they do not wait for the machine.
					_ = fleet.Sleep(ctx, time.Duration(k*len(budgets)+i)*70*time.Millisecond)
					callers[i][k].run(ctx, agents[k%regions], agents[(k+k/regions)%regions])
				})
			}
		}
		running.Wait()
		table := lab.Table{Header: []string{"One caller", "In a row, a new key", "In a row, after a rest", "Admitted after `retryAfterMs`"}}
		for i, b := range budgets {
			least, retries, served := callers[i][0].inARow, 0, 0
			for _, c := range callers[i] {
				least, retries, served = [2]int64{min(least[0], c.inARow[0]), min(least[1], c.inARow[1])}, retries+c.retries, served+c.served
				err = errors.Join(err, sound(c.trace, b))
			}
			retried := fmt.Sprintf("%d of %d", served, retries)
			if retries == 0 {
				retried = "never denied"
			}
			table.Add(b.label, fmt.Sprint(least[0]), fmt.Sprint(least[1]), retried)
		}
		return func(l *lab.Lab) error { return l.Table("algorithm-idle", table) }, err
	}}
}

// run empties the key at one agent, rests until its lease has ended and it is whole, and
// empties it at a second, which may be the same.
func (c *idleCaller) run(ctx context.Context, agents ...*fleet.Agent) {
	refill := c.budget.Window * time.Duration(c.budget.Rule().Stock()) / time.Duration(c.budget.Limit)
	for round, agent := range agents {
		if round > 0 {
			_ = fleet.Sleep(ctx, refill+coordinator.BaseHorizonMs*time.Millisecond) // After ctx ends, calls fail.
		}
		var denial fleet.Decision
		c.inARow[round], denial = c.untilDenied(ctx, agent)
		for range idleRetries {
			if denial.Reason != fleet.OverLimit || fleet.Sleep(ctx, time.Duration(denial.RetryAfterMs)*time.Millisecond) != nil {
				break
			}
			var admitted int64
			if admitted, denial = c.untilDenied(ctx, agent); admitted > 0 {
				c.served++
			}
			c.retries++
		}
	}
}

// untilDenied gives up at three times the stock, as a bucket may refill as fast as it is called.
func (c *idleCaller) untilDenied(ctx context.Context, agent *fleet.Agent) (admitted int64, last fleet.Decision) {
	for ; admitted < 3*c.budget.Rule().Stock(); admitted++ {
		ctx, cancel := context.WithTimeout(ctx, algorithmTimeout)
		call := agent.Target(0).Call(ctx, fleet.Check{Policy: policyName(c.budget.Budget), Key: c.key, Cost: 1}, 1)
		cancel()
		if c.trace.Calls, last = append(c.trace.Calls, call), call.Last; !last.Allowed {
			break
		}
	}
	return admitted, last
}
