package part

import (
	"math"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// Past this many refunds on their way to the ledger, more are dropped.
const maxRefunds = 4096

// refund is for the ledger. Receipt.Taken is its amount.
type refund = check.Receipt

// Undo gives back up to amount of a receipt, and says how much.
func (h *Holder) Undo(env *Env, receipt check.Receipt, amount int64) int64 {
	amount = min(amount, receipt.Taken)
	memory := env.Policy.Memory()
	if memory > 0 && env.Now >= receipt.At.Add(env.Policy.Window) {
		return 0
	}
	h.spent.remove(amount, receipt.At, memory)
	left := amount
	switch {
	case env.is(coordinator.Concurrency):
		h.owed.remove(amount, 0, 0)
		left = 0
	case receipt.From == check.FromEscrow && h.drawn != nil:
		left -= h.drawn.undo(amount, receipt.At, memory)
	case env.is(coordinator.TokenBucket) && receipt.Unseen:
		if receipt.From == check.FromHolder && receipt.At >= h.steadyAt {
			// Later calls may already have been admitted on what the bucket regained of this one.
			if debt, some := less(amount, float64(h.spent.at-receipt.At)*h.perNs); some {
				h.owed.Remove(debt)
			}
			left = 0
		}
	case env.is(coordinator.TokenBucket) || receipt.From == check.FromHolder:
		left -= h.owed.remove(amount, receipt.At, memory)
	}
	if left > 0 && !h.refundToPool(env, receipt, left) {
		amount -= left
	}
	if h.lease != nil {
		h.serveWaiting(env)
	}
	return amount
}

// Refund gives back up to amount of what this process lately admitted, newest first.
func (h *Holder) Refund(env *Env, amount int64) (refunded int64) {
	if env.is(coordinator.TokenBucket) {
		return h.Undo(env, check.Receipt{Taken: h.spent.Amount, At: env.Now}, amount)
	}
	memory := env.Policy.Memory()
	for refunded < amount && len(h.spent.ticks) > 0 {
		last := h.spent.ticks[len(h.spent.ticks)-1]
		earliest := last.backAt.Add(-memory - memory/ticksPerWindow)
		undone := h.Undo(env, check.Receipt{Taken: last.amount, At: earliest}, amount-refunded)
		if undone == 0 {
			break
		}
		refunded += undone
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

func (h *Holder) refundToPool(env *Env, receipt check.Receipt, amount int64) (queued bool) {
	if env.is(coordinator.TokenBucket) && receipt.Unseen {
		if _, left := less(amount, regainedBy(env, receipt.At, env.Now)); !left {
			return true
		}
	}
	l := h.open(env)
	if len(l.refunds) >= maxRefunds {
		return false
	}
	receipt.Taken = amount
	l.refunds = append(l.refunds, receipt)
	return true
}

// regainedBy is the most that the whole bucket can gain between two readings.
func regainedBy(env *Env, from, to clock.Mono) float64 {
	return stock.Regained(env.Size, stretched(to.Sub(from)).Microseconds()+2000, max(env.RefillUs, 1))
}

// takeRefunds moves refunds into a request. A bucket cannot be given back an admission that
// nobody saw, in so far as it may have regained that credit by the time the refund arrives.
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
		debt, left := coordinator.Debt{Amount: refund.Taken}, true
		if env.is(coordinator.SlidingWindow) {
			debt.BackAtMs = env.Link.Clock.Span(refund.At).EarliestMs + r.Stock.WindowMs
		} else if refund.Unseen {
			debt, left = less(refund.Taken, regainedBy(env, refund.At, env.Link.Clock.HasReached(r.RefundByMs)))
		}
		if left {
			r.Refunds = append(r.Refunds, debt)
		}
	}
	if l.refunds = l.refunds[count:]; len(l.refunds) == 0 {
		l.refunds = nil
	}
}
