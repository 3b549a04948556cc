package agent

import (
	"context"
	"errors"

	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

func (s limiterService) Reserve(ctx context.Context, request *tranchev1.ReserveRequest) (*tranchev1.ReserveResponse, error) {
	limiter, err := s.limiter(request.Policy)
	if err != nil {
		return nil, err
	}
	with, err := s.decodeChecks(request.Checks)
	if err != nil {
		return nil, err
	}
	also := make([]federate.Budget, len(request.Also))
	for i, budget := range request.Also {
		if also[i].Limiter, err = s.limiter(budget.Policy); err != nil {
			return nil, err
		}
		also[i].Key = budget.Key
	}
	reservation, err := limiter.Reserve(ctx, federate.Estimate{
		Key: request.Key, Cost: request.Cost, PredictedCost: request.PredictedCost, Also: also, With: with,
	})
	if err != nil {
		return nil, refusal(err)
	}
	return &tranchev1.ReserveResponse{
		Decision: encodeDecision(new(tranchev1.Decision), &reservation.Decision), Reservation: reservation.ID, Cost: reservation.Cost,
		Permit: reservation.Permit.ID, ExpiresAtMs: reservation.Permit.ExpiresAtMs, ExpiresInMs: reservation.Permit.ExpiresIn.Milliseconds(),
		AlsoApplied: len(also) > 0,
	}, nil
}

func (s limiterService) Settle(ctx context.Context, request *tranchev1.SettleRequest) (*tranchev1.SettleResponse, error) {
	switch {
	case request.Reservation == "":
		return nil, invalid("the reservation is missing")
	case request.Cost == nil:
		return nil, invalid("the cost is missing; a cost of 0 refunds the whole reservation")
	}
	settlement, err := s.group.Settle(ctx, request.Reservation, *request.Cost)
	if err != nil {
		return nil, refusal(err)
	}
	return &tranchev1.SettleResponse{Refunded: settlement.Refunded, Charged: settlement.Charged, Shortfall: settlement.Shortfall}, nil
}

func (s limiterService) Debit(ctx context.Context, request *tranchev1.DebitRequest) (*tranchev1.DebitResponse, error) {
	debit, from := s.group.DebitReservation, request.Reservation
	if request.Reservation == "" {
		limiter, err := s.limiter(request.Policy)
		if err != nil {
			return nil, err
		}
		debit, from = limiter.Debit, request.Key
	} else if request.Policy != "" || request.Key != "" {
		return nil, invalid("give a reservation, or a policy and a key, not both")
	}
	granted, decision, err := debit(ctx, from, costOrOne(request.Cost))
	if err != nil {
		return nil, refusal(err)
	}
	response := &tranchev1.DebitResponse{Granted: granted, Decision: encodeDecision(new(tranchev1.Decision), &decision)}
	if request.Reservation != "" {
		permit, err := s.group.ReservationPermit(request.Reservation)
		response.ExpiresAtMs, response.ExpiresInMs = permit.ExpiresAtMs, permit.ExpiresIn.Milliseconds()
		response.PermitLost = errors.Is(err, federate.ErrUnknownPermit)
	}
	return response, nil
}
