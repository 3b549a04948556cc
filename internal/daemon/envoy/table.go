package envoy

import (
	"encoding/json"
	"fmt"
	"math"
	"slices"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/structpb"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/rules"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

type (
	descriptorEntry = commonv3.RateLimitDescriptor_Entry
	protoUnit       = rlsv3.RateLimitResponse_RateLimit_Unit
)

var protoUnits = map[rules.Unit]protoUnit{
	rules.Second: rlsv3.RateLimitResponse_RateLimit_SECOND,
	rules.Minute: rlsv3.RateLimitResponse_RateLimit_MINUTE,
	rules.Hour:   rlsv3.RateLimitResponse_RateLimit_HOUR,
	rules.Day:    rlsv3.RateLimitResponse_RateLimit_DAY,
	rules.Week:   rlsv3.RateLimitResponse_RateLimit_WEEK,
	rules.Month:  rlsv3.RateLimitResponse_RateLimit_MONTH,
	rules.Year:   rlsv3.RateLimitResponse_RateLimit_YEAR,
}

// table is a policy set arranged for requests, by domain. It never changes.
type table map[string]*domain

type domain struct {
	routes  []route
	matcher *rules.Matcher
	rules   map[*rules.Rule]*target
	// given holds the targets of descriptors that bring their own limit, by
	// the unit's name in the protocol.
	given map[string]*target
}

type route struct {
	keys   []string
	target *target
}

// target is what a descriptor is counted against.
type target struct {
	// counters is empty for an unlimited rule, and has several only for a route.
	counters []*counter
	// rule is the zero Rule for a route or a limit given in the request.
	rule     rules.Rule
	metadata *structpb.Struct
}

// counter is one policy, as the listener uses it.
type counter struct {
	policy string
	// These are empty if the policy has a stock.
	overPolicy, debtPolicy string
	window                 coordinator.Period
	stock                  stockTerms
	kind                   policy.Kind
	keys                   *keyRule
	readKey                func(text string) (string, error)
	// wholeLimit is the policy's, whatever a key's override or a tenant's cap.
	wholeLimit           int64
	mode                 policy.Mode
	shadow, regionalOnly bool
	// separator is empty unless the policy's tenants are paths.
	separator string
	// limit is how a status describes the policy, for a key with no override.
	limit *rlsv3.RateLimitResponse_RateLimit
}

type policyIndex struct {
	byName   map[string]*policy.Policy
	sourceOf func(*policy.Policy) keyterms.Source
	// keys has the policies that counters use.
	keys map[string]*keyRule
}

func newPolicyIndex(set *policy.Set, sourceOf func(*policy.Policy) keyterms.Source) policyIndex {
	policies := policyIndex{byName: map[string]*policy.Policy{}, sourceOf: sourceOf, keys: map[string]*keyRule{}}
	for i := range set.Policies {
		policies.byName[set.Policies[i].Name] = &set.Policies[i]
	}
	return policies
}

func newTable(set *policy.Set, policies policyIndex) (table, error) {
	t := table{}
	for _, d := range set.EnvoyDomains {
		var err error
		if t[d.Name], err = policies.domain(d); err != nil {
			return nil, err
		}
	}
	for _, r := range set.EnvoyRoutes {
		d, routed := t[r.Domain], &target{}
		if d == nil {
			return nil, fmt.Errorf("a route has the unknown domain %q", r.Domain)
		}
		for _, name := range r.Policies {
			if err := policies.addCounter(routed, name, name); err != nil {
				return nil, err
			}
		}
		d.routes = append(d.routes, route{r.Descriptor, routed})
	}
	return t, nil
}

func (policies policyIndex) domain(source rules.Domain) (*domain, error) {
	d := &domain{matcher: rules.NewMatcher(source), rules: map[*rules.Rule]*target{}, given: map[string]*target{}}
	for rule := range source.Rules() {
		t := &target{rule: *rule}
		d.rules[rule] = t
		if rule.Unlimited {
			continue
		}
		if err := policies.addCounter(t, rule.Policy, rule.Name); err != nil {
			return nil, err
		}
		if len(rule.Metadata) > 0 {
			t.metadata = &structpb.Struct{}
			if err := json.Unmarshal(rule.Metadata, t.metadata); err != nil {
				return nil, fmt.Errorf("the metadata of %q: %w", rule.Policy, err)
			}
		}
	}
	for unit, inProto := range protoUnits {
		t := &target{}
		d.given[inProto.String()] = t
		if err := policies.addCounter(t, rules.RequestPolicy(source.Name, unit), ""); err != nil {
			return nil, err
		}
	}
	return d, nil
}

func (policies policyIndex) addCounter(t *target, name, shownAs string) error {
	p := policies.byName[name]
	if p == nil {
		return fmt.Errorf("an Envoy rule or route needs the unknown policy %q", name)
	}
	if policies.keys[name] == nil {
		policies.keys[name] = newKeyRule(p, policies.sourceOf(p))
	}
	c := &counter{
		policy: name, readKey: p.ReadKey, window: p.Window, stock: stockTermsOf(p),
		keys: policies.keys[name], kind: p.Kind(), wholeLimit: p.Limit, mode: p.Mode, shadow: p.Shadow, regionalOnly: p.OnOutage == policy.RegionalOnly,
		limit: &rlsv3.RateLimitResponse_RateLimit{Name: shownAs, RequestsPerUnit: clampToUint32(p.Limit), Unit: unitOf(p.Window)},
	}
	if p.Fair != nil {
		c.separator = p.Fair.Separator
	}
	if !p.HasStock() {
		c.overPolicy, c.debtPolicy = rules.OverPolicy(p.WindowName()), rules.DebtPolicy(p.WindowName())
	}
	t.counters = append(t.counters, c)
	return nil
}

// unitOf returns UNKNOWN for a window, such as 10s, that the protocol has no unit for.
func unitOf(window coordinator.Period) protoUnit {
	// A month in any time zone has this name.
	if window.String() == coordinator.Month.String() {
		return rlsv3.RateLimitResponse_RateLimit_MONTH
	}
	for unit, inProto := range protoUnits {
		if unit.Duration() == window.Length() {
			return inProto
		}
	}
	return rlsv3.RateLimitResponse_RateLimit_UNKNOWN
}

func clampToUint32(n int64) uint32 { return uint32(min(max(n, 0), math.MaxUint32)) } //nolint:gosec // it is clamped

// resolve returns what a descriptor counts against, or nil, and under which key.
// The descriptor's own limit comes first, then a route, then the imported rules.
func (d *domain) resolve(descriptor *commonv3.RateLimitDescriptor) (*target, string, error) {
	var buffer [8]string
	entries, _ := cutLateMark(descriptor.GetEntries())
	parts := buffer[:0]

	if given := descriptor.GetLimit(); given != nil {
		t := d.given[given.GetUnit().String()]
		if t == nil {
			return nil, "", fmt.Errorf("its limit has the unit %v", given.GetUnit())
		}
		for _, entry := range entries {
			parts = append(parts, entry.GetKey(), entry.GetValue())
		}
		return t, policy.KeyWithLimit(int64(given.GetRequestsPerUnit()), ruleKey(parts)), nil
	}

	for _, r := range d.routes {
		if slices.EqualFunc(r.keys, entries, func(key string, entry *descriptorEntry) bool { return key == entry.GetKey() }) {
			for _, entry := range entries {
				parts = append(parts, entry.GetValue())
			}
			return r.target, routeKey(parts), nil
		}
	}

	rule, parts := rules.Match(d.matcher, entries, parts)
	if rule == nil {
		return nil, "", nil
	}
	return d.rules[rule], ruleKey(parts), nil
}
