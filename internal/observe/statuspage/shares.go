package statuspage

import (
	"context"
	"slices"

	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/regionpool"
)

const shownTenants = 10

// shares is how a fair policy's budget is divided in the current window.
type shares struct {
	Policy  string
	Limit   int64
	Tenants []regionpool.TenantShare
	Omitted int
	// Tree takes the place of Tenants if they nest or have hard caps.
	Tree          []regionpool.NodeShare
	DefaultWeight int64
}

func (p *Page) addShares(ctx context.Context, v *view, fair *policy.Policy) {
	all, err := p.source.Shares(ctx, fair)
	if err != nil {
		v.report("The tenants' shares are not known", err)
	} else if shown := min(len(all.Tenants), shownTenants); shown > 0 {
		table := shares{Policy: fair.Name, Limit: fair.Limit, DefaultWeight: fair.Fair.DefaultWeight}
		tree := all.Outline(shownTenants)
		if fair.Fair.Separator != "" || slices.ContainsFunc(tree, func(n regionpool.NodeShare) bool { return n.Capped }) {
			table.Tree = tree
		} else {
			table.Tenants, table.Omitted = all.Tenants[:shown], len(all.Tenants)-shown
		}
		v.Shares = append(v.Shares, table)
	}
	if len(all.Skipped) > 0 {
		v.report("The tenants' shares leave out a report", all.Skipped[0])
	}
}
