package keytable

import (
	"context"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/puzpuzpuz/xsync/v4"

	"github.com/tranche/tranche/internal/engine/seating"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/holder"
)

const (
	// An eviction walks every key, so it frees one part in this many at once. New
	// keys may pass the bound by as much while it runs.
	evictionParts = 16
	sampleSize    = 1024
)

// Keys is what a process's tables share: the timers, and the bound on keys in memory.
type Keys struct {
	uplink *uplink.Uplink
	tables *xsync.Map[*Table, struct{}]
	timers timerWheel
	// desk is nil if the coordinator has no seats.
	desk *seating.Desk

	most int64
	// held counts entries and tabs, and tabs the latter alone.
	held, tabs atomic.Int64
	evictions  atomic.Int64
	crowded    chan struct{}
	evicting   sync.Mutex
}

// NewKeys returns room for this many keys. Its goroutines end with the uplink.
func NewKeys(u *uplink.Uplink, most int64, log *slog.Logger) *Keys {
	k := &Keys{uplink: u, tables: xsync.NewMap[*Table, struct{}](), most: most, crowded: make(chan struct{}, 1)}
	u.Go(func(ctx context.Context) { k.timers.run(ctx, u) })
	u.Go(k.run)
	if u.HasSeats() {
		k.desk = seating.NewDesk(u, Room{k}, log)
	}
	return k
}

// Held counts the keys in memory.
func (k *Keys) Held() int64 { return k.held.Load() }

// Evictions counts the keys that the bound has pushed out.
func (k *Keys) Evictions() int64 { return k.evictions.Load() }

// admit counts a new key, or returns false if no other can make way for it.
func (k *Keys) admit() bool {
	held, ceiling := k.held.Add(1), k.most+k.most/evictionParts
	if held > ceiling {
		k.evict(ceiling)
		if k.held.Load() > ceiling {
			k.held.Add(-1)
			return false
		}
	} else if held > k.most {
		k.evictSoon()
	}
	return true
}

func (k *Keys) evictSoon() {
	select {
	case k.crowded <- struct{}{}:
	default:
	}
}

func (k *Keys) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-k.crowded:
			k.evict(k.most)
		}
	}
}

// evict makes room if more than above keys are held. It takes the coldest first,
// then any that are not busy, and a busy one only if all are.
func (k *Keys) evict(above int64) {
	k.evicting.Lock()
	defer k.evicting.Unlock()
	if k.held.Load() <= above {
		return
	}
	excess := k.held.Load() - (k.most - k.most/evictionParts)
	coldAt := k.coldestPart(excess)
	for _, unwanted := range []func(*entry, *holder.Env) bool{
		func(e *entry, env *holder.Env) bool { return e.holder.LastCall() <= coldAt && !e.holder.Busy(env) },
		func(e *entry, env *holder.Env) bool { return !e.holder.Busy(env) },
		func(*entry, *holder.Env) bool { return true },
	} {
		k.eachEntry(func(e *entry) bool {
			// An entry with no call yet belongs to a caller who is about to make one.
			if excess > 0 && e.evict(func(env *holder.Env) bool { return e.flags&timed != 0 && !e.holder.InUse() && unwanted(e, env) }) {
				excess--
				k.evictions.Add(1)
			}
			return excess > 0
		})
	}
	k.timers.purge()
}

// coldestPart estimates the last call of the count coldest keys, from a sample.
func (k *Keys) coldestPart(count int64) clock.Mono {
	held := max(k.held.Load(), 1)
	var sample []clock.Mono
	for table := range k.tables.Range {
		wanted := len(sample) + int(int64(table.entries.size())*sampleSize/held) + 1
		for e := range table.entries.all {
			e.mu.Lock()
			sample = append(sample, e.holder.LastCall())
			e.mu.Unlock()
			if len(sample) == wanted {
				break
			}
		}
	}
	if len(sample) == 0 {
		return 0
	}
	slices.Sort(sample)
	// Twice the share, so that one pass nearly always finds enough.
	return sample[min(2*count*int64(len(sample))/held, int64(len(sample)-1))]
}

func (k *Keys) eachEntry(visit func(*entry) bool) {
	for table := range k.tables.Range {
		for e := range table.entries.all {
			if !visit(e) {
				return
			}
		}
	}
}
