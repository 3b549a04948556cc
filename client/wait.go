package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/tranche/tranche/federate"
)

const (
	shortestPause = 10 * time.Millisecond
	// longestPause makes Wait try again before the window ends, because credit can be
	// given back and a limit can be raised.
	longestPause = 2 * time.Second
)

// ErrCostTooLarge is returned by [Wait] for a cost above the whole limit, or a bucket's burst.
var ErrCostTooLarge = errors.New("the cost is above the limit")

// ErrBlocked is returned by [Wait] for a key whose block has no end.
var ErrBlocked = errors.New("the key is blocked")

// Wait blocks until the cost is allowed, through outages too, and returns that
// decision. If ctx ends first it returns the context's error. Waiters are not
// served in order, so a large cost can be starved by a stream of small ones.
func Wait(ctx context.Context, limiter Checker, key string, cost int64) (federate.Decision, error) {
	return untilAllowed(ctx, cost, func() (federate.Decision, error) { return limiter.Check(ctx, key, cost) })
}

// WaitAcquire is [Acquire] that waits its turn as [Wait] does. The permit is nil only with an error.
func WaitAcquire(ctx context.Context, limiter Checker, key string, cost int64) (permit *Permit, decision federate.Decision, err error) {
	decision, err = untilAllowed(ctx, cost, func() (decision federate.Decision, err error) {
		permit, decision, err = Acquire(ctx, limiter, key, cost)
		return decision, err
	})
	return permit, decision, err
}

func untilAllowed(ctx context.Context, cost int64, try func() (federate.Decision, error)) (federate.Decision, error) {
	for {
		decision, err := try()
		if err != nil || decision.Allowed {
			return decision, err
		}
		if decision.Reason == federate.ReasonCostTooLarge {
			return decision, fmt.Errorf("%w: %d of %d", ErrCostTooLarge, cost, decision.Limit)
		}
		if decision.Reason == federate.ReasonBlocked && decision.RetryAfter == 0 {
			return decision, ErrBlocked
		}
		pause := min(max(decision.RetryAfter, shortestPause), longestPause)
		select {
		case <-ctx.Done():
			return decision, ctx.Err()
		// Jitter keeps waiters from all returning at the instant the window opens.
		case <-time.After(pause + rand.N(pause/20)):
		}
	}
}
