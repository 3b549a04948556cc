package part

import (
	"cmp"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// A forecast is trusted this long: briefly if others have parts, as they may give them back at any time.
const aloneLasts, contestedLasts = time.Second, 200 * time.Millisecond

// forecast is the ledger's pool as of the last reply. It is dated from when the request
// left, so it says what a request that leaves now would find. The zero value knows nothing.
type forecast struct {
	pool                       int64
	owed                       debt
	perNs                      float64
	elsewhere, awaited, rivals int64
	// lag is how much later than forecast the credit has surely come back.
	lag              time.Duration
	heardAt, staleAt clock.Mono
}

func newForecast(env *Env, reply *coordinator.StockReply, sent clock.Mono) forecast {
	f := forecast{
		pool: reply.Pool, elsewhere: reply.Elsewhere, awaited: reply.Awaited, rivals: reply.Rivals,
		owed: debt{at: sent}, perNs: env.perNs(reply.Pool, reply.RefillUs),
		lag: env.Now.Sub(sent) + 2*time.Millisecond, heardAt: env.Now, staleAt: env.Now.Add(aloneLasts),
	}
	if reply.Elsewhere > 0 {
		f.staleAt = env.Now.Add(contestedLasts)
	}
	for _, d := range reply.Debts {
		if f.owed.Add(d); d.BackAtMs > 0 {
			f.owed.ticks = append(f.owed.ticks, tick{sent.Add(clock.Stretch(milliseconds(d.BackAtMs - reply.NowMs))), d.Amount})
		}
	}
	return f
}

func (f *forecast) free(now clock.Mono) int64 {
	f.owed.advance(max(now, f.owed.at), f.perNs)
	return max(f.pool-f.owed.Amount, 0)
}

func (f *forecast) fresh(env *Env) bool { return env.Now.Sub(f.heardAt) <= env.pace() }

// regains is what comes back to the pool in a time from the last call of free.
func (f *forecast) regains(within time.Duration) (credits int64) {
	for _, t := range f.owed.ticks {
		if t.backAt.Sub(f.owed.at) <= within {
			credits += t.amount
		}
	}
	return credits + min(int64(f.owed.Progress+f.perNs*float64(within)), f.pool)
}

// fitsAt returns when the pool will surely have room for a cost, if nobody else calls.
func (f *forecast) fitsAt(env *Env, cost int64) clock.Mono {
	free := f.free(env.Now)
	owed := f.owed
	if free > 0 && (f.rivals > 0 || !f.fresh(env)) {
		// Others may already have taken what was free.
		owed.Amount += free
	}
	if at := owed.fallsTo(f.pool-cost, f.perNs); at != clock.Never && (owed.Amount == f.owed.Amount || cost < f.pool || f.perNs > 0) {
		return at.Add(f.lag)
	}
	return clock.Never
}

// retryAt returns when a call of this cost will be admitted, if nobody else calls.
func (h *Holder) retryAt(env *Env, cost int64) clock.Mono {
	pace := env.pace()
	if env.is(coordinator.Concurrency) {
		// Nobody knows when a permit will be released.
		return env.Now.Add(min(500*time.Millisecond, env.Policy.TTL/2))
	}
	// A part that goes back meanwhile takes its debt along, which is then dated a little later.
	handover := env.handover()
	at := h.owed.fallsTo(h.usable-cost, h.perNs)
	if at != clock.Never && at.Sub(env.Now) >= pace {
		at = at.Add(handover)
	}
	// A retry within a round trip may be denied without asking the pool; see hopeless.
	at = min(at, max(h.lease.forecast.fitsAt(env, cost), env.Now.Add(pace)))
	at = min(at, h.fitsTogetherAt(env, cost))
	// At worst the whole stock is spent, in parts that have yet to go back.
	worst := clock.Stretch(env.refill()) + handover
	if env.is(coordinator.TokenBucket) {
		worst = longestSilence + 2*pace + time.Duration(float64(worst)*float64(cost)/float64(max(env.Size, 1)))
	}
	return min(at, env.Now.Add(worst))
}

// fitsTogetherAt returns when the pool and the holder's own part will have room for a cost between them.
func (h *Holder) fitsTogetherAt(env *Env, cost int64) clock.Mono {
	f := &h.lease.forecast
	if f.rivals > 0 || !f.fresh(env) {
		return clock.Never
	}
	both := debt{Owed: f.owed.Owed, at: env.Now, ticks: slices.Concat(f.owed.ticks, h.owed.ticks)}
	both.Add(coordinator.Debt{Amount: h.owed.Amount, Progress: h.owed.Progress})
	slices.SortFunc(both.ticks, func(a, b tick) int { return cmp.Compare(a.backAt, b.backAt) })
	if h.lease.part > 0 && env.is(coordinator.TokenBucket) {
		// Until the part goes back, one of the two may be full and gain nothing.
		both.at = max(env.Now, h.demand.lastCall.Add(longestSilence))
	}
	at := both.fallsTo(f.pool+min(h.lease.part, h.usable)-cost, f.perNs+env.perNs(min(h.lease.part, h.usable), h.lease.refillUs))
	if at == clock.Never {
		return at
	}
	return max(at, env.Now).Add(f.lag + env.handover())
}

// estimate updates what callers are told of the rest of the stock.
func (h *Holder) estimate(env *Env) {
	l := h.lease
	if l == nil || l.forecast.staleAt == 0 {
		if h.elsewhere = max(env.Size-h.allowance, 0); h.drawn != nil {
			h.elsewhere = max(h.elsewhere-h.drawn.Amount, 0)
		}
		return
	}
	f := &l.forecast
	h.elsewhere = max(f.free(env.Now)+f.awaited-h.allowance+l.inTransit(), 0)
	if env.is(coordinator.Concurrency) {
		h.wholeAt = env.Now.Add(env.Policy.TTL)
		return
	}
	h.wholeAt = env.Now
	if f.owed.Amount > 0 {
		h.wholeAt = min(f.owed.fallsTo(0, f.perNs), env.Now.Add(clock.Stretch(env.refill())+env.handover())).Add(f.lag)
	}
	if f.elsewhere > f.awaited || l.step != nil && len(l.step.request.Debts) > 0 {
		h.wholeAt = max(h.wholeAt, env.Now.Add(clock.Stretch(env.refill())+env.handover()))
	}
}
