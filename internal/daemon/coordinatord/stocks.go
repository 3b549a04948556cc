package coordinatord

import (
	"fmt"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/safetext"
)

// imposeStocks returns the requests that fit a policy, with their terms and stored keys, and
// their places in the batch. The others need not reach the store, as their leases run out.
func (s *Server) imposeStocks(r *rules, requests []coordinator.StockRequest, nowMs int64) (fitting []coordinator.StockRequest, places []int) {
	for i := range requests {
		request := &requests[i]
		if rule := r.byName[request.Stock.Policy]; rule != nil && rule.HasStock() && rule.stock.ID(rule.Name) == request.Stock {
			fitting, places = append(fitting, *request), append(places, i)
			s.imposeStock(rule, &fitting[len(fitting)-1], nowMs)
		}
	}
	return fitting, places
}

func (s *Server) imposeStock(r *rule, request *coordinator.StockRequest, nowMs int64) {
	limit := r.Limit
	if request.Key != "" {
		limit, request.Key = s.termsOf(r, request.Key, nowMs).Limit, r.limits.LedgerKey(request.Key)
	} else if r.setAside == 0 || request.Seat.Limits != r.digest || !s.registry.Current(request.Seat.Changes) {
		request.Seat.Share = 0
	}
	r.putStockTerms(request, limit, nowMs)
}

// putStockTerms is for a key, or a seat, with the given limit.
func (r *rule) putStockTerms(request *coordinator.StockRequest, limit, nowMs int64) {
	request.Terms = r.terms(nowMs)
	request.Terms.Limit, request.RefillUs = r.stock.Size(limit), r.stock.RefillUs(limit)
}

// withMisfits puts the store's replies in their places among count, and answers the rest.
func withMisfits(result *coordinator.Result, places []int, count int) []coordinator.StockReply {
	if len(result.Stocks) != len(places) {
		return nil // The store has no stocks.
	}
	if len(places) == count {
		return result.Stocks
	}
	replies := make([]coordinator.StockReply, count)
	for i := range replies {
		replies[i] = coordinator.StockReply{Outcome: coordinator.WrongPolicy, NowMs: result.NowMs}
	}
	for n, i := range places {
		replies[i] = result.Stocks[n]
	}
	return replies
}

// lacksStocks is false for a level that is not known.
func lacksStocks(level coordinator.Level) bool { return level != 0 && level < coordinator.SeatsLevel }

// levelWarnings names the policies that a store's feature level cannot serve.
func (r *rules) levelWarnings(level coordinator.Level) []string {
	if !lacksStocks(level) {
		return nil
	}
	var unserved []string
	for _, rule := range r.listed() {
		if rule.HasStock() {
			unserved = append(unserved, rule.Name)
		}
	}
	if len(unserved) == 0 {
		return nil
	}
	return []string{fmt.Sprintf(
		"these policies grant nothing, as their algorithms need feature level %d and the store is at level %d: %s; run `tranche upgrade`",
		coordinator.SeatsLevel, level, safetext.List(unserved, mostNamed))}
}
