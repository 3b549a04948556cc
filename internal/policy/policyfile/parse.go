// Package policyfile reads and watches the policy file and the folder of Envoy
// rules, and makes a [policy.Set] of them.
//
// It checks the spelling and range of each value as it reads it, so that a
// refusal can quote what was written. [policy.Policy.Validate] has the other rules.
package policyfile

import (
	"cmp"
	"errors"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/calendar"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/policy/yamlfile"
	"github.com/tranche/tranche/internal/safetext"
)

// Error is what is wrong with a file, and where. Errors of any other type mean
// that a file could not be read.
type Error = yamlfile.Error

// Parse reads a policy file's content. The name is for messages. An error is an *Error.
func Parse(name string, data []byte) (*policy.Set, error) {
	return Files{Policies: &yamlfile.File{Name: name, Data: data}}.Parse()
}

// parseFile adds a policy file to the set, and returns its defaults for each Envoy domain.
func parseFile(s *policy.Set, file yamlfile.File) (map[string]policy.Settings, error) {
	document, err := yamlfile.Parse(file)
	if err != nil {
		return nil, err
	}
	document.RefuseManifest()
	root := document.Root()
	// Keys that start with x- are a place to define anchors, as in a Compose file.
	isExtension := func(entry yamlfile.Entry) bool { return strings.HasPrefix(entry.Key, "x-") }
	fields := root.FieldsIgnoring(isExtension, "policies", "envoy")
	policies, envoy := fields.Get("policies"), fields.Get("envoy")
	if policies.Empty() && envoy.Empty() {
		// A file that is still being written looks like this, and must not drop every policy.
		policies.Failf("the file has no policies: to serve none, write `policies: []`")
	}

	lines, capped := map[string]int{}, map[string]bool{}
	for _, item := range policies.Items() {
		p := parsePolicy(item.Named("a policy"))
		if first, repeated := lines[p.Name]; repeated {
			item.Failf("the policy name %s is repeated: it is also on line %d", safetext.Quote(p.Name), first)
		}
		if fair, isHidden := caps.FairName(p.Name); isHidden && capped[fair] {
			item.Failf("the policy name %s is kept for the caps of the policy on line %d", safetext.Quote(p.Name), lines[fair])
		}
		if line, taken := lines[caps.PolicyName(p.Name)]; taken && p.HasCaps() {
			item.Failf("the caps of this policy need the name %s, which the policy on line %d has", safetext.Quote(caps.PolicyName(p.Name)), line)
		}
		if item.Failed() {
			break
		}
		lines[p.Name], capped[p.Name] = item.Line(), p.HasCaps()
		s.Policies = append(s.Policies, p)
		if text, found := unreadRange(&p); found {
			s.Warnings = append(s.Warnings, item.Remark(
				"the override %s matches only that text, and no address in the range, as the policy lacks `keys: address`", safetext.Quote(text)).Error())
		}
	}
	defaults := parseEnvoySection(s, envoy, lines)
	return defaults, document.Err()
}

var policyKeys = append([]string{
	"name", "limit", "window", "burst", "ttl", "time_zone", "plans", "keys", "overrides", "history", "fair", "reservation",
}, settingKeys...)

func parsePolicy(v yamlfile.Value) policy.Policy {
	fields := v.Fields(policyKeys...)
	p := policy.Policy{
		Name:        fields.Require("name").Text(),
		Limit:       fields.Require("limit").Int(0, policy.MaxLimit),
		Burst:       fields.Get("burst").Int(1, policy.MaxLimit),
		TTL:         parseTTL(fields.Get("ttl")),
		AddressKeys: yamlfile.Enum(fields.Get("keys"), "text", "address") == "address",
		Plans:       parsePlans(fields.Get("plans"), "the limit", 0, policy.MaxLimit),
		Settings:    parseSettings(fields),
		Fair:        parseFair(fields.Get("fair")),
		Reservation: parseReservation(fields.Get("reservation")),
	}
	parseOverrides(&p, fields.Get("overrides"))
	parseTiming(&p, fields)
	parseZone(&p, fields.Get("time_zone"))
	parseHistory(&p, fields.Get("history"))
	if !v.Failed() {
		refuse(fields, p.Validate())
	}
	return p
}

// parseOverrides gives each address and range one spelling, so that another keeps the digest.
func parseOverrides(p *policy.Policy, v yamlfile.Value) {
	written := parseTable(v, "the override", 0, policy.MaxLimit)
	if p.Overrides = written; !p.AddressKeys || written == nil {
		return
	}
	p.Overrides = make(map[string]int64, len(written))
	spellings := make(map[string]string, len(written))
	for _, entry := range v.Entries() {
		keys, err := address.ParseKeys(entry.Key)
		if err != nil {
			entry.Failf("with keys address, the override %v", err)
			return
		}
		name := address.Format(keys)
		if first, repeated := spellings[name]; repeated {
			entry.Failf("the overrides %s and %s are both for %s", safetext.Quote(first), safetext.Quote(entry.Key), name)
		}
		spellings[name], p.Overrides[name] = entry.Key, written[entry.Key]
	}
}

