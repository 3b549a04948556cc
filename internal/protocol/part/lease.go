package part

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
)

// lease is a holder's business with the ledger.
type lease struct {
	id    coordinator.HolderID
	steps int64
	// part may be used before `until`, and refills in refillUs. most is how much of it the ledger wants used.
	part, most, refillUs int64
	until                clock.Mono
	// coveredUntil follows until for as long as the part covers every permit.
	coveredUntil clock.Mono
	// unconfirmed is debt from the allowance that is on its way to the ledger.
	unconfirmed int64

	// step has been sent and not answered. out says that a trip has it now.
	step            *step
	out             bool
	sentAt, retryAt clock.Mono
	refunds         []refund
	// handOver is set if the next step must take all debt to the ledger.
	handOver chan struct{}

	waiting check.Queue[*Call]
	// queued is the cost of the calls that wait for the ledger, and promised that of the others.
	// unsent counts those of the first kind that no step asks for.
	queued, promised, unsent int64

	forecast forecast
	// short says that the holder wants more and has all that it can get, and capped that the ledger
	// limits it for others' sake.
	short, capped bool
	// called says that a call has found no credit since the last reply, and calledSteps for how many replies in a row.
	called      bool
	calledSteps int
	// busySteps counts the last steps in a row that found the key busy.
	busySteps int
	// refusal answers calls until refusedUntil. opensAt is when a fence ends.
	refusal               check.Reason
	refusedUntil, opensAt clock.Mono
}

// step is a request that is sent until it is answered.
type step struct {
	request coordinator.StockRequest
	firstAt clock.Mono
	// returned is the credit that it gives back.
	returned int64
	// handOver, if set, is closed when the step is served.
	handOver chan struct{}
}

func (h *Holder) open(env *Env) *lease {
	if h.lease == nil {
		h.lease = &lease{id: coordinator.HolderID(max(env.Random(), 1)), sentAt: env.Now.Add(-longestSilence)}
	}
	return h.lease
}

func (l *lease) usable(now clock.Mono) int64 {
	if now >= l.until {
		return 0
	}
	return min(l.part, l.most)
}

// inTransit is the unspent credit on its way back to the ledger.
func (l *lease) inTransit() int64 {
	if l.step == nil {
		return 0
	}
	credit := l.step.returned
	for _, d := range l.step.request.Debts {
		credit -= d.Amount
	}
	return credit + l.unconfirmed
}

// foresees reports whether the forecast can stand in for a trip.
func (l *lease) foresees(env *Env) bool {
	changing := len(l.refunds) > 0 || l.part > l.usable(env.Now) || l.step != nil && (l.step.returned > 0 || len(l.step.request.Refunds) > 0)
	return env.Policy.Mode != holder.Strict && env.Now < l.forecast.staleAt && !changing
}

func (l *lease) count(call *Call) {
	if call.ownCreditBy != 0 {
		l.promised += call.Cost
		return
	}
	if l.queued = min(l.queued+call.unpaid(), coordinator.MaxLimit); !call.sent {
		l.unsent++
	}
}

// serve is [check.Queue.Serve], which keeps the counts.
func (l *lease) serve(decide func(*Call) bool) {
	l.queued, l.promised, l.unsent = 0, 0, 0
	l.waiting.Serve(func(call *Call) bool {
		decided := decide(call)
		if !decided {
			l.count(call)
		}
		return decided
	})
}
