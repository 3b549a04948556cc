package history

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/pause"
	"github.com/tranche/tranche/internal/store/shelf"
)

const (
	sweepEvery = time.Minute
	// A goodbye is kept for longer than a heartbeat could be delayed.
	keepStoppedMs = 10 * 60_000
	maxDead       = 1024
)

func (h *History) keepSweeping(ctx context.Context) {
	noted := map[string]int64{}
	for failing := false; pause.For(ctx, sweepEvery); {
		err := h.sweep(ctx, noted)
		if err != nil && !failing && ctx.Err() == nil {
			h.config.Log.Warn("cannot drop old usage", "error", err)
		}
		failing = err != nil
	}
}

// sweep keeps in noted the history that it has written in each shelf's header.
func (h *History) sweep(ctx context.Context, noted map[string]int64) error {
	ctx, cancel := context.WithTimeout(ctx, sweepEvery)
	defer cancel()
	store, err := h.config.Shelves()
	if err != nil {
		return nil //nolint:nilerr // A store that is not open has nothing to drop.
	}
	names, err := store.List(ctx, shelvesPrefix)
	if err != nil {
		return err
	}
	maps.DeleteFunc(noted, func(name string, _ int64) bool {
		_, listed := slices.BinarySearch(names, name)
		return !listed
	})
	rules := map[string]*Rule{}
	for set, i := h.config.Policies(), 0; i < len(set.Policies); i++ {
		rules[policyPrefix(set.Policies[i].Name)] = &Rule{Policy: &set.Policies[i]}
	}
	// Dropping is for good, so one clock that has leapt ahead is not enough.
	nowMs := min(h.config.NowMs(), time.Now().UnixMilli())
	for _, name := range names {
		prefix, window, ok := parseShelfName(name)
		if !ok {
			continue
		}
		kept, failure := keptOf(ctx, store, name, rules[prefix], window, noted)
		if failure == nil && isOld(window, kept, nowMs) {
			failure = store.Drop(ctx, name)
		}
		err = cmp.Or(err, failure)
	}
	return errors.Join(err, h.sweepRoster(ctx, store))
}

// keptOf returns how many ended windows a shelf's policy keeps. The header remembers that, so
// the windows of a policy that is gone, or has another period or algorithm, age as they would have.
func keptOf(ctx context.Context, store shelf.Store, name string, rule *Rule, window coordinator.Window, noted map[string]int64) (kept int64, err error) {
	inForce := rule != nil && rule.isLike(window)
	if last, known := noted[name]; known && inForce && last == int64(rule.KeptWindows()) {
		return last, nil
	}
	err = shelf.Update(ctx, store, name, []string{headerItem}, func(values [][]byte) ([]shelf.Item, error) {
		stored, err := decodeHeader(values[0])
		if kept = stored.kept; inForce {
			kept = int64(rule.KeptWindows())
		}
		// A shelf with no header has been partly dropped.
		if err != nil || kept == stored.kept || values[0] == nil {
			return nil, err
		}
		stored.kept = kept
		return []shelf.Item{{Key: headerItem, Value: stored.encode()}}, nil
	})
	if err == nil {
		noted[name] = kept
	}
	return kept, err
}

func isOld(window coordinator.Window, kept, nowMs int64) bool {
	sinceEndMs, lengthMs := nowMs-window.EndMs-sweepEvery.Milliseconds(), window.EndMs-window.StartMs
	// The eighth allows for the months after a February being longer.
	return sinceEndMs >= 0 && sinceEndMs/(lengthMs+lengthMs/8) >= kept
}

// isLike reports whether a window has the policy's length, on any cycle.
func (rule *Rule) isLike(window coordinator.Window) bool {
	lengthMs, usualMs := window.EndMs-window.StartMs, rule.Window.Length().Milliseconds()
	return !rule.HasStock() && lengthMs >= usualMs-usualMs/8 && lengthMs <= usualMs+usualMs/8
}

// sweepRoster forgets those that stopped, and the longest dead. One that was only cut off comes back with its next heartbeat.
func (h *History) sweepRoster(ctx context.Context, store shelf.Store) error {
	r, err := h.readRoster(ctx, store)
	if err != nil {
		return err
	}
	var old, dead []string
	for item, p := range r.reporters {
		if p.stopped && r.nowMs-p.heardMs > keepStoppedMs {
			old = append(old, item)
		} else if !p.stopped && r.silent(p) {
			dead = append(dead, item)
		}
	}
	slices.SortFunc(dead, func(a, b string) int { return cmp.Compare(r.reporters[a].heardMs, r.reporters[b].heardMs) })
	for items := range slices.Chunk(append(old, dead[:max(len(dead)-maxDead, 0)]...), shelf.MaxItems) {
		err = cmp.Or(err, shelf.Update(ctx, store, rosterShelf, items, func(values [][]byte) ([]shelf.Item, error) {
			d := newDraft(items, values)
			for _, item := range items {
				d.put(item, nil)
			}
			return d.changes(), nil
		}))
	}
	return err
}
