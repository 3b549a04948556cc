package stocks

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/regional"
)

// account is what one agent has told the ledger of a sliding window's key. Agents
// that share an escrow refund each other's calls, so they have one between them.
type account struct {
	link   *link
	escrow regional.RegionalEscrow
	key    string
}

// step names a request, which may arrive more than once.
type step struct {
	holder coordinator.HolderID
	number int64
}

// audit checks that no sliding refund reaches the ledger before its debt. Callers seldom see
// that fault: the ledger takes off another call's debt, which is often only a little later.
func (w *world) audit(l *link, r *coordinator.StockRequest, reply *coordinator.StockReply) {
	if r.Stock.Algorithm != coordinator.SlidingWindow || r.Key == "" || reply.Outcome != coordinator.Served {
		return
	}
	of := account{link: l, key: r.Key}
	if l.escrow != nil {
		of = account{escrow: l.escrow, key: r.Key}
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if reply.Charged > 0 {
		w.debts[of] = append(w.debts[of], coordinator.Debt{Amount: reply.Charged, BackAtMs: reply.NowMs + r.Stock.WindowMs})
	}
	if w.audited[step{r.Holder, r.Step}] {
		return
	}
	w.audited[step{r.Holder, r.Step}], w.debts[of] = true, append(w.debts[of], r.Debts...)
	for _, refund := range r.Refunds {
		w.debts[of] = append(w.debts[of], coordinator.Debt{Amount: -refund.Amount, BackAtMs: refund.BackAtMs})
		owed := int64(0)
		for _, debt := range w.debts[of] {
			if debt.BackAtMs >= refund.BackAtMs {
				owed += debt.Amount
			}
		}
		if owed < 0 && refund.BackAtMs > reply.NowMs {
			w.missed("key %q: the refund %+v is for %d more than its sender owes the ledger", r.Key, refund, -owed)
		}
	}
}
