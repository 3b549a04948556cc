package part

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// Holder is one key in one process. The zero value has nothing and owes nothing.
type Holder struct {
	// owed is what this process must answer for: all that it admitted by itself, until the
	// credit comes back or the debt is handed to the ledger.
	owed       debt
	refundable refundable
	demand     demand

	// allowance is the seat's part, or 0 if the escrow counts it. usable is that plus the leased part.
	// A bucket's debt drains at perNs. Since steadyAt that rate has not changed, and no debt has left.
	allowance, usable int64
	perNs             float64
	steadyAt          clock.Mono
	// The warm path serves until warmUntil. It leaves the last low credits to a step, which starts a trip.
	warmUntil clock.Mono
	low       int64
	// These are estimates for callers: the unspent credit outside this holder, and when all of that is back.
	elsewhere int64
	wholeAt   clock.Mono

	// lease is nil unless the holder has a part, a trip or a recent reply. drawn is nil unless the escrow has paid for its calls.
	lease *lease
	drawn *drawn
}

// Admit is the warm path, which needs no other step. It admits a call if that calls for no
// trip. seatUntil is when the allowance lapses, and memory is [Policy.Memory].
func (h *Holder) Admit(now clock.Mono, cost int64, seatUntil clock.Mono, memory time.Duration) (remaining int64, wholeAt clock.Mono, ok bool) {
	if now = max(now, h.owed.at); now >= h.warmUntil || h.allowance > 0 && now >= seatUntil {
		return 0, 0, false
	}
	if h.owed.advance(now, h.perNs); cost <= 0 || cost > h.unspent()-h.low {
		return 0, 0, false
	}
	h.demand.note(now, cost)
	h.owed.add(cost, now, memory)
	h.refundable.add(cost, now, check.FromHolder, memory)
	return h.elsewhere + h.unspent(), max(h.wholeAt, h.owed.fallsTo(0, h.perNs)), true
}

func (h *Holder) unspent() int64 { return h.usable - h.owed.Amount }

// CatchUp begins a step.
func (h *Holder) CatchUp(env *Env) {
	if env.Now = max(env.Now, h.owed.at); h.steadyAt == 0 {
		h.steadyAt = env.Now
	}
	if l := h.lease; l != nil && l.part > 0 && env.Now >= l.until {
		// The part has lapsed at some time since the last step, so it is given no refill at all.
		h.resize(env)
	}
	h.owed.advance(env.Now, h.perNs)
	h.demand.fade(env.Now)
	h.resize(env)
	h.refundable.age(env)
	h.ageDrawn(env)
	if h.lease != nil {
		h.serveWaiting(env)
	}
}

// resize works out what may be spent. It never lowers what is owed, so it is safe for an
// allowance or a part to end at any time.
func (h *Holder) resize(env *Env) {
	part, refillUs, unconfirmed := int64(0), env.RefillUs, int64(0)
	if l := h.lease; l != nil {
		part, refillUs, unconfirmed = l.usable(env.Now), l.refillUs, l.unconfirmed
	}
	// A seat that has lapsed still refills what it spent, as its share stays set aside for that long.
	a := env.Allowance
	if h.allowance = a.Credits; a.Shared || a.Lapsed && h.lease != nil && h.lease.part > 0 {
		h.allowance = 0
	}
	// Credit whose debt is on its way to the ledger is neither spent nor refilled, as the pool
	// may be too small to take that debt on.
	seated, leased := max(h.allowance-unconfirmed, 0), max(part-max(unconfirmed-h.allowance, 0), 0)
	if h.usable = h.allowance + part - unconfirmed; a.Lapsed {
		h.usable -= h.allowance
	}
	if perNs := env.perNs(seated, env.RefillUs) + env.perNs(leased, refillUs); perNs != h.perNs {
		h.perNs, h.steadyAt = perNs, max(h.steadyAt, env.Now)
	}
}

// spend admits a cost from this process's own part.
func (h *Holder) spend(env *Env, cost int64) check.Receipt {
	if cost > 0 {
		h.owed.add(cost, env.Now, env.Policy.Memory())
		h.refundable.noteAdmission(env.Now)
	}
	return check.Receipt{Taken: cost, At: env.Now}
}

// available is what a new call may take. For a permit, the lease must last half a ttl more.
func (h *Holder) available(env *Env) int64 {
	if env.is(coordinator.Concurrency) && (h.lease == nil || h.lease.until.Sub(env.Now) < env.Policy.TTL/2) {
		return 0
	}
	return max(h.unspent(), 0)
}

// Revise forgets what the ledger said under the key's earlier terms. If the stock has shrunk, the part is given back.
func (h *Holder) Revise(env *Env, smaller bool) {
	if l := h.lease; l != nil {
		if l.forecast, l.short, l.refusedUntil, l.retryAt = (forecast{}), false, 0, 0; smaller {
			l.most = 0
		}
		h.resize(env)
	}
}

// CoveredUntil is the latest that a permit may expire.
func (h *Holder) CoveredUntil() clock.Mono {
	if h.lease == nil {
		return 0
	}
	return h.lease.coveredUntil
}

// settled reports whether the ledger has confirmed all that was spent from an allowance
// that has now ended.
func (h *Holder) settled(env *Env) bool {
	covered := int64(0)
	if l := h.lease; l != nil {
		covered = l.usable(env.Now) - l.unconfirmed
	}
	return h.drawn == nil && h.owed.Amount <= covered
}

// Empty reports whether the holder could be forgotten with no harm to the bound.
func (h *Holder) Empty() bool { return h.lease == nil && h.drawn == nil && h.owed.Amount == 0 }

// Finished reports whether the driver should forget the holder. One that is empty stays, unless
// it is leaving, for as long as [Holder.Refund] could return anything.
func (h *Holder) Finished(env *Env) bool { return h.Empty() && (env.Leaving || h.refundable.empty()) }

// LastCall is when the key was last called.
func (h *Holder) LastCall() clock.Mono { return h.demand.lastCall }

// Abandon forgets all that the ledger has not confirmed, for a process that makes no more trips.
func (h *Holder) Abandon(env *Env) {
	if l := h.lease; l != nil {
		h.RefuseAll(env)
		env.Tally.WrittenOff += max(l.part-h.owed.Amount, 0) + max(l.inTransit(), 0)
	}
	*h = Holder{}
}

// OnlyPermits reports whether all that the holder has left is the part under its permits.
func (h *Holder) OnlyPermits(env *Env) bool {
	l := h.lease
	return env.is(coordinator.Concurrency) && (l == nil || l.part <= h.owed.Amount && (l.step == nil || l.step.returned == 0 && l.part > 0))
}
