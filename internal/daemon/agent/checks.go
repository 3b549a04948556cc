package agent

import (
	"context"
	"errors"
	"fmt"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/rpc/wire"
)

// limiterService implements LimiterService.
type limiterService struct{ *Agent }

func (s limiterService) Check(ctx context.Context, request *tranchev1.CheckRequest) (*tranchev1.Decision, error) {
	limiter, err := s.limiter(request.Policy)
	if err != nil {
		return nil, err
	}
	decision, err := limiter.Check(ctx, request.Key, costOrOne(request.Cost))
	if err != nil {
		return nil, refusal(err)
	}
	return encodeDecision(new(tranchev1.Decision), &decision), nil
}

func (s limiterService) CheckAll(ctx context.Context, request *tranchev1.CheckAllRequest) (*tranchev1.CheckAllResponse, error) {
	checks, err := s.decodeSome("a CheckAll", request.Checks)
	if err != nil {
		return nil, err
	}
	allowed, decisions, err := federate.CheckAll(ctx, checks)
	if err != nil {
		return nil, refusal(err)
	}
	return &tranchev1.CheckAllResponse{Allowed: allowed, Decisions: encodeDecisions(decisions)}, nil
}

func (s limiterService) CheckBatch(ctx context.Context, request *tranchev1.CheckBatchRequest) (*tranchev1.CheckBatchResponse, error) {
	checks, err := s.decodeChecks(request.Checks)
	if err != nil {
		return nil, err
	}
	decisions, err := federate.CheckBatch(ctx, checks)
	if err != nil {
		return nil, refusal(err)
	}
	return &tranchev1.CheckBatchResponse{Decisions: encodeDecisions(decisions)}, nil
}

// limiter returns a policy's limiter, or an error fit for an RPC.
func (a *Agent) limiter(name string) (*federate.Limiter, error) {
	// Read this before the lookup. Otherwise the first policies could arrive between the
	// two, and one of them be reported as unknown.
	set := a.policies.Load()
	if limiter := a.group.Limiter(name); limiter != nil {
		return limiter, nil
	}
	if set == nil {
		return nil, connect.NewError(connect.CodeUnavailable, errNoPolicies)
	}
	if set.Unapplied {
		return nil, wire.NothingApplied(name)
	}
	return nil, wire.UnknownPolicy(name)
}

// decodeSome refuses an empty list, as a caller that forgot its checks must not be told that it is allowed.
func (a *Agent) decodeSome(call string, requests []*tranchev1.CheckRequest) ([]federate.Check, error) {
	if len(requests) == 0 {
		return nil, invalid("%s has 1 to %d checks, not 0", call, federate.MaxChecks)
	}
	return a.decodeChecks(requests)
}

func (a *Agent) decodeChecks(requests []*tranchev1.CheckRequest) ([]federate.Check, error) {
	if len(requests) > federate.MaxChecks {
		return nil, invalid("the call has %d checks; the limit is %d", len(requests), federate.MaxChecks)
	}
	checks := make([]federate.Check, len(requests))
	for i, request := range requests {
		checks[i].Key, checks[i].Cost = request.Key, costOrOne(request.Cost)
		if i > 0 && request.Policy == requests[i-1].Policy {
			checks[i].Limiter = checks[i-1].Limiter
			continue
		}
		var err error
		if checks[i].Limiter, err = a.limiter(request.Policy); err != nil {
			return nil, err
		}
	}
	return checks, nil
}

func costOrOne(cost *int64) int64 {
	if cost == nil {
		return 1
	}
	return *cost
}

func invalid(format string, args ...any) error {
	return connect.NewError(connect.CodeInvalidArgument, fmt.Errorf(format, args...))
}

// refusal gives an error of package federate its RPC code. Connect does that for a context's errors.
func refusal(err error) error {
	switch {
	case errors.Is(err, federate.ErrInvalid):
		return connect.NewError(connect.CodeInvalidArgument, err)
	case errors.Is(err, federate.ErrUnknownReservation), errors.Is(err, federate.ErrUnknownPermit):
		return connect.NewError(connect.CodeNotFound, err)
	case errors.Is(err, federate.ErrTooManyReservations), errors.Is(err, federate.ErrTooManyPermits):
		return connect.NewError(connect.CodeResourceExhausted, err)
	case errors.Is(err, federate.ErrClosed), errors.Is(err, federate.ErrUnavailable):
		return connect.NewError(connect.CodeUnavailable, err)
	default:
		return err
	}
}
