package policydiff

import (
	"fmt"
	"maps"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
)

// Restart is a budget whose spend stops counting. From and To have different names for
// what may be a rename.
type Restart struct {
	From, To *policy.Policy
	// UntilMs is when that spend would have stopped counting anyway.
	UntilMs int64
}

// shape is what, with its name, identifies a policy's budget.
type shape struct {
	window coordinator.Period
	stock  coordinator.StockID
}

func shapeOf(p *policy.Policy) shape {
	if rule := p.StockRule(); p.HasStock() {
		return shape{stock: rule.ID("")}
	}
	return shape{window: p.Window}
}

func sameBudget(a, b *policy.Policy, nowMs int64) bool {
	if a.HasStock() || b.HasStock() {
		return shapeOf(a) == shapeOf(b)
	}
	return a.Window.At(nowMs) == b.Window.At(nowMs)
}

// countsUntilMs is when the policy would stop counting what is spent at a moment.
func countsUntilMs(p *policy.Policy, nowMs int64) int64 {
	if rule := p.StockRule(); p.HasStock() {
		return nowMs + max(rule.Refill(), rule.TTL).Milliseconds()
	}
	return p.Window.At(nowMs).EndMs
}

// Restarts lists the budgets that start afresh if the policies change at a moment.
func Restarts(from, to *policy.Set, nowMs int64) (restarts []Restart) {
	before, after := byName(from), byName(to)
	// A rename cannot be told from a removal and an addition, so an equal shape stands for one.
	removed := map[shape][]*policy.Policy{}
	for _, old := range from.Listed() {
		if after[old.Name] == nil {
			removed[shapeOf(old)] = append(removed[shapeOf(old)], old)
		}
	}
	for _, p := range to.Listed() {
		switch old, gone := before[p.Name], removed[shapeOf(p)]; {
		case old != nil && !sameBudget(old, p, nowMs):
			restarts = append(restarts, Restart{old, p, min(countsUntilMs(p, nowMs), countsUntilMs(old, nowMs))})
		case old == nil && len(gone) > 0:
			removed[shapeOf(p)] = gone[1:]
			restarts = append(restarts, Restart{gone[0], p, countsUntilMs(p, nowMs)})
		}
	}
	return restarts
}

// Cause says why the budget restarts.
func (r Restart) Cause() string {
	switch {
	case r.From.Name != r.To.Name:
		return fmt.Sprintf("if it is %q renamed, what was spent under that name does not count", r.From.Name)
	case r.From.Algorithm != r.To.Algorithm:
		return fmt.Sprintf("its algorithm changes from %s to %s", r.From.Algorithm, r.To.Algorithm)
	case r.From.Window.String() != r.To.Window.String():
		return fmt.Sprintf("its window changes from %s to %s", r.From.WindowName(), r.To.WindowName())
	case r.From.TimeZone == r.To.TimeZone:
		return fmt.Sprintf("other rules for %s move its window", r.To.TimeZone)
	}
	return fmt.Sprintf("its time zone changes from %s to %s", r.From.ZoneName(), r.To.ZoneName())
}

// ChangedKinds lists the policies of to that keep their present window and change between plain and fair.
func ChangedKinds(from, to *policy.Set, nowMs int64) (policies []*policy.Policy) {
	before := byName(from)
	for _, p := range to.Listed() {
		if old := before[p.Name]; old != nil && old.Kind() != p.Kind() && sameBudget(old, p, nowMs) {
			policies = append(policies, p)
		}
	}
	return policies
}

// LostPlan is a plan that keys are on, and that a policy stops listing.
type LostPlan struct {
	Policy, Plan string
	Keys         int
}

// LostPlans takes the number of keys on each plan. A removed policy loses only the plans that no other lists.
func LostPlans(from, to *policy.Set, keys map[string]int) (lost []LostPlan) {
	after, anywhere := byName(to), map[string]int64{}
	for _, p := range after {
		maps.Copy(anywhere, p.PlanFigures())
	}
	for _, old := range from.Listed() {
		kept := anywhere
		if p := after[old.Name]; p != nil {
			kept = p.PlanFigures()
		}
		for _, plan := range slices.Sorted(maps.Keys(old.PlanFigures())) {
			if _, stays := kept[plan]; !stays && keys[plan] > 0 {
				lost = append(lost, LostPlan{old.Name, plan, keys[plan]})
			}
		}
	}
	return lost
}
