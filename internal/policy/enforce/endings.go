package enforce

import (
	"context"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/pause"
)

const (
	// Endings are kept to the nearest slot, and looked for that often.
	endingSlotMs = 100
	// A slow reply sets the clock back, perhaps to before an ending, so each comes again this much later.
	endAgainMs = 5000
)

// endings revises a key when its block, its own limit or its grant runs out.
type endings struct {
	mu     sync.Mutex
	bySlot map[int64]map[string]struct{}
	// nextSlot is no later than any in bySlot.
	nextSlot int64
}

// add ignores an endMs of 0.
func (e *endings) add(key string, endMs int64) {
	if endMs != 0 {
		e.addAt(key, endMs)
		e.addAt(key, endMs+endAgainMs)
	}
}

func (e *endings) addAt(key string, endMs int64) {
	slot := (endMs + endingSlotMs - 1) / endingSlotMs
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.bySlot == nil {
		e.bySlot = map[int64]map[string]struct{}{}
	}
	if e.bySlot[slot] == nil {
		e.bySlot[slot] = map[string]struct{}{}
	}
	e.bySlot[slot][key], e.nextSlot = struct{}{}, min(e.nextSlot, slot)
}

func (e *endings) takeDue(nowMs int64) (keys []string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if nowMs/endingSlotMs < e.nextSlot {
		return nil
	}
	e.nextSlot = 1<<63 - 1
	for slot, due := range e.bySlot {
		if slot > nowMs/endingSlotMs {
			e.nextSlot = min(e.nextSlot, slot)
			continue
		}
		for key := range due {
			keys = append(keys, key)
		}
		delete(e.bySlot, slot)
	}
	return keys
}

func (e *endings) run(ctx context.Context, k *Keys) {
	for range pause.Every(ctx, endingSlotMs*time.Millisecond) {
		nowMs := k.nowMs()
		for _, key := range e.takeDue(nowMs) {
			k.listeners.all().reviseKey(key)
			if settings := k.table.Load().Get(key); settings != nil {
				e.add(key, settings.NextEndMs(nowMs))
			}
		}
	}
}
