package stocktable

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// entry drives one key's holder. It fits in 256 bytes.
type entry struct {
	mu     sync.Mutex
	holder part.Holder
	terms  *terms
	key    string
	// errands is nil while the entry waits for nothing.
	errands *errands
	flags   flags
	place   uplink.Place
	stripe  uint8
}

type flags uint8

const (
	// stale says that the key's terms may have changed.
	stale flags = 1 << iota
	// counted says that the entry is within the bound on keys in memory. Any other leaves as soon as it can.
	counted
	// listed says that recalls find the entry, so that it may have an allowance.
	listed
	gone
)

// errands are what an entry waits for: its timer, a chore and draws.
type errands struct {
	timer  *time.Timer
	wakeAt clock.Mono
	duty   part.Duty
	// draws counts the calls that are with the escrow.
	draws int
}

var envs = sync.Pool{New: func() any { return new(part.Env) }}

func (e *entry) hash() coordinator.KeyHash { return ledger.HashOf(e.key) }

func (e *entry) openErrands() *errands {
	if e.errands == nil {
		e.errands = &errands{wakeAt: clock.Never}
	}
	return e.errands
}

// step runs one step of the holder, unless the entry has left.
func (e *entry) step(change func(*part.Env)) {
	e.mu.Lock()
	if e.flags&gone != 0 {
		e.mu.Unlock()
		return
	}
	env := e.begin()
	change(env)
	e.unlock(env, true)
}

// begin starts a step on a locked entry.
func (e *entry) begin() *part.Env {
	t, before := e.terms.table, e.terms
	revised := e.flags&stale != 0
	if revised {
		e.terms, e.flags = t.termsOf(e.key), e.flags&^stale
	}
	env, _ := envs.Get().(*part.Env)
	*env = part.Env{
		Policy: e.terms.settings.Stock, Key: e.key, Size: e.terms.size, RefillUs: e.terms.refillUs, Now: t.uplink.Now(), Link: t.uplink.Link(),
		EscrowAnswers: t.uplink.EscrowAnswers(), Leaving: e.flags&counted == 0 || e.terms.blocked || t.closed.Load(), Random: rand.Uint64,
	}
	if !env.Leaving {
		env.Allowance = t.desk.allowance(e, env)
	}
	if e.holder.CatchUp(env); revised && *before != *e.terms {
		e.holder.Revise(env, e.terms.size < before.size)
	}
	return env
}

// unlock carries out the holder's plan. A caller that does not kick starts the trip itself.
func (e *entry) unlock(env *part.Env, kick bool) {
	t := e.terms.table
	if t.gaveUp() {
		e.holder.Abandon(env)
	}
	plan := e.holder.Plan(env)
	queued := plan.Trip && e.place.Enqueue(t.lane, e, plan.Urgent)
	e.finishErrands(env, plan.WakeAt)
	if e.errands == nil && e.holder.Finished(env) {
		e.leave()
	}
	e.mu.Unlock()

	t.noteClock(env)
	t.counts.Add(env.Tally)
	t.uplink.NoteWriteOff(env.Policy.Seats.Name, env.Tally)
	envs.Put(env)
	switch {
	case !queued || !kick:
	case plan.Urgent || t.closed.Load():
		t.uplink.Kick()
	default:
		t.uplink.KickSoon()
	}
}

func (t *Table) noteClock(env *part.Env) {
	if !env.Link.Clock.Known() {
		return
	}
	epochNs := env.Link.Clock.Span(env.Now).LatestMs*int64(time.Millisecond) - int64(env.Now)
	if moved := time.Duration(epochNs - t.epochNs.Load()); moved.Abs() > 2*time.Millisecond {
		t.epochNs.Store(epochNs)
	}
}

// finishErrands sets the timer, and tells a chore that the entry has settled.
func (e *entry) finishErrands(env *part.Env, wakeAt clock.Mono) {
	if e.errands == nil && wakeAt == clock.Never {
		return
	}
	w := e.openErrands()
	if w.duty.Review(&e.holder, env) {
		e.terms.table.desk.wake()
	}
	switch {
	case wakeAt >= w.wakeAt:
	case w.timer == nil:
		w.timer, w.wakeAt = time.AfterFunc(wakeAt.Sub(env.Now), e.wake), wakeAt
	default:
		w.wakeAt = wakeAt
		w.timer.Reset(wakeAt.Sub(env.Now))
	}
	if wakeAt == clock.Never && !w.duty.Pending() && w.draws == 0 {
		if e.errands = nil; w.timer != nil {
			w.timer.Stop()
		}
	}
}

func (e *entry) wake() {
	e.step(func(*part.Env) {
		if e.errands != nil {
			e.errands.wakeAt = clock.Never
		}
	})
}

// leave takes a locked entry out of the table.
func (e *entry) leave() {
	t := e.terms.table
	if e.flags&listed != 0 {
		t.desk.unlist(e)
	}
	if e.flags&counted != 0 {
		t.room.Release(1)
	}
	e.flags = gone
	e.holder = part.Holder{}
	t.entries.Delete(e.key)
}

// Requests implements [uplink.Leaser].
func (e *entry) Requests(requests []wallet.Request) []wallet.Request {
	e.step(func(env *part.Env) {
		e.place.Clear()
		if request, due := e.holder.Request(env); due {
			requests = append(requests, wallet.Request{Stock: &request})
		}
	})
	return requests
}

// Accept implements [uplink.Leaser].
func (e *entry) Accept(_ []wallet.Request, replies []wallet.Reply) {
	e.mu.Lock()
	t, reply := e.terms.table, replies[0].Stock
	e.mu.Unlock()
	if reply != nil && reply.PauseMs > 0 {
		t.desk.pause(e.hash(), reply.PauseMs)
	}
	t.heed(reply)
	e.step(func(env *part.Env) {
		if !t.gaveUp() {
			e.holder.Accept(env, reply)
		}
	})
}
