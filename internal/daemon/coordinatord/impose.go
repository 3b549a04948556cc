package coordinatord

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// impose sets the request's terms and stored key, and reports whether it fits a
// policy. One that does not is left able only to give credit back: its policy may
// have been removed or changed since the credit was granted.
func (s *Server) impose(r *rules, request *coordinator.Request, nowMs int64) (fits bool) {
	if rule := r.byName[request.Policy]; rule != nil && !rule.HasStock() && rule.limits.Leasable(request.Key) {
		request.Terms = rule.terms(nowMs)
		terms := s.termsOf(rule, request.Key, max(nowMs, request.Window.StartMs))
		if fits = terms.Period.At(request.Window.StartMs) == request.Window; fits {
			request.Terms.Limit = terms.LedgerLimit()
		} else {
			// A tab from before the key changed its cycle is charged, with a limit of 0, so
			// that its seat can go on serving the other keys. A blocked key gets that limit too,
			// as a holder that does not know its cycle would take a refusal for an outage.
			fits = (terms.Blocked || request.Spent > 0 && !ledger.Asks(request)) && s.anyKeyHas(rule, request.Window)
		}
	}
	if !fits {
		request.Terms = coordinator.Terms{HorizonMs: coordinator.BaseHorizonMs, ResumeOnLoss: true}
		ledger.AskNothing(request)
		// A store can take a holder's word for its total, which would open a ledger under any name.
		request.Have = 0
	}
	ledger.ReachWindow(request, nowMs)
	if limits := r.limitInKey[request.Policy]; limits != nil {
		request.Key = limits.LedgerKey(request.Key)
	}
	return fits
}

// imposeSeat sets a seat request's terms, and reports whether it may have a share. One
// that may not can still answer recalls and close.
func (s *Server) imposeSeat(r *rules, request *coordinator.SeatRequest, nowMs int64) bool {
	rule := r.byName[request.Policy]
	if rule == nil || rule.HasStock() || !s.anyKeyHas(rule, request.Window) {
		request.Terms, request.Share = coordinator.Terms{HorizonMs: coordinator.BaseHorizonMs, ResumeOnLoss: true}, 0
		return false
	}
	request.Terms = rule.terms(nowMs)
	request.Terms.Limit = rule.Limit
	if rule.setAside == 0 || request.Limits != rule.digest || !s.registry.Current(request.Changes) {
		request.Share = 0
		return false
	}
	return true
}

// anyKeyHas reports whether a window is the policy's own, or that of a cycle in use.
func (s *Server) anyKeyHas(r *rule, window coordinator.Window) bool {
	return r.Window.At(window.StartMs) == window || r.TakesSettings() && slices.ContainsFunc(s.registry.Cycles(), func(c account.Cycle) bool {
		return c.Period(r.Window).At(window.StartMs) == window
	})
}
