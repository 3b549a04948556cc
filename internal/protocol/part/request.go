package part

import (
	"cmp"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// If a refill takes longer than this, every trip hands all debt to the ledger, with the part that it
// used. The part stays small, which matters because a killed holder's whole part counts as spent.
const longestKeptDebt = time.Minute

// Request returns what to send, if a trip is still needed. [Holder.Accept] must follow.
func (h *Holder) Request(env *Env) (coordinator.StockRequest, bool) {
	if h.allowanceIsLow(env) {
		h.open(env)
	}
	if h.lease == nil || !h.planTrip(env).Trip {
		return coordinator.StockRequest{}, false
	}
	l := h.lease
	repeat := l.step != nil
	if !repeat {
		h.beginStep(env)
	}
	l.out, l.sentAt = true, env.Now
	request := l.step.request
	request.Calls = l.calls(repeat)
	return request, true
}

// beginStep decides what to keep, and gives up the rest at once.
func (h *Holder) beginStep(env *Env) {
	l, busy := h.lease, h.busy(env)
	l.steps++
	r := env.Policy.request(env.Key, l.id)
	r.Step, r.Terms.Limit, r.RefillUs = l.steps, env.Size, env.RefillUs

	keep := l.usable(env.Now)
	if !busy {
		keep = 0
	} else if l.unsent > 0 {
		// What is left is too little for the calls, but may do together with the pool's.
		keep -= min(keep, max(h.unspent(), 0))
	}
	if env.is(coordinator.Concurrency) {
		// Even if the lease has lapsed, a permit may still rely on an earlier and longer one.
		keep = min(max(keep, h.owed.Amount), l.part)
	} else {
		keep = h.handOver(env, &r, keep)
	}
	l.step = &step{firstAt: env.Now, returned: l.part - keep, handOver: l.handOver}
	l.handOver = nil
	env.Tally.Returned += l.part - keep
	l.part = keep
	h.resize(env)

	r.Hold, r.Spare = keep, min(max(keep+h.allowance-h.owed.Amount, 0), keep)
	if r.Want = min(h.owed.Amount, keep); env.is(coordinator.Concurrency) {
		r.Want = min(h.owed.Amount+l.queued, env.Size)
	}
	switch {
	case busy && l.unsent > 0 && l.forecast.rivals == 0:
		// A caller who waits makes no more calls meanwhile, so demand is higher than it seems.
		const growth = 4
		r.Want = min(r.Want+growth*h.headroom(env), env.Size)
	case busy:
		r.Want = min(r.Want+h.headroom(env), env.Size)
	}
	// In millionths of the stock a second, which fits any limit.
	r.Demand = int64(min(h.demand.costPerSecond()*1e6/float64(max(env.Size, 1))+1, coordinator.MaxWeight))
	l.takeRefunds(env, &r)
	l.step.request = r
}

// handOver moves debt into the request, and returns how much of the part is still kept.
func (h *Holder) handOver(env *Env, r *coordinator.StockRequest, keep int64) int64 {
	// live is the part that the ledger has not yet counted as spent.
	l, live := h.lease, h.lease.part
	if env.Now >= l.until {
		live = 0
	}
	amount := max(h.owed.Amount-h.allowance-keep, 0)
	// If the pool has enough to replace them, spent credits are swapped for fresh ones. The pool is larger, so it refills faster.
	replaceable := l.forecast.free(env.Now) >= h.owed.Amount+h.headroom(env)
	forRefund := l.handOver != nil || l.refundsOwnDebt(env)
	if keep == 0 && l.part > 0 || env.Leaving || replaceable || env.refill() > longestKeptDebt || h.allowanceIsLow(env) || forRefund {
		amount = h.owed.Amount
		keep -= min(max(amount-(live-keep), 0), keep)
	}
	if amount > 0 {
		h.steadyAt = env.Now + 1
	}
	moved := h.owed.split(amount)
	appendDebts(env, r, &moved)
	l.unconfirmed = max(amount-(live-keep), 0)
	if h.drawn != nil && (env.Leaving || l.handOver != nil || env.Allowance.Credits == 0) {
		own := h.drawn.own()
		appendDebts(env, r, &own)
		h.drawn, l.unconfirmed = nil, l.unconfirmed+own.Amount
	}
	return keep
}

// appendDebts dates a sliding window's debts by the coordinator's clock at its latest.
func appendDebts(env *Env, r *coordinator.StockRequest, d *debt) {
	if len(d.ticks) == 0 && d.Amount > 0 {
		r.Debts = append(r.Debts, coordinator.Debt{Amount: min(d.Amount, coordinator.MaxLimit), Progress: d.Progress})
	}
	for _, t := range d.ticks {
		atMs := stock.SlotEndMs(env.Link.Clock.Span(t.backAt).LatestMs+1, r.Stock.WindowMs)
		index, found := slices.BinarySearchFunc(r.Debts, atMs, func(d coordinator.Debt, atMs int64) int { return cmp.Compare(d.BackAtMs, atMs) })
		if !found {
			r.Debts = slices.Insert(r.Debts, index, coordinator.Debt{BackAtMs: atMs})
		}
		r.Debts[index].Amount = min(r.Debts[index].Amount+t.amount, coordinator.MaxLimit)
	}
}

// calls lists the waiting calls for a step. A repeat asks for no new ones, since the ledger
// may have charged before they began.
func (l *lease) calls(repeat bool) (runs []coordinator.Calls) {
	full := false
	l.serve(func(call *Call) bool {
		if full || call.ownCreditBy != 0 || repeat && !call.sent {
			return false
		}
		run := coordinator.Calls{Cost: call.Cost, Count: 1}
		if call.Partial {
			run = coordinator.Calls{Cost: 1, Count: call.unpaid()}
		}
		switch last := len(runs) - 1; {
		case call.Cost == 0:
		case last >= 0 && runs[last].Cost == run.Cost:
			runs[last].Count = min(runs[last].Count+run.Count, coordinator.MaxLimit)
		case len(runs) == coordinator.MaxStockEntries:
			full = true
			return false
		default:
			runs = append(runs, run)
		}
		call.sent = true
		call.Depart()
		return false
	})
	return runs
}
