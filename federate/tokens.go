package federate

import (
	"cmp"
	"context"
	"slices"

	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/check"
)

// Debit meters output as it is produced. It takes as much of cost as the window
// has left, and the decision is allowed if that was all of it. A shadow or
// degraded debit is granted in full.
func (l *Limiter) Debit(ctx context.Context, key string, cost int64) (granted int64, decision Decision, err error) {
	state := l.state.Load()
	if key, err = state.readKey(key); err != nil {
		return 0, Decision{}, err
	}
	if limit, remaining, resetAtMs := state.meter.Admit(key, cost); limit > 0 {
		return cost, state.admitted(key, cost, limit, remaining, resetAtMs), nil
	}
	if state.caps != nil {
		if limit, remaining, resetAtMs := state.admitCapped(key, cost); limit > 0 {
			return cost, state.admitted(key, cost, limit, remaining, resetAtMs), nil
		}
	}
	c, err := l.take(ctx, key, check.Ask{Cost: cost, Partial: true})
	if err != nil {
		return 0, Decision{}, err
	}
	c.decide(ctx)
	c.record()
	if c.decision.Allowed {
		return cost, c.decision, nil
	}
	return c.taken.Receipt.Taken, c.decision, nil
}

// Refund makes up to cost available again, and returns how much. It is never more
// than this process has spent on the key, and has yet to get back. Under a bucket or a
// sliding window it leaves open reservations alone, as Settle refunds those.
func (l *Limiter) Refund(key string, cost int64) (int64, error) {
	if err := l.accepts(key, cost); err != nil {
		return 0, err
	}
	state := l.state.Load()
	key, err := state.readKey(key)
	if err := cmp.Or(err, state.refusePermit(cost)); err != nil {
		return 0, err
	}
	return l.refund(state, key, cost), nil
}

// Estimate describes a call whose cost is known only when it ends.
type Estimate struct {
	Key string
	// Cost is the amount to reserve. Zero reserves what the policy has learned
	// from earlier settlements in this process.
	Cost int64
	// PredictedCost is the caller's own guess, which a learned reservation follows
	// as far as such guesses have been good. Zero is no guess.
	PredictedCost int64
	// Also lists up to 32 more budgets that hold the same cost, all or nothing. Debits and the
	// settlement apply to each. One that is named twice pays once.
	Also []Budget
	// With is charged together with the reservation, all or nothing. A [Concurrency]
	// policy holds a permit, which each debit renews and Settle releases.
	With []Check
}

// Reservation answers [Limiter.Reserve].
type Reservation struct {
	// ID is empty if the call was denied. Every process on the same escrow knows it, if that is a
	// [regional.ReservationKeeper] and was in reach. Otherwise only the issuing process does.
	ID   string
	Cost int64
	// Decision is the reservation's own, or that of the first budget or check that denied it.
	Decision Decision
	// Permit has an ID if Estimate.With needed one.
	Permit Permit
}

// Reserve admits a call on an estimate, to be corrected by Settle. A reservation
// that is not settled within 10 minutes stays spent.
func (l *Limiter) Reserve(ctx context.Context, estimate Estimate) (Reservation, error) {
	if err := validateCost(estimate.PredictedCost); err != nil {
		return Reservation{}, err
	}
	checks, err := l.budgetsOf(&estimate)
	if err != nil {
		return Reservation{}, err
	}
	budgets, cost := len(checks), checks[0].Cost
	checks = append(checks, estimate.With...)
	if checks, err = readChecks(checks); err != nil {
		return Reservation{}, err
	}
	defer beginTransaction(checks).end()
	charges := newCharges(checks)
	for i := range budgets {
		charges[i].reserved = true
		if err := charges[i].state.refusePermit(cost); err != nil {
			return Reservation{}, err
		}
	}
	book := &l.group.reservations
	if err := book.claimRoom(l.name, l.group.uplink.Now()); err != nil {
		return Reservation{}, err
	}
	why, sharing := l.group.prepareToShare(charges, budgets)
	allowed, permit, err := acquireAll(ctx, charges, l.group)
	if err != nil {
		book.returnRoom(l.name)
		return Reservation{}, err
	}
	if !allowed {
		book.returnRoom(l.name)
		denied := max(slices.IndexFunc(charges, func(c charge) bool { return !c.decision.Allowed }), 0)
		return Reservation{Cost: cost, Decision: charges[denied].decision}, nil
	}
	r := newReservation(charges[:budgets], estimate.PredictedCost, permit.ID)
	answer := Reservation{Cost: cost, Decision: r.decision, Permit: permit}
	if sharing {
		why, sharing = l.group.share(ctx, r, &answer)
	}
	if !sharing {
		answer.ID = book.add(r, why)
	}
	return answer, nil
}

