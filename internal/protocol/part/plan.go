package part

import (
	"math"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
)

const (
	renewEvery = 500 * time.Millisecond
	// A key leases a part from this many calls a second. An allowance serves slower ones better.
	busyCalls, busyCallsOnAllowance = 2.5, 8
)

// Plan is what a holder needs of its driver.
type Plan struct {
	// Trip asks for a call of [Holder.Request]. It is Urgent if calls depend on it.
	Trip, Urgent bool
	// WakeAt is when to make another step, or clock.Never.
	WakeAt clock.Mono
}

// Plan ends a step.
func (h *Holder) Plan(env *Env) Plan {
	plan := Plan{WakeAt: clock.Never}
	switch reports := h.allowanceIsLow(env); {
	case reports && h.lease == nil && !env.Link.Down:
		// A flood of keys may queue for their reports, so a lease is opened only as its trip leaves.
		plan.Trip, plan.Urgent = true, true
	case reports || h.lease != nil || h.owesLedger(env) || h.prefetching(env):
		h.open(env)
		if plan = h.planTrip(env); plan.WakeAt == clock.Never && !plan.Trip && !h.lease.out {
			h.estimate(env)
			h.lease = nil
		}
	}
	h.warm(env, plan.Trip)
	return plan
}

// warm readies the warm path, which stops short of anything that would change the plan.
func (h *Holder) warm(env *Env, tripping bool) {
	l := h.lease
	h.estimate(env)
	h.warmUntil, h.low = clock.Never, 0
	switch {
	case env.is(coordinator.Concurrency) || env.Leaving || l != nil && l.waiting.Len() > 0:
		h.warmUntil = 0
		return
	case tripping || l != nil && l.step != nil:
	case l != nil && l.part > 0:
		if low := h.headroom(env) / 2; h.unspent() >= low {
			h.low = low
		}
	case h.allowance > 0:
		h.low = h.allowance/2 + 1
	}
	if l != nil && l.part > 0 {
		h.warmUntil = l.until
	}
}

func (h *Holder) planTrip(env *Env) Plan {
	l := h.lease
	wakeAt, urgent := h.nextOwnCredit(), false
	if l.out {
		return Plan{WakeAt: wakeAt}
	}
	dueAt, paced := clock.Never, l.sentAt.Add(env.pace())
	due := func(at clock.Mono, forCalls bool) {
		dueAt, urgent = min(dueAt, at), urgent || forCalls && at <= env.Now
	}
	switch {
	case l.step != nil:
		due(l.retryAt, l.waiting.Len() > 0 || l.part > 0)
	case l.unsent > 0:
		due(h.askAgainAt(env), true)
	}
	if l.step == nil {
		h.planUpkeep(env, paced, due)
	}
	if dueAt <= env.Now && !env.Link.Down {
		return Plan{Trip: true, Urgent: urgent, WakeAt: wakeAt}
	}
	if dueAt <= env.Now {
		dueAt = env.Now.Add(contestedLasts)
	}
	if remembered := max(l.forecast.staleAt, l.refusedUntil); dueAt == clock.Never && env.Now < remembered && !env.Leaving {
		dueAt = remembered
	}
	return Plan{WakeAt: min(wakeAt, dueAt)}
}

// planUpkeep reports the trips that no call waits for.
func (h *Holder) planUpkeep(env *Env, paced clock.Mono, due func(at clock.Mono, forCalls bool)) {
	l, busy := h.lease, h.busy(env)
	if len(l.refunds) > 0 || l.handOver != nil || h.owesLedger(env) {
		due(env.Now, !env.Leaving)
	}
	if env.Now < l.refusedUntil {
		paced = l.refusedUntil
	}
	if h.allowanceIsLow(env) {
		due(paced, true)
	}
	if busy && (l.part == 0 && h.allowance == 0 || l.part > 0 && h.unspent() < h.headroom(env)/2) {
		due(max(paced, h.topUpAt(env)), true)
	}
	if l.part == 0 {
		return
	}
	permits := int64(0)
	every := renewEvery
	if env.is(coordinator.Concurrency) {
		if permits = h.owed.Amount; !busy {
			every = env.Policy.TTL / 4
		}
		every = min(every, env.Policy.TTL/4)
	}
	if l.part > permits && l.forecast.rivals > 0 {
		every = min(every, contestedLasts)
	}
	due(max(l.sentAt.Add(every), paced), true)
	switch {
	case l.part <= permits:
	case !busy || l.part > l.usable(env.Now):
		due(env.Now, l.forecast.rivals > 0)
	default:
		due(h.demand.idleAt(env.pace()), false)
	}
}

