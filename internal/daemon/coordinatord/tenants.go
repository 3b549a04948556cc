package coordinatord

import (
	"context"
	"slices"
	"strings"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/regionpool"
)

// tenantShares reads what the agents last reported of a fair policy.
func tenantShares(ctx context.Context, store regionpool.Store, p *policy.Policy) (regionpool.Shares, error) {
	pool, err := regionpool.New(store, regionpool.Config{Name: p.Name, Period: p.Window, Limit: p.Limit})
	if err != nil {
		return regionpool.Shares{}, err
	}
	return pool.Shares(ctx)
}

// weighedShares gives each tenant its present weight, which an agent that has stopped cannot report.
func (s *Server) weighedShares(ctx context.Context, p *policy.Policy) (regionpool.Shares, error) {
	shares, err := tenantShares(ctx, s.storeIfOpen(), p)
	r, missing := s.rules.Load().find(p.Name)
	if err != nil || missing != nil {
		return shares, err
	}
	for i, t := range shares.Tenants {
		// Reports cut long names short, and those keep the reported weight.
		if t.Name != "" && !strings.HasSuffix(t.Name, "…") {
			shares.Tenants[i].Weight = s.termsOf(r, t.Name, shares.Window.StartMs).Weight
		}
	}
	return shares, nil
}

func (s *Server) explainTenant(ctx context.Context, store regionpool.Store, r *rule, tenant string, nowMs int64) (*tranchev1.TenantShare, error) {
	shares, err := tenantShares(ctx, store, r.Policy)
	if err != nil {
		return nil, err
	}
	share, reported := shares.Find(tenant)
	terms := s.termsOf(r, tenantpath.Clean(tenant, r.Fair.Separator), nowMs)
	explained := &tranchev1.TenantShare{Weight: terms.Weight, WeightRule: terms.Override, Total: tenantPosition("", share.Position), Stopped: share.Stopped}
	for _, cause := range shares.Skipped {
		explained.Skipped = append(explained.Skipped, wire.Text(cause.Error()))
	}
	for _, region := range share.Regions {
		explained.Regions = append(explained.Regions, tenantPosition(region.Region, region.Position))
	}
	explained.Tree = s.explainTree(&shares, r, tenant, nowMs)
	// A tenant whose organisation has a place is never in the common entry.
	reported = reported || slices.ContainsFunc(explained.Tree, func(n *tranchev1.TenantNode) bool { return n.OnPath && n.Share != nil })
	for _, other := range shares.Tenants {
		if !reported && other.Name == "" {
			explained.Overflow = tenantPosition("", other.Position)
		}
	}
	return explained, nil
}

func tenantPosition(region string, p regionpool.Position) *tranchev1.TenantPosition {
	return &tranchev1.TenantPosition{Region: region, Asked: p.Asked, Forecast: p.Forecast, Used: p.Used, Cap: p.Cap}
}
