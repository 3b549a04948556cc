package stocktable

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/part"
)

const closingLookEvery = 10 * time.Millisecond

// Close implements [meter.Meter].
func (t *Table) Close() {
	if t.closed.Swap(true) {
		return
	}
	if t.unwatch != nil {
		t.unwatch()
	}
	for e := range t.each {
		e.step(e.holder.RefuseAll)
	}
	t.sweepSoon()
	t.desk.wake()
	t.seeOut()
}

// seeOut keeps the process from stopping until the ledger has all debts and parts back. The credit under open
// permits is left to expire, as their work may go on.
func (t *Table) seeOut() {
	t.changing.Lock()
	defer t.changing.Unlock()
	done := t.abandoned.Load() || !t.desk.seated()
	for e := range t.each {
		if !done {
			break
		}
		e.step(func(env *part.Env) { done = e.holder.Empty() || e.holder.OnlyPermits(env) })
	}
	t.uplink.SetLeaving(t, !done)
	if t.nextLook != nil {
		t.nextLook.Stop()
	}
	if !done && !t.uplink.Stopped() {
		t.nextLook = time.AfterFunc(closingLookEvery, t.seeOut)
	}
}

// gaveUp reports whether the table makes no more trips.
func (t *Table) gaveUp() bool { return t.abandoned.Load() || t.closed.Load() && t.uplink.Stopped() }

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
