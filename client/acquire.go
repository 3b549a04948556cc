package client

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tranche/tranche/federate"
)

// reservationLifetime is how long a reservation can be settled. One that is forgotten must
// not keep its permit for ever.
const reservationLifetime = 10 * time.Minute

var errNotSettled = fmt.Errorf("its reservation was not settled within %v", reservationLifetime)

// Acquire holds a permit under each concurrency policy and charges the other checks, all or
// nothing. It takes 1 to 1,000. The permit is nil unless the call is allowed, and must be
// released. ctx bounds only this call.
func (c *Client) Acquire(ctx context.Context, checks []Check) (*Permit, []federate.Decision, error) {
	if err := c.validate(checks...); err != nil {
		return nil, nil, err
	}
	if len(checks) == 0 {
		return nil, nil, invalid("Acquire needs at least one check")
	}
	sent := time.Now()
	admission, err := c.decider.acquire(ctx, checks)
	if errors.Is(err, ErrUnavailable) {
		return nil, allUnavailable(checks), nil
	}
	if err != nil || !admission.Allowed {
		return nil, admission.Decisions, err
	}
	if permit := keepIfAlive(ctx, c.decider, admission.Permit, sent); permit != nil {
		return permit, admission.Decisions, nil
	}
	return nil, allUnavailable(checks), nil
}

// Acquire is [Client.Acquire] for one key.
func (l *Limiter) Acquire(ctx context.Context, key string, cost int64) (*Permit, federate.Decision, error) {
	permit, decisions, err := l.client.Acquire(ctx, []Check{{l.policy, key, cost}})
	if err != nil {
		return nil, federate.Decision{}, err
	}
	return permit, decisions[0], nil
}

// WaitAcquire blocks until it has a permit; see the function [WaitAcquire].
func (l *Limiter) WaitAcquire(ctx context.Context, key string, cost int64) (*Permit, federate.Decision, error) {
	return WaitAcquire(ctx, l, key, cost)
}

// acquirer is [*Limiter] and libraryAcquirer is [*federate.Limiter], or a type that wraps one.
type (
	acquirer interface {
		Acquire(ctx context.Context, key string, cost int64) (*Permit, federate.Decision, error)
	}
	libraryAcquirer interface {
		Acquire(ctx context.Context, key string, cost int64) (federate.Permit, federate.Decision, error)
		Renew(id string) (federate.Permit, error)
		Release(id string) error
	}
)

var (
	_ acquirer        = (*Limiter)(nil)
	_ libraryAcquirer = (*federate.Limiter)(nil)
)

// Acquire is [Limiter.Acquire] for any Checker, so that a [federate.Limiter]'s permits renew
// themselves too. A Checker with the Acquire method of neither is only checked.
func Acquire(ctx context.Context, limiter Checker, key string, cost int64) (*Permit, federate.Decision, error) {
	switch limiter := limiter.(type) {
	case acquirer:
		return limiter.Acquire(ctx, key, cost)
	case libraryAcquirer:
		sent := time.Now()
		issued, decision, err := limiter.Acquire(ctx, key, cost)
		if err != nil || !decision.Allowed {
			return nil, decision, err
		}
		if permit := keepIfAlive(ctx, library{limiter}, issued, sent); permit != nil {
			return permit, decision, nil
		}
		return nil, unavailable(), nil
	}
	decision, err := limiter.Check(ctx, key, cost)
	if err != nil || !decision.Allowed {
		return nil, decision, err
	}
	return &Permit{}, decision, nil
}

// library makes an issuer of a [federate.Limiter].
type library struct{ limiter libraryAcquirer }

func (l library) renew(_ context.Context, id string) (federate.Permit, error) {
	return l.limiter.Renew(id)
}

func (l library) release(_ context.Context, id string) error { return l.limiter.Release(id) }

// keepIfAlive returns nil if the answer took so long that the permit may have expired.
func keepIfAlive(ctx context.Context, from issuer, issued federate.Permit, sent time.Time) *Permit {
	permit := newPermit(ctx, from, issued, sent)
	if permit.Err() != nil {
		go permit.Release()
		return nil
	}
	permit.keep()
	return permit
}

// keepReserved renews a reservation's permit until it is settled.
func (c *Client) keepReserved(ctx context.Context, reservation federate.Reservation, sent time.Time) *Permit {
	permit := newPermit(ctx, c.decider, reservation.Permit, sent)
	c.reserved.Store(reservation.ID, permit)
	tooOld := time.AfterFunc(reservationLifetime, func() { permit.end(lost(errNotSettled)) })
	permit.onEnd(func(error) {
		tooOld.Stop()
		c.reserved.Delete(reservation.ID)
	})
	permit.keep()
	return permit
}

// ReservationPermit returns the permit that came with a reservation. For one from another
// client, it waits for a first renewal. The permit
// renews itself until Settle releases it, or the reservation expires after 10 minutes. If
// the reservation needed none, the result holds nothing and is never lost.
func (l *Limiter) ReservationPermit(reservation federate.Reservation) *Permit {
	if permit, open := l.client.reserved.Load(reservation.ID); open {
		return permit
	}
	permit := &Permit{id: reservation.Permit.ID, issuer: l.client.decider, values: context.Background()}
	if permit.id == "" {
		return permit
	}
	sent := time.Now()
	renewed, err := l.client.decider.renew(permit.values, permit.id)
	if err != nil {
		permit.cause = lost(err)
		return permit
	}
	reservation.Permit = renewed
	return l.client.keepReserved(permit.values, reservation, sent)
}
