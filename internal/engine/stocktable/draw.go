package stocktable

import (
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// draw is a call that waits for the escrow to pay it from the region's allowance. Its
// entry's lock guards it.
type draw struct {
	part.Draw
	entry *entry
	call  *part.Call
	ended bool
}

// draw queues a call on a locked entry.
func (e *entry) draw(env *part.Env, call *part.Call, result meter.Taken, waits *meter.WaitSet) *meter.WaitSet {
	t := e.terms.table
	t.desk.mu.Lock()
	d := &draw{Draw: t.desk.sitter.Draw(env, call.Cost), entry: e, call: call}
	t.desk.mu.Unlock()
	e.openErrands().draws++
	waits = waits.Add(&call.Call, result, func() { e.step(func(*part.Env) { d.end() }) })
	t.lane.Enqueue(d, true)
	return waits
}

// end declines the call unless it has been admitted, and reports whether it was still waiting.
func (d *draw) end() bool {
	if d.ended {
		return false
	}
	d.ended, d.call.Verdict.Reason = true, check.NoAllowance
	d.entry.errands.draws--
	return true
}

// Requests implements [uplink.Leaser].
func (d *draw) Requests(requests []wallet.Request) []wallet.Request {
	d.entry.mu.Lock()
	defer d.entry.mu.Unlock()
	if d.ended {
		return requests
	}
	return append(requests, wallet.Request{Stock: &d.Request, Route: wallet.ToCounter})
}

// Accept implements [uplink.Leaser].
func (d *draw) Accept(_ []wallet.Request, replies []wallet.Reply) {
	e, reply := d.entry, &replies[0]
	e.step(func(env *part.Env) {
		if !d.end() {
			return
		}
		defer d.call.Waker.Wake()
		desk := &e.terms.table.desk
		desk.mu.Lock()
		honoured := desk.sitter.Honours(&d.Draw, reply.Epoch)
		desk.mu.Unlock()
		if honoured && reply.Stock != nil {
			e.holder.Drawn(env, d.call, reply.Stock)
		}
	})
}
