package caps

import (
	"maps"
	"slices"
)

// Notice is what the log says of a cap that [Phase] holds back.
const Notice = "a new cap counts from the next window"

// Phase holds new caps back until a window begins, as their ledgers lack what was spent
// before they were set. The zero value holds none back.
type Phase struct {
	FromMs int64 `json:"fromMs"`
	// Earlier are the names and patterns whose nodes count before then.
	Earlier []string `json:"earlier,omitempty"`
}

// Change is a reload of a fair policy that keeps its window.
type Change struct {
	Before, After map[string]int64
	// Separator is After's. SeparatorChanged makes every cap new, as the nodes are.
	Separator          string
	SeparatorChanged   bool
	NowMs, WindowEndMs int64
}

// Next returns the phase that follows p after a change.
func (p Phase) Next(c Change) Phase {
	next := Phase{FromMs: c.WindowEndMs}
	switch {
	case c.SeparatorChanged:
	case c.NowMs < p.FromMs:
		next.Earlier = p.Earlier
	default:
		next.Earlier = slices.Sorted(maps.Keys(c.Before))
	}
	if len(next.HeldBack(c.After, c.Separator)) == 0 {
		return Phase{}
	}
	return next
}

// HeldBack lists, in order, the entries that may cap a node only from FromMs.
func (p Phase) HeldBack(caps map[string]int64, separator string) []string {
	table := New(caps, separator).In(p)
	// A star is matched only by a star, so a pattern that matches an entry covers all that the entry does.
	return slices.DeleteFunc(slices.Sorted(maps.Keys(caps)), func(entry string) bool { return table.CountsFromMs(entry) == 0 })
}

// In returns the table with a phase.
func (t *Table) In(p Phase) *Table {
	earlier := make(map[string]int64, len(p.Earlier))
	for _, entry := range p.Earlier {
		earlier[entry] = 0
	}
	return &Table{limits: t.limits, separator: t.separator, fromMs: p.FromMs, earlier: New(earlier, t.separator).limits}
}

// CountsFromMs is when a node's cap begins to count, or 0 if it is not held back.
func (t *Table) CountsFromMs(node string) int64 {
	if t.fromMs == 0 {
		return 0
	}
	if _, _, counted := t.earlier.Lookup(node); counted {
		return 0
	}
	return t.fromMs
}
