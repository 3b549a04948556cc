// Package caps reads the hard caps of a fair policy. Each capped node is a key of a hidden
// plain policy, which has the fair one's window.
package caps

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"strings"

	"github.com/tranche/tranche/internal/policy/pattern"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

const prefix = "caps:"

// PolicyName names the hidden policy of a fair one.
func PolicyName(fair string) string { return prefix + fair }

// FairName undoes [PolicyName].
func FairName(hidden string) (fair string, ok bool) { return strings.CutPrefix(hidden, prefix) }

// Table gives each node its cap. It never changes.
type Table struct {
	limits    *pattern.Table[int64]
	separator string
	// fromMs and earlier are a [Phase].
	fromMs  int64
	earlier *pattern.Table[int64]
}

// New takes a map from nodes and patterns to caps.
func New(caps map[string]int64, separator string) *Table {
	return &Table{limits: pattern.NewPaths(caps, separator), separator: separator}
}

// Of returns a node's own cap, even if it does not count yet.
func (t *Table) Of(node string) (limit int64, capped bool) {
	limit, _, capped = t.limits.Lookup(node)
	return limit, capped
}

// Over yields each of a tenant's nodes that has a cap, from the top down, with that cap.
func (t *Table) Over(tenant string) iter.Seq2[string, int64] {
	return func(yield func(string, int64) bool) {
		for node := range tenantpath.Nodes(tenant, t.separator) {
			if limit, capped := t.Of(node); capped && !yield(node, limit) {
				return
			}
		}
	}
}

// Check refuses a name that no node could have, which would otherwise cap nobody.
func Check(caps map[string]int64, separator string) error {
	for _, node := range slices.Sorted(maps.Keys(caps)) {
		if node == "" {
			return fmt.Errorf("the cap of %d has no name", caps[node])
		}
		if err := tenantpath.CheckNode(node, separator); err != nil {
			return err
		}
	}
	return nil
}
