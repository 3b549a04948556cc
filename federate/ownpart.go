package federate

import (
	"strings"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/fifo"
	"github.com/tranche/tranche/internal/protocol/part"
)

const (
	// A call that waits for other holders' spare permits asks again this often.
	askAgainAfter  = 20 * time.Millisecond
	maxIdleHolders = 10_000
)

// ownPart stands in for a concurrency limit's meter in one call. It leases that call's permit
// under a holder id of its own, so that any process that knows the id can renew or release it.
// It renews the lease itself until it is stopped.
type ownPart struct {
	meter.Meter
	limiter *Limiter

	// mu guards the rest once the part is leased, and is never held through a trip.
	mu      sync.Mutex
	hold    booking.Hold
	until   clock.Mono
	renewal *time.Timer
}

// Take leaves to the policy's meter a call that needs no trip, or whose trip fails.
func (p *ownPart) Take(key string, ask check.Ask, waits *meter.WaitSet) (meter.Taken, *meter.WaitSet) {
	g := p.limiter.group
	p.hold = g.holders.take(p.limiter.name, strings.Clone(key))
	r, state := g.holdRequest(&p.hold)
	if state == nil || ask.Cost > r.Terms.Limit || ask.SkipsAllowance || ask.Leased || g.uplink.Link().Down {
		return p.Meter.Take(key, ask, waits)
	}
	reply, sent := p.lease(r, ask.Cost)
	if reply == nil {
		return p.Meter.Take(key, ask, waits)
	}
	taken := meter.Taken{Waited: true, Payer: p, Key: key, Verdict: check.Verdict{
		Limit: reply.Limit, Remaining: reply.Limit - reply.Elsewhere - reply.Granted, ResetAtMs: reply.NowMs + state.TTL.Milliseconds(),
	}}
	switch {
	case reply.Outcome == coordinator.Fenced:
		taken.Reason, taken.Remaining, taken.RetryAfter = check.Fenced, 0, time.Duration(reply.PauseMs)*time.Millisecond
	case reply.Outcome == coordinator.TooManyKeys:
		taken.Reason, taken.Remaining, taken.RetryAfter = check.TooManyKeys, 0, retrySoon
	case reply.Granted < ask.Cost:
		taken.Reason, taken.RetryAfter = check.OverLimit, retrySoon
	default:
		p.mu.Lock()
		defer p.mu.Unlock()
		taken.Receipt.Taken, p.hold.Amount, p.until = ask.Cost, ask.Cost, sent.Add(part.UsableFor(reply.LeaseMs))
		p.renewal = time.AfterFunc(state.TTL/4, p.renew)
		return taken, nil
	}
	g.holders.put(p.hold)
	return taken, nil
}

// lease asks until the ledger grants the cost, or has no hope of it in time. The reply is nil if it did not say.
func (p *ownPart) lease(r coordinator.StockRequest, cost int64) (reply *coordinator.StockReply, sent clock.Mono) {
	up := p.limiter.group.uplink
	r.Calls, r.Demand = []coordinator.Calls{{Cost: cost, Count: 1}}, 1
	for giveUpAt := up.Now().Add(up.Timeout()); ; time.Sleep(askAgainAfter) {
		p.hold.Step++
		r.Step, sent = p.hold.Step, up.Now()
		if reply = up.StepStock(r); reply == nil {
			// A repeat gets the first one's answer. If that is lost too, any grant ends with its lease.
			reply = up.StepStock(r)
		}
		switch {
		case reply == nil:
			return nil, sent
		case reply.Outcome == coordinator.Fenced, reply.Outcome == coordinator.TooManyKeys:
			return reply, sent
		case reply.Outcome != coordinator.Served:
			return nil, sent
		case reply.Granted >= cost, reply.Pool+reply.Awaited < cost, up.Now() >= giveUpAt:
			return reply, sent
		}
	}
}

func (p *ownPart) describe() booking.Hold {
	p.mu.Lock()
	defer p.mu.Unlock()
	hold := p.hold
	hold.CoveredUntilMs = p.limiter.group.uplink.Link().Clock.Span(p.until).EarliestMs
	return hold
}

func (p *ownPart) renew() {
	g, hold := p.limiter.group, p.describe()
	r, state := g.holdRequest(&hold)
	if state == nil || g.uplink.Stopped() {
		return
	}
	r.Hold = hold.Amount
	sent := g.uplink.Now()
	reply := g.uplink.StepStock(r)
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.renewal == nil {
		return
	}
	if p.renewal.Reset(state.TTL / 4); reply != nil && reply.Outcome == coordinator.Served && reply.Kept+reply.Granted >= hold.Amount {
		p.until = max(p.until, sent.Add(part.UsableFor(reply.LeaseMs)))
	}
}

func (p *ownPart) stop() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.renewal != nil {
		p.renewal.Stop()
		p.renewal = nil
	}
}

// Undo implements [meter.Payer]. If the ledger does not hear, the part ends with its lease.
func (p *ownPart) Undo(_ string, _ check.Receipt, amount int64) int64 {
	p.stop()
	if g, hold := p.limiter.group, p.describe(); g.releaseHolds([]booking.Hold{hold}) {
		g.holders.put(hold)
	}
	return amount
}

// ExpectRefunds implements [meter.Payer].
func (*ownPart) ExpectRefunds(int32) {}

// CoveredUntil implements [meter.Guarantor].
func (p *ownPart) CoveredUntil(string) clock.Mono {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.until
}

// idleHolders are ids whose permits this process has released. A ledger keeps an id's account
// until its lease ends and has room for only so many, so they are used again. The zero value is empty.
type idleHolders struct {
	mu    sync.Mutex
	byKey map[booking.Budget][]booking.Hold
	count int
}

// put takes a hold whose next step may have been sent.
func (i *idleHolders) put(h booking.Hold) {
	if h.Holder == 0 {
		return
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	if i.byKey == nil || i.count >= maxIdleHolders {
		i.byKey, i.count = map[booking.Budget][]booking.Hold{}, 0
	}
	key := booking.Budget{Policy: h.Policy, Key: h.Key}
	i.byKey[key] = append(i.byKey[key], booking.Hold{Policy: h.Policy, Key: h.Key, Holder: h.Holder, Step: h.Step + 1})
	i.count++
}

func (i *idleHolders) take(policy, key string) booking.Hold {
	i.mu.Lock()
	defer i.mu.Unlock()
	name := booking.Budget{Policy: policy, Key: key}
	idle := i.byKey[name]
	if len(idle) == 0 {
		return booking.Hold{Policy: policy, Key: key, Holder: newHolderID()}
	}
	h := fifo.Pop(&idle)
	if i.count--; len(idle) == 0 {
		delete(i.byKey, name)
	} else {
		i.byKey[name] = idle
	}
	return h
}
