package regionpool

import (
	"cmp"
	"slices"

	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// NodeShare is one row of [Shares.Outline]: a node with all beneath it, over all regions.
type NodeShare struct {
	// Name is as in [TenantShare]. Depth is 0 at the top.
	Name  string
	Depth int
	// Own marks the calls to the node above, which has the same name. Their Weight is 0,
	// and stands for the default.
	Own bool
	// OnPath marks the nodes of the tenant in [Shares.OutlineOf].
	OnPath bool
	Weight int64
	// Share is the most that the node may have at present.
	Asked, Used, Share int64
	// HardCap counts if Capped is set.
	HardCap int64
	Capped  bool
	// Omitted counts the node's smaller siblings that are left out. It is set on the last that is not.
	Omitted int
}

type reportedNode struct {
	NodeShare
	id       fair.TenantID
	children []*reportedNode
	// running: Share is from a member that has not stopped.
	running bool
}

// reportedTree is put together from the members' reports.
type reportedTree struct {
	separator string
	root      reportedNode
	branches  map[fair.TenantID]*reportedNode
	places    map[fair.TenantID]place
}

// place is where a tenant hangs.
type place struct {
	parent  *reportedNode
	hardCap fair.HardCap
}

func newReportedTree() *reportedTree {
	return &reportedTree{branches: map[fair.TenantID]*reportedNode{}, places: map[fair.TenantID]place{}}
}

// note takes in a claim's place. A running member's word comes before a stopped one's.
func (t *reportedTree) note(r *fair.Report, c *fair.Claim, running bool) {
	if _, known := t.places[c.Tenant]; !known || running {
		t.places[c.Tenant] = place{t.branch(r, c.Parent, running), c.HardCap}
	}
	if running || t.separator == "" {
		t.separator = r.Separator
	}
}

func (t *reportedTree) branch(r *fair.Report, at int64, running bool) *reportedNode {
	if at == 0 {
		return &t.root
	}
	told := &r.Branches[at-1]
	parent, n := t.branch(r, told.Parent, running), t.branches[told.ID]
	if n == nil {
		n = &reportedNode{id: told.ID}
		t.branches[told.ID], parent.children = n, append(parent.children, n)
	}
	if !n.running {
		n.running = running
		n.NodeShare = NodeShare{Name: told.Label, Weight: told.Weight, Share: told.Share, HardCap: told.HardCap.Limit, Capped: told.HardCap.Set}
	}
	return n
}

// hang adds the tenants, and sums them up.
func (t *reportedTree) hang(tenants []TenantShare) {
	for _, tenant := range tenants {
		at := t.places[tenant.id]
		row := NodeShare{Name: tenant.Name, Asked: tenant.Asked, Used: tenant.Used, Share: tenant.Cap}
		if own := t.branches[tenant.id]; own != nil {
			at.parent, row.Own = own, true
		} else {
			row.Weight, row.HardCap, row.Capped = tenant.Weight, at.hardCap.Limit, at.hardCap.Set
		}
		at.parent.children = append(at.parent.children, &reportedNode{NodeShare: row, id: tenant.id})
	}
	t.root.sum()
	for _, top := range t.root.children {
		top.boundChildren()
	}
}

// boundChildren keeps each share within the one above. A tenant's adds up its caps at several members, which overlap.
func (n *reportedNode) boundChildren() {
	for _, child := range n.children {
		child.Share = min(child.Share, max(n.Share, child.Used))
		child.boundChildren()
	}
}

func (n *reportedNode) sum() {
	if len(n.children) == 0 {
		return
	}
	var total Position
	for _, child := range n.children {
		child.sum()
		total.add(Position{Asked: child.Asked, Used: child.Used})
	}
	if n.Asked, n.Used = total.Asked, total.Used; !n.running {
		n.Share = n.Used
	}
	slices.SortFunc(n.children, func(a, b *reportedNode) int { return cmp.Or(cmp.Compare(b.Used, a.Used), cmp.Compare(a.Name, b.Name)) })
}

// Outline lists the tree of tenants, each node followed by its children, the heaviest
// users first. It has at most width top nodes, and at each level down half as many
// children for each, or one.
func (s *Shares) Outline(width int) []NodeShare {
	if s.tree == nil {
		return nil
	}
	return s.tree.root.outline(nil, 0, width)
}

func (n *reportedNode) outline(rows []NodeShare, depth, width int) []NodeShare {
	shown := n.children[:min(len(n.children), max(width, 1))]
	for i, child := range shown {
		rows = child.outline(append(rows, child.row(depth, i == len(shown)-1, len(n.children)-len(shown))), depth+1, width/2)
	}
	return rows
}

// OutlineOf is [Shares.Outline] for one tenant. It has each reported node on the tenant's
// path, and opens only those, each to at most width other children.
func (s *Shares) OutlineOf(tenant string, width int) []NodeShare {
	if s.tree == nil {
		return nil
	}
	var path []fair.TenantID
	for node := range tenantpath.Nodes(tenant, s.tree.separator) {
		path = append(path, fair.IDOf(node))
	}
	return s.tree.root.outlineOf(nil, path, 0, width)
}

func (n *reportedNode) outlineOf(rows []NodeShare, path []fair.TenantID, depth, width int) []NodeShare {
	onPath := func(child *reportedNode) bool { return depth < len(path) && child.id == path[depth] }
	var shown []*reportedNode
	for i, child := range n.children {
		if i < width || onPath(child) {
			shown = append(shown, child)
		}
	}
	for i, child := range shown {
		if rows = append(rows, child.row(depth, i == len(shown)-1, len(n.children)-len(shown))); onPath(child) {
			rows[len(rows)-1].OnPath = true
			rows = child.outlineOf(rows, path, depth+1, width)
		}
	}
	return rows
}

func (n *reportedNode) row(depth int, last bool, omitted int) NodeShare {
	row := n.NodeShare
	if row.Depth = depth; last {
		row.Omitted = omitted
	}
	return row
}
