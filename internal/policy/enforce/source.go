package enforce

import (
	"slices"
	"sync"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

// Attach makes a policy's limiter follow the keys' settings, and count usage in a recorder, which may be nil.
func (k *Keys) Attach(p *policy.Policy, config *federate.Config, recorder keyterms.Recorder) {
	control := keyterms.ControlOf(config)
	control.Source, control.Recorder = k.Source(p), recorder
}

// Source returns the keys' terms under a policy, or nil if it takes no settings.
func (k *Keys) Source(p *policy.Policy) keyterms.Source {
	if !p.TakesSettings() {
		return nil
	}
	return &source{keys: k, policy: p, rule: account.NewRule(p)}
}

type source struct {
	keys   *Keys
	policy *policy.Policy
	rule   *account.Rule
}

func (s *source) Terms(key string) (keyterms.Terms, bool) {
	settings := s.keys.table.Load().Get(key)
	if settings == nil {
		return keyterms.Terms{}, false
	}
	var nowMs int64
	if settings.Blocked || len(settings.Adjustments) > 0 {
		nowMs = s.keys.nowMs()
	}
	return s.rule.Terms(key, settings, nowMs).Terms, true
}

func (s *source) Cycles() (periods []coordinator.Period) {
	if s.policy.HasStock() {
		return nil
	}
	seen := map[coordinator.Period]bool{}
	for _, cycle := range s.keys.table.Load().Cycles() {
		if period := cycle.Period(s.policy.Window); !seen[period] {
			seen[period], periods = true, append(periods, period)
		}
	}
	return periods
}

func (s *source) Stamp() uint64 { return s.keys.stamp.Load() }

func (s *source) Watch(l keyterms.Listener) (stop func()) {
	return s.keys.listeners.add(&listener{l, s.policy.Name})
}

type listener struct {
	keyterms.Listener
	policy string
}

// listeners are the meters of a process. A list that was handed out never changes.
type listeners struct {
	mu   sync.Mutex
	list listenerList
}

type listenerList []*listener

func (ls *listeners) add(l *listener) (remove func()) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.list = append(slices.Clip(ls.list), l)
	return func() {
		ls.mu.Lock()
		defer ls.mu.Unlock()
		ls.list = slices.DeleteFunc(slices.Clone(ls.list), func(other *listener) bool { return other == l })
	}
}

func (ls *listeners) all() listenerList {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.list
}

func (list listenerList) reviseKey(key string) {
	for _, l := range list {
		l.ReviseKey(key)
	}
}

func (list listenerList) used(policy, key string, window coordinator.Window) (used int64) {
	for _, l := range list {
		if l.policy == policy {
			used += l.Used(key, window)
		}
	}
	return used
}
