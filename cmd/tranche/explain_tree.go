package main

import (
	"cmp"
	"fmt"
	"strings"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/safetext"
)

func printTree(r report, tree []*tranchev1.TenantNode) {
	var lines []string
	// omitted has a count for each open depth, which is printed after the last sibling's children.
	var omitted []int32
	closeTo := func(depth int) {
		for ; len(omitted) > depth; omitted = omitted[:len(omitted)-1] {
			if last := len(omitted) - 1; omitted[last] > 0 {
				lines = append(lines, fmt.Sprintf("%s  and %d smaller", strings.Repeat("  ", last), omitted[last]))
			}
		}
	}
	for _, n := range tree {
		closeTo(max(int(n.Depth), 0))
		mark := "  "
		if n.OnPath {
			mark = "> "
		}
		lines = append(lines, strings.Repeat("  ", len(omitted))+mark+describeNode(n))
		omitted = append(omitted, n.Omitted)
	}
	closeTo(0)
	r.list("tree", lines...)
}

func describeNode(n *tranchev1.TenantNode) string {
	name := cmp.Or(safetext.Line(n.Name), "tenants past max_tenants")
	if n.Own {
		name = "its own calls"
	}
	text := fmt.Sprintf("%s: weight %d", name, n.Weight)
	if n.Share != nil {
		text += fmt.Sprintf(", used %d of a share of %d", n.Used, *n.Share)
	}
	if n.HardCap != nil {
		text += fmt.Sprintf(", hard cap %d", *n.HardCap)
	}
	if n.CapCountsFromMs > 0 {
		text += " from " + clockTime(n.CapCountsFromMs)
	}
	if n.Blocked {
		text += ", blocked"
	}
	if n.Share == nil {
		return text + "; no agent reports it"
	}
	return text + fmt.Sprintf("; asked for %d", n.Asked)
}

// nodeOnPath returns the highest of the tenant's nodes that is wanted, or nil.
func nodeOnPath(e *tranchev1.ExplainResponse, wanted func(*tranchev1.TenantNode) bool) *tranchev1.TenantNode {
	for _, n := range e.Tenant.GetTree() {
		if n.OnPath && wanted(n) {
			return n
		}
	}
	return nil
}

func blockedNode(e *tranchev1.ExplainResponse) *tranchev1.TenantNode {
	return nodeOnPath(e, (*tranchev1.TenantNode).GetBlocked)
}

func cappedNode(e *tranchev1.ExplainResponse) *tranchev1.TenantNode {
	return nodeOnPath(e, func(n *tranchev1.TenantNode) bool {
		return n.HardCap != nil && n.CapCountsFromMs == 0 && n.Used >= *n.HardCap
	})
}
