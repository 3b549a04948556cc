package part

import (
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
)

// Wait queues a call that [Holder.Take] could not decide.
func (h *Holder) Wait(call *Call) {
	h.lease.waiting.Add(call)
	h.lease.count(call)
}

// Refuse gives such a call its verdict instead.
func (h *Holder) Refuse(env *Env, call *Call) { h.conclude(env, call, check.Unavailable) }

// Cancel gives a verdict to a waiting call that has none.
func (h *Holder) Cancel(env *Env, call *Call) {
	if !call.Cancel() {
		return
	}
	if (call.heard || call.ownCreditBy != 0) && !env.Link.Down {
		h.conclude(env, call, check.OverLimit)
	} else {
		h.conclude(env, call, check.Unavailable)
	}
	h.serveWaiting(env)
}

// serveWaiting pays for the calls that the holder's own part now can, and that no step asks for.
func (h *Holder) serveWaiting(env *Env) {
	h.lease.serve(func(call *Call) bool {
		switch {
		case call.sent || call.Cost == 0:
			return false
		case call.unpaid() <= h.available(env):
			h.pay(env, call, call.unpaid())
			h.conclude(env, call, check.Admitted)
		case call.ownCreditBy != 0 && env.Now > call.ownCreditBy:
			h.conclude(env, call, check.OverLimit)
		default:
			return false
		}
		return true
	})
}

// serveCharged gives a reply's charge to the calls that its step asked for, in the ledger's
// order, and returns what is left.
func (h *Holder) serveCharged(env *Env, charged int64, askedAt clock.Mono) int64 {
	h.lease.serve(func(call *Call) bool {
		if !call.sent {
			return false
		}
		taken := min(call.unpaid(), charged)
		if taken == 0 || taken < call.unpaid() && !call.Partial {
			return false
		}
		if receipt := &call.Verdict.Receipt; receipt.Taken == 0 {
			*receipt = check.Receipt{At: askedAt, From: check.FromPool}
		}
		call.Verdict.Receipt.Taken, charged = call.Verdict.Receipt.Taken+taken, charged-taken
		if h.refundable.noteAdmission(askedAt); call.unpaid() > 0 {
			return false
		}
		h.conclude(env, call, check.Admitted)
		return true
	})
	return charged
}

// denyHopeless ends the wait of the calls for which a reply shows no credit coming.
func (h *Holder) denyHopeless(env *Env) {
	ahead := int64(0)
	h.lease.serve(func(call *Call) bool {
		call.sent, call.asked, call.heard = false, call.asked || call.sent, true
		switch {
		case call.ownCreditBy != 0, !call.asked && env.Policy.Mode == holder.Strict:
			return false
		case call.Cost == 0:
			h.conclude(env, call, check.Admitted)
		case h.worthWaiting(env, call, ahead):
			ahead += call.unpaid()
			return false
		default:
			h.conclude(env, call, check.OverLimit)
		}
		return true
	})
}

// RefuseAll ends the wait of every call, as in an outage.
func (h *Holder) RefuseAll(env *Env) {
	if h.lease != nil {
		h.refuseWaiting(env, check.Unavailable)
	}
}

func (h *Holder) refuseWaiting(env *Env, reason check.Reason) {
	h.lease.serve(func(call *Call) bool {
		h.conclude(env, call, reason)
		return true
	})
}
