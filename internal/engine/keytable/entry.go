package keytable

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// entry drives one key's holder. With a short key it fills a 256-byte size class
// exactly. What a warm check reads comes first.
type entry struct {
	key string
	// loan is the word that checks change without the lock; see warm.go.
	loan atomic.Uint64
	// The next four describe the loan, and are written while it is zero.
	until     atomic.Int64
	remaining atomic.Int64
	resetAtMs atomic.Int64
	limit     atomic.Int64
	stripe    uint8

	// mu guards the rest.
	revision uint8
	flags    entryFlags
	place    uplink.Place
	wakeTick uint32
	mu       sync.Mutex
	cycle    *cycle
	holder   holder.Holder
}

type entryFlags uint8

const (
	timed entryFlags = 1 << iota
	timedExactly
	evicted
	// unfinished: the entry is evicted, and on the uplink's list of leavers.
	unfinished
	// stale: the key's settings may have changed. forgiven: it has been reset in this window,
	// so limit is not the ledger's.
	stale
	forgiven
)

// newEntry copies the key, which may be a slice of a large message. A short one goes
// in the entry's own allocation, where comparing it costs no further cache miss.
func newEntry(key string) *entry {
	var e *entry
	var text []byte
	switch {
	case len(key) <= 16:
		both := new(struct {
			text  [16]byte
			entry entry
		})
		e, text = &both.entry, both.text[:]
	case len(key) <= 48:
		both := new(struct {
			text  [48]byte
			entry entry
		})
		e, text = &both.entry, both.text[:]
	default:
		e, text = new(entry), make([]byte, len(key))
	}
	e.key = unsafe.String(unsafe.SliceData(text), copy(text, key)) //nolint:gosec // The bytes are never written again.
	return e
}

// An Env reaches the holder's callbacks, so it would otherwise be allocated for every step.
var envs = sync.Pool{New: func() any { return &holder.Env{} }}

// lock takes the entry, recalls its loan and brings it up to the present policy.
func (e *entry) lock() *holder.Env {
	env, _ := envs.Get().(*holder.Env)
	e.mu.Lock()
	u, current := e.cycle.uplink, e.cycle.current.Load()
	env.Env.Env = wallet.Env{
		Key: e.key, Limit: e.limit.Load(), Link: u.Link(), Now: u.Now(),
		Escrow: u.EscrowAnswers(), Stopping: u.Stopping(), Random: rand.Uint64,
	}
	env.SetPolicy(&current.Policy)
	env.Forgiven, env.Recorder = 0, current.Recorder
	e.recall(env)
	if e.revision != current.number || e.flags&(stale|forgiven) != 0 {
		e.followTerms(env, current)
	}
	return env
}

// unlock carries out the holder's plan, and starts any trip that it queued.
func (e *entry) unlock(env *holder.Env) {
	if e.unlockQuietly(env, true) {
		e.cycle.uplink.Kick()
	}
}

// unlockQuietly is unlock, but leaves it to the caller to start the trip. It reports
// whether it queued one that should start now.
func (e *entry) unlockQuietly(env *holder.Env, mayQueue bool) (queued bool) {
	t := e.cycle.Table
	plan := e.holder.Plan(env)
	if plan.Forget {
		e.leave(env)
		plan = e.holder.Plan(env)
	}
	e.publish(env, &plan.Loan)
	// An entry that has left may have a successor, which then speaks for the key.
	if env.Recorder != nil && (e.flags&evicted == 0 || t.entries.find(e.key) == nil) {
		e.holder.RecordHeld(env, &plan.Loan)
	}
	if plan.Trip && !mayQueue {
		plan.Wake = env.Now
	} else if plan.Trip {
		if queued = e.place.Enqueue(t.lane, e, plan.Urgent); queued && plan.Unhurried {
			t.uplink.KickSoon()
			queued = false
		}
	}
	// The counts come first, so that they are whole when the last leaver finishes.
	t.counts.Add(env.Tally)
	t.uplink.NoteWriteOff(env.Budget.Name, env.Tally)
	if e.flags&evicted != 0 {
		e.setFinished(plan.Finished)
	}
	if plan.Exact {
		e.wakeExactly(plan.Wake.Sub(env.Now))
	} else if !plan.Finished {
		t.keys.timers.schedule(e, env.Now, plan.Wake)
	}
	e.mu.Unlock()
	envs.Put(env)
	return queued
}

