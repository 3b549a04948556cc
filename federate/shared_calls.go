package federate

import (
	"context"
	"math/rand/v2"

	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/regional"
)

// sharedRecord is the record of a reservation in the escrow, for the length of one call.
type sharedRecord struct {
	*stored
	of *reservation
	// duty is set once the call has tried to settle.
	duty *duty
}

// recordOf makes a reservation of a booking. Its budgets have no receipts.
func (g *Group) recordOf(s *stored) *sharedRecord {
	r := &reservation{
		cost: s.Cost, budgets: make([]budget, len(s.Budgets)),
		decision: Decision{Allowed: true, Reason: Reason(s.Reason), Limit: s.Limit, Remaining: s.Remaining, ResetAtMs: s.ResetAtMs},
	}
	for i, b := range s.Budgets {
		l := g.limiterOrClosed(b.Policy)
		r.budgets[i].charge = charge{Check: Check{l, b.Key, s.Cost}, state: l.state.Load()}
	}
	record := &sharedRecord{stored: s, of: r}
	r.limiter, r.record = r.budgets[0].Limiter, record
	return record
}

// limiterOrClosed takes a policy that this process lacks for one that was removed.
func (g *Group) limiterOrClosed(name string) *Limiter {
	l := g.Limiter(name)
	if l == nil {
		l = &Limiter{group: g, name: name}
		l.closed.Store(true)
		l.state.Store(&limiterState{settings: &settings{}})
	}
	return l
}

func (g *Group) debitShared(ctx context.Context, id regional.RecordID, cost int64) (granted int64, decision Decision, err error) {
	if err := validateCost(cost); err != nil {
		return 0, Decision{}, err
	}
	in, err := g.orStandIn(ctx, id, func(record *sharedRecord) (err error) {
		granted, decision, err = record.of.debit(ctx, cost)
		return err
	})
	if in != nil {
		return in.of.debit(ctx, cost)
	}
	return granted, decision, err
}

func (g *Group) settleShared(ctx context.Context, id regional.RecordID, cost int64) (settlement Settlement, err error) {
	if err := validateCost(cost); err != nil {
		return Settlement{}, err
	}
	if in := g.duties.standInFor(id); in != nil && g.uplink.Stopped() && cost <= in.held {
		// As with one of its own, a closed group takes the call and refunds nothing.
		return Settlement{}, nil
	}
	// Each trip has a time-out, and a caller that has gone would not settle again.
	ctx = context.WithoutCancel(ctx)
	g.transactions.Add(1)
	defer g.transactions.Add(-1)
	// Close may already be past its wait for transactions.
	defer g.uplink.DelayStop()()
	in, err := g.orStandIn(ctx, id, func(record *sharedRecord) (err error) {
		settlement, err = g.settleRecord(ctx, record, cost)
		return err
	})
	if in != nil {
		return in.settleAt(ctx, cost)
	}
	return settlement, err
}

func (g *Group) settleRecord(ctx context.Context, record *sharedRecord, cost int64) (Settlement, error) {
	settlement, err := record.of.settle(ctx, cost)
	if err != nil {
		if record.duty != nil {
			g.duties.add(record.duty.detached())
		}
		return Settlement{}, err
	}
	// A repeat finishes what the first call could not, as that one's process may be dead.
	d := record.duty
	if d == nil {
		d = newDuty(record.stored)
	}
	g.duties.tellIssuer(ctx, record.stored)
	if !d.tend(ctx) {
		g.duties.add(d.detached())
	}
	return settlement, nil
}

// read needs no trip, as every write brings the latest revision back.
func (s *sharedRecord) read() (progress, error) {
	if s.expired() {
		return progress{}, errExpired
	}
	return progress{debited: s.Used, settled: s.Settled(), settlement: Settlement{s.Refunded, s.Charged, s.Shortfall}}, nil
}

func (s *sharedRecord) advance(ctx context.Context, debited int64) (made bool, err error) {
	next := s.Clone()
	next.Used = debited
	s.group.renewShared(&next)
	return s.write(ctx, &next)
}

func (s *sharedRecord) settle(ctx context.Context, total int64, conclude func(made bool)) (made bool, err error) {
	next, nowMs := s.Clone(), s.group.uplink.EarliestMs()
	next.Used, next.SettledBy, next.Permit.EndsMs = total, rand.Uint64()|1, 0
	for i := range next.Credits {
		if c := &next.Credits[i]; c.Budget > 0 && c.Window.EndMs > nowMs {
			s.of.budgets[c.Budget-1].settlement.Refunded = next.Refund(c)
		}
	}
	sum := s.of.settlement()
	next.Refunded, next.Charged, next.Shortfall = sum.Refunded, sum.Charged, sum.Shortfall
	s.duty = nil
	if _, err = s.write(ctx, &next); err == nil {
		made = s.SettledBy == next.SettledBy
		conclude(made)
		conclude = nil
	}
	if made || err != nil {
		s.duty = newDuty(s.stored)
		s.duty.attempt = &attempt{by: next.SettledBy, of: s.of, conclude: conclude}
	}
	return made, err
}

func isReservation(kind booking.Kind) bool {
	return kind == booking.Plain || kind == booking.WithPermit
}
