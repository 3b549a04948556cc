package stocktable

import (
	"context"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// desk drives the policy's seat. Its lock may be taken under an entry's, but never the reverse.
type desk struct {
	table *Table
	// lane is the seat's own, so that a flood of keys cannot make it lapse.
	lane  *uplink.Lane
	woken chan struct{}
	// until is when the seat lapses.
	until atomic.Int64
	// called says that the slow path has had a call since the last tick. awake says that ticks are coming.
	called, awake atomic.Bool

	mu     sync.Mutex
	sitter part.Sitter
	// byHash finds the entries that may have an allowance. Of keys with one hash, only one does.
	byHash map[coordinator.KeyHash]*entry
	queued bool
	// The seat is kept until wantedUntil. warmCalls is the count at the last tick.
	wantedUntil clock.Mono
	warmCalls   int64
}

func (d *desk) init(t *Table) {
	d.table, d.lane, d.woken = t, t.uplink.NewLane(t.usual.Load().settings.Name), make(chan struct{}, 1)
}

func (d *desk) wake() { signal(d.woken) }

func (d *desk) noteCall() {
	if !d.called.Load() {
		if d.called.Store(true); !d.awake.Load() {
			d.wake()
		}
	}
}

// run ticks on a beat that all of a process's seats share, so that they share trips.
func (d *desk) run(ctx context.Context) {
	u := d.table.uplink
	for {
		var beat <-chan time.Time
		if d.awake.Store(false); d.tick() {
			d.awake.Store(true)
			beat = time.After(part.PollEvery - time.Duration(u.Now())%part.PollEvery)
		} else if d.table.closed.Load() {
			return
		}
		select {
		case <-ctx.Done():
			return
		case <-beat:
		case <-d.woken:
		}
	}
}

func (d *desk) env() *part.SeatEnv {
	t, u := d.table, d.table.uplink
	env := &part.SeatEnv{Policy: t.usual.Load().settings.Stock, Now: u.Now(), Random: rand.Uint64}
	if calls, _ := t.counts.Warm(); d.called.Swap(false) || calls != d.warmCalls {
		d.warmCalls, d.wantedUntil = calls, env.Now.Add(seat.IdleAfter(env.Policy.Refill()))
	}
	env.Wanted = env.Now < d.wantedUntil && !t.closed.Load() && env.Policy.Seats.Terms.SetAside > 0
	if u.HasStockCounter() {
		env.Counter = seat.Counter{Shared: true, Epochs: u.CounterEpochs()}
	}
	return env
}

// tick reports whether there is anything left to tick for.
func (d *desk) tick() (busy bool) {
	t := d.table
	if t.abandoned.Load() {
		return false
	}
	d.mu.Lock()
	env := d.env()
	due, chore := d.sitter.Tick(env)
	if due = due && !d.queued && !t.uplink.Link().Down; due {
		d.queued = true
		d.lane.Enqueue(d, true)
	}
	busy = d.sitter.Seated() || !t.closed.Load() && (env.Wanted || !d.sitter.Idle())
	d.unlock(env, chore)
	if env.Wanted && env.Counter.Shared {
		t.uplink.LearnCounter(d.wake)
	}
	if due {
		t.uplink.Kick()
	}
	return busy
}

// unlock starts a chore, if there is one.
func (d *desk) unlock(env *part.SeatEnv, chore *part.Chore) {
	d.until.Store(int64(d.sitter.Until(env.Policy)))
	if chore == nil {
		d.mu.Unlock()
		return
	}
	var entries []*entry
	for _, hash := range chore.Keys {
		if e := d.byHash[hash]; e != nil {
			entries = append(entries, e)
		}
	}
	d.mu.Unlock()
	if chore.AllKeys {
		d.table.uplink.Go(func(context.Context) { d.visit(chore, d.table.each) })
	} else {
		d.visit(chore, slices.Values(entries))
	}
}

func (d *desk) visit(chore *part.Chore, entries iter.Seq[*entry]) {
	for e := range entries {
		e.step(func(env *part.Env) {
			if e.openErrands().duty.Join(chore, &e.holder, env) {
				d.wake()
			}
		})
	}
	if chore.Visited() {
		d.wake()
	}
}

// allowance returns what the seat gives a locked entry, and lists the entry so that recalls find it.
func (d *desk) allowance(e *entry, env *part.Env) part.Allowance {
	if env.Policy.Seats.Terms.SetAside == 0 {
		return part.Allowance{}
	}
	hash := e.hash()
	d.mu.Lock()
	defer d.mu.Unlock()
	if e.flags&listed == 0 {
		if d.byHash[hash] != nil {
			return part.Allowance{}
		}
		if d.byHash == nil {
			d.byHash = map[coordinator.KeyHash]*entry{}
		}
		d.byHash[hash], e.flags = e, e.flags|listed
	}
	return d.sitter.Allowance(env, hash, e.terms.standing)
}

func (d *desk) unlist(e *entry) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if delete(d.byHash, e.hash()); len(d.byHash) == 0 {
		d.byHash = nil // A map keeps its size.
	}
}

func (d *desk) pause(key coordinator.KeyHash, pauseMs int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.table.usual.Load().settings.Stock.Seats.Terms.SetAside > 0 {
		d.sitter.Pause(key, d.table.uplink.Now(), pauseMs)
	}
}

func (d *desk) seated() bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.sitter.Seated()
}

// Requests implements [uplink.Leaser].
func (d *desk) Requests(requests []wallet.Request) []wallet.Request {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.queued = false; d.table.abandoned.Load() {
		return requests
	}
	if request, due := d.sitter.Request(d.env()); due {
		requests = append(requests, wallet.Request{Stock: &request})
	}
	return requests
}

// Accept implements [uplink.Leaser].
func (d *desk) Accept(requests []wallet.Request, replies []wallet.Reply) {
	d.table.heed(replies[0].Stock)
	d.mu.Lock()
	env := d.env()
	d.unlock(env, d.sitter.Accept(env, requests[0].Stock, replies[0].Stock))
	if replies[0].Stock != nil && replies[0].Stock.Outcome == coordinator.Served {
		d.wake()
	}
}
