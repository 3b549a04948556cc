package federate

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/regional"
)

// standIn is the record of a shared reservation at its issuer, for when the escrow is out of
// reach or has lost it. Others may be drawing on what the reservation holds, so the stand-in
// neither grants nor refunds any of that. It charges the budgets, and tells the escrow later.
type standIn struct {
	// of has a cost of 0 and no receipts. Its lock guards the fields that are not atomic.
	of   *reservation
	held int64
	// cutOff says that the last read of the booking failed.
	cutOff atomic.Bool
	// drawn is the most that the escrow is known to have counted, and ended that it has a settlement.
	drawn atomic.Int64
	ended atomic.Bool

	// apart is all that was charged here, and covered is the cost that was paid for at the last read.
	apart, covered int64
	// cost is what Settle was told, once settled.
	cost    int64
	settled bool
}

func newStandIn(r *reservation) *standIn {
	in := &standIn{held: r.cost}
	in.of = &reservation{limiter: r.limiter, decision: r.decision, openedAt: r.openedAt, budgets: make([]budget, len(r.budgets)), record: in}
	for i := range r.budgets {
		in.of.budgets[i].charge = charge{Check: r.budgets[i].Check, state: r.budgets[i].state}
	}
	return in
}

// see takes note of a booking, whose cost and use have both grown by what was charged here.
func (in *standIn) see(b *booking.Booking) {
	if b.Settled() {
		in.ended.Store(true)
	} else if drawn := b.Used - (b.Cost - in.held); drawn > in.drawn.Load() {
		in.drawn.Store(drawn) // A race can only leave it too low, which charges more.
	}
}

func (in *standIn) expired() bool {
	return in.of.limiter.group.uplink.Now().Sub(in.of.openedAt) >= reservationLifetime
}

func (in *standIn) read() (progress, error) {
	settled := in.settled || in.ended.Load()
	if !settled && in.expired() {
		return progress{}, errExpired
	}
	in.covered = min(max(in.held, in.drawn.Load())+in.apart, maxDebited)
	sum := in.of.settlement()
	return progress{debited: in.covered, settled: settled, settlement: Settlement{Charged: sum.Charged, Shortfall: sum.Shortfall}}, nil
}

func (in *standIn) advance(_ context.Context, debited int64) (bool, error) {
	in.apart += debited - in.covered
	return true, nil
}

func (in *standIn) settle(_ context.Context, total int64, conclude func(bool)) (bool, error) {
	in.apart, in.settled = in.apart+total-in.covered, true
	conclude(true)
	return true, nil
}

// settleAt charges a cost above the reservation now, and leaves any refund to flush.
func (in *standIn) settleAt(ctx context.Context, cost int64) (Settlement, error) {
	in.of.mu.Lock()
	defer in.of.mu.Unlock()
	if !in.settled {
		in.cost = cost
	}
	return in.of.settleLocked(ctx, cost)
}

func (in *standIn) over() bool {
	in.of.mu.Lock()
	defer in.of.mu.Unlock()
	return in.settled || in.expired()
}

// flush writes to an open booking what was done here. The booking's cost shows how much it has
// been told, so a repeat adds nothing, and the settlement competes with others' as any does.
func (in *standIn) flush(ctx context.Context, s *stored) error {
	in.of.mu.Lock()
	defer in.of.mu.Unlock()
	in.cutOff.Store(false)
	_, err := s.update(ctx, func(next *booking.Booking) bool {
		untold := in.held + in.apart - next.Cost
		next.Cost, next.Used = next.Cost+untold, min(next.Used+untold, maxDebited)
		return untold > 0 && !next.Settled()
	})
	for err == nil && in.settled && !s.Settled() {
		record := &sharedRecord{stored: s, of: in.of}
		_, err = record.settle(ctx, max(in.cost, s.Used), func(bool) {})
		if record.duty != nil {
			s.group.duties.add(record.duty.detached())
		}
	}
	in.see(&s.Booking)
	return err
}

// orStandIn makes a call on the escrow's record. It returns the stand-in if that must answer instead.
func (g *Group) orStandIn(ctx context.Context, id regional.RecordID, call func(*sharedRecord) error) (*standIn, error) {
	in := g.duties.standInFor(id)
	if in != nil && in.cutOff.Load() && !g.uplink.EscrowAnswers() && !g.uplink.Stopped() {
		return in, nil
	}
	s, err := g.readStored(ctx, id)
	if err == nil && in != nil {
		err = in.flush(ctx, s)
	}
	if err == nil {
		if err = call(g.recordOf(s)); in != nil {
			in.see(&s.Booking)
		}
		if in == nil || !errors.Is(err, ErrUnavailable) {
			return nil, err
		}
		// A lost reply is no outage, and the caller's repeat will find out what became of the write.
		if _, again := g.readStored(ctx, id); again == nil {
			return nil, err
		}
	}
	if in != nil && (errors.Is(err, ErrUnavailable) || errors.Is(err, errOtherEra)) {
		in.cutOff.Store(true)
		return in, nil
	}
	return nil, err
}
