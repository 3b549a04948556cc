package gate

import (
	"context"
	"errors"
	"fmt"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
)

// policies charges a gate's limiters all or nothing. Each call has one check for each, in order.
type policies interface {
	check(ctx context.Context, checks []client.Check) ([]federate.Decision, error)
	acquire(ctx context.Context, checks []client.Check) (*client.Permit, []federate.Decision, error)
}

// together refuses a type that wraps a limiter, because one transaction would bypass its Check.
func together(limiters []client.Checker) (policies, error) {
	if len(limiters) == 1 {
		return single{limiters[0]}, nil
	}
	if len(limiters) > federate.MaxChecks {
		return nil, fmt.Errorf("a call has at most %d limits, not %d", federate.MaxChecks, len(limiters))
	}
	var local library
	var owner *client.Client
	for _, limiter := range limiters {
		switch limiter := limiter.(type) {
		case *federate.Limiter:
			local = append(local, limiter)
		case *client.Limiter:
			if owner != nil && owner != limiter.Client() {
				return nil, errors.New("limiters of different clients cannot be charged together")
			}
			owner = limiter.Client()
		default:
			return nil, fmt.Errorf("each limiter must be a *client.Limiter or a *federate.Limiter, not %T", limiter)
		}
	}
	switch {
	case owner == nil:
		return local, nil
	case local == nil:
		return deployment{owner}, nil
	}
	return nil, errors.New("a *client.Limiter and a *federate.Limiter cannot be charged together")
}

// single is one limiter of any type.
type single struct{ limiter client.Checker }

func (s single) check(ctx context.Context, checks []client.Check) ([]federate.Decision, error) {
	decision, err := s.limiter.Check(ctx, checks[0].Key, checks[0].Cost)
	return []federate.Decision{decision}, err
}

func (s single) acquire(ctx context.Context, checks []client.Check) (*client.Permit, []federate.Decision, error) {
	permit, decision, err := client.Acquire(ctx, s.limiter, checks[0].Key, checks[0].Cost)
	return permit, []federate.Decision{decision}, err
}

// deployment is several policies of one client.
type deployment struct{ client *client.Client }

func (d deployment) check(ctx context.Context, checks []client.Check) ([]federate.Decision, error) {
	_, decisions, err := d.client.CheckAll(ctx, checks)
	return decisions, err
}

func (d deployment) acquire(ctx context.Context, checks []client.Check) (*client.Permit, []federate.Decision, error) {
	return d.client.Acquire(ctx, checks)
}

// library is several limiters of package federate.
type library []*federate.Limiter

func (l library) resolve(checks []client.Check) []federate.Check {
	resolved := make([]federate.Check, len(checks))
	for i, check := range checks {
		resolved[i] = federate.Check{Limiter: l[i], Key: check.Key, Cost: check.Cost}
	}
	return resolved
}

func (l library) check(ctx context.Context, checks []client.Check) ([]federate.Decision, error) {
	_, decisions, err := federate.CheckAll(ctx, l.resolve(checks))
	return decisions, err
}

func (l library) acquire(ctx context.Context, checks []client.Check) (*client.Permit, []federate.Decision, error) {
	call := &libraryCall{checks: l.resolve(checks)}
	permit, decision, err := client.Acquire(ctx, call, "", 0)
	if decision.Reason == federate.ReasonUnavailable {
		// The permit came too late to be used.
		call.decisions[0] = decision
	}
	return permit, call.decisions, err
}

// libraryCall presents several checks to [client.Acquire] as one limiter, so that their permit renews itself.
type libraryCall struct {
	// Limiter renews and releases the permit. Acquire sets it to the one whose group issued that.
	*federate.Limiter
	checks    []federate.Check
	decisions []federate.Decision
}

func (c *libraryCall) Acquire(ctx context.Context, _ string, _ int64) (federate.Permit, federate.Decision, error) {
	admission, err := federate.Acquire(ctx, c.checks)
	c.decisions = admission.Decisions
	for i, decision := range c.decisions {
		if c.Limiter == nil && decision.Concurrent && c.checks[i].Cost > 0 {
			c.Limiter = c.checks[i].Limiter
		}
	}
	return admission.Permit, federate.Decision{Allowed: admission.Allowed}, err
}
