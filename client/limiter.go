package client

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tranche/tranche/federate"
)

// Checker decides for the keys of one policy. Both [*Limiter] and
// [*federate.Limiter] are Checkers, so either goes behind the middleware.
type Checker interface {
	// Name is the policy's name.
	Name() string
	// Check spends cost from the key's budget if it fits.
	Check(ctx context.Context, key string, cost int64) (federate.Decision, error)
}

var _, _ Checker = (*Limiter)(nil), (*federate.Limiter)(nil)

// Limiter is one policy of a [Client]. It is safe for concurrent use.
type Limiter struct {
	client *Client
	policy string
}

// Policy returns the named policy's limiter. The name is looked up at each call,
// which returns [ErrUnknownPolicy] while the deployment has no such policy.
func (c *Client) Policy(name string) *Limiter { return &Limiter{client: c, policy: name} }

// Name is the policy's name.
func (l *Limiter) Name() string { return l.policy }

// Client is the client that the limiter belongs to.
func (l *Limiter) Client() *Client { return l.client }

// Check spends cost from the key's budget if it fits. A cost of 0 only looks.
func (l *Limiter) Check(ctx context.Context, key string, cost int64) (federate.Decision, error) {
	check := Check{l.policy, key, cost}
	if err := l.client.validate(check); err != nil {
		return federate.Decision{}, err
	}
	return orUnavailable(l.client.decider.check(ctx, check))
}

// Wait blocks until the cost is allowed; see the function [Wait].
func (l *Limiter) Wait(ctx context.Context, key string, cost int64) (federate.Decision, error) {
	return Wait(ctx, l, key, cost)
}

// Debit takes as much of cost as the key has left. The decision is allowed if
// that was all of it.
func (l *Limiter) Debit(ctx context.Context, key string, cost int64) (granted int64, decision federate.Decision, err error) {
	check := Check{l.policy, key, cost}
	if err := l.client.validate(check); err != nil {
		return 0, federate.Decision{}, err
	}
	granted, decision, err = l.client.decider.debit(ctx, check)
	decision, err = orUnavailable(decision, err)
	return granted, decision, err
}

// Estimate describes work whose cost is not known yet.
type Estimate struct {
	Key string
	// Cost is what to hold. Zero means the estimate learned from settled costs.
	Cost int64
	// PredictedCost is the caller's own guess, or 0. The learned estimate follows
	// such guesses as far as they have proved right.
	PredictedCost int64
	// Also lists up to 32 more budgets that hold the same cost, all or nothing. A debit grants what
	// the tightest can pay, and Settle adjusts them all. With an agent of release 1, Reserve
	// fails with [errors.ErrUnsupported].
	Also []Budget
	// With is charged along with the reservation, all or nothing. A concurrency
	// policy holds a permit until Settle; see [Limiter.ReservationPermit].
	With []Check
}

// Budget is one key of one policy, which is not a concurrency limit.
type Budget struct{ Policy, Key string }

// Reserve holds credit until [Limiter.Settle]. One that is never settled stays spent.
func (l *Limiter) Reserve(ctx context.Context, estimate Estimate) (federate.Reservation, error) {
	err := cmp.Or(
		l.client.validate(Check{l.policy, estimate.Key, estimate.Cost}),
		l.client.validate(estimate.With...),
		l.client.validate(checksOf(estimate.Also)...),
		validCost(estimate.PredictedCost),
	)
	if err != nil {
		return federate.Reservation{}, err
	}
	sent := time.Now()
	reservation, err := l.client.decider.reserve(ctx, l.policy, estimate)
	if reservation.Permit.ID != "" {
		l.client.keepReserved(ctx, reservation, sent)
	}
	reservation.Decision, err = orUnavailable(reservation.Decision, err)
	return reservation, err
}

func checksOf(budgets []Budget) []Check {
	checks := make([]Check, len(budgets))
	for i, budget := range budgets {
		checks[i] = Check{Policy: budget.Policy, Key: budget.Key}
	}
	return checks
}

// DebitReservation is [Limiter.Debit] that draws on a reservation first, and then
// on its budgets.
func (l *Limiter) DebitReservation(ctx context.Context, id string, cost int64) (granted int64, decision federate.Decision, err error) {
	if err := l.validateReservation(id, cost); err != nil {
		return 0, federate.Decision{}, err
	}
	granted, decision, err = l.client.decider.debitReservation(ctx, id, cost)
	decision, err = orUnavailable(decision, err)
	return granted, decision, err
}

// Settle closes a reservation at its true total cost, debits included. Only the
// first Settle counts, so one that fails with [ErrUnavailable] may be repeated. Any
// client on the same escrow can settle it. Other ids are refused with [federate.ErrUnknownReservation].
func (l *Limiter) Settle(ctx context.Context, id string, cost int64) (federate.Settlement, error) {
	if err := l.validateReservation(id, cost); err != nil {
		return federate.Settlement{}, err
	}
	permit, held := l.client.reserved.LoadAndDelete(id)
	if held {
		permit.end(errReleased)
	}
	settlement, err := l.client.decider.settle(ctx, id, cost)
	if held && err != nil {
		go permit.Release()
	}
	return settlement, err
}

func (l *Limiter) validateReservation(id string, cost int64) error {
	return cmp.Or(l.client.validate(), validText("reservation id", id), validCost(cost))
}

// orUnavailable turns an outage from an error into a denial.
func orUnavailable(decision federate.Decision, err error) (federate.Decision, error) {
	if err != nil && errors.Is(err, ErrUnavailable) {
		return unavailable(), nil
	}
	return decision, err
}
