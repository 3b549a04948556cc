package regionpool

import (
	"cmp"
	"context"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// Shares is how a pool's fair limiters last reported the present window.
type Shares struct {
	Window coordinator.Window
	// Tenants lists the heaviest users first.
	Tenants []TenantShare
	// Skipped has the cause for each report that could not be read, and is not counted.
	Skipped []error

	tree *reportedTree
}

// TenantShare is one tenant's position, over all regions.
type TenantShare struct {
	// Name is cut short at 64 bytes. It is empty for the entry that tenants share
	// once a member's table is full.
	Name   string
	Weight int64
	Position
	// Regions is in order of name.
	Regions []RegionShare
	// Stopped says that every member that reported the tenant has stopped. Cap then
	// only repeats Used, and a member that starts may admit more.
	Stopped bool

	id fair.TenantID
}

// RegionShare is a tenant's position in one region, over all its members.
type RegionShare struct {
	Region string
	Position
}

// Position is measured in cost.
type Position struct {
	// Asked includes denied calls, and Forecast is what Asked is expected to reach.
	Asked, Forecast int64
	// Used was admitted, out of the present Cap.
	Used, Cap int64
}

func (p *Position) add(other Position) {
	sum := func(a, b int64) int64 { return min(a+b, coordinator.MaxTotal) }
	*p = Position{sum(p.Asked, other.Asked), sum(p.Forecast, other.Forecast), sum(p.Used, other.Used), sum(p.Cap, other.Cap)}
}

// Find returns the named tenant's share, if any member reports it.
func (s *Shares) Find(tenant string) (TenantShare, bool) {
	if s.tree != nil {
		tenant = tenantpath.Clean(tenant, s.tree.separator)
	}
	id := fair.IDOf(tenant)
	if at := slices.IndexFunc(s.Tenants, func(t TenantShare) bool { return t.id == id }); at >= 0 {
		return s.Tenants[at], true
	}
	return TenantShare{}, false
}

// Shares reads the members' reports. They are advice, a fraction of a second
// old, or up to a third of a window for a small tenant among thousands.
func (p *RegionFairPool) Shares(ctx context.Context) (Shares, error) {
	budget := p.inside().Budget(0)
	notices, err := p.inside().Exchange(ctx, coordinator.Exchange{Read: true})
	if err != nil {
		return Shares{}, err
	}
	shares := Shares{Window: budget.Period.At(notices.NowMs), tree: newReportedTree()}
	reports := make([]fair.Report, 0, len(notices.Notes))
	// A member has stopped if its latest report says so, or is overdue.
	latest, stopped := map[uint64]int64{}, map[uint64]bool{}
	for _, note := range notices.Notes {
		r, err := fair.ParseReport(note.Body, true)
		if err != nil {
			shares.Skipped = append(shares.Skipped, err)
			continue
		}
		if r.Sequence > latest[r.Member] {
			latest[r.Member], stopped[r.Member] = r.Sequence, fair.Overdue(r.EveryMs, notices.NowMs-note.PostedMs)
		}
		reports = append(reports, r)
	}
	slices.SortFunc(reports, func(a, b fair.Report) int { return cmp.Compare(b.Sequence, a.Sequence) })

	type source struct {
		member uint64
		tenant fair.TenantID
	}
	var rebates []rebate
	counted, tenants := map[source]bool{}, map[fair.TenantID]*TenantShare{}
	for _, r := range reports {
		current := r.WindowMs == shares.Window.StartMs
		if !current && stopped[r.Member] {
			continue
		}
		for _, c := range r.Claims {
			if counted[source{r.Member, c.Tenant}] {
				continue
			}
			counted[source{r.Member, c.Tenant}] = true
			shares.tree.note(&r, &c, !stopped[r.Member])
			position := Position{Asked: c.Asked, Forecast: c.Asked + c.Rest, Used: c.Used, Cap: c.Cap}
			if stopped[r.Member] {
				position.Forecast, position.Cap = c.Asked, c.Used
			} else if !current {
				position = Position{Forecast: c.Next, Cap: c.Cap}
			}
			if tenants[c.Tenant] == nil {
				tenants[c.Tenant] = &TenantShare{Name: c.Label, Stopped: true, id: c.Tenant}
			}
			t := tenants[c.Tenant]
			if t.Weight == 0 || !stopped[r.Member] {
				t.Weight = c.Weight
			}
			t.Stopped = t.Stopped && stopped[r.Member]
			t.count(r.Region, position, budget.Terms.Limit)
			if current && c.Rebate > 0 {
				rebates = append(rebates, rebate{t, r.Region, c.Rebate})
			}
		}
	}
	for _, r := range rebates {
		r.apply()
	}
	for _, t := range tenants {
		shares.Tenants = append(shares.Tenants, *t)
	}
	slices.SortFunc(shares.Tenants, func(a, b TenantShare) int { return cmp.Or(cmp.Compare(b.Used, a.Used), cmp.Compare(a.Name, b.Name)) })
	shares.tree.hang(shares.Tenants)
	return shares, nil
}

// rebate is a refund of what a member that is gone had reported as used.
type rebate struct {
	tenant *TenantShare
	region string
	amount int64
}

func (r rebate) apply() {
	for i := range r.tenant.Regions {
		if region := &r.tenant.Regions[i]; region.Region == r.region {
			amount := min(r.amount, region.Used)
			region.Used, r.tenant.Used = region.Used-amount, r.tenant.Used-amount
		}
	}
}

func (t *TenantShare) count(region string, position Position, limit int64) {
	at, found := slices.BinarySearchFunc(t.Regions, region, func(r RegionShare, name string) int { return cmp.Compare(r.Region, name) })
	if !found {
		t.Regions = slices.Insert(t.Regions, at, RegionShare{Region: region})
	}
	t.Regions[at].add(position)
	t.add(position)
	// Members' reports are from different moments.
	t.Cap, t.Regions[at].Cap = min(t.Cap, limit), min(t.Regions[at].Cap, limit)
}
