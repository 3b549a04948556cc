package agent

import (
	"context"

	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

func (s limiterService) Acquire(ctx context.Context, request *tranchev1.AcquireRequest) (*tranchev1.AcquireResponse, error) {
	checks, err := s.decodeSome("an Acquire", request.Checks)
	if err != nil {
		return nil, err
	}
	admission, err := federate.Acquire(ctx, checks)
	if err != nil {
		return nil, refusal(err)
	}
	permit := admission.Permit
	return &tranchev1.AcquireResponse{
		Allowed: admission.Allowed, Decisions: encodeDecisions(admission.Decisions),
		Permit: permit.ID, ExpiresAtMs: permit.ExpiresAtMs, ExpiresInMs: permit.ExpiresIn.Milliseconds(),
	}, nil
}

func (s limiterService) Renew(_ context.Context, request *tranchev1.RenewRequest) (*tranchev1.RenewResponse, error) {
	if request.Permit == "" {
		return nil, invalid("the permit is missing")
	}
	permit, err := s.group.Renew(request.Permit)
	if err != nil {
		return nil, refusal(err)
	}
	return &tranchev1.RenewResponse{ExpiresAtMs: permit.ExpiresAtMs, ExpiresInMs: permit.ExpiresIn.Milliseconds(), Reason: reasons[permit.Reason]}, nil
}

func (s limiterService) Release(_ context.Context, request *tranchev1.ReleaseRequest) (*tranchev1.ReleaseResponse, error) {
	if request.Permit == "" {
		return nil, invalid("the permit is missing")
	}
	if err := s.group.Release(request.Permit); err != nil {
		return nil, refusal(err)
	}
	return &tranchev1.ReleaseResponse{}, nil
}