func (e *entry) wakeExactly(after time.Duration) {
	if e.flags&timedExactly != 0 {
		return
	}
	e.flags |= timedExactly
	time.AfterFunc(after, func() {
		env := e.lock()
		e.flags &^= timedExactly
		e.holder.Tick(env)
		e.unlock(env)
	})
}

// Tick implements [uplink.Leaver].
func (e *entry) Tick() {
	env := e.lock()
	e.holder.Tick(env)
	e.unlock(env)
}

// take returns live as false if the entry has been evicted.
func (e *entry) take(ask check.Ask, waits *meter.WaitSet) (result meter.Taken, waiting *meter.WaitSet, live bool) {
	env := e.lock()
	if e.flags&evicted != 0 {
		e.unlock(env)
		return meter.Taken{}, nil, false
	}
	result.Payer = e
	ask = result.Screen(ask, env.ShownLimit())
	if ask.Leased {
		e.holder.NoteAllowance(env, -ask.Cost)
	}
	var decided bool
	result.Verdict, decided = e.holder.Try(env, ask)
	if !decided || result.Reason == check.Unavailable && result.Receipt.Taken == 0 {
		if paid, waiting, taken := e.takeAllowance(env, ask, waits); taken {
			e.unlock(env)
			return paid, waiting, true
		}
	}
	backlog := uplink.Short
	if !decided && !e.place.Urgent() {
		backlog = e.cycle.lane.Backlog()
	}
	if backlog == uplink.Full {
		result.Verdict, result.Shed = e.holder.Shed(env, ask)
	}
	if decided || result.Shed {
		if ask.Cost == 0 && result.Reason == check.Unavailable {
			result.Verdict = e.lookInOutage(result.Verdict)
		}
		e.unlock(env)
		return result, nil, true
	}
	if e.cycle.hasAllowances(env.Budget) {
		e.cycle.allowances.Flush(e.key)
	}
	call := &holder.Call{Call: check.Call{Ask: ask}}
	waiting = waits.Add(&call.Call, result, func() { e.cancel(call) })
	if backlog != uplink.Short {
		call.JoinBacklog()
	}
	e.holder.Wait(call)
	if !env.Link.Clock.Known() {
		// The holder plans nothing yet, and the queue is held until the first reply.
		e.place.Enqueue(e.cycle.lane, e, true)
	}
	e.unlockQuietly(env, true)
	return meter.Taken{}, waiting, true
}

func (e *entry) cancel(call *holder.Call) {
	env := e.lock()
	defer e.unlock(env)
	e.holder.Cancel(env, call)
}

// Undo implements [meter.Payer].
func (e *entry) Undo(_ string, receipt check.Receipt, amount int64) int64 {
	env := e.lock()
	defer e.unlock(env)
	return e.holder.Refund(env, receipt, amount)
}

// ExpectRefunds implements [meter.Payer].
func (e *entry) ExpectRefunds(change int32) {
	env := e.lock()
	defer e.unlock(env)
	e.holder.ExpectRefunds(change)
}

// Requests implements [uplink.Leaser].
func (e *entry) Requests(requests []wallet.Request) []wallet.Request {
	env := e.lock()
	e.place.Clear()
	all := e.holder.Requests(env, requests)
	if e.cycle.hasAllowances(env.Budget) {
		e.cycle.allowances.Mark(all[len(requests):])
	}
	// A holder that had nothing to say and still wants a trip waits for the next tick.
	e.unlockQuietly(env, len(all) > len(requests))
	return all
}

// Accept implements [uplink.Leaser].
func (e *entry) Accept(requests []wallet.Request, replies []wallet.Reply) {
	env := e.lock()
	if e.cycle.hasAllowances(env.Budget) {
		e.cycle.allowances.Discount(requests, replies)
	}
	e.holder.Accept(env, requests, replies)
	e.unlockQuietly(env, true)
}
