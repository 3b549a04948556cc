package federate

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/protocol/clock"
)

var errPermitOver = fmt.Errorf("%w: it has expired, or was released", ErrUnknownPermit)

// Of the reasons of a permit's holds, one for less than a TTL outranks the others.
var permitRanks = [reasonCount]int{ReasonShadow: 1, ReasonDegraded: 2, ReasonUnavailable: 3, ReasonBlocked: 4}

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