// unreadRange finds an override that was probably meant for a policy with address keys.
func unreadRange(p *policy.Policy) (first string, found bool) {
	if p.AddressKeys {
		return "", false
	}
	for text := range p.Overrides {
		if (!found || text < first) && address.IsRange(text) {
			first, found = text, true
		}
	}
	return first, found
}

// parseTiming reads the window, and fills in the defaults that depend on the algorithm.
func parseTiming(p *policy.Policy, fields yamlfile.Fields) {
	if p.Algorithm == policy.Bucket {
		p.Burst = cmp.Or(p.Burst, p.Limit)
	}
	if p.Algorithm != policy.Concurrency {
		p.Window = parseWindow(fields.Require("window"))
		return
	}
	if window := fields.Get("window"); window.Present() {
		window.Failf("window does not work with algorithm concurrency: a permit lasts until it is released, or for ttl")
	}
	p.TTL = cmp.Or(p.TTL, policy.DefaultTTL)
	p.Window = coordinator.Every(time.Duration(p.TTL))
}

// parseZone leaves UTC unset, so that spelling out the default keeps the digest.
func parseZone(p *policy.Policy, v yamlfile.Value) {
	name := strings.TrimSpace(v.Text())
	if !v.Present() || strings.EqualFold(name, "UTC") {
		return
	}
	zone, err := calendar.Read(name)
	if err != nil {
		v.Failf("%v", err)
		return
	}
	p.SetZone(zone)
}

// parseHistory leaves the default unset, for the same reason.
func parseHistory(p *policy.Policy, v yamlfile.Value) {
	if windows := int(v.Int(0, policy.MaxHistory)); v.Present() && windows != p.KeptWindows() {
		p.History = &windows
	}
}

func parsePlans(v yamlfile.Value, what string, least, most int64) map[string]int64 {
	entries := v.Entries()
	if len(entries) == 0 {
		return nil
	}
	if len(entries) > policy.MaxPlans {
		v.Failf("a policy may have %d plans, not %d", policy.MaxPlans, len(entries))
	}
	plans := make(map[string]int64, len(entries))
	for _, entry := range entries {
		if err := policy.CheckPlanName(entry.Key); err != nil {
			entry.Failf("%v", err)
		}
		plans[entry.Key] = entry.Named(what+" of the plan "+safetext.Quote(entry.Key)).Int(least, most)
	}
	return plans
}

// refuse records the model's objection, if it has one, on the line of the key at fault.
func refuse(fields yamlfile.Fields, err error) {
	if invalid, ok := errors.AsType[*policy.InvalidError](err); ok {
		fields.Get(invalid.Key).Failf("%s", invalid.Cause)
	}
}

// parseTable reads a mapping from keys and patterns to numbers.
func parseTable(v yamlfile.Value, what string, least, most int64) map[string]int64 {
	entries := v.Entries()
	if len(entries) == 0 {
		return nil
	}
	table := make(map[string]int64, len(entries))
	for _, entry := range entries {
		if entry.Key == "" || len(entry.Key) > policy.MaxKeyBytes {
			entry.Failf("a key must be 1 to %d bytes, not %d", policy.MaxKeyBytes, len(entry.Key))
		}
		table[entry.Key] = entry.Named(what+" for "+safetext.Quote(entry.Key)).Int(least, most)
	}
	return table
}

func parseFair(v yamlfile.Value) *policy.Fair {
	if !v.Present() {
		return nil
	}
	if v.Empty() {
		v.Failf("fair has no value: for equal weights, write `fair: {}`")
	}
	const mostTenants = 1_000_000
	fields := v.Fields("separator", "weights", "caps", "plans", "default_weight", "reserve", "max_tenants")
	separator := fields.Get("separator")
	if separator.Present() && (separator.Empty() || separator.Text() == "") {
		separator.Failf(`separator has no value: write separator: "/", or leave it out`)
	}
	return &policy.Fair{
		Separator:     separator.Text(),
		Weights:       parseTable(fields.Get("weights"), "the weight", 1, policy.MaxWeight),
		Plans:         parsePlans(fields.Get("plans"), "the weight", 1, policy.MaxWeight),
		Caps:          parseTable(fields.Get("caps"), "the cap", 0, policy.MaxLimit),
		DefaultWeight: positiveOr(fields.Get("default_weight"), policy.MaxWeight, 1),
		Reserve:       yamlfile.Enum(fields.Get("reserve"), policy.ReserveForecast, policy.ReserveWindow),
		MaxTenants:    positiveOr(fields.Get("max_tenants"), mostTenants, policy.DefaultMaxTenants),
	}
}

func parseReservation(v yamlfile.Value) *policy.Reservation {
	fields := v.Fields("hold_cost", "overrun_cost", "max")
	return nilIfZero(policy.Reservation{
		HoldCost:    parseCost(fields.Get("hold_cost")),
		OverrunCost: parseCost(fields.Get("overrun_cost")),
		Max:         fields.Get("max").Int(1, policy.MaxLimit),
	})
}
