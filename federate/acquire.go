package federate

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/check"
)

// A permit that could last less than this part of its TTL is not issued.
const leastPartOfTTL = 10

// Permit lets work run under one or more [Concurrency] policies until it expires or is
// released. Nothing renews it by itself; package client does that.
type Permit struct {
	// ID is known only to the group that issued it, unless it came with a reservation that an escrow keeps.
	ID string
	// ExpiresAtMs is a time until which it surely lasts, in Unix milliseconds on the
	// coordinator's clock.
	ExpiresAtMs int64
	// ExpiresIn is how long it surely lasts, counted from when the call began.
	ExpiresIn time.Duration
	// Reason is [ReasonOK] if it was given the shortest TTL of its policies. [ReasonUnavailable]
	// or [ReasonBlocked] says why it got less. With [ReasonShadow] or [ReasonDegraded] it got
	// the TTL, but a limit does not count it.
	Reason Reason
}

// Admission answers [Acquire].
type Admission struct {
	Allowed bool
	// Decisions are those of [CheckAll].
	Decisions []Decision
	// Permit has an ID if the call was allowed, and had a cost under a [Concurrency] policy.
	// The group of the first such policy renews and releases it.
	Permit Permit
}

// Acquire is [CheckAll] that also takes [Concurrency] policies. It holds the cost under
// each of those, in one permit, and spends the other costs. After an error, such as the
// end of ctx, nothing is held or spent.
func Acquire(ctx context.Context, checks []Check) (Admission, error) {
	checks, err := readChecks(checks)
	if err != nil {
		return Admission{}, err
	}
	defer beginTransaction(checks).end()
	charges := newCharges(checks)
	allowed, permit, err := acquireAll(ctx, charges, nil)
	if err != nil {
		return Admission{}, err
	}
	decisions := decisionsOf(charges)
	for i := range decisions {
		decisions[i].Concurrent = charges[i].state.Algorithm == Concurrency
	}
	return Admission{Allowed: allowed, Decisions: decisions, Permit: permit}, nil
}

// Acquire is the function [Acquire] for one key.
func (l *Limiter) Acquire(ctx context.Context, key string, cost int64) (Permit, Decision, error) {
	admission, err := Acquire(ctx, []Check{{l, key, cost}})
	if err != nil {
		return Permit{}, Decision{}, err
	}
	return admission.Permit, admission.Decisions[0], nil
}

// Renew makes a permit last its TTL from now. It waits only for one that an escrow keeps. In an outage the permit gets
// what is left of this process's lease, and if its key is blocked it gets nothing more. It
// is never shortened. Once it has expired or been released the error is [ErrUnknownPermit].
func (g *Group) Renew(id string) (Permit, error) {
	if g.closed.Load() {
		return Permit{}, ErrClosed
	}
	if kind, shared := booking.ParseID(id); kind == booking.OfPermit {
		return g.withSharedPermit(shared, g.renewShared)
	}
	return g.withPermit(id, (*permit).renew)
}

// Release frees a permit. It does nothing to one that has expired or been released, and
// fails only with [ErrUnknownPermit], for an id that this group did not issue, or
// [ErrUnavailable], for one that an escrow keeps.
func (g *Group) Release(id string) error {
	if kind, shared := booking.ParseID(id); kind == booking.OfPermit {
		return g.releaseShared(shared)
	}
	p, err := g.permits.find(id)
	if p != nil {
		p.release()
	}
	return err
}

// Renew is [Group.Renew] on the limiter's group.
func (l *Limiter) Renew(id string) (Permit, error) { return l.group.Renew(id) }

// Release is [Group.Release] on the limiter's group.
func (l *Limiter) Release(id string) error { return l.group.Release(id) }

func (s *settings) needsPermit(cost int64) bool { return s.Algorithm == Concurrency && cost > 0 }

// refusePermit is for the calls that have no way to give a permit back.
func (s *settings) refusePermit(cost int64) error {
	if s.needsPermit(cost) {
		return fmt.Errorf("%w: policy %q: %w; other calls may only look, with a cost of 0", ErrInvalid, s.Name, ErrNeedsPermit)
	}
	return nil
}

// acquireAll takes and decides charges that stand or fall together. A permit goes in
// home's book, or if that is nil in the book of its first policy.
func acquireAll(ctx context.Context, charges []charge, home *Group) (allowed bool, issued Permit, err error) {
	p := planPermit(charges, home)
	if p == nil {
		if err := takeCharges(ctx, charges, false); err != nil {
			return false, Permit{}, err
		}
		return decideAll(ctx, charges), Permit{}, nil
	}
	if err := p.home.permits.claimRoom(p); err != nil {
		return false, Permit{}, err
	}
	// Even an observer's panic must not leave credit held by no permit.
	defer func() {
		if issued.ID == "" {
			withdrawAll(ctx, charges)
			p.home.permits.remove(p)
		}
	}()
	// Credit in hand is taken whatever ctx says, but a caller that has gone would not release it.
	if err := cmp.Or(takeCharges(ctx, charges, false), ctx.Err()); err != nil {
		return false, Permit{}, err
	}
	for i := range charges {
		charges[i].requireCover(ctx)
	}
	if !decideAll(ctx, charges) {
		return false, Permit{}, nil
	}
	return true, p.issue(charges), nil
}

// planPermit returns nil if no charge needs one.
func planPermit(charges []charge, home *Group) (p *permit) {
	for i := range charges {
		if c := &charges[i]; c.state.needsPermit(c.Cost) {
			if p == nil {
				p = &permit{home: cmp.Or(home, c.Limiter.group), policy: c.Limiter.name}
			}
			p.places++
		}
	}
	return p
}

// requireCover treats credit whose lease is about to end as no credit in an outage.
func (c *charge) requireCover(ctx context.Context) {
	if !c.state.needsPermit(c.taken.Receipt.Taken) {
		return
	}
	if coveredUntil(&c.taken).Sub(c.Limiter.group.uplink.Now()) < c.state.TTL/leastPartOfTTL {
		c.withdraw(ctx)
		c.taken.Reason = check.Unavailable
	}
}
