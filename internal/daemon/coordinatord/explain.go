package coordinatord

import (
	"cmp"
	"context"
	"maps"
	"slices"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/internal/store/shelf"
)

func (s adminService) Explain(ctx context.Context, request *tranchev1.ExplainRequest) (*tranchev1.ExplainResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	rule, err := s.rules.Load().find(request.Policy)
	if err != nil {
		return nil, err
	}
	key, err := rule.readKey(request.Key)
	if err := cmp.Or(wire.CheckKey(request.Key), err); err != nil {
		return nil, err
	}
	if err := checkSpan(request.DenialsSpanMs); err != nil {
		return nil, err
	}
	store, status, err := s.storeStatus(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.registry.Sync(ctx); err != nil {
		return nil, wire.EncodeError(err)
	}
	terms := s.termsOf(rule, key, status.NowMs)
	response := &tranchev1.ExplainResponse{
		Policy: rule.Name, Key: key, Limit: terms.Limit, Terms: terms.Message(rule.Policy, status.NowMs), NowMs: status.NowMs,
		Fence: s.fence(rule, status), Mode: string(rule.Mode), Shadow: rule.Shadow, Shared: rule.Kind() == policy.KindFair,
	}
	if rule.Kind() != policy.KindFair {
		response.Override = terms.Override
	}
	if rule.HasStock() {
		err = explainStock(ctx, store, rule, status, response)
	} else {
		err = explainWindow(ctx, store, rule, &terms, response)
	}
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	if rule.Kind() == policy.KindFair {
		if response.Tenant, err = s.explainTenant(ctx, store, rule, key, status.NowMs); err != nil {
			return nil, wire.EncodeError(err)
		}
	}
	if settings := s.registry.Settings(key); settings != nil && rule.TakesSettings() {
		response.Settings = settings.Message(key)
	}
	if !request.OmitDenials {
		response.Denials = s.denialsOf(ctx, rule, key, request.DenialsSpanMs, status)
	}
	return response, nil
}

func explainWindow(ctx context.Context, store coordinator.Backend, r *rule, terms *account.Terms, e *tranchev1.ExplainResponse) error {
	window, limit := terms.Period.At(e.NowMs), terms.LedgerLimit()
	usage, err := store.Inspect(ctx, r.Name, r.limits.LedgerKey(e.Key), window)
	if err != nil {
		return err
	}
	e.Window, e.WindowStartMs, e.WindowEndMs = r.Window.String(), window.StartMs, window.EndMs
	e.Granted, e.Free, e.Regions = usage.Out, max(limit-usage.Out, 0), regionCredits(usage.Regions)
	e.Holders, e.Seats, e.Recalled = int64(usage.Holders), int64(usage.Seats), usage.Recalled
	e.SetAside = min(ledger.MulDiv(limit, usage.SetAside, coordinator.WholeLimit), e.Free)
	return nil
}

func explainStock(ctx context.Context, store coordinator.Backend, r *rule, status *coordinator.Status, e *tranchev1.ExplainResponse) error {
	if r.Algorithm != policy.Concurrency {
		e.Window = r.Window.String()
	}
	request := coordinator.StockRequest{Stock: r.stock.ID(r.Name), Key: r.limits.LedgerKey(e.Key)}
	r.putStockTerms(&request, e.Limit, e.NowMs)
	e.Stock = &tranchev1.StockUsage{Size: request.Terms.Limit, NeedsUpgrade: lacksStocks(status.Level)}
	if e.Stock.NeedsUpgrade {
		return nil
	}
	usage, err := shelf.InspectStock(ctx, store, &request)
	if err != nil || usage.FencedUntilMs != 0 {
		return err
	}
	for _, part := range usage.Regions {
		e.Stock.Held += part
	}
	e.Stock.Owed, e.Granted, e.Regions = usage.Owed, usage.Owed+e.Stock.Held, regionCredits(usage.Regions)
	e.Holders, e.Seats, e.Recalled = int64(usage.Holders), int64(usage.Seats), usage.Recalled
	e.Free = max(e.Stock.Size-e.Granted, 0)
	e.SetAside = min(usage.Withheld, e.Free)
	return nil
}

func regionCredits(byRegion map[string]int64) (credits []*tranchev1.RegionCredit) {
	for _, region := range slices.Sorted(maps.Keys(byRegion)) {
		credits = append(credits, &tranchev1.RegionCredit{Region: region, Granted: byRegion[region]})
	}
	return credits
}
