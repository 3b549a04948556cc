package stocktable

import (
	"context"
	"time"

	"github.com/tranche/tranche/internal/protocol/part"
)

const (
	// A sweep steps every key, so a large table is swept less often.
	sweepEvery, sweepRestPerKey = time.Second, 20 * time.Microsecond
	// The table looks this often for a lack of room.
	lookEvery = 100 * time.Millisecond
)

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (t *Table) sweepSoon() { signal(t.sweeps) }

// tend lets idle keys leave, and makes room for new ones.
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
