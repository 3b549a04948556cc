package federate

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/fifo"
	"github.com/tranche/tranche/regional"
)

const (
	// Each round reads this many reservations in one trip, and acts on a few at a time.
	dutiesPerRound, dutiesAtOnce = 1000, 32
	roundEvery                   = 250 * time.Millisecond
	// maxSettlerDuties bounds those for reservations that other processes issued.
	maxSettlerDuties = 100_000
	// The issuer gives a settler this long to send the refunds, and a settler gives the issuer longer to collect.
	settlerGrace, issuerGrace = time.Second, 3 * time.Second
)

// duty is what a process has yet to do for a reservation in the escrow, as its issuer or its settler.
type duty struct {
	*stored
	// busy is held to use the rest, and stays set once all is done.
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

// duties are a group's. The zero value is empty.
type duties struct {
	mu    sync.Mutex
	queue []*duty
	// issued has the issuer's, by the record's name, and settlers counts the others.
	issued   map[string]*duty
	settlers int
}

func (q *duties) add(d *duty) {
	q.mu.Lock()
	defer q.mu.Unlock()
	switch {
	case d.issued != nil && q.issued == nil:
		q.issued = map[string]*duty{d.id.Name: d}
	case d.issued != nil:
		q.issued[d.id.Name] = d
	case q.settlers >= maxSettlerDuties:
		return
	default:
		q.settlers++
	}
	q.queue = append(q.queue, d)
}

// rest lets go of a busy duty, for good if it is done.
func (q *duties) rest(d *duty, done bool) {
	if !done && d.group.uplink.Now() < d.end {
		d.busy.Store(false)
		return
	}
	if d.issued != nil {
		d.issued.end()
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if d.done.Store(true); q.issued[d.id.Name] == d {
		delete(q.issued, d.id.Name)
	} else {
		q.settlers--
	}
}

// next takes the duties whose turn it is, and makes them busy.
func (q *duties) next() (round []*duty) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for left := len(q.queue); left > 0 && len(round) < dutiesPerRound; left-- {
		d := fifo.Pop(&q.queue)
		if !d.done.Load() {
			q.queue = append(q.queue, d)
		}
		if !d.busy.Swap(true) {
			round = append(round, d)
		}
	}
	return round
}

// tellIssuer saves the issuer the wait for a round, if it is this process. It brings s up to date.
func (q *duties) tellIssuer(ctx context.Context, s *stored) {
	q.mu.Lock()
	d := q.issued[s.id.Name]
	q.mu.Unlock()
	if d == nil || d.busy.Swap(true) {
		return
	}
	if d.revision < s.revision {
		d.revision, d.Booking = s.revision, s.Clone()
	}
	done := d.tend(ctx)
	s.revision, s.Booking = d.revision, d.Clone()
	q.rest(d, done)
}

// standInFor returns nil unless this process issued the reservation.
func (q *duties) standInFor(id regional.RecordID) *standIn {
	q.mu.Lock()
	defer q.mu.Unlock()
	if d := q.issued[id.Name]; d != nil && d.id == id {
		return d.standIn
	}
	return nil
}

// doDuties makes one round.
func (g *Group) doDuties(ctx context.Context) {
	round := g.duties.next()
	if len(round) == 0 {
		return
	}
	reads := make([]regional.Swap, len(round))
	for i, d := range round {
		reads[i] = regional.Swap{RecordID: d.id, Revision: d.revision}
	}
	records, err := g.uplink.Swap(ctx, reads...)
	var tending errgroup.Group
	tending.SetLimit(dutiesAtOnce)
	for i, d := range round {
		if err != nil {
			g.duties.rest(d, false)
		} else if err := d.accept(&records[i]); err != nil {
			g.duties.rest(d, errors.Is(err, ErrUnknownReservation) && !d.outlives(err))
		} else {
			tending.Go(func() error { g.duties.rest(d, d.tend(ctx)); return nil })
		}
	}
	_ = tending.Wait() // None fails.
}

func (g *Group) tendShared(ctx context.Context) {
	ticker := time.NewTicker(roundEvery)
	defer ticker.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
		g.doDuties(ctx)
		g.releaseBalances(ctx, false)
		g.returnAdopted(ctx)
	}
}

// leaveShared is the last round of a group that is closing. Its open reservations live on.
func (g *Group) leaveShared(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	if g.uplink.KeepsReservations() && g.uplink.EscrowAnswers() {
		g.doDuties(ctx)
		g.releaseBalances(ctx, true)
	}
	g.returnAdopted(ctx)
}
