package coordinatord

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/internal/store/shelf"
)

// Bounds on one search.
const (
	mostLedgersSearched = 1_000_000
	mostSearchCalls     = 10_000
	mostPastLimit       = 100
)

// limitSearch finds the keys that have already taken more than other policies would give them.
type limitSearch struct {
	server    *Server
	nowMs     int64
	callsLeft int

	read  int
	count int64
	found []*tranchev1.KeyPastLimit
}

// run returns why it stopped early, or nil. What it found until then stands.
func (l *limitSearch) run(ctx context.Context, from *rules, to *policy.Set) error {
	if deadline, ok := ctx.Deadline(); ok {
		// A long search must leave time to answer.
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Until(deadline)*2/3)
		defer cancel()
	}
	for _, p := range to.Listed() {
		old := from.byName[p.Name]
		// Only a fixed window holds a key past its limit for long.
		if p.HasStock() || old != nil && sameLimits(old.Policy, p) {
			continue
		}
		next := account.NewRule(p)
		for _, window := range l.windowsOf(p) {
			if err := l.searchWindow(ctx, p, window, old, next); err != nil {
				if ctx.Err() != nil {
					err = errors.New("the time was up")
				}
				return fmt.Errorf("the search stopped in the policy %q, after %d keys in all: %w", p.Name, l.read, err)
			}
		}
	}
	return nil
}

func sameLimits(a, b *policy.Policy) bool {
	return a.Algorithm == b.Algorithm && a.Limit == b.Limit && a.Window == b.Window && a.Kind() == b.Kind() && a.AddressKeys == b.AddressKeys &&
		maps.Equal(a.Plans, b.Plans) && maps.Equal(a.Overrides, b.Overrides)
}

// windowsOf lists the policy's present window, and those of the keys on cycles of their own.
func (l *limitSearch) windowsOf(p *policy.Policy) []coordinator.Window {
	windows := []coordinator.Window{p.Window.At(l.nowMs)}
	if p.Kind() != policy.KindPerKey {
		return windows
	}
	for _, cycle := range l.server.registry.Cycles() {
		if window := cycle.Period(p.Window).At(l.nowMs); !slices.Contains(windows, window) {
			windows = append(windows, window)
		}
	}
	return windows
}

// searchWindow takes a nil old for a policy that is added. That has ledgers if it is being put back.
func (l *limitSearch) searchWindow(ctx context.Context, p *policy.Policy, window coordinator.Window, old *rule, next *account.Rule) error {
	store, err := l.server.shelves()
	if err != nil {
		return err
	}
	for cursor := ""; ; {
		if l.callsLeft--; l.callsLeft < 0 || l.read >= mostLedgersSearched {
			return errors.New("that is as much as one search reads")
		}
		var ledgers []shelf.Ledger
		if ledgers, cursor, err = store.Ledgers(ctx, p.Name, window, cursor, min(mostLedgersSearched-l.read, shelf.MaxItems)); err != nil {
			return err
		}
		l.read += len(ledgers)
		for i := range ledgers {
			// A ledger of the other kind does not count against the new limit.
			if (ledgers[i].Key == policy.FairLedgerKey) == (p.Kind() == policy.KindFair) {
				l.judge(p.Name, window, &ledgers[i], old, next)
			}
		}
		if cursor == "" {
			return nil
		}
	}
}

func (l *limitSearch) judge(name string, window coordinator.Window, ledger *shelf.Ledger, old *rule, next *account.Rule) {
	settings := l.server.registry.Settings(ledger.Key)
	terms := next.Terms(ledger.Key, settings, l.nowMs)
	if ledger.Out <= terms.LedgerLimit() || terms.Blocked || terms.Period.At(l.nowMs) != window {
		return
	}
	if old != nil {
		if before := old.keys.Terms(ledger.Key, settings, l.nowMs); before.Limit <= terms.Limit && before.Period.At(l.nowMs) == window {
			return // The change does not lower this key's limit.
		}
	}
	l.count++
	l.found = append(l.found, &tranchev1.KeyPastLimit{
		Policy: name, Key: wire.Text(ledger.Key), Taken: ledger.Out - terms.Forgiven, Limit: terms.Limit,
		WindowStartMs: window.StartMs, WindowEndMs: window.EndMs,
	})
	if len(l.found) == 10*mostPastLimit {
		l.found = l.furthest()
	}
}

// furthest returns the keys that are furthest past their limits, in order.
func (l *limitSearch) furthest() []*tranchev1.KeyPastLimit {
	slices.SortFunc(l.found, func(a, b *tranchev1.KeyPastLimit) int {
		return cmp.Or(cmp.Compare(b.Taken-b.Limit, a.Taken-a.Limit), cmp.Compare(a.Policy, b.Policy), cmp.Compare(a.Key, b.Key))
	})
	return l.found[:min(len(l.found), mostPastLimit)]
}

// addUsed tells spend from held credit, where agents report it. It leaves out what it cannot read.
func (l *limitSearch) addUsed(ctx context.Context, inForce *rules, keys []*tranchev1.KeyPastLimit) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	for _, k := range keys {
		rule := inForce.byName[k.Policy]
		if rule == nil || !rule.ReportsUsage() || k.Key == policy.FairLedgerKey {
			continue
		}
		used, err := l.server.history.Used(ctx, k.Policy, k.Key, coordinator.Window{StartMs: k.WindowStartMs, EndMs: k.WindowEndMs})
		if err != nil {
			return
		}
		k.Used = new(min(max(used-l.server.termsOf(rule, k.Key, l.nowMs).Forgiven, 0), k.Taken))
	}
}
