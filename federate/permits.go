package federate

import (
	"crypto/rand"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/clock"
)

var errPermitOver = fmt.Errorf("%w: it has expired, or was released", ErrUnknownPermit)

// Of the reasons of a permit's holds, one for less than a TTL outranks the others.
var permitRanks = [reasonCount]int{ReasonShadow: 1, ReasonDegraded: 2, ReasonUnavailable: 3, ReasonBlocked: 4}

// permits is a group's book of the open ones. The zero value is empty.
type permits struct {
	mu     sync.Mutex
	issuer issuer
	byID   map[string]*permit
	room   room
}

func (b *permits) claimRoom(p *permit) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.room.claim(p.policy, p.places); err != nil {
		return fmt.Errorf("%w: %w; release some", ErrTooManyPermits, err)
	}
	return nil
}

// add names a permit, and files it in the room that was claimed for it.
func (b *permits) add(p *permit) {
	secret := rand.Text()
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.byID == nil {
		b.issuer, b.byID = newIssuer(), map[string]*permit{}
	}
	p.id = b.issuer.id(secret)
	b.byID[p.id] = p
}

// remove frees a permit's room, whether or not it was filed.
func (b *permits) remove(p *permit) {
	b.mu.Lock()
	defer b.mu.Unlock()
	delete(b.byID, p.id)
	b.room.free(p.policy, p.places)
}

// find returns nil, and no error, for a permit of this book that is over.
func (b *permits) find(id string) (*permit, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.issuer.issued(id) {
		return nil, fmt.Errorf("%w: this process did not issue it, and only the one that did can renew or release it", ErrUnknownPermit)
	}
	return b.byID[id], nil
}

// withPermit answers a call on a permit that is still open, which it locks.
func (g *Group) withPermit(id string, answer func(*permit) Permit) (Permit, error) {
	p, err := g.permits.find(id)
	if err != nil {
		return Permit{}, err
	}
	if p == nil {
		return Permit{}, errPermitOver
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.over {
		if result := answer(p); result.ExpiresIn > 0 {
			return result, nil
		}
	}
	return Permit{}, errPermitOver
}

// permit is an open [Permit]. Its lock comes before the book's and the meters'.
type permit struct {
	id string
	// home has it in its book, and its times are on home's clock.
	home *Group
	// It takes a place for each hold, all in the room of its first policy.
	policy string
	places int64

	mu        sync.Mutex
	holds     []hold
	expiresAt clock.Mono
	reason    Reason
	timer     *time.Timer
	over      bool
}

func (p *permit) issue(charges []charge) Permit {
	p.mu.Lock()
	defer p.mu.Unlock()
	for i := range charges {
		if c := &charges[i]; c.state.needsPermit(c.Cost) {
			h := hold{limiter: c.Limiter, state: c.state, taken: c.taken, admittedAs: c.decision.Reason, coveredUntil: clock.Never}
			h.taken.Key = strings.Clone(c.Key)
			p.holds = append(p.holds, h)
		}
	}
	p.countOpen(1)
	p.home.permits.add(p)
	p.expiresAt, p.reason = p.furthest()
	issued := p.describe()
	p.timer = time.AfterFunc(issued.ExpiresIn, p.expire)
	return issued
}

func (p *permit) renew() Permit {
	// The leases are read before the clock. A permit that is alive afterwards was alive when
	// they were read, so it cannot be carried over a gap between two leases.
	until, reason := p.furthest()
	if now := p.home.uplink.Now(); now < p.expiresAt {
		p.expiresAt, p.reason = max(p.expiresAt, until), reason
	}
	return p.describe()
}

// furthest is the latest expiry that every hold allows now.
func (p *permit) furthest() (until clock.Mono, reason Reason) {
	now, shortest := p.home.uplink.Now(), time.Duration(math.MaxInt64)
	for i := range p.holds {
		lasts, why := p.holds[i].mayLast()
		if shortest = min(shortest, lasts); permitRanks[why] > permitRanks[reason] {
			reason = why
		}
	}
	return now.Add(shortest), reason
}

func (p *permit) describe() Permit {
	nowMs := p.home.uplink.EarliestMs()
	left := max(p.expiresAt.Sub(p.home.uplink.Now()), 0)
	return Permit{ID: p.id, ExpiresAtMs: nowMs + clock.Shrink(left).Milliseconds(), ExpiresIn: left, Reason: p.reason}
}

// expire runs at an expiry that the permit once had.
func (p *permit) expire() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if left := p.expiresAt.Sub(p.home.uplink.Now()); left > 0 && !p.over {
		p.timer.Reset(left)
		return
	}
	p.end()
}

func (p *permit) release() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.end()
}

func (p *permit) end() {
	if p.over {
		return
	}
	p.over = true
	p.timer.Stop()
	for i := range p.holds {
		p.holds[i].free()
	}
	p.countOpen(-1)
	p.home.permits.remove(p)
}

// countOpen counts the permit once for each of its policies.
func (p *permit) countOpen(change int64) {
	for i := range p.holds {
		if l := p.holds[i].limiter; !slices.ContainsFunc(p.holds[:i], func(h hold) bool { return h.limiter == l }) {
			l.counts.permits.Add(change)
		}
	}
}

// hold is a permit's share of one key of one policy.
type hold struct {
	limiter *Limiter
	// state is the policy when it was last seen to be a concurrency limit.
	state *limiterState
	// taken has no receipt if the limit does not count the permit. admittedAs then says why.
	taken      meter.Taken
	admittedAs Reason
	// coveredUntil is the end of the lease as last read, on the limiter's clock.
	coveredUntil clock.Mono
}

func coveredUntil(taken *meter.Taken) clock.Mono {
	return taken.Payer.(meter.Guarantor).CoveredUntil(taken.Key)
}

// mayLast says how long from now the hold allows its permit to last.
func (h *hold) mayLast() (time.Duration, Reason) {
	if state := h.limiter.state.Load(); state.Algorithm == Concurrency {
		h.state = state
	}
	if h.state.engine.TermsOf(h.taken.Key).Blocked {
		return 0, ReasonBlocked
	}
	if h.taken.Receipt.Taken == 0 {
		return h.state.TTL, h.admittedAs
	}
	up := h.limiter.group.uplink
	until := coveredUntil(&h.taken)
	now := up.Now()
	if h.admittedAs != ReasonOK && now >= h.coveredUntil {
		// It was let run past its lease, and a later lease does not cover it.
		h.free()
		return h.state.TTL, h.admittedAs
	}
	h.coveredUntil, h.admittedAs = until, ReasonOK
	// A policy that would admit new work outside the limit does not stop the work under way.
	switch {
	case until.Sub(now) >= h.state.TTL:
	case h.state.OnOutage == FailOpen && up.Link().Down && !h.limiter.closed.Load():
		h.admittedAs = ReasonDegraded
	case h.state.Shadow:
		h.admittedAs = ReasonShadow
	default:
		return max(until, now).Sub(now), ReasonUnavailable
	}
	return h.state.TTL, h.admittedAs
}

// free gives the credit back, once. That of a stopped group ends with its lease.
func (h *hold) free() {
	if !h.limiter.group.uplink.Stopped() {
		h.taken.Undo(h.taken.Receipt.Taken)
	}
	h.taken.Receipt.Taken = 0
}
