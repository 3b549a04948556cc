package part

import (
	"cmp"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/stock"
)

const (
	// Debt that takes longer to come back goes to the ledger on every trip. A holder that is
	// killed then delays little credit, as its whole part counts as spent when its lease ends.
	longestKeptDebt = time.Minute
	refusalLasts    = time.Second
)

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
	l.step = &step{firstAt: env.Now, returned: l.part - keep}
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
	// While the pool can replace them, spent credits are better there: the pool is larger, so it refills faster.
	replaceable := l.forecast.free(env.Now) >= h.owed.Amount+h.headroom(env)
	if keep == 0 && l.part > 0 || env.Leaving || replaceable || env.refill() > longestKeptDebt || h.allowanceIsLow(env) || l.refundsOwnDebt(env) {
		amount = h.owed.Amount
		keep -= min(max(amount-(live-keep), 0), keep)
	}
	if amount > 0 {
		h.steadyAt = env.Now + 1
	}
	moved := h.owed.split(amount)
	appendDebts(env, r, &moved)
	l.unconfirmed = max(amount-(live-keep), 0)
	if h.drawn != nil && (env.Leaving || env.Allowance.Credits == 0) {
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
	if reply.Kept < asked.Hold {
		env.Tally.WrittenOff += asked.Hold
	}
	env.Tally.Granted += reply.Granted + reply.Charged
	l.step, l.unconfirmed, l.refusedUntil = nil, 0, 0
	l.part, l.refillUs, l.until = reply.Kept+reply.Granted, reply.RefillUs, l.sentAt.Add(usableFor(reply.LeaseMs))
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

// weighReply sets short and capped. Waiting calls spend the pool, which then has nothing to grant
// as a part. So a busy key stops its calls waiting once the pool is empty, or it has competed
// with other holders for several steps.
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
