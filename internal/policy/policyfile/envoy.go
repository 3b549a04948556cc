package policyfile

import (
	"fmt"
	"slices"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/rules"
	"github.com/tranche/tranche/internal/policy/yamlfile"
	"github.com/tranche/tranche/internal/safetext"
)

const neverEnds = "Envoy never says that a request has ended, so nothing would release its permit"

// parseEnvoySection adds the routes to the set, and returns the defaults by domain.
func parseEnvoySection(s *policy.Set, section yamlfile.Value, policyLines map[string]int) map[string]policy.Settings {
	imported := map[string]rules.Domain{}
	for _, domain := range s.EnvoyDomains {
		imported[domain.Name] = domain
	}
	defaults := map[string]policy.Settings{}
	for _, item := range section.Items() {
		fields := item.Fields("domain", "defaults", "routes")
		name := fields.Require("domain").Text()
		if _, repeated := defaults[name]; repeated {
			item.Failf("the domain %s is repeated", safetext.Quote(name))
		} else if name == "" {
			item.Failf("the domain is empty")
		}
		settings := fields.Get("defaults").Fields(settingKeys...)
		defaults[name] = parseSettings(settings)
		if defaults[name].Algorithm == policy.Concurrency {
			settings.Get("algorithm").Failf("algorithm concurrency does not work behind Envoy: %s", neverEnds)
		}
		refuse(settings, defaults[name].Validate())
		domain, isImported := imported[name]
		if !isImported && !fields.Get("defaults").Empty() {
			s.Warnings = append(s.Warnings, fields.Get("defaults").Remark(
				"these defaults tune no rule: --envoy-config has no domain %s", safetext.Quote(name)).Error())
		}
		checkRideThrough(settings.Get("ride_through"), defaults[name].RideThrough, domain)
		parseRoutes(s, fields.Get("routes"), name, policyLines)
	}
	return defaults
}

func checkRideThrough(v yamlfile.Value, rideThrough policy.Duration, domain rules.Domain) {
	for rule := range domain.Rules() {
		if !rule.Unlimited && rideThrough > policy.LongestRideThrough(coordinator.Every(rule.Unit.Duration())) {
			v.Failf("ride_through %s is over the limit of %d windows for %s, which counts by the %s",
				rideThrough, policy.MaxRideThroughWindows, safetext.Quote(rule.Policy), rule.Unit)
		}
	}
}

func parseRoutes(s *policy.Set, list yamlfile.Value, domain string, policyLines map[string]int) {
	taken := map[string]bool{}
	for _, item := range list.Items() {
		fields := item.Named("a route").Fields("descriptor", "policies")
		route := policy.Route{
			Domain:     domain,
			Descriptor: parseNames(fields.Require("descriptor")),
			Policies:   parseNames(fields.Require("policies")),
		}
		identity := fmt.Sprintf("%q", route.Descriptor)
		if taken[identity] {
			item.Failf("the domain %s already has a route for this descriptor", safetext.Quote(domain))
		}
		taken[identity] = true
		for i, name := range route.Policies {
			if _, known := policyLines[name]; !known {
				fields.Get("policies").Failf("the route names the policy %s, which this file does not have", safetext.Quote(name))
			} else if slices.Contains(route.Policies[:i], name) {
				fields.Get("policies").Failf("the route names the policy %s twice", safetext.Quote(name))
			} else if p, _ := s.Find(name); p.Algorithm == policy.Concurrency {
				fields.Get("policies").Failf("the route names the policy %s, whose algorithm is concurrency: %s", safetext.Quote(name), neverEnds)
			} else if p.AddressKeys && len(route.Descriptor) > 1 {
				fields.Get("policies").Failf("the route names the policy %s, whose keys are addresses, so its descriptor must have one entry", safetext.Quote(name))
			}
		}
		s.EnvoyRoutes = append(s.EnvoyRoutes, route)
	}
}

func parseNames(list yamlfile.Value) []string {
	const most = 32
	items := list.Items()
	if len(items) == 0 || len(items) > most {
		list.Failf("this list must have 1 to %d names, not %d", most, len(items))
		return nil
	}
	names := make([]string, len(items))
	for i, item := range items {
		if names[i] = item.Text(); names[i] == "" {
			item.Failf("a name in this list is empty")
		}
	}
	return names
}