// largestCost is the most that could be admitted for a key at once.
func (s *settings) largestCost(key string) int64 {
	limit := s.engine.TermsOf(key).Limit
	if s.caps != nil {
		for _, most := range s.caps.Over(key) {
			limit = min(limit, most)
		}
	}
	if s.engine.Stock == nil {
		return limit
	}
	return s.engine.Stock.Size(limit)
}

// Settlement answers [Group.Settle]. Of several budgets it gives the largest refund, and the
// charge and shortfall of the one that could pay least.
type Settlement struct {
	// Refunded went back to the window that the reservation came from, if that is still open.
	Refunded int64
	// Charged was taken from the present window, for a cost above the reservation.
	Charged int64
	// Shortfall is the part of that cost that the window could not pay.
	Shortfall int64
}

// Settle ends a reservation with the call's true total cost. What was debited
// against it stays spent. Settling again changes nothing, and repeats the answer.
// Its permit is released, even if ctx has ended.
//
// If the coordinator is out of reach, cost above the reservation is charged when it
// is back. Until then that cost is in neither Charged nor Shortfall, and settling
// again shows how it stands.
//
// If the escrow is out of reach, only the process that made the reservation takes the call. Any
// refund waits for the escrow, and until then is not in Refunded.
func (g *Group) Settle(ctx context.Context, id string, cost int64) (Settlement, error) {
	if kind, shared := booking.ParseID(id); isReservation(kind) {
		return g.settleShared(ctx, shared, cost)
	}
	r, err := g.reservations.find(id, cost, g.uplink.Now())
	if err != nil {
		return Settlement{}, err
	}
	if r.permit != "" {
		_ = g.Release(r.permit) // It fails only for another process's.
	}
	return r.settle(ctx, cost)
}

// DebitReservation is [Limiter.Debit] for a call that has a reservation, which
// pays first. Beyond that it grants what the tightest budget can pay, charges each that much,
// and returns that budget's decision. It also renews the reservation's permit; see [Group.ReservationPermit].
func (g *Group) DebitReservation(ctx context.Context, id string, cost int64) (granted int64, decision Decision, err error) {
	if kind, shared := booking.ParseID(id); isReservation(kind) {
		return g.debitShared(ctx, shared, cost)
	}
	r, err := g.reservations.find(id, cost, g.uplink.Now())
	if err != nil {
		return 0, Decision{}, err
	}
	if r.permit != "" {
		_, _ = g.Renew(r.permit) // Output is metered whether or not the permit is lost.
	}
	return r.debit(ctx, cost)
}

// ReservationPermit returns a reservation's permit as it stands, without renewing it. The
// result is zero if it never had one, and the error is [ErrUnknownPermit] if it is lost.
func (g *Group) ReservationPermit(id string) (Permit, error) {
	if kind, shared := booking.ParseID(id); kind == booking.WithPermit {
		return g.withSharedPermit(shared, nil)
	} else if kind == booking.Plain {
		return Permit{}, nil
	}
	r, err := g.reservations.find(id, 0, g.uplink.Now())
	if err != nil || r.permit == "" {
		return Permit{}, err
	}
	return g.withPermit(r.permit, (*permit).describe)
}

// Settle is [Group.Settle] on the limiter's group.
func (l *Limiter) Settle(ctx context.Context, id string, cost int64) (Settlement, error) {
	return l.group.Settle(ctx, id, cost)
}

// DebitReservation is [Group.DebitReservation] on the limiter's group.
func (l *Limiter) DebitReservation(ctx context.Context, id string, cost int64) (granted int64, decision Decision, err error) {
	return l.group.DebitReservation(ctx, id, cost)
}
