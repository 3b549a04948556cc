package federate

import (
	"time"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/clock"
)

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
