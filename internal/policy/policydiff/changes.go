// Package policydiff compares two sets of policies, in the words of the policy file.
package policydiff

import (
	"bytes"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/safetext"
)

const (
	// mostEntries bounds the details about one table, such as overrides.
	mostEntries = 20
	// summaryBytes bounds a summary, but for its last words.
	summaryBytes = 1000
	absent       = "none"
)

// Action is what happened to a policy.
type Action string

// The actions.
const (
	Added   Action = "added"
	Removed Action = "removed"
	Changed Action = "changed"
)

// Change is the difference in one policy. Policy is empty for one outside the policies.
type Change struct {
	Policy  string
	Action  Action
	Details []string
}

// Changes lists the differences between two sealed sets. There is one unless their digests are equal.
func Changes(from, to *policy.Set) (changes []Change) {
	before, after := byName(from), byName(to)
	for _, p := range to.Listed() {
		if old := before[p.Name]; old == nil {
			changes = append(changes, Change{p.Name, Added, []string{budget(p)}})
		} else if details := compare(old, p); len(details) > 0 {
			changes = append(changes, Change{p.Name, Changed, details})
		}
	}
	for _, old := range from.Listed() {
		if after[old.Name] == nil {
			changes = append(changes, Change{old.Name, Removed, []string{budget(old)}})
		}
	}
	var others []string
	if asJSON(from.EnvoyDomains) != asJSON(to.EnvoyDomains) {
		others = append(others, "Envoy's rules")
	}
	if asJSON(from.EnvoyRoutes) != asJSON(to.EnvoyRoutes) {
		others = append(others, "Envoy's routes")
	}
	if len(changes)+len(others) == 0 && from.Digest != to.Digest {
		others = append(others, remainder(from, to))
	}
	if len(others) > 0 {
		changes = append(changes, Change{Action: Changed, Details: others})
	}
	return changes
}

// remainder names a difference that no listed policy, rule or route shows.
func remainder(from, to *policy.Set) string {
	switch {
	case from.Unapplied:
		return "an empty list of policies"
	case slices.EqualFunc(from.Policies, to.Policies, func(a, b policy.Policy) bool { return a.Name == b.Name }):
		return "Envoy's defaults"
	}
	return "the order of the policies"
}

// Summary puts changes in one line of bounded length.
func Summary(changes []Change) string {
	var parts []string
	room := summaryBytes
	for i, c := range changes {
		details := strings.Join(c.Details, ", ")
		if len(details) > room {
			details = strings.ToValidUTF8(details[:max(room, 0)], "") + "..."
		}
		part := fmt.Sprintf("%s %s (%s)", c.Action, c.Policy, details)
		if c.Policy == "" {
			part = fmt.Sprintf("%s %s", c.Action, details)
		}
		parts = append(parts, part)
		if room -= len(part) + len("; "); room <= 0 && i+1 < len(changes) {
			parts = append(parts, fmt.Sprintf("and %d more", len(changes)-i-1))
			break
		}
	}
	return strings.Join(parts, "; ")
}

func byName(set *policy.Set) map[string]*policy.Policy {
	policies := make(map[string]*policy.Policy, len(set.Policies))
	for i := range set.Policies {
		policies[set.Policies[i].Name] = &set.Policies[i]
	}
	return policies
}

func budget(p *policy.Policy) string { return p.Describe(p.Limit) }

func compare(from, to *policy.Policy) (details []string) {
	before, after := settingsOf(from), settingsOf(to)
	for i, s := range after {
		// The keys under fair come and go with it.
		if old := before[i].value; old != s.value && (from.Kind() == to.Kind() || !strings.HasPrefix(s.key, "fair.")) {
			details = append(details, fmt.Sprintf("%s: %s -> %s", s.key, old, s.value))
		}
	}
	if from.TimeZone == to.TimeZone && !bytes.Equal(from.ZoneRules, to.ZoneRules) {
		details = append(details, "time_zone: other rules for "+to.TimeZone)
	}
	return slices.Concat(details,
		compareTables("plans", from.Plans, to.Plans),
		compareTables("overrides", from.Overrides, to.Overrides),
		compareTables("fair.plans", fairOf(from).Plans, fairOf(to).Plans),
		compareTables("fair.weights", fairOf(from).Weights, fairOf(to).Weights),
		compareTables("fair.caps", fairOf(from).Caps, fairOf(to).Caps))
}

type setting struct{ key, value string }

// settingsOf lists all of a policy but its name and tables, always in the same order.
func settingsOf(p *policy.Policy) []setting {
	number := func(n int64) string { return strconv.FormatInt(n, 10) }
	allowance, fair := "auto", fairOf(p)
	if p.AllowanceOff {
		allowance = "off"
	}
	keys := "text"
	if p.AddressKeys {
		keys = "address"
	}
	window, burst, ttl := p.Window.String(), absent, absent
	if p.Burst != 0 {
		burst = number(p.Burst)
	}
	if p.TTL != 0 {
		window, ttl = absent, p.TTL.Short()
	}
	return []setting{
		{"algorithm", p.Algorithm.String()},
		{"limit", number(p.Limit)},
		{"window", window},
		{"burst", burst},
		{"ttl", ttl},
		{"time_zone", p.ZoneName()},
		{"keys", keys},
		{"history", strconv.Itoa(p.KeptWindows())},
		{"mode", string(p.Mode)},
		{"allowance", allowance},
		{"batch", p.Batch.String()},
		{"sizer", asJSON(p.Sizer)},
		{"shadow", strconv.FormatBool(p.Shadow)},
		{"ride_through", p.RideThrough.String()},
		{"on_outage", string(p.OnOutage)},
		{"regional_limit", number(p.RegionalLimit)},
		{"on_state_loss", string(p.OnStateLoss)},
		{"max_keys", number(p.MaxKeys)},
		{"reservation", asJSON(p.Reservation)},
		{"fair", strconv.FormatBool(p.Fair != nil)},
		{"fair.separator", separatorOf(fair)},
		{"fair.default_weight", number(fair.DefaultWeight)},
		{"fair.reserve", string(fair.Reserve)},
		{"fair.max_tenants", number(fair.MaxTenants)},
	}
}

func separatorOf(f *policy.Fair) string {
	if f.Separator == "" {
		return absent
	}
	return strconv.Quote(f.Separator)
}

func fairOf(p *policy.Policy) *policy.Fair {
	if p.Fair == nil {
		return &policy.Fair{}
	}
	return p.Fair
}

// asJSON takes a part of a sealed set, which has been encoded before.
func asJSON[T any](part T) string {
	text, _ := json.Marshal(part)
	if string(text) == "null" {
		return absent
	}
	return string(text)
}

func compareTables(name string, from, to map[string]int64) (details []string) {
	figure := func(table map[string]int64, key string) string {
		if n, found := table[key]; found {
			return strconv.FormatInt(n, 10)
		}
		return absent
	}
	keys := slices.AppendSeq(slices.Collect(maps.Keys(from)), maps.Keys(to))
	keys = slices.DeleteFunc(keys, func(key string) bool { return figure(from, key) == figure(to, key) })
	slices.Sort(keys)
	keys = slices.Compact(keys)
	for _, key := range keys[:min(len(keys), mostEntries)] {
		details = append(details, fmt.Sprintf("%s %s: %s -> %s", name, safetext.Quote(key), figure(from, key), figure(to, key)))
	}
	if more := len(keys) - mostEntries; more > 0 {
		details = append(details, fmt.Sprintf("%s: %d more", name, more))
	}
	return details
}
