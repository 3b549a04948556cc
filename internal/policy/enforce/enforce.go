// Package enforce turns a coordinator's policies into limiters, for the agent
// and for clients that lease in process. It links no store's driver.
package enforce

import (
	"errors"
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

var (
	modes = map[policy.Mode]federate.Mode{
		policy.Leased: federate.Leased, policy.CachedDeny: federate.CachedDeny, policy.Strict: federate.Strict,
	}
	sizers = map[policy.BatchMethod]federate.Sizer{
		policy.BatchAuto: federate.Auto, policy.BatchFixed: federate.Auto,
		policy.BatchEOQ: federate.EOQ, policy.BatchPredictive: federate.Predictive,
	}
	outages = map[policy.OnOutage]federate.Outage{
		policy.FailClosed: federate.FailClosed, policy.RegionalOnly: federate.RegionalOnly, policy.FailOpen: federate.FailOpen,
	}
)

// Config returns the limiter that a policy describes. A setting that only a
// later release knows reads as its default.
func Config(p *policy.Policy) federate.Config {
	config := federate.Config{
		Name: p.Name, Limit: p.Limit, Period: p.Window, Overrides: p.Overrides,
		Mode: modes[p.Mode], Batch: p.Batch.Size, Sizer: sizers[p.Batch.Method],
		Shadow: p.Shadow, RideThrough: time.Duration(p.RideThrough),
		OnOutage: outages[p.OnOutage], RegionalLimit: p.RegionalLimit,
		ResumeOnLoss: p.OnStateLoss == policy.Resume, MaxKeys: p.MaxKeys,
	}
	rule := p.StockRule()
	config.Algorithm, config.Burst, config.TTL = federate.Algorithm(rule.Algorithm), p.Burst, rule.TTL
	if p.Algorithm == policy.Concurrency {
		config.Period = coordinator.Period{}
	}
	control := keyterms.ControlOf(&config)
	control.Plans, control.AddressKeys = p.Plans, p.AddressKeys
	if p.AllowanceOff || p.Kind() == policy.KindLimitInKey {
		config.Allowance = federate.AllowanceOff
	}
	if p.Kind() == policy.KindLimitInKey {
		limits := p.Limits()
		config.LimitOf = func(key string) int64 {
			limit, _ := limits.For(key)
			return limit
		}
	}
	if f := p.Fair; f != nil {
		config.MaxKeys = 0
		control.CapsDated, control.CapsFromMs, control.EarlierCaps = true, f.CapPhase.FromMs, f.CapPhase.Earlier
		config.Fair = &federate.Fair{Separator: f.Separator, Weights: f.Weights, Caps: f.Caps, DefaultWeight: f.DefaultWeight, MaxTenants: int(f.MaxTenants)}
		if f.Reserve == policy.ReserveWindow {
			config.Fair.Reserve = federate.ReserveWindow
		}
	}
	if p.Sizer != nil {
		config.OrderCost, config.StrandPenalty = p.Sizer.OrderCost, p.Sizer.StrandPenalty
		if demand := float64(p.Sizer.PredictedDemand); demand > 0 {
			config.PredictDemand = func(string) float64 { return demand }
		}
	}
	if r := p.Reservation; r != nil {
		config.HoldCost, config.OverrunCost, config.MaxReservation = r.HoldCost, r.OverrunCost, r.Max
	}
	return config
}

// Adjust adds what belongs to the process to a policy's configuration.
type Adjust func(*policy.Policy, *federate.Config)

// Apply gives the group the set's policies and no others: it is [Add] and then [Prune].
func Apply(group *federate.Group, set *policy.Set, adjust Adjust) error {
	defer Prune(group, set)
	return Add(group, set, adjust)
}

// Add gives the group the set's policies. adjust, if not nil, may change each
// configuration first. A policy that is refused stays as it was, and does not
// hold back the rest.
func Add(group *federate.Group, set *policy.Set, adjust Adjust) error {
	var refusals []error
	for i := range set.Policies {
		config := Config(&set.Policies[i])
		if adjust != nil {
			adjust(&set.Policies[i], &config)
		}
		if _, err := group.Set(config); err != nil {
			refusals = append(refusals, fmt.Errorf("policy %q: %w", config.Name, err))
		}
	}
	return errors.Join(refusals...)
}

// Prune removes the group's policies that the set lacks.
func Prune(group *federate.Group, set *policy.Set) {
	named := make(map[string]bool, len(set.Policies))
	for i := range set.Policies {
		named[set.Policies[i].Name] = true
	}
	for _, limiter := range group.Limiters() {
		if !named[limiter.Name()] {
			group.Remove(limiter.Name())
		}
	}
}
