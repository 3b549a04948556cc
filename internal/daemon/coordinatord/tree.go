package coordinatord

import (
	"cmp"
	"slices"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/regionpool"
)

// shownSiblings bounds the nodes beside a tenant's, at each depth.
const shownSiblings = 5

// explainTree lists the reported nodes around a tenant. Those on its path are there even
// if no agent reports them, and have their present terms.
func (s *Server) explainTree(shares *regionpool.Shares, r *rule, tenant string, nowMs int64) (tree []*tranchev1.TenantNode) {
	for _, n := range shares.OutlineOf(tenant, shownSiblings) {
		node := &tranchev1.TenantNode{
			Name: wire.Text(n.Name), Depth: int32(n.Depth), OnPath: n.OnPath, Own: n.Own, Weight: cmp.Or(n.Weight, r.Fair.DefaultWeight),
			Share: new(n.Share), Asked: n.Asked, Used: n.Used, Omitted: int32(n.Omitted),
		}
		if n.Capped {
			node.HardCap = new(n.HardCap)
		}
		tree = append(tree, node)
	}
	hardCaps := caps.New(r.Fair.Caps, r.Fair.Separator).In(r.Fair.CapPhase)
	depth, next, capped := int32(0), 0, false
	for name := range tenantpath.Nodes(tenant, r.Fair.Separator) {
		at := slices.IndexFunc(tree, func(n *tranchev1.TenantNode) bool { return n.OnPath && n.Depth == depth })
		if at < 0 {
			at, tree = next, slices.Insert(tree, next, &tranchev1.TenantNode{Depth: depth, OnPath: true})
		}
		node, terms := tree[at], s.termsOf(r, name, nowMs)
		node.Name, node.Weight, node.Blocked = wire.Text(name), terms.Weight, terms.Blocked
		node.HardCap = nil
		if limit, found := hardCaps.Of(name); found {
			node.HardCap, capped = new(limit), true
			if fromMs := hardCaps.CountsFromMs(name); fromMs > nowMs {
				node.CapCountsFromMs = fromMs
			}
		}
		depth, next = depth+1, at+1
	}
	if r.Fair.Separator == "" && !capped {
		return nil
	}
	return tree
}
