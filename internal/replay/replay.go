// Package replay puts a log of calls through an ideal central limiter: one that never
// fails, holds no credit anywhere, and charges nothing for a call that it denies.
package replay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"sort"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/ideal"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/safetext"
	"github.com/tranche/tranche/regionpool"
)

// Tally counts calls and their costs.
type Tally struct {
	Calls      int64 `json:"calls"`
	Denied     int64 `json:"denied"`
	Cost       int64 `json:"cost"`
	DeniedCost int64 `json:"deniedCost"`
}

func (t *Tally) add(cost int64, denied bool) {
	t.Calls, t.Cost = t.Calls+1, t.Cost+cost
	if denied {
		t.Denied, t.DeniedCost = t.Denied+1, t.DeniedCost+cost
	}
}

// Key is what happened to one key.
type Key struct {
	Key string `json:"key"`
	Tally
	// Limit is the whole budget under a fair policy, and Weight is 0 under any other.
	Limit  int64 `json:"limit"`
	Weight int64 `json:"weight,omitempty"`
	// Burst is 0 except in a bucket.
	Burst  int64          `json:"burst,omitempty"`
	Origin account.Origin `json:"origin"`
	// DeniedWindows counts the windows in which a call was denied. A bucket or a sliding
	// window counts those that a fixed window of its length would have.
	DeniedWindows int64 `json:"deniedWindows"`
	FirstDeniedMs int64 `json:"firstDeniedMs"`
	LastDeniedMs  int64 `json:"lastDeniedMs"`

	period coordinator.Period
	window coordinator.Window
	// left is what the key may still spend in window.
	left int64
	// stock replaces left where the policy has no fixed windows.
	stock *ideal.Limiter
}

// Result is the outcome of a replay.
type Result struct {
	Tally
	// Keys counts all that called.
	Keys int
	// DeniedKeys has those with a denial, the most denied first.
	DeniedKeys []*Key
}

type limiter struct {
	policy   *policy.Policy
	rule     *account.Rule
	caps     *caps.Table
	settings func(key string) *account.Settings
	keys     map[string]*Key
	total    Tally
}

// Run takes calls in order of time, and rewrites their keys as the policy reads them. settings
// returns nil for a key that has none, and only its profile counts. Under a fair policy, each
// tenant may spend its weighted max-min share of what was asked for in the whole window.
func Run(p *policy.Policy, settings func(key string) *account.Settings, calls []calllog.Call) (Result, error) {
	if p.Algorithm == policy.Concurrency {
		return Result{}, fmt.Errorf("the policy %s has the algorithm concurrency, which cannot be replayed: a trace does not say how long each call lasted", safetext.Quote(p.Name))
	}
	for i := range calls {
		var err error
		if calls[i].Key, err = p.ReadKey(calls[i].Key); err != nil {
			return Result{}, err
		}
	}
	l := limiter{policy: p, rule: account.NewRule(p), settings: settings, keys: map[string]*Key{}}
	if p.Fair != nil {
		l.caps = caps.New(p.Fair.Caps, p.Fair.Separator)
	}
	for len(calls) > 0 {
		window := p.Window.At(calls[0].AtMs)
		count := sort.Search(len(calls), func(i int) bool { return calls[i].AtMs >= window.EndMs })
		if p.Kind() == policy.KindFair {
			if err := l.share(p.Limit, window, calls[:count]); err != nil {
				return Result{}, err
			}
		}
		for _, call := range calls[:count] {
			l.decide(call)
		}
		calls = calls[count:]
	}
	denied := slices.DeleteFunc(slices.Collect(maps.Values(l.keys)), func(k *Key) bool { return k.Denied == 0 })
	slices.SortFunc(denied, func(a, b *Key) int { return cmp.Or(cmp.Compare(b.Denied, a.Denied), cmp.Compare(a.Key, b.Key)) })
	return Result{Tally: l.total, Keys: len(l.keys), DeniedKeys: denied}, nil
}

func (l *limiter) keyOf(call calllog.Call) *Key {
	key := l.keys[call.Key]
	if key == nil {
		terms := l.rule.Terms(call.Key, l.settings(call.Key), call.AtMs)
		key = &Key{Key: call.Key, Limit: terms.Limit, Weight: terms.Weight, Origin: terms.Origin, period: terms.Period}
		if l.policy.HasStock() {
			key.openStock(l.policy)
		}
		l.keys[call.Key] = key
	}
	return key
}

func (k *Key) openStock(p *policy.Policy) {
	rule := p.StockRule()
	if p.Algorithm == policy.Bucket {
		k.Burst = rule.Size(k.Limit)
	}
	k.stock = ideal.NewLimiter(ideal.Rule{Algorithm: rule.Algorithm, Limit: k.Limit, Burst: k.Burst, Window: rule.Window})
}

// share opens a window of a fair policy for the tenants that call in it.
func (l *limiter) share(limit int64, window coordinator.Window, calls []calllog.Call) error {
	demands := map[string]int64{}
	for _, call := range calls {
		demands[l.keyOf(call).Key] += call.Cost
	}
	shares, err := regionpool.Tree{
		Separator: l.policy.Fair.Separator, DefaultWeight: l.policy.Fair.DefaultWeight, Cap: l.caps.Of,
		Weight: func(node string) int64 { return l.rule.Terms(node, l.settings(node), window.StartMs).Weight },
	}.MaxMin(limit, demands)
	for tenant, share := range shares {
		l.keys[tenant].window, l.keys[tenant].left = window, share
	}
	return err
}

func (l *limiter) decide(call calllog.Call) {
	key := l.keyOf(call)
	if !key.window.Contains(call.AtMs) {
		key.window, key.left = key.period.At(call.AtMs), key.Limit
	}
	denied := !key.allow(call)
	if denied {
		key.noteDenial(call.AtMs)
	}
	key.add(call.Cost, denied)
	l.total.add(call.Cost, denied)
}

func (k *Key) allow(call calllog.Call) bool {
	if k.stock != nil {
		return k.stock.Allow(time.UnixMilli(call.AtMs), call.Cost)
	}
	if call.Cost > k.left {
		return false
	}
	k.left -= call.Cost
	return true
}

func (k *Key) noteDenial(atMs int64) {
	if k.Denied == 0 {
		k.FirstDeniedMs = atMs
	}
	if k.Denied == 0 || !k.window.Contains(k.LastDeniedMs) {
		k.DeniedWindows++
	}
	k.LastDeniedMs = atMs
}
