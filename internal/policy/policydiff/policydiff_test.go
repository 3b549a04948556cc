package policydiff_test

import (
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/policydiff"
	"github.com/tranche/tranche/internal/policy/policyfile"
)

func parse(t *testing.T, policies string) *policy.Set {
	t.Helper()
	set, err := policyfile.Parse("p.yaml", []byte("policies: "+policies))
	if err != nil {
		t.Fatal(err)
	}
	return set
}

func TestChangesAreNamedAsTheFileSpellsThem(t *testing.T) {
	const a, b = "{name: a, limit: 1, window: 1m}", "{name: b, limit: 2, window: day, time_zone: Asia/Tokyo}"
	with := func(settings string) string { return "[" + strings.Replace(a, "}", ", "+settings+"}", 1) + "]" }
	for _, c := range []struct{ from, to, want string }{
		{"[" + a + "]", with("mode: leased"), ""},
		{"[" + a + "]", "[" + b + "]", "added b (2 per 1d in Asia/Tokyo); removed a (1 per 1m)"},
		{"[" + a + "," + b + "]", "[" + b + "," + a + "]", "changed the order of the policies"},
		{"[" + a + "]", "[" + a + "]\nenvoy: [{domain: d, routes: [{descriptor: [k], policies: [a]}]}]", "changed Envoy's rules, Envoy's routes"},
		{with("plans: {pro: 0}"), with("history: 2, shadow: true"), `changed a (history: 0 -> 2, shadow: false -> true, plans "pro": 0 -> none)`},
		{with("fair: {caps: {x: 3}}"), with("fair: {caps: {x: 4, y: 0}}"), `changed a (fair.caps "x": 3 -> 4, fair.caps "y": none -> 0)`},
		{with("fair: {}"), with("fair: {default_weight: 2, weights: {x: 3}}"), `changed a (fair.default_weight: 1 -> 2, fair.weights "x": none -> 3)`},
	} {
		if got := policydiff.Summary(policydiff.Changes(parse(t, c.from), parse(t, c.to))); got != c.want {
			t.Errorf("%s to %s\ngave %s\nwant %s", c.from, c.to, got, c.want)
		}
	}
}

// A setting that is added to the model must be added to the comparison too.
func TestEveryFieldOfAPolicyIsCompared(t *testing.T) {
	from := parse(t, "[{name: a, limit: 1, window: 1m, fair: {}}]")
	// A name makes another policy, and no file can set LimitInKey or CapPhase.
	skipped := []string{"Name", "LimitInKey", "CapPhase", "Settings"}
	for _, owner := range []reflect.Type{reflect.TypeFor[policy.Policy](), reflect.TypeFor[policy.Fair]()} {
		for _, field := range reflect.VisibleFields(owner) {
			if slices.Contains(skipped, field.Name) {
				continue
			}
			to := parse(t, "[{name: a, limit: 1, window: 1m, fair: {}}]")
			value := reflect.ValueOf(&to.Policies[0]).Elem()
			if owner == reflect.TypeFor[policy.Fair]() {
				value = value.FieldByName("Fair").Elem()
			}
			alter(value.FieldByIndex(field.Index))
			if len(policydiff.Changes(from, to)) == 0 {
				t.Errorf("a change to %s.%s is not reported", owner.Name(), field.Name)
			}
		}
	}
}

func alter(v reflect.Value) {
	switch kind := v.Kind(); {
	case kind == reflect.Map:
		v.Set(reflect.ValueOf(map[string]int64{"k": 1}))
	case !v.IsZero():
		v.SetZero()
	case kind == reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		if v.Elem().CanInt() {
			v.Elem().SetInt(7)
		}
	case kind == reflect.Bool:
		v.SetBool(true)
	case kind == reflect.String:
		v.SetString("other")
	case kind == reflect.Slice:
		v.SetBytes([]byte("other"))
	default:
		v.SetInt(7)
	}
}