// askAgainAt paces the trips of calls that have had an answer and still wait.
func (h *Holder) askAgainAt(env *Env) clock.Mono {
	for call := range h.lease.waiting.All {
		if !call.heard && call.ownCreditBy == 0 {
			return env.Now
		}
	}
	return h.lease.sentAt.Add(shortestPace)
}

// topUpAt is when a trip could next add to the part.
func (h *Holder) topUpAt(env *Env) clock.Mono {
	l := h.lease
	if l.capped {
		return l.forecast.staleAt
	}
	if f := &l.forecast; f.awaited == 0 && f.free(env.Now) == 0 {
		return min(f.staleAt, f.owed.fallsTo(f.pool-1, f.perNs))
	}
	return env.Now
}

func (h *Holder) nextOwnCredit() clock.Mono {
	for call := range h.lease.waiting.All {
		if call.ownCreditBy != 0 {
			return min(h.owed.fallsTo(h.usable-call.Cost, h.perNs), call.ownCreditBy+1)
		}
	}
	return clock.Never
}

// busy reports whether the key should have a part of its own.
func (h *Holder) busy(env *Env) bool {
	if env.Leaving || env.Policy.Mode != holder.Leased || env.Now >= h.demand.idleAt(env.pace()) {
		return false
	}
	least := busyCalls
	if env.Allowance.Credits > 0 {
		least = busyCallsOnAllowance
	}
	// A single burst does not make a key busy, since a part that then stood idle could not be used by other processes.
	const burstSteps = 2
	switch l := h.lease; {
	case l == nil:
	case l.part > 0:
		least *= 0.75
	case l.calledSteps > burstSteps:
	case h.allowance == 0 && !l.called:
		return h.prefetching(env)
	default:
		least += float64(l.waiting.Len())
	}
	return h.demand.callsPerSecond() >= least || h.prefetching(env)
}

// headroom is the unspent credit that a busy key should have after a trip.
func (h *Holder) headroom(env *Env) int64 {
	cost, calls := h.demand.costPerSecond(), max(h.demand.callsPerSecond(), 1)
	credits := cost * (renewEvery + 2*env.pace() + env.Policy.RideThrough).Seconds()
	if !env.is(coordinator.Concurrency) {
		// A part of 5/4 of a refill's demand refills faster than it is spent, so more is of no use.
		// A 32nd of the stock is allowed anyway, for calls that come in clumps.
		const smallShare = 32
		credits = min(credits, max(cost*env.refill().Seconds()*5/4, float64(env.Size/smallShare)))
	}
	return int64(min(max(math.Ceil(credits+2*cost/calls), float64(env.Allowance.Credits)), float64(env.Size)))
}

// owesLedger reports whether debt must go to the ledger: the holder owes more than its allowance
// and part add up to, or it is leaving.
func (h *Holder) owesLedger(env *Env) bool {
	if env.is(coordinator.Concurrency) {
		return false
	}
	covered := h.allowance
	if h.lease != nil {
		covered += h.lease.usable(env.Now)
	}
	if env.Leaving {
		covered = 0
	}
	return h.owed.Amount > covered || h.drawn != nil && (env.Leaving || env.Allowance.Credits == 0)
}

// allowanceIsLow reports whether a report should renew the allowance.
func (h *Holder) allowanceIsLow(env *Env) bool {
	return h.allowance > 0 && !env.Allowance.Lapsed && h.owed.Amount > 0 && h.unspent() <= h.allowance/2 && (h.lease == nil || h.lease.part == 0)
}
