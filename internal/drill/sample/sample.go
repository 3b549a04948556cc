// Package sample makes the traffic of `tranche dev --traffic`, for any set of policies.
package sample

import (
	"context"
	"maps"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/pattern"
)

const (
	// Round is how long each report covers. The policies are read again after each.
	Round = 10 * time.Second

	// sampleKey is the key that is checked, and fills the stars of a tenant's pattern.
	sampleKey = "sample"
	// sampleAddress is the key under `keys: address`. It is from a range kept for documentation.
	sampleAddress = "198.51.100.1"
	// maxPolicies is as many as the status page charts.
	maxPolicies = 6
	maxTenants  = 4
	// demand is what is asked of a policy, as a multiple of its limit.
	demand = 2
	// A key's calls a second stay between these. Above the most, each call costs more.
	leastRate, mostRate = 1, 50
	permitHeld          = time.Second
)

// A Region is an agent, and its part of the traffic.
type Region struct {
	Name, URL string
	Share     float64
}

// Run offers traffic until ctx ends, and reports the calls of each whole round.
func Run(ctx context.Context, regions []Region, policies func() *policy.Set, report func(fleet.Trace)) {
	for ctx.Err() == nil {
		var running []*fleet.Traffic
		for _, load := range loads(policies(), regions) {
			running = append(running, load.Start(ctx))
		}
		_ = fleet.Sleep(ctx, Round) // There may be no load to wait for.
		var all fleet.Trace
		for _, traffic := range running {
			all.Calls = append(all.Calls, traffic.Wait().Calls...)
		}
		if ctx.Err() == nil {
			report(all)
		}
	}
}

func loads(set *policy.Set, regions []Region) (all []fleet.Load) {
	listed := set.Listed()
	for _, p := range listed[:min(len(listed), maxPolicies)] {
		keys := keysOf(p)
		limit, _ := p.Limits().For(keys[0])
		rate, cost := pace(p, float64(limit)/float64(len(keys)))
		for _, key := range keys {
			load := fleet.Load{Policy: p.Name, Key: key, Cost: cost, For: Round, Stagger: true}
			if p.Algorithm == policy.Concurrency {
				load.Work = func() fleet.Work { return fleet.Work{For: permitHeld} }
			}
			for _, region := range regions {
				load.Targets = append(load.Targets, fleet.Target{Region: region.Name, Limiter: fleet.Client{URL: region.URL}, Rate: rate * region.Share})
			}
			all = append(all, load)
		}
	}
	return all
}

// keysOf makes up a tenant for each pattern of a fair policy's weights. It leaves exact names to their owners.
func keysOf(p *policy.Policy) []string {
	if p.AddressKeys {
		return []string{sampleAddress}
	}
	keys := []string{sampleKey}
	if p.Fair == nil {
		return keys
	}
	for _, name := range slices.Sorted(maps.Keys(p.Fair.Weights)) {
		if key := strings.ReplaceAll(name, "*", sampleKey); pattern.IsPattern(name) && len(keys) < maxTenants && !slices.Contains(keys, key) {
			keys = append(keys, key)
		}
	}
	return keys
}

// pace returns the calls a second, and the cost of each, that overload a limit.
func pace(p *policy.Policy, limit float64) (rate float64, cost int64) {
	period, atOnce := p.Window.Length(), limit
	if p.Algorithm == policy.Concurrency {
		period = permitHeld
	} else if p.Burst > 0 {
		// A key's burst is in proportion to its limit.
		atOnce *= float64(p.Burst) / float64(max(p.Limit, 1))
	}
	perSecond := demand * limit / period.Seconds()
	each := max(min(math.Ceil(perSecond/mostRate), math.Floor(atOnce)), 1)
	return min(max(perSecond/each, leastRate), mostRate), int64(each)
}
