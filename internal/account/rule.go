package account

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/pattern"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

// Origin says what set a key's limit, or a tenant's weight.
type Origin string

// The origins. The first that applies wins.
const (
	FromBlock    Origin = "block"
	FromKey      Origin = "key"
	FromOverride Origin = "override"
	FromPlan     Origin = "plan"
	FromPolicy   Origin = "policy"
)

// Terms are a key's, with the reasons for them.
type Terms struct {
	keyterms.Terms
	Origin Origin
	// Override is the exact key or pattern in the file, for FromOverride.
	Override string
	// Granted is the part of Limit that grants added.
	Granted int64
}

// LedgerLimit is the most that the key's ledger may have out.
func (t *Terms) LedgerLimit() int64 { return t.Limit + t.Forgiven }

// Rule works out keys' terms under one policy. Coordinators and agents share it, so
// they agree. It is safe for concurrent use.
type Rule struct {
	policy  *policy.Policy
	limits  *policy.Limits
	weights *pattern.Table[int64]
}

// NewRule indexes the policy's patterns.
func NewRule(p *policy.Policy) *Rule {
	r := &Rule{policy: p, limits: p.Limits()}
	if p.Fair != nil {
		r.weights = pattern.NewPaths(p.Fair.Weights, p.Fair.Separator)
	}
	return r
}

// Terms returns the key's terms at a moment. Nil is a key with no settings.
func (r *Rule) Terms(key string, s *Settings, atMs int64) Terms {
	p := r.policy
	if s == nil || !p.TakesSettings() {
		s = &Settings{}
	}
	t := Terms{Terms: keyterms.Terms{Period: p.Window}}
	if p.Fair != nil {
		weight, rule, _ := r.weights.Lookup(key)
		t.Limit, t.Weight = p.Limit, t.choose(weight, rule, p.Fair.Plans, s.Plan, p.Fair.DefaultWeight)
	} else {
		limit, override := r.limits.For(key)
		t.Limit = t.choose(limit, override, p.Plans, s.Plan, limit)
		own := s.Adjustment(p.Name)
		// Cycles, grants and resets belong to fixed windows.
		if t.takeLimit(own, atMs); !p.HasStock() {
			t.Period = s.Period(p.Window)
			t.addCredit(own, atMs)
		}
	}
	if s.BlockedAt(atMs) {
		t.Terms = keyterms.Terms{Period: t.Period, Weight: t.Weight, Blocked: true, BlockedForMs: max(s.BlockedUntilMs-atMs, 0)}
		t.Origin, t.Override, t.Granted = FromBlock, "", 0
	}
	return t
}

// choose returns the first of the file's figure for the key, its plan's and the policy's.
func (t *Terms) choose(overridden int64, override string, plans map[string]int64, plan string, usual int64) int64 {
	if override != "" {
		t.Origin, t.Override = FromOverride, override
		return overridden
	}
	if planned, found := plans[plan]; found {
		t.Origin = FromPlan
		return planned
	}
	t.Origin = FromPolicy
	return usual
}

func (t *Terms) takeLimit(a Adjustment, atMs int64) {
	if t.Standing = t.Limit; a.LimitAt(atMs) {
		t.Limit, t.Origin, t.Override = a.Limit, FromKey, ""
		if t.Standing = min(t.Standing, a.Limit); a.LimitUntilMs == 0 {
			t.Standing = a.Limit
		}
	}
}

func (t *Terms) addCredit(a Adjustment, atMs int64) {
	if a.Window.Contains(atMs) && a.Window == t.Period.At(atMs) {
		t.Granted = min(a.Granted, coordinator.MaxLimit-t.Limit)
		t.Limit += t.Granted
		t.Forgiven = min(a.Forgiven, coordinator.MaxLimit-t.Limit)
	}
}
