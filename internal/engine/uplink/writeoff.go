package uplink

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// writeOffs sums lost credit by policy, so that a million keys make one log line.
type writeOffs struct {
	mu       sync.Mutex
	byPolicy map[string]wallet.Tally
}

// NoteWriteOff has the credit that a step could not give back logged within a second.
func (u *Uplink) NoteWriteOff(policy string, tally wallet.Tally) {
	if tally.WrittenOff == 0 && tally.LeftInEscrow == 0 {
		return
	}
	w := &u.writeOffs
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.byPolicy == nil {
		w.byPolicy = map[string]wallet.Tally{}
	}
	sum := w.byPolicy[policy]
	sum.WrittenOff += tally.WrittenOff
	sum.LeftInEscrow += tally.LeftInEscrow
	w.byPolicy[policy] = sum
}

func (u *Uplink) logWriteOffs(ctx context.Context) {
	for range pause.Every(ctx, time.Second) {
		u.flushWriteOffs()
	}
}

func (u *Uplink) flushWriteOffs() {
	w := &u.writeOffs
	w.mu.Lock()
	byPolicy := w.byPolicy
	w.byPolicy = nil
	w.mu.Unlock()
	for _, policy := range slices.Sorted(maps.Keys(byPolicy)) {
		sum := byPolicy[policy]
		if sum.WrittenOff > 0 {
			u.log.Warn("credit was written off: it could not be given back, and stays charged as if it had been spent",
				"policy", policy, "credit", sum.WrittenOff)
		}
		if sum.LeftInEscrow > 0 {
			u.log.Warn("credit was left in the escrow: it stays charged until the region next uses its key",
				"policy", policy, "credit", sum.LeftInEscrow)
		}
	}
}
