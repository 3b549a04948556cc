package fair

import (
	"slices"
	"strings"

	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// node is what a tenant and a branch have in common.
type node struct {
	id TenantID
	// name is empty unless a tenant here has the node on its path.
	name    string
	parent  *branch
	weight  int64
	hardCap HardCap
}

// branch is a node with children, such as an organisation. Flat tenants all hang from the root.
type branch struct {
	node
	// blocked is true of the branch or of one above it.
	blocked bool
	division
	// listed is the branch's place in the report with the sequence number listedIn.
	listed, listedIn int64
}

// tree holds the branches above a table's tenants.
type tree struct {
	root *branch
	// branches has parents before their children, and leaves out the root.
	branches   []*branch
	branchByID map[TenantID]*branch
	// With a separator, paths counts the local entries at or under each node, and
	// width the nodes at each depth.
	paths map[string]int
	width [tenantpath.MaxDepth]int
}

func newTree() tree {
	return tree{root: &branch{}, branchByID: map[TenantID]*branch{}, paths: map[string]int{}}
}

// entryName returns the name of the entry that serves a tenant, or false for the overflow entry.
//
// Each depth has room for MaxTenants nodes. A tenant whose node does not fit counts as
// a call to the one above, so invented teams stay inside their organisation's share,
// and take no room from other organisations.
func (b *table) entryName(tenant string) (name string, own bool) {
	if b.policy.Separator == "" {
		return tenant, len(b.byName) < b.policy.MaxTenants
	}
	depth := 0
	for path := range tenantpath.Nodes(tenant, b.policy.Separator) {
		if b.paths[path] == 0 && b.width[depth] >= b.policy.MaxTenants {
			break
		}
		name, depth = path, depth+1
	}
	return name, depth > 0
}

// serving returns the entry that serves a tenant, or nil if it has yet to be made.
func (b *table) serving(tenant string) *tenant {
	if t := b.byName[tenant]; t != nil {
		return t
	}
	if name, own := b.entryName(tenant); own {
		return b.byName[name]
	}
	return b.overflow
}

// countPath notes that a local entry has come or gone.
func (b *table) countPath(name string, change int) {
	if b.policy.Separator == "" {
		return
	}
	depth := 0
	for path := range tenantpath.Nodes(name, b.policy.Separator) {
		before := b.paths[path]
		if b.paths[path] += change; before == 0 {
			b.width[depth]++
		} else if before+change == 0 {
			b.width[depth]--
			delete(b.paths, path)
		}
		depth++
	}
}

// attach finds the branches above a named tenant. It makes those that are missing,
// and adds them to the tree if keep is set.
func (b *table) attach(t *tenant, keep bool) {
	t.parent = b.root
	above := ""
	for path := range tenantpath.Nodes(t.name, b.policy.Separator) {
		if above != "" {
			t.parent = b.namedBranch(above, t.parent, keep)
		}
		above = path
	}
	b.seat(t)
}

func (b *table) namedBranch(name string, parent *branch, keep bool) *branch {
	id := IDOf(name)
	found := b.branchByID[id]
	if found == nil {
		if found = newBranch(id, parent); keep {
			b.add(found)
		}
	}
	if found.name == "" {
		found.name = strings.Clone(name)
		b.weighBranch(found)
	}
	return found
}

// reportedBranch returns the branch at a place in another member's report.
func (b *table) reportedBranch(r *Report, place int64) *branch {
	if place == 0 || r.Separator != b.policy.Separator {
		return b.root
	}
	told := &r.Branches[place-1]
	parent, found := b.reportedBranch(r, told.Parent), b.branchByID[told.ID]
	if found == nil {
		found = newBranch(told.ID, parent)
		b.add(found)
	}
	if found.name == "" {
		found.weight, found.hardCap = told.Weight, told.HardCap
	}
	return found
}

func newBranch(id TenantID, parent *branch) *branch {
	return &branch{node: node{id: id, parent: parent}}
}

func (tr *tree) add(b *branch) {
	tr.branches, tr.branchByID[b.id] = append(tr.branches, b), b
}

// seat decides whose share a tenant divides, and with what weight. Calls to a node
// that has children are one more child, of the default weight.
func (b *table) seat(t *tenant) {
	t.under, t.slope = t.parent, float64(t.weight)
	if own := b.branchByID[t.id]; own != nil {
		t.under, t.slope = own, float64(b.defaultWeight())
	}
}

// prune drops the branches that no tenant hangs from.
func (b *table) prune() {
	clear(b.branchByID)
	for _, t := range b.tenants {
		for above := t.parent; above != b.root; above = above.parent {
			b.branchByID[above.id] = above
		}
	}
	b.branches = slices.DeleteFunc(b.branches, func(old *branch) bool { return b.branchByID[old.id] == nil })
}

// regrow follows a change of separator. Other members' tenants find their places at their next reports.
func (b *table) regrow() {
	b.tree = newTree()
	for _, t := range b.tenants {
		t.parent, t.under = b.root, b.root
		if t.local() && t != b.overflow {
			b.countPath(t.name, 1)
			b.attach(t, true)
		}
	}
}

// list adds a branch and those above it to a report, and returns its place there.
func (b *branch) list(r *Report) int64 {
	if b.parent != nil && b.listedIn != r.Sequence {
		parent := b.parent.list(r)
		r.Branches = append(r.Branches, Branch{
			ID: b.id, Label: labelOf(b.name), Parent: parent, Weight: b.weight, Share: whole(b.share), HardCap: b.hardCap,
		})
		b.listed, b.listedIn = int64(len(r.Branches)), r.Sequence
	}
	return b.listed
}

// mostEntries bounds the tenants that call one member.
func (p *Policy) mostEntries() int {
	if p.Separator == "" {
		return p.MaxTenants
	}
	return p.MaxTenants * tenantpath.MaxDepth
}

// claimSize is the most that a claim takes in a report, with its branches, compared with a flat one.
func (p *Policy) claimSize() int {
	if p.Separator == "" {
		return 1
	}
	return nestedClaimSize
}
