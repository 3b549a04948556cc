package uplink

import (
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/fifo"
)

// Each turn lets a queue put this many requests in trips. Tidying up gets a small share
// rather than none, or a flood would keep credit from ever going back.
const urgentPerTurn, laterPerTurn = 8, 1

// Lane is where one policy's leasers wait for a trip. Lanes take turns, so a flood on
// one policy does not hold up the others.
type Lane struct {
	uplink *Uplink
	policy string
	// The dispatcher's lock guards the rest.
	urgent, later queue
	// The lane has been jammed, but for short breaks, from jammedFrom to jammedAt.
	jammedFrom, jammedAt clock.Mono
	overload             warning
}

// NewLane returns an empty lane, which needs no closing.
func (u *Uplink) NewLane(policy string) *Lane {
	return &Lane{uplink: u, policy: policy, urgent: queue{perTurn: urgentPerTurn}, later: queue{perTurn: laterPerTurn}, jammedFrom: clock.Never}
}

// Enqueue queues a leaser for the next Kick. It is urgent if calls depend on it. It does
// not check whether the leaser is already queued; a [Place] does.
func (l *Lane) Enqueue(leaser Leaser, urgent bool) {
	d, q := &l.uplink.trips, &l.later
	d.mu.Lock()
	defer d.mu.Unlock()
	if urgent {
		q = &l.urgent
	}
	d.turns.add(q, queued{leaser, l.uplink.Now()})
}

// Place remembers which of a lane's two queues a leaser is in. The leaser guards it with its
// own lock, and clears it when it is asked for its requests. The zero value is in neither.
type Place uint8

const (
	inLater Place = iota + 1
	inUrgent
)

// Enqueue queues the leaser unless it is already as far forward, and reports whether it did.
func (p *Place) Enqueue(l *Lane, leaser Leaser, urgent bool) (queued bool) {
	wanted := inLater
	if urgent {
		wanted = inUrgent
	}
	if *p >= wanted {
		return false
	}
	*p = wanted
	l.Enqueue(leaser, urgent)
	return true
}

// Urgent reports whether the leaser is in the urgent queue.
func (p *Place) Urgent() bool { return *p == inUrgent }

// Clear lets the leaser be queued again.
func (p *Place) Clear() { *p = 0 }

// Backlog says what a call that needs another place in a lane should expect.
type Backlog uint8

// The backlogs.
const (
	// Short is within the lane's share of the queues.
	Short Backlog = iota
	// Long is over it, so the call may never get a trip.
	Long
	// Full calls for a refusal at once. The lane has been long and slow to move for a
	// whole time-out, in which a burst or a brief stall would have cleared.
	Full
)

// Backlog is that of the lane's urgent half.
func (l *Lane) Backlog() Backlog {
	u := l.uplink
	d, now, patience := &u.trips, u.Now(), u.Patience()
	d.mu.Lock()
	// Half a flight's worth of requests waits for half a trip.
	room, waiting := d.flight.most()/2, l.urgent.leasers
	long := d.turns.leasers > room && len(waiting)*len(d.turns.ring) > room
	jammed := long && now.Sub(waiting[0].since) > patience/4
	if jammed {
		if l.jammedFrom == clock.Never || now.Sub(l.jammedAt) > 2*patience {
			l.jammedFrom = now
		}
		l.jammedAt = now
	}
	full := jammed && now.Sub(l.jammedFrom) >= patience
	d.mu.Unlock()
	if full && l.overload.due(now) {
		u.log.Warn("a policy needs more leases than the store can give, so its excess calls follow on_outage", "policy", l.policy)
	}
	switch {
	case full:
		return Full
	case long:
		return Long
	}
	return Short
}

// queue is the urgent or the other half of a lane, oldest first.
type queue struct {
	leasers []queued
	// credit is the requests left of its turn. A leaser with many can overdraw it.
	credit, perTurn int
}

type queued struct {
	Leaser
	since clock.Mono
}

// turns shares trips among queues by deficit round robin. The zero value is empty.
type turns struct {
	// ring has the queues that are not empty, and starts with the one whose turn it is.
	ring    []*queue
	leasers int
}

func (t *turns) add(q *queue, leaser queued) {
	if len(q.leasers) == 0 {
		t.ring = append(t.ring, q)
	}
	q.leasers = append(q.leasers, leaser)
	t.leasers++
}

// next takes a leaser, of which there must be one. The caller takes its requests off the queue's credit.
func (t *turns) next() (Leaser, *queue) {
	q := t.ring[0]
	for ; q.credit <= 0; q = t.ring[0] {
		q.credit += q.perTurn
		if len(t.ring) > 1 {
			fifo.Pop(&t.ring)
			t.ring = append(t.ring, q)
		}
	}
	t.leasers--
	leaser := fifo.Pop(&q.leasers).Leaser
	if len(q.leasers) == 0 {
		fifo.Pop(&t.ring)
	}
	return leaser, q
}
