package policy

import (
	"reflect"
	"slices"

	"github.com/tranche/tranche/internal/policy/caps"
)

// WithCapPhases returns the set with the phase that phaseOf gives each fair policy. The digest stays.
func (s *Set) WithCapPhases(phaseOf func(*Policy) caps.Phase) *Set {
	phased := s
	for i := range s.Policies {
		p := &s.Policies[i]
		if p.Fair == nil {
			continue
		}
		fair := *p.Fair
		if fair.CapPhase = phaseOf(p); reflect.DeepEqual(fair.CapPhase, p.Fair.CapPhase) {
			continue
		}
		if phased == s {
			phased = new(*s)
			phased.Policies = slices.Clone(s.Policies)
		}
		phased.Policies[i].Fair = &fair
	}
	return phased
}

// Succeeding returns the set as it replaces last at a moment, with its new caps held back until
// their next windows. Those of a budget that is itself new count at once.
func (s *Set) Succeeding(last *Set, nowMs int64) *Set {
	before := make(map[string]*Policy, len(last.Policies))
	for i := range last.Policies {
		before[last.Policies[i].Name] = &last.Policies[i]
	}
	return s.WithCapPhases(func(p *Policy) caps.Phase {
		old, window := before[p.Name], p.Window.At(nowMs)
		if old == nil || old.Fair == nil || old.Window.At(nowMs) != window {
			return caps.Phase{}
		}
		return old.Fair.CapPhase.Next(caps.Change{
			Before: old.Fair.Caps, After: p.Fair.Caps, Separator: p.Fair.Separator, SeparatorChanged: old.Fair.Separator != p.Fair.Separator,
			NowMs: nowMs, WindowEndMs: window.EndMs,
		})
	})
}
