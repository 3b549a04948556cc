// Package envoy serves Envoy's rate limit protocol from a limiter group, with
// the answers that envoyproxy/ratelimit would give.
package envoy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/safetext"
)

// Options switch on the optional parts of a response.
type Options struct {
	// ResponseHeaders adds RateLimit-Limit, RateLimit-Remaining and RateLimit-Reset.
	ResponseHeaders bool
	// DynamicMetadata adds the request, and the metadata of the rules that it passed.
	DynamicMetadata bool
	// Denied, if set, hears of each denial that was not the answer to a check with a cost.
	Denied func(name string, kind policy.Kind, key string, reason federate.Reason)
}

// Service implements envoy.service.ratelimit.v3.RateLimitService.
type Service struct {
	group    *federate.Group
	options  Options
	current  atomic.Pointer[generation]
	log      *slog.Logger
	over     *overFlags
	accounts *accounts
	debts    *debts
	passes   passes
	health   *healthServer
	// Callers choose their domains, so all unknown ones share a sampler.
	unknownDomain sampler
}

// generation is a table and the calls that are using it.
type generation struct {
	table table
	// calls is read-locked by each call, and locked for good once the table is replaced.
	calls sync.RWMutex
}

// New returns a service that answers "unavailable" until the first Update.
func New(group *federate.Group, options Options, log *slog.Logger) *Service {
	s := &Service{group: group, options: options, log: log, over: newOverFlags(group), accounts: newAccounts(group), health: newHealthServer()}
	s.debts = &debts{group: group, accounts: s.accounts, log: log, open: map[budget]*debt{}}
	return s
}

// Close tells the other agents of the debts that they have not heard of. Call it
// after the last request, and before the group is closed.
func (s *Service) Close() { s.debts.close() }

// Update switches to a set's rules and routes. The group must have its policies already.
// It returns when no call is using the old rules, whose policies may then be removed.
// sourceOf gives the keys' settings under a policy, or nil.
func (s *Service) Update(set *policy.Set, sourceOf func(*policy.Policy) keyterms.Source) error {
	policies := newPolicyIndex(set, sourceOf)
	t, err := newTable(set, policies)
	if err != nil {
		return err
	}
	if old := s.current.Swap(&generation{table: t}); old != nil {
		old.calls.Lock()
	}
	s.debts.followPolicies(set, policies.keys)
	s.health.setServing()
	return nil
}

// enter returns the current generation, read-locked, or nil before the first Update.
func (s *Service) enter() *generation {
	for {
		// The lock fails only for a generation that has just been replaced.
		if g := s.current.Load(); g == nil || g.calls.TryRLock() {
			return g
		}
	}
}

// ShouldRateLimit decides one request. Its errors are gRPC statuses.
func (s *Service) ShouldRateLimit(ctx context.Context, request *rlsv3.RateLimitRequest) (*rlsv3.RateLimitResponse, error) {
	g := s.enter()
	if g == nil {
		return nil, status.Error(codes.Unavailable, "the agent has no policies from the coordinator yet")
	}
	defer g.calls.RUnlock()
	items, err := s.plan(g.table, request)
	if err != nil {
		return nil, status.Error(codes.InvalidArgument, err.Error())
	}
	switch err := s.decide(s.group.InTime(ctx), items); {
	case err == nil:
		s.reportDenials(items)
		return s.respond(request, items), nil
	case errors.Is(err, federate.ErrInvalid):
		return nil, status.Error(codes.InvalidArgument, err.Error())
	case errors.Is(err, federate.ErrClosed):
		return nil, status.Error(codes.Unavailable, err.Error())
	default:
		return nil, status.FromContextError(err).Err()
	}
}

// item is one descriptor of a request, with what has been decided about it so far.
type item struct {
	// target is nil if nothing limits the descriptor.
	target *target
	key    string
	hits   int64
	refund bool
	timing timing
	// charges has one element for each of the target's counters.
	charges []charge
}

// charge is an item's check against one policy.
type charge struct {
	*counter
	item *item
	// key is the item's, as this policy reads it.
	key      string
	limiter  *federate.Limiter
	decision federate.Decision
	denied   bool
	standing standing
	// checked says that the hits went to the limiter, whose observer saw the decision.
	checked bool
	// debt is what the budget owes beyond the decision's count, as far as this agent knows.
	debt int64
}

// plan matches each descriptor and checks the whole request, and spends nothing.
func (s *Service) plan(t table, request *rlsv3.RateLimitRequest) ([]item, error) {
	descriptors := request.GetDescriptors()
	switch {
	case request.GetDomain() == "":
		return nil, errors.New("the domain is empty")
	case len(descriptors) == 0:
		return nil, errors.New("the list of descriptors is empty")
	case len(descriptors) > federate.MaxChecks:
		return nil, fmt.Errorf("the request has %d descriptors; the limit is %d", len(descriptors), federate.MaxChecks)
	}
	entries := 0
	for _, descriptor := range descriptors {
		entries += len(descriptor.GetEntries())
	}
	if entries > maxEntries {
		return nil, errTooManyParts
	}
	items := make([]item, len(descriptors))
	d := t[request.GetDomain()]
	if d == nil {
		if s.unknownDomain.due() {
			s.log.Warn("no Envoy rules or routes have this domain, so its requests pass uncounted",
				"domain", safetext.Line(fmt.Sprintf("%.128s", request.GetDomain())))
		}
		return items, nil
	}
	var replaced []string
	for i, descriptor := range descriptors {
		it := &items[i]
		var err error
		if it.hits, err = hitsOf(request, descriptor); err == nil {
			it.target, it.key, err = d.resolve(descriptor)
		}
		if err != nil {
			return nil, fmt.Errorf("descriptor %d: %w", i, err)
		}
		it.refund = descriptor.GetIsNegativeHits() && it.hits > 0
		it.timing = timingOf(request, descriptor)
		if it.target != nil {
			replaced = append(replaced, it.target.rule.Replaces...)
		}
	}
	return items, s.addCharges(items, replaced)
}

func hitsOf(request *rlsv3.RateLimitRequest, descriptor *commonv3.RateLimitDescriptor) (int64, error) {
	own := descriptor.GetHitsAddend()
	if own == nil {
		return max(1, int64(request.GetHitsAddend())), nil
	}
	hits := own.GetValue()
	if hits > policy.MaxLimit {
		return 0, fmt.Errorf("hits_addend is %d; the limit is 10^15", hits)
	}
	return int64(hits), nil
}

func (s *Service) addCharges(items []item, replaced []string) error {
	charges := make([]charge, 0, len(items))
	for i := range items {
		it := &items[i]
		if it.target == nil || it.target.rule.Unlimited {
			continue
		}
		if slices.Contains(replaced, it.target.rule.Name) {
			it.target = nil
			continue
		}
		first := len(charges)
		for _, c := range it.target.counters {
			// A policy is missing only if the group refused it, which the agent has logged.
			limiter := s.group.Limiter(c.policy)
			if limiter == nil {
				continue
			}
			key, err := c.readKey(it.key)
			if err != nil {
				return fmt.Errorf("descriptor %d: %w", i, err)
			}
			charges = append(charges, charge{counter: c, item: it, key: key, limiter: limiter, standing: c.keys.standingAt(key, localMs)})
		}
		it.charges = charges[first:]
	}
	if len(charges) > federate.MaxChecks {
		return fmt.Errorf("the request's routes make %d checks; the limit is %d", len(charges), federate.MaxChecks)
	}
	return nil
}
