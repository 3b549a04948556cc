package part

import (
	"math"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// Past this many refunds on their way to the ledger, more are dropped.
const maxRefunds = 4096

// refund is for the ledger. Its amount is Taken, less the credits that were given back here.
type refund struct {
	check.Receipt
	givenHere float64
}

// Undo gives back up to amount of a receipt, and says how much.
func (h *Holder) Undo(env *Env, receipt check.Receipt, amount int64) int64 {
	amount = min(amount, receipt.Taken)
	memory := env.Policy.Memory()
	if memory > 0 && env.Now >= receipt.At.Add(env.Policy.Window) {
		return 0
	}
	rest := refund{Receipt: receipt}
	if rest.Taken = amount; receipt.From == check.FromEscrow && h.drawn != nil {
		rest.Taken -= h.drawn.undo(amount, receipt.At, memory)
	}
	switch {
	case env.is(coordinator.Concurrency):
		h.owed.remove(amount, 0, 0)
		rest.Taken = 0
	case env.is(coordinator.TokenBucket):
		h.undoInBucket(env, &rest)
	case receipt.From == check.FromHolder:
		rest.Taken -= h.owed.remove(amount, receipt.At, memory)
	}
	if rest.Taken > 0 && !h.refundToPool(env, rest) {
		amount -= rest.Taken
	}
	if h.lease != nil {
		h.serveWaiting(env)
	}
	return amount
}

// HandOver has the next step take all that the holder owes to the ledger, where another process
// can refund it. The channel is closed if that step is served.
func (h *Holder) HandOver(env *Env) <-chan struct{} {
	l := h.open(env)
	if l.handOver == nil {
		l.handOver = make(chan struct{})
	}
	return l.handOver
}

// Keep lets [Holder.Refund] give back an amount of a receipt that will never be undone. It needs
// no other step. memory is [Policy.Memory].
func (h *Holder) Keep(receipt check.Receipt, amount int64, memory time.Duration) {
	h.refundable.add(amount, receipt.At, receipt.From, memory)
}

// undoInBucket takes what it can of a refund off the holder's own debt. An admission that
// nobody saw is given back only in so far as the bucket cannot have regained it, since other
// calls may have been admitted on what it regained.
func (h *Holder) undoInBucket(env *Env, r *refund) {
	regained, onlyHere := 0.0, r.Unseen && r.From == check.FromHolder && r.At >= h.steadyAt
	if onlyHere {
		regained = float64(h.refundable.admittedAt-r.At) * h.perNs
	} else if r.Unseen {
		regained = regainedBy(env, r.At, env.Now)
	}
	r.givenHere = float64(h.owed.Amount) - h.owed.Progress
	if debt, some := less(r.Taken, regained); some {
		h.owed.Remove(debt)
	}
	if !onlyHere {
		// It may have taken another call's debt, whose own refund must then go to the pool.
		h.steadyAt = env.Now + 1
	}
	const notWorthATrip = 0.001
	if onlyHere || float64(r.Taken)-regained-r.givenHere < notWorthATrip {
		r.Taken = 0
	}
}

// Refund gives back up to amount of what this process lately admitted and kept, newest first.
func (h *Holder) Refund(env *Env, amount int64) (refunded int64) {
	r := &h.refundable
	if env.is(coordinator.TokenBucket) {
		// Drawn credit goes first, as the ledger may have no debt from which to take it.
		refunded = h.Undo(env, check.Receipt{Taken: r.amount, At: env.Now, From: check.FromEscrow}, amount)
		r.amount -= refunded
		return refunded
	}
	memory := env.Policy.Memory()
	for refunded < amount && len(r.batches) > 0 {
		last := &r.batches[len(r.batches)-1]
		earliest := last.backAt.Add(-memory - memory/ticksPerWindow)
		undone := h.Undo(env, check.Receipt{Taken: last.amount, At: earliest, From: last.from}, amount-refunded)
		if undone == 0 {
			break
		}
		if refunded, last.amount = refunded+undone, last.amount-undone; last.amount == 0 {
			r.batches = r.batches[:len(r.batches)-1]
		}
	}
	return refunded
}

// less returns a debt of amount less some credits, if any is left.
func less(amount int64, credits float64) (debt coordinator.Debt, left bool) {
	if credits >= float64(amount) {
		return debt, false
	}
	whole, fraction := math.Modf(credits)
	return coordinator.Debt{Amount: amount - int64(whole), Progress: fraction}, true
}

func (h *Holder) refundToPool(env *Env, r refund) (queued bool) {
	l := h.open(env)
	if len(l.refunds) >= maxRefunds {
		return false
	}
	l.refunds = append(l.refunds, r)
	return true
}

// refundsOwnDebt reports whether a sliding window's refund is for debt that may still be here.
// That debt must go to the ledger with it, or the ledger would take off a later call's instead.
func (l *lease) refundsOwnDebt(env *Env) bool {
	return env.is(coordinator.SlidingWindow) && slices.ContainsFunc(l.refunds, func(r refund) bool { return r.From == check.FromBoth })
}

// regainedBy is the most that the whole bucket can gain between two readings.
func regainedBy(env *Env, from, to clock.Mono) float64 {
	return stock.Regained(env.Size, clock.Stretch(to.Sub(from)).Microseconds()+2000, max(env.RefillUs, 1))
}

// takeRefunds moves refunds into a request. One for a bucket's unseen admission is cut by all
// that the bucket can regain before the request's deadline.
func (l *lease) takeRefunds(env *Env, r *coordinator.StockRequest) {
	if len(l.refunds) == 0 {
		return
	}
	count := min(len(l.refunds), coordinator.MaxStockEntries)
	span := env.Link.Clock.Span(env.Now)
	r.RefundByMs = span.EarliestMs + coordinator.BaseHorizonMs
	for _, refund := range l.refunds[:count] {
		if refund.Unseen && env.is(coordinator.TokenBucket) {
			// Give it long enough to arrive, or for a slow bucket as long as a hundredth of it takes to come back.
			patience := max(env.pace().Milliseconds(), int64(float64(env.RefillUs)/1e5*float64(refund.Taken)/float64(max(env.Size, 1))))
			r.RefundByMs = min(r.RefundByMs, span.LatestMs+patience)
		}
	}
	for _, refund := range l.refunds[:count] {
		debt, left := less(refund.Taken, refund.givenHere)
		if env.is(coordinator.SlidingWindow) {
			debt.BackAtMs = env.Policy.BackAtMs(env.Link, refund.At)
		} else if refund.Unseen {
			debt, left = less(refund.Taken, refund.givenHere+regainedBy(env, refund.At, env.Link.Clock.HasReached(r.RefundByMs)))
		}
		if left {
			r.Refunds = append(r.Refunds, debt)
		}
	}
	if l.refunds = l.refunds[count:]; len(l.refunds) == 0 {
		l.refunds = nil
	}
}
