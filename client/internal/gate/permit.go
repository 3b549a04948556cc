package gate

import (
	"context"
	"errors"
	"slices"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/answer"
)

// decide checks a call, unless a policy has been found to need permits. Other policies
// thus pay nothing for permits, and work with an agent that has no Acquire.
func (g *Gate[Call]) decide(ctx context.Context, checks []client.Check) (*client.Permit, []federate.Decision, error) {
	if !g.concurrent.Load() {
		decisions, err := g.policies.check(ctx, checks)
		if !errors.Is(err, federate.ErrNeedsPermit) {
			return nil, decisions, err
		}
		g.concurrent.Store(true)
	}
	permit, decisions, err := g.policies.acquire(ctx, checks)
	if connect.CodeOf(err) == connect.CodeUnimplemented {
		// The agent has been rolled back to release 1.
		g.concurrent.Store(false)
		decisions, err = g.policies.check(ctx, checks)
	}
	if permit == nil || permit.ID() != "" {
		return permit, decisions, err
	}
	if !slices.ContainsFunc(decisions, func(d federate.Decision) bool { return d.Concurrent }) {
		// The policy has another algorithm now.
		g.concurrent.Store(false)
	}
	return nil, decisions, nil
}

// Holds reports whether the call has a permit.
func (a Answer) Holds() bool { return a.permit != nil }

// Release frees the call's permit, if it has one.
func (a Answer) Release() { a.permit.Release() }

// Context returns the context for the call's handler, which ends if its permit is lost.
func (a Answer) Context(parent context.Context) context.Context {
	switch {
	case a.permit == nil:
		return parent
	case !a.failOpen:
		return a.permit.Context(parent)
	}
	// A gate that admits new calls in an outage has no reason to stop this one for it.
	ctx, cancel := context.WithCancelCause(parent)
	held := a.permit.Context(context.Background())
	context.AfterFunc(held, func() {
		if cause := context.Cause(held); errors.Is(cause, client.ErrBlocked) || !errors.Is(cause, client.ErrPermitLost) {
			cancel(cause)
		}
	})
	return ctx
}

// Loss says how to end a call whose context was cancelled by the loss of its permit. For
// any other the code is 0. The cause is left out, as it may name internal addresses.
func Loss(ctx context.Context) (code connect.Code, message string) {
	switch cause := context.Cause(ctx); {
	case !errors.Is(cause, client.ErrPermitLost):
		return 0, ""
	case errors.Is(cause, client.ErrBlocked):
		return connect.CodePermissionDenied, answer.BlockedMessage
	}
	return connect.CodeUnavailable, "the call lost its place under the concurrency limit"
}
