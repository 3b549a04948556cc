package keytable

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/protocol/clock"
)

const tickEvery = 25 * time.Millisecond

// timerWheel wakes entries, for a word each where a runtime timer would take
// over a hundred bytes. Tick numbers wrap, so they are compared by difference.
type timerWheel struct {
	mu   sync.Mutex
	due  map[uint32][]*entry
	last uint32
}

func tickOf(at clock.Mono) uint32 { return uint32(at / clock.Mono(tickEvery)) }

// schedule wakes the entry, which is locked, at or soon after the time. An entry
// that is already due earlier will plan again then.
func (w *timerWheel) schedule(e *entry, now, at clock.Mono) {
	// Tick numbers can be compared only over a year or so, and a window may be longer.
	tick := tickOf(min(at, now.Add(24*time.Hour))) + 1
	if e.flags&timed != 0 && int32(tick-e.wakeTick) >= 0 {
		return
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if int32(tick-w.last) <= 0 {
		tick = w.last + 1
	}
	if w.due == nil {
		w.due = map[uint32][]*entry{}
	}
	w.due[tick] = append(w.due[tick], e)
	e.flags, e.wakeTick = e.flags|timed, tick
}

func (w *timerWheel) run(ctx context.Context, u *uplink.Uplink) {
	for range pause.Every(ctx, tickEvery) {
		queued := false
		for tick, entries, ok := w.next(u.Now()); ok; tick, entries, ok = w.next(u.Now()) {
			for _, e := range entries {
				queued = e.wake(tick) || queued
			}
			if queued {
				u.Kick()
			}
		}
	}
}

// next takes the entries of the earliest tick that has come.
func (w *timerWheel) next(now clock.Mono) (tick uint32, entries []*entry, ok bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if int32(tickOf(now)-w.last) <= 0 {
		return 0, nil, false
	}
	w.last++
	entries = w.due[w.last]
	delete(w.due, w.last)
	return w.last, entries, true
}

// wake ticks the entry unless it has been scheduled for another time since, and
// reports whether it queued a trip.
func (e *entry) wake(tick uint32) bool {
	env := e.lock()
	if e.wakeTick == tick {
		e.flags &^= timed
		e.holder.Tick(env)
	}
	return e.unlockQuietly(env, true)
}

// purge forgets the entries that have finished, which would otherwise stay
// in memory until their time came.
func (w *timerWheel) purge() {
	w.mu.Lock()
	ticks := make([]uint32, 0, len(w.due))
	for tick := range w.due {
		ticks = append(ticks, tick)
	}
	w.mu.Unlock()
	// One tick at a time, so that scheduling never waits long.
	for _, tick := range ticks {
		w.mu.Lock()
		if kept := slices.DeleteFunc(w.due[tick], (*entry).hasFinished); len(kept) == 0 {
			delete(w.due, tick)
		} else if len(kept) < cap(kept)/4 {
			w.due[tick] = slices.Clone(kept)
		} else {
			w.due[tick] = kept
		}
		w.mu.Unlock()
	}
}
