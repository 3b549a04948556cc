package policyfile

import (
	"cmp"
	"math"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/rules"
)

// addEnvoyPolicies adds every policy that the listener needs beside the file's own.
func addEnvoyPolicies(s *policy.Set, defaults map[string]policy.Settings) {
	known := map[string]bool{}
	for _, domain := range s.EnvoyDomains {
		known[domain.Name] = true
	}
	routed := map[string]bool{}
	for _, route := range s.EnvoyRoutes {
		if !known[route.Domain] {
			known[route.Domain] = true
			s.EnvoyDomains = append(s.EnvoyDomains, rules.Domain{Name: route.Domain})
		}
		for _, name := range route.Policies {
			routed[name] = true
		}
	}
	for _, domain := range s.EnvoyDomains {
		importRules(s, domain, cmp.Or(defaults[domain.Name], policy.DefaultSettings()))
	}

	windows := map[string]bool{}
	for _, p := range s.Policies {
		if window := p.WindowName(); (p.Imported() || routed[p.Name]) && !p.HasStock() && !windows[window] {
			windows[window] = true
			s.Policies = append(s.Policies,
				sharedCount(rules.OverPolicy(window), 1, &p), sharedCount(rules.DebtPolicy(window), policy.MaxLimit, &p))
		}
	}
}

// sharedCount is a policy that agents spend from in order to count something, up to most,
// that all of them can see until like's window ends. It admits no call, so it needs no fence.
func sharedCount(name string, most int64, like *policy.Policy) policy.Policy {
	p := policy.Policy{Name: name, Limit: most, Window: like.Window, Settings: policy.DefaultSettings()}
	p.TimeZone, p.ZoneRules = like.TimeZone, like.ZoneRules
	p.Mode, p.OnStateLoss = policy.Strict, policy.Resume
	return p
}

// importRules adds a policy for each limited rule of the domain, and one for
// each unit in which a request may bring its own limit.
func importRules(s *policy.Set, domain rules.Domain, settings policy.Settings) {
	for rule := range domain.Rules() {
		if rule.Unlimited {
			continue
		}
		p := policy.Policy{
			Name: rule.Policy, Limit: int64(rule.RequestsPerUnit),
			Window: coordinator.Every(rule.Unit.Duration()), Settings: settings,
		}
		p.Shadow = p.Shadow || rule.Shadow
		s.Policies = append(s.Policies, p)
	}
	for _, unit := range rules.Units() {
		p := policy.Policy{
			Name: rules.RequestPolicy(domain.Name, unit), Limit: math.MaxUint32, LimitInKey: true,
			Window: coordinator.Every(unit.Duration()), Settings: settings,
		}
		// Most of these are never used, so they must not make a domain's defaults invalid.
		p.RideThrough = min(p.RideThrough, policy.LongestRideThrough(p.Window))
		s.Policies = append(s.Policies, p)
	}
}
