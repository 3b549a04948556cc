package enforce_test

import (
	"testing"

	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy/enforce"
	"github.com/tranche/tranche/internal/policy/policyfile"
)

// Package federate checks a Config itself, for programs that have no policy file. If it
// were the stricter of the two, a coordinator would serve a policy that its agents refuse.
func TestALimiterAcceptsEveryPolicyThatTheFileDoes(t *testing.T) {
	policies := []string{"name: p, limit: 9, window: 1s"}
	stocks := []string{
		"algorithm: bucket, window: 1s", "algorithm: bucket, window: week, burst: 4700", "algorithm: sliding, window: 1s",
		"algorithm: concurrency", "algorithm: concurrency, ttl: 1s", "algorithm: concurrency, ttl: 24h",
	}
	alone := []string{"name: p, limit: 0, algorithm: bucket, window: 1s, overrides: {a: 1}"}
	for _, choices := range [][]string{
		{"mode: strict", "mode: cached-deny"},
		{"batch: 3", "batch: eoq", "batch: predictive"},
		{"sizer: {order_cost: 2}", "sizer: {predicted_demand: 5}"},
		{"ride_through: 64s", "ride_through: 65s"},
		{"on_outage: fail-open", "on_outage: regional-only"},
		{"regional_limit: 3"},
		{"overrides: {a: 1}"},
		{"max_keys: 8"},
		{"reservation: {max: 6}"},
		{"fair: {}", "fair: {reserve: window}"},
	} {
		for _, stock := range stocks {
			for _, choice := range choices {
				alone = append(alone, "name: p, limit: 9, "+stock+", "+choice)
			}
		}
		for _, without := range policies {
			for _, choice := range choices {
				policies = append(policies, without+", "+choice)
			}
		}
	}
	policies = append(policies, alone...)
	accepted := 0
	for _, text := range policies {
		set, err := policyfile.Parse("test", []byte("policies: [{"+text+"}]"))
		if err != nil {
			continue
		}
		accepted++
		limiter, err := federate.New(memcoord.New(), enforce.Config(&set.Policies[0]))
		if err == nil {
			err = limiter.Close()
		}
		if err != nil {
			t.Errorf("{%s}: %v", text, err)
		}
	}
	if accepted == 0 || accepted == len(policies) {
		t.Errorf("the file accepts %d of %d policies, want some and not all", accepted, len(policies))
	}
}
