package regionpool

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// Tree says how tenants nest, as the settings of a fair policy do. The zero value is
// flat, with equal weights.
type Tree struct {
	// Separator makes tenants paths of up to four nodes, such as "acme" and "acme/search".
	// Empty segments, and those past the fourth, are ignored.
	Separator string
	// Weight gives a node's weight among its siblings. It may be nil, and below 1 means DefaultWeight.
	Weight func(node string) int64
	// DefaultWeight is also the weight of calls to a node that has children. The default is 1.
	DefaultWeight int64
	// Cap gives the most that a node and all beneath it may have. It may be nil.
	Cap func(node string) (limit int64, capped bool)
}

// MaxMin divides limit by hierarchical max-min fairness, exactly: by [MaxMin] among the
// top nodes, and each node's share in the same way among its children. A node asks for
// what all beneath it do, up to its cap. In a tie, calls to the node itself come first,
// and then its children by name. Names that spell one node share equally.
func (t Tree) MaxMin(limit int64, demands map[string]int64) (map[string]int64, error) {
	if err := tenantpath.CheckSeparator(t.Separator); err != nil {
		return nil, fmt.Errorf("%w: %w", coordinator.ErrInvalid, err)
	}
	root, nodes := &claimant{}, map[string]*claimant{}
	for _, tenant := range slices.Sorted(maps.Keys(demands)) {
		if demands[tenant] < 0 {
			return nil, fmt.Errorf("%w: the demand of %.80q is %d, below 0", coordinator.ErrInvalid, tenant, demands[tenant])
		}
		at := root
		for name := range tenantpath.Nodes(tenant, t.Separator) {
			if nodes[name] == nil {
				node, err := t.node(name)
				if err != nil {
					return nil, err
				}
				nodes[name], at.children = node, append(at.children, node)
			}
			at = nodes[name]
		}
		own := at.children[0]
		own.children = append(own.children, &claimant{name: tenant, weight: 1, most: demands[tenant], tenant: true})
	}
	root.sumDemand()
	shares := make(map[string]int64, len(demands))
	if err := root.divide(limit, shares); err != nil {
		return nil, err
	}
	return shares, nil
}

// claimant is a node, the calls to a node itself, or a tenant among those.
type claimant struct {
	name   string
	weight int64
	// most is a tenant's demand or a node's cap, and demand what comes of all beneath.
	most, demand int64
	tenant       bool
	children     []*claimant
}

// node returns a node whose first child stands for the calls to itself.
func (t Tree) node(name string) (*claimant, error) {
	own := &claimant{weight: cmp.Or(t.DefaultWeight, 1), most: coordinator.MaxLimit}
	node := &claimant{name: name, weight: own.weight, most: coordinator.MaxLimit, children: []*claimant{own}}
	if t.Weight != nil {
		if weight := t.Weight(name); weight > 0 {
			node.weight = weight
		}
	}
	if t.Cap != nil {
		if limit, capped := t.Cap(name); capped {
			node.most = limit
		}
	}
	if own.weight < 1 || max(own.weight, node.weight) > MaxWeight || node.most < 0 {
		return nil, fmt.Errorf("%w: node %.80q has weight %d, default weight %d and cap %d; a weight is 1 to %d and a cap at least 0",
			coordinator.ErrInvalid, name, node.weight, own.weight, node.most, MaxWeight)
	}
	return node, nil
}

func (c *claimant) sumDemand() int64 {
	if c.tenant {
		c.demand = coordinator.MaxLimit
	}
	for _, child := range c.children {
		c.demand = min(c.demand+child.sumDemand(), coordinator.MaxLimit)
	}
	c.demand = min(c.demand, c.most)
	return c.demand
}

func (c *claimant) divide(share int64, shares map[string]int64) error {
	if c.tenant {
		shares[c.name] = share
		return nil
	}
	slices.SortStableFunc(c.children, func(a, b *claimant) int { return cmp.Compare(a.name, b.name) })
	demands := make([]Demand, len(c.children))
	for i, child := range c.children {
		demands[i] = Demand{Amount: child.demand, Weight: child.weight}
	}
	parts, err := MaxMin(share, demands)
	for i := 0; err == nil && i < len(parts); i++ {
		err = c.children[i].divide(parts[i], shares)
	}
	return err
}
