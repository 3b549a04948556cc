package stocks

import (
	"slices"
	"time"

	"github.com/tranche/tranche/internal/ideal"
)

// keyRefund is the answer to a call of Limiter.Refund.
type keyRefund struct {
	by     *agent
	key    string
	at     time.Time
	amount int64
}

// trouble is a time in which an agent's link was cut or lossy.
type trouble struct {
	of       *agent
	from, to time.Time
}

func (a *admission) net() int64 {
	cost := a.Cost
	for _, refund := range a.Refunds {
		cost -= refund.Amount
	}
	return cost
}

// assignRefunds takes each refund by key off the calls that its agent began last. No other
// choice lowers more spans, so any overshoot that remains is real.
func (w *world) assignRefunds() {
	w.t.Helper()
	for _, calls := range w.admitted {
		slices.SortFunc(calls, func(a, b admission) int { return b.Began.Compare(a.Began) })
	}
	for _, r := range w.byKey {
		for i := range w.admitted[r.key] {
			call := &w.admitted[r.key][i]
			if amount := min(r.amount, call.net()); amount > 0 && call.by == r.by && !call.Ended.After(r.at) {
				call.Refunds, r.amount = append(call.Refunds, ideal.Refund{Began: r.at, Ended: r.at, Amount: amount}), r.amount-amount
			}
		}
		if r.amount > 0 {
			w.missed("key %q: at %s an agent refunded %d more than it had admitted", r.key, r.at.Format("15:04:05.000"), r.amount)
		}
	}
	w.byKey = nil
}

// withLateRefunds lets each refund last until it has surely reached the ledger, which it does in
// the background, once the links let it. In a region another agent may send it, after a wait.
func (w *world) withLateRefunds(call admission) ideal.Call {
	takes := 3 * time.Second
	if call.by.escrow != nil {
		takes *= 2
	}
	call.Refunds = slices.Clone(call.Refunds)
	for i := range call.Refunds {
		due := call.Refunds[i].Ended.Add(takes)
		for _, t := range w.troubles {
			mayCarry := t.of == call.by || t.of.escrow != nil && t.of.escrow == call.by.escrow
			if mended := t.to.Add(takes); mayCarry && t.from.Before(due) && mended.After(due) {
				due = mended
			}
		}
		call.Refunds[i].Ended = due
	}
	return call.Call
}
