package part

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
)

// A refusal from the ledger answers calls for this long.
const refusalLasts = time.Second

// Accept takes the reply to the last request, or nil if there was none.
func (h *Holder) Accept(env *Env, reply *coordinator.StockReply) {
	l := h.lease
	l.out = false
	switch {
	case reply == nil:
		if l.retryAt = l.sentAt.Add(shortestPace); env.Link.Down {
			h.refuseWaiting(env, check.Unavailable)
		}
	case reply.Outcome == coordinator.Served:
		h.acceptServed(env, reply)
	case reply.Outcome == coordinator.Fenced:
		// The fence counts everything as spent, so the step's debts no longer matter.
		env.Tally.Fences++
		l.step, l.unconfirmed, l.opensAt = nil, 0, env.Now.Add(clock.Stretch(milliseconds(reply.PauseMs)))
		h.refuse(env, check.Fenced, min(refusalLasts, milliseconds(reply.PauseMs)))
	case reply.Outcome == coordinator.TooManyKeys:
		l.step, l.part = nil, 0
		h.refuse(env, check.TooManyKeys, refusalLasts)
	default:
		l.retryAt = env.Now.Add(refusalLasts)
		// A step this old can be dropped: its lease has ended, the ledger has counted the whole
		// part as spent, and that credit has come back.
		if env.Now.Sub(l.step.firstAt) > clock.Stretch(env.refill()+2*milliseconds(env.Policy.LeaseMs())) {
			l.step, l.unconfirmed = nil, 0
		}
		h.refuse(env, check.Unavailable, refusalLasts)
	}
}

func (h *Holder) refuse(env *Env, reason check.Reason, lasts time.Duration) {
	l := h.lease
	l.refusal, l.refusedUntil, l.forecast, l.short = reason, env.Now.Add(lasts), forecast{}, false
	h.resize(env)
	h.refuseWaiting(env, reason)
}

func (h *Holder) acceptServed(env *Env, reply *coordinator.StockReply) {
	l := h.lease
	answered := l.step
	asked := &answered.request
	if answered.handOver != nil {
		close(answered.handOver)
	}
	if reply.Kept < asked.Hold {
		env.Tally.WrittenOff += asked.Hold
	}
	env.Tally.Granted += reply.Granted + reply.Charged
	l.step, l.unconfirmed, l.refusedUntil = nil, 0, 0
	l.part, l.refillUs, l.until = reply.Kept+reply.Granted, reply.RefillUs, l.sentAt.Add(UsableFor(reply.LeaseMs))
	if l.part >= h.owed.Amount {
		l.coveredUntil = l.until
	}
	l.forecast, l.most = newForecast(env, reply, l.sentAt), reply.Most
	h.resize(env)
	if unused := h.serveCharged(env, reply.Charged, answered.firstAt); unused > 0 {
		h.refundToPool(env, refund{Receipt: check.Receipt{Taken: unused, At: answered.firstAt, Unseen: true}})
	}

	// Permits that were granted for the waiting calls go to them, even above the holder's share.
	if env.is(coordinator.Concurrency) {
		l.most = l.part
		h.resize(env)
	}
	var sent []*Call
	for call := range l.waiting.All {
		if call.sent {
			sent, call.sent = append(sent, call), false
		}
	}
	h.serveWaiting(env)
	for _, call := range sent {
		call.sent = true
	}
	if l.most = reply.Most; env.Policy.Mode != holder.Leased {
		l.most = 0
	}
	h.resize(env)

	if l.calledSteps++; !l.called {
		l.calledSteps = 0
	}
	h.weighReply(env, reply, asked.Want)
	h.denyHopeless(env)
	l.called = false
}

// weighReply sets short and capped. Waiting calls are served before parts are granted, so a key
// whose calls always waited would never get a part. A busy key is therefore marked short, and denies
// at once, when the pool is empty or it has competed with other holders for several steps.
func (h *Holder) weighReply(env *Env, reply *coordinator.StockReply, wanted int64) {
	const lastingSteps = 4
	l, free := h.lease, reply.Pool
	for _, d := range reply.Debts {
		free -= d.Amount
	}
	if l.busySteps++; !h.busy(env) {
		l.busySteps = 0
	}
	evenShare := env.Size / (reply.Rivals + 1)
	worthHolding := float64(evenShare)*h.demand.callsPerSecond() >= h.demand.costPerSecond()*0.99
	overloaded := env.is(coordinator.Concurrency) || h.demand.costPerSecond()*env.refill().Seconds() > 1.5*float64(l.part)
	// In a slow stock a denial costs its caller a long wait, so others' spare credit is worth waiting for.
	const slowRefill = 10 * time.Second
	overloaded = overloaded && (reply.Awaited == 0 || env.refill() < slowRefill)
	contested := reply.Rivals > 0 && overloaded && (l.busySteps >= lastingSteps || l.part > evenShare/2)
	l.short = l.busySteps > 0 && l.part < wanted && worthHolding && (free <= 0 && reply.Awaited == 0 || contested)
	l.capped = reply.Rivals > 0 && reply.Most < wanted && l.part >= reply.Most
}
