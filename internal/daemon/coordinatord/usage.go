package coordinatord

import (
	"context"
	"time"

	"connectrpc.com/connect"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/history"
)

// usageTimeout has room for a page of ledgers on a slow store.
const usageTimeout = 30 * time.Second

// Usage implements the RPC with that name.
func (s *Server) Usage(ctx context.Context, request *tranchev1.UsageRequest) (*tranchev1.UsageResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, usageTimeout)
	defer cancel()
	rule, err := s.rules.Load().find(request.Policy)
	if err != nil {
		return nil, err
	}
	if rule.HasStock() {
		return nil, invalid("the policy %q has the algorithm %s, and usage is kept only for fixed windows; `tranche explain` shows how a key stands now",
			rule.Name, rule.Algorithm)
	}
	if request.Key != "" {
		if request.Key, err = rule.readKey(request.Key); err != nil {
			return nil, err
		}
	}
	store, status, err := s.storeStatus(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.registry.Sync(ctx); err != nil {
		return nil, rpcError(err)
	}
	response, err := s.history.Read(ctx, s.withSettings(rule), store, status, request)
	return response, rpcError(err)
}

// ReportUsage implements the RPC with that name.
func (s *Server) ReportUsage(ctx context.Context, request *tranchev1.ReportUsageRequest) (*tranchev1.ReportUsageResponse, error) {
	// An agent discards its counts at a refusal, so a journal that cannot be read must not pass for one.
	err := s.load(ctx)
	if err == nil {
		err = s.receiveAgent(ctx, true)
	}
	if err != nil {
		return nil, connect.NewError(connect.CodeUnavailable, err)
	}
	if err := s.history.Report(ctx, request); err != nil {
		return nil, rpcError(err)
	}
	return &tranchev1.ReportUsageResponse{NowMs: s.nowMs()}, nil
}

// usageRule returns nil for a policy that is not in force, or has no windows.
func (s *Server) usageRule(policy string) *history.Rule {
	if rule := s.rules.Load().byName[policy]; rule != nil && !rule.HasStock() {
		return s.withSettings(rule)
	}
	return nil
}

func (s *Server) withSettings(r *rule) *history.Rule {
	return &history.Rule{
		Policy: r.Policy, Cycles: s.registry.Cycles,
		Terms: func(key string, atMs int64) account.Terms { return s.unblockedTermsOf(r, key, atMs) },
	}
}
