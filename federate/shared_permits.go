package federate

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/regional"
)

var errNoClock = fmt.Errorf("%w: this process has yet to hear the coordinator's time", ErrUnavailable)

// describeIn copies a permit to a booking, unless only this process can renew some of it.
func (p *permit) describeIn(shared *booking.Permit) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	up := p.home.uplink
	shared.EndsMs, shared.Reason = up.LatestMs()+(p.expiresAt.Sub(up.Now())+time.Millisecond-1).Milliseconds(), uint8(p.reason)
	for i := range p.holds {
		h := &p.holds[i]
		copied := booking.Hold{Policy: h.limiter.name, Key: h.taken.Key, Reason: uint8(h.admittedAs)}
		if h.taken.Receipt.Taken > 0 {
			part, own := h.taken.Payer.(*ownPart)
			if !own {
				return false
			}
			copied = part.describe()
			shared.EndsMs = min(shared.EndsMs, copied.CoveredUntilMs)
		}
		shared.Holds = append(shared.Holds, copied)
	}
	return !p.over && up.Link().Clock.Known()
}

// handOver ends a permit here and frees nothing, as it is now the escrow's. It is still counted as open.
func (p *permit) handOver() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range p.holds {
		if h := &p.holds[i]; h.taken.Receipt.Taken > 0 {
			h.taken.Payer.(*ownPart).stop()
			h.taken.Receipt.Taken = 0
		}
	}
	p.end()
	p.countOpen(1)
}

func (s *stored) describePermit() Permit {
	left := time.Duration(max(s.Permit.EndsMs-s.group.uplink.LatestMs(), 0)) * time.Millisecond
	return Permit{
		ID: booking.FormatID(booking.OfPermit, s.id), ExpiresAtMs: s.Permit.EndsMs, ExpiresIn: clock.Shrink(left), Reason: Reason(s.Permit.Reason),
	}
}

// withSharedPermit is [Group.withPermit] for one in the escrow, which change may be nil to only read.
func (g *Group) withSharedPermit(id regional.RecordID, change func(*booking.Booking) bool) (Permit, error) {
	s, err := g.readStored(context.Background(), id)
	if err == nil && change != nil {
		_, err = s.update(context.Background(), change)
	}
	switch {
	case errors.Is(err, ErrUnknownReservation):
		return Permit{}, fmt.Errorf("%w: it came with an %w", ErrUnknownPermit, err)
	case err != nil:
		return Permit{}, err
	case !g.uplink.Link().Clock.Known():
		return Permit{}, errNoClock
	}
	if permit := s.describePermit(); permit.ExpiresIn > 0 {
		return permit, nil
	}
	return Permit{}, errPermitOver
}

func (g *Group) releaseShared(id regional.RecordID) error {
	ctx := context.Background()
	s, err := g.readStored(ctx, id)
	if err == nil {
		_, err = s.update(ctx, func(next *booking.Booking) bool {
			next.Permit.EndsMs = 0
			return s.Permit.EndsMs > 0
		})
	}
	switch {
	case errors.Is(err, errExpired):
		return nil
	case errors.Is(err, ErrUnknownReservation):
		return fmt.Errorf("%w: it came with an %w", ErrUnknownPermit, err)
	case err == nil:
		s.deliver(ctx)
	}
	return err
}

// renewShared makes a booking's permit last its TTL from now, or as long as it may. It reports
// whether the permit is still alive. No permit outlasts its reservation.
func (g *Group) renewShared(b *booking.Booking) (alive bool) {
	p := &b.Permit
	if !g.uplink.Link().Clock.Known() || p.EndsMs <= g.uplink.LatestMs() {
		return false
	}
	endsMs, reason := b.OpenedMs+reservationLifetime.Milliseconds(), ReasonOK
	for i := range p.Holds {
		untilMs, why := g.renewHold(&p.Holds[i])
		if endsMs = min(endsMs, untilMs); permitRanks[why] > permitRanks[reason] {
			reason = why
		}
	}
	// It may have expired during a trip.
	if alive = g.uplink.LatestMs() < p.EndsMs; alive {
		p.EndsMs, p.Reason = max(p.EndsMs, endsMs), uint8(reason)
	}
	return alive
}

// renewHold is [hold.mayLast] for a hold in the escrow. It goes to the ledger only if the lease would not cover a TTL.
func (g *Group) renewHold(h *booking.Hold) (untilMs int64, why Reason) {
	up := g.uplink
	r, state := g.holdRequest(h)
	switch {
	case state == nil:
		return 0, ReasonUnavailable
	case state.engine.TermsOf(h.Key).Blocked:
		return 0, ReasonBlocked
	}
	untilMs = up.LatestMs() + state.TTL.Milliseconds()
	if h.Amount > 0 && h.CoveredUntilMs < untilMs {
		r.Hold = h.Amount
		sent := up.Now()
		if reply := up.StepStock(r); reply != nil && reply.Outcome == coordinator.Served {
			if reply.Kept+reply.Granted >= h.Amount {
				h.CoveredUntilMs = up.Link().Clock.Span(sent.Add(part.UsableFor(reply.LeaseMs))).EarliestMs
			} else if Reason(h.Reason) != ReasonOK {
				// It was let run past its lease, and the limit no longer counts it.
				h.Amount = 0
			}
		}
	}
	switch {
	case h.Amount == 0:
	case h.CoveredUntilMs >= untilMs:
		h.Reason = uint8(ReasonOK)
	case state.OnOutage == FailOpen && up.Link().Down:
		h.Reason = uint8(ReasonDegraded)
	case state.Shadow:
		h.Reason = uint8(ReasonShadow)
	default:
		return h.CoveredUntilMs, ReasonUnavailable
	}
	return untilMs, min(Reason(h.Reason), reasonCount-1)
}

// holdRequest names a hold's last step. The state is nil if its policy is no concurrency limit now.
func (g *Group) holdRequest(h *booking.Hold) (coordinator.StockRequest, *limiterState) {
	r, state := g.stockRequest(h.Policy, h.Key)
	if r.Holder, r.Step = h.Holder, h.Step; r.Stock.Algorithm != coordinator.Concurrency {
		return r, nil
	}
	return r, state
}

// releaseHolds reports whether no ledger still counts any of them, or need be told.
func (g *Group) releaseHolds(holds []booking.Hold) (released bool) {
	released = true
	for i := range holds {
		if r, state := g.holdRequest(&holds[i]); state != nil && r.Holder != 0 {
			r.Step++
			reply := g.uplink.StepStock(r)
			released = released && reply != nil && reply.Outcome != coordinator.Unavailable
		}
	}
	return released
}
