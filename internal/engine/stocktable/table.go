// Package stocktable runs token buckets, sliding windows and concurrency limits on real
// clocks and locks: a holder for each key, and a seat for the policy.
package stocktable

import (
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/puzpuzpuz/xsync/v4"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/seat"
)

// Room bounds the keys in a process's memory.
type Room interface {
	seat.Room
	// Evict is Release for keys that the bound has pushed out.
	Evict(keys int)
}

// Table is the meter of a policy that has a stock for each key.
type Table struct {
	entries *xsync.Map[string, *entry]
	// memory is [part.Policy.Memory], which no revision changes.
	memory time.Duration
	// epochNs turns a reading into the coordinator's time, for reports.
	epochNs atomic.Int64
	uplink  *uplink.Uplink
	counts  *meter.Counts
	lane    *uplink.Lane
	room    Room

	// usual has the settings in force, and the terms of a key with no limit of its own.
	usual atomic.Pointer[terms]
	// changing is held by Revise and seeOut.
	changing sync.Mutex
	nextLook *time.Timer
	desk     desk
	sweeps   chan struct{}
	// closed refuses calls. abandoned stops all trips too.
	closed, abandoned atomic.Bool
	// unwatch is nil if keys have no settings.
	unwatch func()
}

// New returns an empty table, whose goroutines end when it has closed, or with the uplink.
func New(u *uplink.Uplink, room Room, s *meter.Settings, counts *meter.Counts) *Table {
	t := &Table{
		entries: xsync.NewMap[string, *entry](), memory: s.Stock.Memory(), uplink: u, counts: counts, lane: u.NewLane(s.Name), room: room,
		sweeps: make(chan struct{}, 1),
	}
	t.usual.Store(t.newTerms(s, s.Stock.Limit, s.Stock.Limit))
	t.desk.init(t)
	if s.Source != nil {
		t.unwatch = s.Source.Watch(t)
	}
	u.Go(t.desk.run)
	u.Go(t.tend)
	return t
}

// Admit implements [meter.Meter].
func (t *Table) Admit(key string, cost int64) (limit, remaining, resetAtMs int64) {
	e, found := t.entries.Load(key)
	if !found {
		return 0, 0, 0
	}
	now := t.uplink.Now()
	e.mu.Lock()
	remaining, wholeAt, ok := e.holder.Admit(now, cost, clock.Mono(t.desk.until.Load()), t.memory)
	limit = e.terms.size
	e.mu.Unlock()
	if !ok {
		return 0, 0, 0
	}
	t.counts.AdmitWarm(e.stripe, cost)
	return limit, min(remaining, limit), (int64(wholeAt)+t.epochNs.Load())/int64(time.Millisecond) + 1
}

// Receipt implements [meter.Meter]. Admit does not keep a call's time, so its calls cannot be undone.
func (*Table) Receipt(string, int64, int64) meter.Taken { return meter.Taken{} }

// LedgerKey implements [meter.Meter].
func (*Table) LedgerKey(key string) string { return key }

// Take implements [meter.Meter].
func (t *Table) Take(key string, ask check.Ask, waits *meter.WaitSet) (result meter.Taken, waiting *meter.WaitSet) {
	t.desk.noteCall()
	e, env := t.lockKey(key, true)
	defer func() { e.unlock(env, waiting == nil) }()
	if e.terms.blocked {
		terms := e.terms.settings.TermsOf(key)
		return meter.Blocked(&terms), nil
	}
	if t.closed.Load() {
		return meter.Taken{Verdict: check.Verdict{Reason: check.Unavailable, Limit: env.Size}}, nil
	}
	result.Payer, result.Key = t, key
	decided, outcome := e.holder.Take(env, result.Screen(ask, env.Size), waits != nil)
	if outcome == part.Decided {
		result.Verdict = decided.Verdict
		return result, nil
	}
	call := new(part.Call)
	*call = decided
	if outcome == part.MustDraw {
		result.Drawn = true
		return result, e.draw(env, call, result, waits)
	}
	switch t.lane.Backlog() {
	case uplink.Full:
		e.holder.Refuse(env, call)
		result.Verdict, result.Shed = call.Verdict, true
		return result, nil
	case uplink.Long:
		call.JoinBacklog()
	case uplink.Short:
	}
	e.holder.Wait(call)
	return result, waits.Add(&call.Call, result, func() { e.step(func(env *part.Env) { e.holder.Cancel(env, call) }) })
}

// lockKey returns the key's entry, locked and brought up to date. A key that is called
// stays in memory if there is room.
func (t *Table) lockKey(key string, called bool) (*entry, *part.Env) {
	for {
		e, found := t.entries.Load(key)
		if !found {
			fresh := &entry{key: strings.Clone(key), terms: t.usual.Load(), flags: stale, stripe: uint8(rand.Uint32() % meter.Stripes)}
			if e, found = t.entries.LoadOrStore(fresh.key, fresh); !found {
				t.sweepSoon()
			}
		}
		e.mu.Lock()
		if e.flags&gone == 0 {
			if called && e.flags&counted == 0 && !t.closed.Load() && t.room.Take() {
				e.flags |= counted
			}
			return e, e.begin()
		}
		e.mu.Unlock()
	}
}

// Refund implements [meter.Meter].
func (t *Table) Refund(key string, amount int64) (refunded int64) {
	if e, found := t.entries.Load(key); found {
		e.step(func(env *part.Env) { refunded = e.holder.Refund(env, amount) })
	}
	return refunded
}

// Undo implements [meter.Payer].
func (t *Table) Undo(key string, receipt check.Receipt, amount int64) int64 {
	if t.gaveUp() {
		return 0
	}
	e, env := t.lockKey(key, false)
	undone := e.holder.Undo(env, receipt, amount)
	if e.unlock(env, true); t.closed.Load() {
		t.seeOut()
	}
	return undone
}

// HandOver implements [meter.StockPayer].
func (t *Table) HandOver(key string) <-chan struct{} {
	if t.closed.Load() {
		return nil
	}
	e, env := t.lockKey(key, false)
	defer e.unlock(env, true)
	return e.holder.HandOver(env)
}

// Keep implements [meter.StockPayer].
func (t *Table) Keep(key string, receipt check.Receipt, amount int64) {
	if e, found := t.entries.Load(key); found {
		e.mu.Lock()
		if found = e.flags&counted != 0; found {
			e.holder.Keep(receipt, amount, t.memory)
		}
		if e.mu.Unlock(); found {
			return
		}
	}
	// The key left memory while the receipt was open.
	e, env := t.lockKey(key, true)
	e.holder.Keep(receipt, amount, t.memory)
	e.unlock(env, true)
}

// ExpectRefunds implements [meter.Payer]. The ledger takes a refund from any holder.
func (*Table) ExpectRefunds(int32) {}

// CoveredUntil implements [meter.Guarantor].
func (t *Table) CoveredUntil(key string) clock.Mono {
	e, found := t.entries.Load(key)
	if !found {
		return 0
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.holder.CoveredUntil()
}

func (t *Table) each(visit func(*entry) bool) {
	for _, e := range t.entries.Range {
		if !visit(e) {
			return
		}
	}
}
