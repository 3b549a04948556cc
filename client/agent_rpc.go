package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

func (a *agent) check(ctx context.Context, check Check) (federate.Decision, error) {
	response, err := call(ctx, a, a.rpc.Check, encodeCheck(check), ErrUnknownPolicy)
	if err != nil {
		return federate.Decision{}, err
	}
	return decodeDecision(response), nil
}

func (a *agent) checkAll(ctx context.Context, checks []Check) (bool, []federate.Decision, error) {
	response, err := call(ctx, a, a.rpc.CheckAll, &tranchev1.CheckAllRequest{Checks: encodeChecks(checks)}, ErrUnknownPolicy)
	if err != nil {
		return false, nil, err
	}
	decisions, err := decodeDecisions(response.Decisions, len(checks))
	return response.Allowed && err == nil, decisions, err
}

func (a *agent) checkBatch(ctx context.Context, checks []Check) ([]federate.Decision, error) {
	response, err := call(ctx, a, a.rpc.CheckBatch, &tranchev1.CheckBatchRequest{Checks: encodeChecks(checks)}, ErrUnknownPolicy)
	if err != nil {
		return nil, err
	}
	return decodeDecisions(response.Decisions, len(checks))
}

func (a *agent) reserve(ctx context.Context, policy string, estimate Estimate) (federate.Reservation, error) {
	also := make([]*tranchev1.Budget, len(estimate.Also))
	for i, budget := range estimate.Also {
		also[i] = &tranchev1.Budget{Policy: budget.Policy, Key: budget.Key}
	}
	response, err := call(ctx, a, a.rpc.Reserve, &tranchev1.ReserveRequest{
		Policy:        policy,
		Key:           estimate.Key,
		Cost:          estimate.Cost,
		PredictedCost: estimate.PredictedCost,
		Checks:        encodeChecks(estimate.With),
		Also:          also,
	}, ErrUnknownPolicy)
	if err != nil {
		return federate.Reservation{}, err
	}
	if len(also) > 0 && !response.AlsoApplied {
		if response.Reservation != "" {
			_, _ = a.settle(context.WithoutCancel(ctx), response.Reservation, 0) // If this fails it stays spent, which is safe.
		}
		return federate.Reservation{}, fmt.Errorf("%w: agent %s ignores Estimate.Also; upgrade it", errors.ErrUnsupported, a.url)
	}
	return federate.Reservation{
		ID: response.Reservation, Cost: response.Cost, Decision: decodeDecision(response.Decision), Permit: decodePermit(response.Permit, response),
	}, nil
}

// settle is never shed: the work has been done, and the refund would be lost.
func (a *agent) settle(ctx context.Context, reservation string, cost int64) (federate.Settlement, error) {
	response, err := send(ctx, a, a.rpc.Settle, &tranchev1.SettleRequest{Reservation: reservation, Cost: &cost}, federate.ErrUnknownReservation)
	if err != nil {
		return federate.Settlement{}, err
	}
	return federate.Settlement{Refunded: response.Refunded, Charged: response.Charged, Shortfall: response.Shortfall}, nil
}

func (a *agent) debit(ctx context.Context, check Check) (int64, federate.Decision, error) {
	return a.sendDebit(ctx, &tranchev1.DebitRequest{Policy: check.Policy, Key: check.Key, Cost: &check.Cost}, ErrUnknownPolicy)
}

func (a *agent) debitReservation(ctx context.Context, reservation string, cost int64) (int64, federate.Decision, error) {
	return a.sendDebit(ctx, &tranchev1.DebitRequest{Reservation: reservation, Cost: &cost}, federate.ErrUnknownReservation)
}

func (a *agent) sendDebit(ctx context.Context, request *tranchev1.DebitRequest, notFound error) (int64, federate.Decision, error) {
	response, err := call(ctx, a, a.rpc.Debit, request, notFound)
	if err != nil {
		return 0, federate.Decision{}, err
	}
	return response.Granted, decodeDecision(response.Decision), nil
}

func encodeCheck(check Check) *tranchev1.CheckRequest {
	return &tranchev1.CheckRequest{Policy: check.Policy, Key: check.Key, Cost: &check.Cost}
}

func encodeChecks(checks []Check) []*tranchev1.CheckRequest {
	encoded := make([]*tranchev1.CheckRequest, len(checks))
	for i, check := range checks {
		encoded[i] = encodeCheck(check)
	}
	return encoded
}

func decodeDecisions(encoded []*tranchev1.Decision, checks int) ([]federate.Decision, error) {
	if len(encoded) != checks {
		return nil, fmt.Errorf("the agent answered %d checks with %d decisions", checks, len(encoded))
	}
	decisions := make([]federate.Decision, checks)
	for i, decision := range encoded {
		decisions[i] = decodeDecision(decision)
	}
	return decisions, nil
}

var reasons = map[tranchev1.Reason]federate.Reason{
	tranchev1.Reason_REASON_OK:             federate.ReasonOK,
	tranchev1.Reason_REASON_OVER_LIMIT:     federate.ReasonOverLimit,
	tranchev1.Reason_REASON_OVER_SHARE:     federate.ReasonOverShare,
	tranchev1.Reason_REASON_COST_TOO_LARGE: federate.ReasonCostTooLarge,
	tranchev1.Reason_REASON_TOO_MANY_KEYS:  federate.ReasonTooManyKeys,
	tranchev1.Reason_REASON_UNAVAILABLE:    federate.ReasonUnavailable,
	tranchev1.Reason_REASON_FENCED:         federate.ReasonFenced,
	tranchev1.Reason_REASON_DEGRADED:       federate.ReasonDegraded,
	tranchev1.Reason_REASON_SHADOW:         federate.ReasonShadow,
	tranchev1.Reason_REASON_BLOCKED:        federate.ReasonBlocked,
}

// decodeDecision reads a reason from a later release as a plain allow or denial.
func decodeDecision(d *tranchev1.Decision) federate.Decision {
	reason, known := reasons[d.GetReason()]
	if !known && !d.GetAllowed() {
		reason = federate.ReasonOverLimit
	}
	return federate.Decision{
		Allowed: d.GetAllowed(), Reason: reason, Concurrent: d.GetConcurrent(), Limit: d.GetLimit(), Remaining: d.GetRemaining(),
		ResetAtMs: d.GetResetAtMs(), RetryAfter: time.Duration(d.GetRetryAfterMs()) * time.Millisecond,
	}
}
