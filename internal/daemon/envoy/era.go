package envoy

import (
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	settings "github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

// era tells a budget's accounts apart. It is zero while the key's terms are the policy file's.
// A change of terms starts an empty account, which every agent can name without being told, so
// the budget reopens at once. Agents then show there what they are still owed.
type era struct {
	own bool
	// figure is the key's limit, or a tenant's weight.
	figure, forgiven int64
	// cycleEndMs is 0 unless the key has windows of its own. The account's policy does not follow those.
	cycleEndMs int64
}

// suffix is empty for the zero era, whose accounts are shared with agents of release 1.
func (e era) suffix() string {
	if !e.own {
		return ""
	}
	return fmt.Sprintf(" %d %d %d", e.figure, e.forgiven, e.cycleEndMs)
}

// keyRule gives keys' terms under one policy. Nil is a policy whose keys have no settings.
type keyRule struct {
	source keyterms.Source
	file   *settings.Rule
	fair   bool
}

func newKeyRule(p *policy.Policy, source keyterms.Source) *keyRule {
	if source == nil {
		return nil
	}
	return &keyRule{source: source, file: settings.NewRule(p), fair: p.Kind() == policy.KindFair}
}

// standing is a key's era, with the terms behind it.
type standing struct {
	era
	// period is zero unless it is the key's own.
	period  coordinator.Period
	blocked bool
}

// standingAt is for the key's window that holds a moment.
func (r *keyRule) standingAt(key string, atMs func() int64) (s standing) {
	if r == nil {
		return s
	}
	terms, found := r.source.Terms(key)
	if !found {
		return s
	}
	usual := r.file.Terms(key, nil, 0).Terms
	if s.blocked = terms.Blocked; terms.Period != usual.Period {
		s.period, s.cycleEndMs = terms.Period, terms.Period.At(atMs()).EndMs
	}
	if s.own = s.cycleEndMs != 0 || terms.Forgiven > 0 || r.figureIn(&terms) != r.figureIn(&usual); s.own {
		s.figure, s.forgiven = r.figureIn(&terms), terms.Forgiven
	}
	return s
}

func localMs() int64 { return time.Now().UnixMilli() }

func (r *keyRule) figureIn(terms *keyterms.Terms) int64 {
	if r.fair {
		return terms.Weight
	}
	return terms.Limit
}

// figureOf is the key's limit or weight in an era.
func (r *keyRule) figureOf(key string, e era) int64 {
	if e.own {
		return e.figure
	}
	usual := r.file.Terms(key, nil, 0).Terms
	return r.figureIn(&usual)
}

// followTerms moves a locked debt to its key's present era. A reset cancels it, and a higher
// limit or weight cancels its doubtful part. It reports false if the key has changed its cycle.
func (d *debts) followTerms(one *debt) (live bool) {
	r := d.rules[one.policy]
	if r == nil {
		return true
	}
	one.stamp = r.source.Stamp()
	now := r.standingAt(one.key, func() int64 { return one.resetAtMs - 1 })
	switch {
	case now.blocked || now.era == one.era:
		return true
	case now.cycleEndMs != one.cycleEndMs:
		return false
	case now.forgiven > one.forgiven:
		one.reduce(one.unpaid)
	case r.figureOf(one.key, now.era) > r.figureOf(one.key, one.era):
		one.cancelDoubtful()
	}
	one.era, one.shown, one.shownUntilMs = now.era, 0, 0
	one.opened, one.due, one.collected = time.Now(), time.Time{}, time.Time{}
	return true
}

// current returns a budget's debt under its key's present terms, or nil. The caller holds the lock.
func (d *debts) current(b budget) *debt {
	one := d.open[b]
	if one != nil && (one.lapsed() || !d.followTerms(one)) {
		d.drop(one)
		return nil
	}
	return one
}

// termsMayHaveChanged is cheap enough to ask of every debt at each tick.
func (d *debts) termsMayHaveChanged(one *debt) bool {
	r := d.rules[one.policy]
	return r != nil && r.source.Stamp() != one.stamp
}
