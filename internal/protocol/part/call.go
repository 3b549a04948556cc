package part

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
)

const (
	// A part that pays for fewer calls than this is small. Its credit often comes back just after
	// a call was denied, and goes unused. A bucket keeps refilling meanwhile, so it suffers less.
	smallSlidingPart, smallBucketPart = 48, 8
	// At most this many calls wait for a small part's credit to come back.
	mostAwaitingOwn = 3
)

// Call is an Ask that waits.
type Call struct {
	check.Call
	// sent says that the step under way asks for this call.
	sent bool
	// asked says that a step which asked for it has been answered.
	asked bool
	// heard says that any reply has come since it began.
	heard bool
	// ownCreditBy is set if it waits for the holder's own credit to come back, and for no trip.
	ownCreditBy clock.Mono
}

func (c *Call) unpaid() int64 { return c.Cost - c.Verdict.Receipt.Taken }

// Outcome says what became of an Ask.
type Outcome uint8

// The outcomes.
const (
	Decided Outcome = iota
	// MustWait is followed by [Holder.Wait], or by [Holder.Refuse] if there is no room.
	MustWait
	// MustDraw is followed by a draw on the escrow, and [Holder.Drawn] if that pays.
	MustDraw
)

// Take decides a call if it can. inLine keeps it behind the calls that are waiting.
func (h *Holder) Take(env *Env, ask check.Ask, inLine bool) (Call, Outcome) {
	call := Call{Call: check.Call{Ask: ask}}
	crowded := env.Now.Sub(h.demand.lastCall) < env.pace()
	if ask.Cost > 0 && !ask.Leased {
		h.demand.note(env.Now, min(ask.Cost, env.Size))
	}
	inLine = inLine && h.lease != nil && h.lease.waiting.Len() > 0
	if ask.Cost > 0 && ask.Cost <= h.available(env) && !inLine {
		call.Verdict.Receipt = h.spend(env, ask.Cost)
		h.conclude(env, &call, check.Admitted)
		return call, Decided
	}
	if a := env.Allowance; a.Shared && !a.Lapsed && ask.Cost > 0 && ask.Cost <= a.Credits && !ask.Leased && !ask.SkipsAllowance && !inLine {
		return call, MustDraw
	}
	l := h.open(env)
	l.called = true
	switch hopeless := h.hopeless(env, &call, crowded); {
	case env.Now < l.refusedUntil:
		h.conclude(env, &call, l.refusal)
	case ask.Cost == 0 && (l.foresees(env) || env.Link.Down && h.available(env) > 0):
		h.conclude(env, &call, check.Admitted)
	case hopeless && h.soonOwn(env, &call):
		return call, MustWait
	case hopeless:
		h.conclude(env, &call, check.OverLimit)
	case env.Link.Down || l.waiting.Full():
		h.conclude(env, &call, check.Unavailable)
	default:
		return call, MustWait
	}
	return call, Decided
}

// hopeless reports whether a trip would not serve the call. crowded says that the key's last call
// was under a round trip ago. A holder that is short of credit already fetches all that it may
// in the background, so it denies such calls at once.
func (h *Holder) hopeless(env *Env, call *Call, crowded bool) bool {
	l := h.lease
	if call.Cost == 0 {
		return false
	}
	if l.short && crowded && !env.Link.Down {
		return true
	}
	// Others may have taken what was free, and only the ledger can then say when this call fits.
	sure := l.forecast.free(env.Now) == 0 || crowded && (l.forecast.rivals > 0 || l.forecast.fresh(env))
	return sure && l.foresees(env) && !h.worthWaiting(env, call, l.queued)
}

// worthWaiting reports whether credit may come for a call, after the cost that is ahead of it.
func (h *Holder) worthWaiting(env *Env, call *Call, ahead int64) bool {
	f := &h.lease.forecast
	coming := f.free(env.Now) + f.awaited - ahead
	if call.Partial {
		return coming > 0
	}
	if f.awaited > 0 && f.elsewhere == 0 && call.Cost > f.pool+h.usable {
		// When it will fit is known only once the seats have answered.
		return true
	}
	if !call.asked {
		coming += f.regains(env.pace())
	}
	return coming+max(h.unspent()-h.allowance, 0) >= call.Cost
}

// soonOwn lets a call wait for credit that a small part gets back within a round trip.
// Small parts of a contested stock would otherwise admit far less than one whole would.
func (h *Holder) soonOwn(env *Env, call *Call) bool {
	l, small := h.lease, int64(smallSlidingPart)
	if env.is(coordinator.TokenBucket) {
		small = smallBucketPart
	}
	if env.is(coordinator.Concurrency) || l.forecast.rivals == 0 || call.Partial || h.usable/small >= call.Cost || l.promised/mostAwaitingOwn >= call.Cost {
		return false
	}
	if h.owed.fallsTo(h.usable-l.promised-call.Cost, h.perNs) > env.Now.Add(env.pace()) {
		return false
	}
	call.ownCreditBy = env.Now.Add(env.pace())
	return true
}

// conclude sets a call's verdict. A partial call that is refused first takes what the holder has.
func (h *Holder) conclude(env *Env, call *Call, reason check.Reason) {
	v := &call.Verdict
	if call.Partial && reason != check.Admitted {
		if h.pay(env, call, min(call.unpaid(), h.available(env))); call.Cost > 0 && call.unpaid() == 0 {
			reason = check.Admitted
		}
	}
	if call.Cost > 0 {
		// A caller who has waited may call again at once, and is then part of a crowd.
		h.demand.lastCall = env.Now
	}
	h.estimate(env)
	v.Reason, v.Limit, v.Remaining = reason, env.Size, h.elsewhere+max(h.unspent(), 0)
	wholeAt := h.wholeAt
	if h.owed.Amount > 0 {
		wholeAt = max(wholeAt, min(h.owed.fallsTo(0, h.perNs), env.Now.Add(clock.Stretch(env.refill()))).Add(env.handover()))
	}
	switch reason {
	case check.OverLimit:
		v.RetryAfter = h.retryAt(env, min(call.unpaid(), env.Size)).Sub(env.Now)
		v.Remaining = min(v.Remaining, max(call.unpaid()-1, 0))
	case check.Fenced:
		if v.Remaining, v.RetryAfter = h.available(env), h.lease.opensAt.Sub(env.Now); env.is(coordinator.TokenBucket) {
			wholeAt = h.lease.opensAt.Add(env.refill())
			v.RetryAfter += time.Duration(float64(clock.Stretch(env.refill())) * float64(min(call.Cost, env.Size)) / float64(max(env.Size, 1)))
		}
	case check.TooManyKeys:
		v.RetryAfter = aloneLasts
	default:
	}
	if v.RetryAfter = (v.RetryAfter + time.Millisecond - 1).Truncate(time.Millisecond); env.Link.Clock.Known() {
		v.ResetAtMs = env.Link.Clock.Span(max(wholeAt, env.Now.Add(v.RetryAfter))).LatestMs + 1
	}
}

// pay adds a cost from the holder's own part to what a call has taken.
func (h *Holder) pay(env *Env, call *Call, cost int64) {
	switch own, receipt := h.spend(env, cost), &call.Verdict.Receipt; {
	case receipt.Taken == 0:
		*receipt = own
	case cost > 0:
		receipt.Taken, receipt.From = receipt.Taken+cost, check.FromBoth
	}
}
