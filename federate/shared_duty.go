package federate

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// The issuer gives a settler this long to send the refunds, and a settler gives the issuer longer to collect.
const settlerGrace, issuerGrace = time.Second, 3 * time.Second

// duty is what a process has yet to do for a reservation in the escrow, as its issuer or its settler.
type duty struct {
	*stored
	// Only the goroutine that has set busy may use the other fields. It stays set once the duty is done.
	busy atomic.Bool
	done atomic.Bool
	// issued is nil for a settler, and once the issuer has collected.
	issued  *issued
	attempt *attempt
	// standIn is the issuer's, and never changes.
	standIn *standIn
	// taker is this duty's number in Booking.CollectedBy.
	taker                     uint64
	tookOver                  bool
	settledAt, deliverAt, end clock.Mono
}

// attempt is a call's write of a settlement.
type attempt struct {
	by uint64
	of *reservation
	// conclude is nil once it is known whether the write was made.
	conclude func(made bool)
	recorded bool
}

func newDuty(s *stored) *duty {
	now := s.group.uplink.Now()
	return &duty{stored: s, taker: rand.Uint64() | 2, settledAt: clock.Never, end: now.Add(reservationLifetime + keptAfterExpiry)}
}

// detached gives the duty its own copy of the record, so that another goroutine can take it.
func (d *duty) detached() *duty {
	own := *d.stored
	own.Booking, d.stored = d.Clone(), &own
	return d
}

// tend does what can be done now, and reports whether that was all.
func (d *duty) tend(ctx context.Context) (done bool) {
	d.races = 0
	if d.standIn != nil && d.standIn.flush(ctx, d.stored) != nil {
		return false
	}
	if !d.Settled() {
		return d.tendOpen(ctx)
	}
	now := d.group.uplink.Now()
	if d.issued != nil {
		d.deliverAt = now.Add(settlerGrace)
		if _, err := d.claimCollection(ctx, booking.Issuer); err != nil {
			return false
		}
		d.issued.collect(ctx, d.stored)
		d.issued = nil
	}
	owing := d.attempt != nil && d.followAttempt(ctx)
	if d.settledAt = min(d.settledAt, now); d.AwaitsCollector() && now.Sub(d.settledAt) >= d.graceForIssuer() {
		_, _ = d.claimCollection(ctx, d.taker) // The next round shows how it went.
	}
	if d.CollectedBy == d.taker && !d.tookOver {
		d.tookOver = true
		d.adoptRefunds()
		d.recordRefunds(booking.ByAdoption)
		d.rebate()
	}
	if now >= d.deliverAt {
		d.deliver(ctx)
	}
	return !owing && !d.AwaitsCollector() && !d.Undelivered()
}

// graceForIssuer outlasts a dead issuer's lease of a bucket, as the ledger has its debt only then.
// A group that is closing cannot wait, so it makes the refund if it can.
func (d *duty) graceForIssuer() (grace time.Duration) {
	if d.group.closed.Load() && !d.group.uplink.Link().Down {
		return 0
	}
	for i := range d.Credits {
		if c := &d.Credits[i]; c.Stock.Algorithm == coordinator.TokenBucket && c.IssuerFirst {
			grace = max(grace, d.group.limiterOrClosed(c.Policy).state.Load().RideThrough)
		}
	}
	return issuerGrace + grace
}

// tendOpen notes a late hand-over. It also frees the place of a permit that was not renewed, sooner than its lease would.
func (d *duty) tendOpen(ctx context.Context) (done bool) {
	if d.issued != nil {
		_, _ = d.update(ctx, func(next *booking.Booking) bool { return !next.Settled() && d.issued.noteHandOver(next) })
	}
	if d.issued != nil && d.issued.permit != nil {
		_, _ = d.update(ctx, func(next *booking.Booking) bool {
			lapsed := next.Permit.EndsMs > 0 && next.Permit.EndsMs <= d.group.uplink.EarliestMs()
			next.Permit.EndsMs = 0
			return lapsed
		})
		if d.deliver(ctx); d.Permit.Released {
			d.issued.uncountPermit()
		}
	}
	return d.expired()
}

// outlives reports whether the stand-in must go on answering for a record that a read did not find.
func (d *duty) outlives(err error) bool {
	if d.standIn == nil || d.Settled() || !errors.Is(err, errOtherEra) {
		return false
	}
	if d.issued != nil && d.standIn.over() {
		d.issued.end()
		d.issued = nil
	}
	return true
}

func (d *duty) claimCollection(ctx context.Context, by uint64) (made bool, err error) {
	return d.update(ctx, func(next *booking.Booking) bool {
		needed := next.AwaitsCollector()
		next.CollectedBy = by
		return needed
	})
}

// followAttempt acts on a settlement that is this duty's, and reports whether its answer may yet change.
func (d *duty) followAttempt(ctx context.Context) (owing bool) {
	a, made := d.attempt, d.SettledBy == d.attempt.by
	a.of.mu.Lock()
	if a.conclude != nil {
		a.conclude(made)
		a.conclude = nil
	}
	sum, owing := a.of.settlement(), slices.ContainsFunc(a.of.budgets, func(b budget) bool { return b.owed > 0 })
	a.of.mu.Unlock()
	if !made {
		return false
	}
	if !a.recorded {
		a.recorded = true
		d.recordRefunds(booking.ToBalance)
	}
	_, err := d.update(ctx, func(next *booking.Booking) bool {
		next.Charged, next.Shortfall = sum.Charged, sum.Shortfall
		return d.Charged != sum.Charged || d.Shortfall != sum.Shortfall
	})
	return owing || err != nil
}
