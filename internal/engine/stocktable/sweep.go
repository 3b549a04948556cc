package stocktable

import (
	"context"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/part"
)

const (
	// A sweep steps every key, so a large table is swept less often.
	sweepEvery, sweepRestPerKey = time.Second, 20 * time.Microsecond
	// The table looks this often for a lack of room, and once closed for its last key.
	lookEvery, closingLookEvery = 100 * time.Millisecond, 10 * time.Millisecond
)

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (t *Table) sweepSoon() { signal(t.sweeps) }

// tend lets idle keys leave, makes room for new ones, and sees a closed table out.
func (t *Table) tend(ctx context.Context) {
	sweptAt := t.uplink.Now()
	for !t.closed.Load() {
		var look <-chan time.Time
		woken := t.sweeps
		if t.entries.Size() > 0 {
			look, woken = time.After(lookEvery), nil
		}
		select {
		case <-ctx.Done():
			return
		case <-look:
		case <-woken:
		}
		t.makeRoom()
		if rest := max(sweepEvery, time.Duration(t.entries.Size())*sweepRestPerKey); t.uplink.Now().Sub(sweptAt) >= rest {
			t.Tick()
			sweptAt = t.uplink.Now()
		}
	}
}

// makeRoom has keys that are not being called hand their debts to the ledger, and leave.
func (t *Table) makeRoom() {
	excess := t.room.Excess()
	if excess == 0 {
		return
	}
	for e := range t.each {
		e.mu.Lock()
		idle := e.flags&counted != 0 && t.uplink.Now().Sub(e.holder.LastCall()) >= lookEvery
		if idle {
			e.flags &^= counted
			t.room.Evict(1)
			excess--
		}
		e.mu.Unlock()
		if idle {
			e.step(func(*part.Env) {})
		}
		if excess == 0 {
			return
		}
	}
}

// Close implements [meter.Meter].
func (t *Table) Close() {
	if t.closed.Swap(true) {
		return
	}
	if t.unwatch != nil {
		t.unwatch()
	}
	t.uplink.SetLeaving(t, true)
	for e := range t.each {
		e.step(e.holder.RefuseAll)
	}
	t.sweepSoon()
	t.desk.wake()
	t.uplink.Go(t.seeOut)
}

// seeOut lets the process stop once the ledger has all that it should. The credit under open
// permits is left to expire, as their work may go on.
func (t *Table) seeOut(ctx context.Context) {
	finished := func() bool {
		done := t.abandoned.Load() || !t.desk.seated()
		for e := range t.each {
			if done {
				e.step(func(env *part.Env) { done = e.holder.Empty() || e.holder.OnlyPermits(env) })
			}
			if !done {
				break
			}
		}
		return done
	}
	for !finished() {
		select {
		case <-ctx.Done():
			return
		case <-time.After(closingLookEvery):
		}
	}
	t.uplink.SetLeaving(t, false)
	// Timers must not outlive the uplink.
	context.AfterFunc(ctx, t.WriteOff)
}

// heed makes a closed table give up if the coordinator no longer has its policy.
func (t *Table) heed(reply *coordinator.StockReply) {
	if reply != nil && t.closed.Load() && (reply.Outcome == coordinator.WrongPolicy || reply.Outcome == coordinator.Fenced) {
		t.WriteOff()
	}
}

// Tick implements [uplink.Leaver].
func (t *Table) Tick() {
	for e := range t.each {
		e.step(func(*part.Env) {})
	}
}

// WriteOff implements [uplink.Leaver]. The seat is not closed, so its share covers what was not handed over.
func (t *Table) WriteOff() {
	if !t.abandoned.Swap(true) {
		t.Tick()
		t.desk.wake()
	}
}
