// Package keytable runs plain policies on real clocks and locks: an index of keys,
// a holder for each, their timers, and the bound on how many stay in memory.
package keytable

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/puzpuzpuz/xsync/v4"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
)

// Table is the meter of a plain policy: one holder for each key.
type Table struct {
	entries index
	keys    *Keys
	uplink  *uplink.Uplink
	lane    *uplink.Lane
	counts  *meter.Counts
	// usual is the cycle with the policy's own period. cycles has it too.
	period coordinator.Period
	usual  *cycle
	cycles *xsync.Map[coordinator.Period, *cycle]
	// revising is held to add a cycle, or to change them all.
	revising    sync.Mutex
	seatAgainAt atomic.Int64
	closed      atomic.Bool
	// unwatch is nil if keys have no settings.
	unwatch func()
}

// NewTable returns an empty table, whose keys count towards the bound.
func (k *Keys) NewTable(s *meter.Settings, counts *meter.Counts) *Table {
	t := &Table{keys: k, uplink: k.uplink, lane: k.uplink.NewLane(s.Name), counts: counts, period: s.Period}
	t.cycles = xsync.NewMap[coordinator.Period, *cycle]()
	t.usual = t.newCycle(&revision{Settings: s})
	if s.Source != nil {
		t.unwatch = s.Source.Watch(t)
	}
	k.tables.Store(t, struct{}{})
	return t
}

// Admit implements [meter.Meter], from the key's loan and without a lock.
func (t *Table) Admit(key string, cost int64) (limit, remaining, resetAtMs int64) {
	e := t.entries.find(key)
	if e == nil {
		return 0, 0, 0
	}
	if limit = e.limit.Load(); limit == 0 || uint32(e.loan.Load()) == 0 {
		return 0, 0, 0
	}
	remaining, spent := e.spendLoan(t.uplink.Now(), cost)
	if !spent {
		return 0, 0, 0
	}
	t.counts.AdmitWarm(e.stripe, cost)
	return limit, min(remaining, limit), e.resetAtMs.Load()
}

// Receipt implements [meter.Meter].
func (t *Table) Receipt(key string, cost, resetAtMs int64) meter.Taken {
	if e := t.entries.findSurely(key); e != nil {
		return meter.Admitted(e, key, cost, resetAtMs)
	}
	return meter.Taken{}
}

// LedgerKey implements [meter.Meter].
func (*Table) LedgerKey(key string) string { return key }

// Take implements [meter.Meter].
func (t *Table) Take(key string, ask check.Ask, waits *meter.WaitSet) (meter.Taken, *meter.WaitSet) {
	t.keepSeated(t.usual.current.Load())
	for {
		e := t.entries.find(key)
		if e == nil {
			var result meter.Taken
			var waiting *meter.WaitSet
			if e, result, waiting = t.takeCold(key, ask, waits); e == nil {
				return result, waiting
			}
		}
		if t.closed.Load() {
			e.evict(func(*holder.Env) bool { return true })
			return meter.Taken{Verdict: check.Verdict{Reason: check.Unavailable, Limit: e.limit.Load()}}, nil
		}
		if result, denied := e.denyWarm(ask.Cost); denied {
			return result, nil
		}
		// An entry that was evicted meanwhile has left the table, so the next try makes a new one.
		if result, waiting, live := e.take(ask, waits); live {
			return result, waiting
		}
	}
}

// takeCold answers a call on a key that has no entry, or returns an entry for it. The
// allowance comes first, so that slow keys never need one.
func (t *Table) takeCold(key string, ask check.Ask, waits *meter.WaitSet) (*entry, meter.Taken, *meter.WaitSet) {
	current := t.usual.current.Load()
	terms := current.TermsOf(key)
	if terms.Blocked {
		return nil, meter.Blocked(&terms), nil
	}
	c := t.cycleOf(terms.Period)
	if c.mayUseAllowance(current, ask) {
		if result, waiting, taken := c.allowances.Take(current.charge(key, &terms, ask.Cost), waits); taken {
			return nil, result, waiting
		}
	}
	refusal := meter.Taken{Verdict: check.Verdict{Reason: check.TooManyKeys, Limit: terms.Limit}}
	// A flood is refused before it costs an entry, which could push out another policy's.
	if ask.Cost > 0 && t.lane.Backlog() == uplink.Full {
		refusal.Reason, refusal.Shed = check.Unavailable, true
		refusal.Screen(ask, terms.Limit)
		return nil, refusal, nil
	}
	return c.addEntry(key, current, terms.Limit), refusal, nil
}

// addEntry returns the key's entry, or nil if the key is new and there is no room.
func (c *cycle) addEntry(key string, current *revision, limit int64) *entry {
	if !c.keys.admit() {
		return c.entries.findSurely(key)
	}
	fresh := newEntry(key)
	fresh.cycle, fresh.revision, fresh.stripe = c, current.number, uint8(rand.Uint32()%meter.Stripes)
	if current.Source != nil {
		// The key's settings may change before ReviseKey can find the entry.
		fresh.flags = stale
	}
	fresh.limit.Store(limit)
	e := c.entries.add(fresh)
	if e != fresh {
		c.keys.held.Add(-1)
	}
	return e
}

// Refund implements [meter.Meter].
func (t *Table) Refund(key string, amount int64) int64 {
	refunded := t.refundLeased(key, amount)
	if c := t.cycleOf(t.termsOf(key).Period); refunded < amount && c.allowances != nil {
		refunded += c.allowances.Refund(key, amount-refunded)
	}
	return refunded
}

func (t *Table) refundLeased(key string, amount int64) int64 {
	e := t.entries.findSurely(key)
	if e == nil {
		return 0
	}
	env := e.lock()
	defer e.unlock(env)
	if !env.Link.Clock.Known() {
		return 0
	}
	nowMs := env.Span().MiddleMs()
	return e.holder.Refund(env, check.Receipt{Taken: amount, Paid: clock.Span{EarliestMs: nowMs, LatestMs: nowMs}}, amount)
}

// Revise implements [meter.Meter].
func (t *Table) Revise(s *meter.Settings) bool {
	if s.Period != t.period || s.Pool != nil || s.Stock != nil {
		return false
	}
	t.revising.Lock()
	next := &revision{Settings: s, number: t.usual.current.Load().number + 1}
	// An entry that finds its cycle revised reads its terms from this one, so it comes first.
	t.usual.current.Store(next)
	for period, c := range t.cycles.Range {
		own := next.on(period)
		if c.current.Store(own); c.allowances != nil {
			c.allowances.Revise(&own.Seats)
		}
	}
	t.revising.Unlock()
	for e := range t.entries.all {
		e.Tick()
	}
	return true
}

// Close implements [meter.Meter].
func (t *Table) Close() {
	t.keys.tables.Delete(t)
	if t.unwatch != nil {
		t.unwatch()
	}
	t.revising.Lock()
	t.closed.Store(true)
	for _, c := range t.cycles.Range {
		if c.allowances != nil {
			c.allowances.Close()
		}
	}
	t.revising.Unlock()
	for e := range t.entries.all {
		e.evict(func(*holder.Env) bool { return true })
	}
	t.keys.timers.purge()
}