func TestALargeChangeHasABoundedDescription(t *testing.T) {
	var overrides, policies strings.Builder
	for i := range 500 {
		fmt.Fprintf(&overrides, "%s%d: 1,", strings.Repeat("é", 100), i)
		fmt.Fprintf(&policies, "{name: p%d, limit: 1, window: 1m},", i)
	}
	changes := policydiff.Changes(parse(t, "[{name: a, limit: 1, window: 1m}]"),
		parse(t, "[{name: a, limit: 1, window: 1m, overrides: {"+overrides.String()+"}},"+policies.String()+"]"))
	if details := changes[0].Details; len(details) != 21 || details[20] != "overrides: 480 more" {
		t.Errorf("the details are %q", details)
	}
	if summary := policydiff.Summary(changes); len(summary) > 1200 || !strings.HasSuffix(summary, "and 500 more") {
		t.Errorf("the summary is %s", summary)
	}
}

func TestAZoneRestartsABudgetOnlyIfItMovesThePresentWindow(t *testing.T) {
	from, to := parse(t, "[{name: a, limit: 1, window: day}]"), parse(t, "[{name: a, limit: 1, window: day, time_zone: Europe/London}]")
	for month, want := range map[time.Month]int{time.January: 0, time.July: 1} {
		if got := policydiff.Restarts(from, to, time.Date(2024, month, 10, 12, 0, 0, 0, time.UTC).UnixMilli()); len(got) != want {
			t.Errorf("in %v the restarts are %v", month, got)
		}
	}
}

func TestARemovedPolicyLosesOnlyThePlansThatNoOtherHas(t *testing.T) {
	const kept = "{name: b, limit: 1, window: 1m, fair: {plans: {pro: 2}}}"
	from := parse(t, "[{name: a, limit: 1, window: 1m, plans: {pro: 5, gold: 9, unused: 1}},"+kept+"]")
	got := policydiff.LostPlans(from, parse(t, "["+kept+"]"), map[string]int{"pro": 3, "gold": 2})
	if want := []policydiff.LostPlan{{Policy: "a", Plan: "gold", Keys: 2}}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestOnlyAChangeOfAlgorithmOrWindowRestartsAStock(t *testing.T) {
	const bucket, permits = "algorithm: bucket, window: 1m", "algorithm: concurrency"
	for _, c := range []struct{ from, to, change, restart string }{
		{bucket, bucket + ", burst: 2", "burst: 6 -> 2", ""},
		{permits, permits + ", ttl: 5m", "ttl: 30s -> 5m", ""},
		{"algorithm: sliding, window: week", "algorithm: sliding, window: 7d", "window: week -> 7d", ""},
		{bucket, "algorithm: bucket, window: 2m", "window: 1m -> 2m", "its window changes from 1m to 2m"},
		{"window: 1m", bucket, "algorithm: fixed -> bucket, burst: none -> 6", "its algorithm changes from fixed to bucket"},
		{"window: 30s", permits, "algorithm: fixed -> concurrency, window: 30s -> none, ttl: none -> 30s", "its algorithm changes from fixed to concurrency"},
		{"window: 1m, fair: {}", bucket, "algorithm: fixed -> bucket, burst: none -> 6, fair: true -> false", "its algorithm changes from fixed to bucket"},
	} {
		from, to := parse(t, "[{name: a, limit: 6, "+c.from+"}]"), parse(t, "[{name: a, limit: 6, "+c.to+"}]")
		var restart string
		for _, r := range policydiff.Restarts(from, to, 1e12) {
			restart += r.Cause()
		}
		change := policydiff.Summary(policydiff.Changes(from, to))
		if change != "changed a ("+c.change+")" || restart != c.restart || len(policydiff.ChangedKinds(from, to, 1e12)) > 0 {
			t.Errorf("{%s} to {%s}: %s, with the restart %q", c.from, c.to, change, restart)
		}
	}
}
