package policyfile

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"
	"unicode/utf16"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
)

var comparePeriods = cmpopts.EquateComparable(coordinator.Period{})

func sample(tb testing.TB) string {
	tb.Helper()
	data, err := os.ReadFile("testdata/sample.yaml")
	if err != nil {
		tb.Fatal(err)
	}
	return string(data)
}

func mustParse(t *testing.T, text string) *policy.Set {
	t.Helper()
	set, err := Parse("p.yaml", []byte(text))
	if err != nil {
		t.Fatal(err)
	}
	return set
}

// onePolicy returns a file whose extra lines start at line 5.
func onePolicy(extra ...string) string {
	return "policies:\n  - name: a\n    limit: 10\n    window: 1s\n    " + strings.Join(extra, "\n    ") + "\n"
}

func withLimit(text string) string {
	return strings.Replace(onePolicy(), "limit: 10", "limit: "+text, 1)
}

func withWindow(text string) string {
	return strings.Replace(onePolicy(), "window: 1s", "window: "+text, 1)
}

func TestEveryKeyIsRead(t *testing.T) {
	fairSettings := policy.DefaultSettings()
	fairSettings.Batch = policy.Batch{Method: policy.BatchFixed, Size: 16}
	want := &policy.Set{
		Version: policy.FormatVersion,
		Policies: []policy.Policy{{
			Name: "api", Limit: 1000, Window: coordinator.Every(time.Minute),
			Overrides: map[string]int64{"acme": 5000, "free:*": 100},
			Settings: policy.Settings{
				Mode: policy.Leased, Batch: policy.Batch{Method: policy.BatchEOQ}, Sizer: &policy.Sizer{OrderCost: 20, StrandPenalty: 0.5},
				Shadow: true, RideThrough: policy.Duration(30 * time.Second), OnOutage: policy.RegionalOnly, RegionalLimit: 200,
				OnStateLoss: policy.Resume, MaxKeys: 1_000_000,
			},
		}, {
			Name: "llm", Limit: 30000, Window: coordinator.Month, Settings: fairSettings,
			Reservation: &policy.Reservation{HoldCost: 1, OverrunCost: 9, Max: 4096},
			Fair: &policy.Fair{
				Weights: map[string]int64{"enterprise:*": 4, "pro:*": 2}, DefaultWeight: 3, Reserve: policy.ReserveWindow, MaxTenants: 500,
			},
		}},
		EnvoyRoutes: []policy.Route{{Domain: "edge", Descriptor: []string{"tenant"}, Policies: []string{"api", "llm"}}},
	}
	got := mustParse(t, sample(t))
	got.Policies = slices.DeleteFunc(got.Policies, func(p policy.Policy) bool { return p.Auxiliary() })
	if diff := cmp.Diff(want, got, comparePeriods, cmpopts.IgnoreFields(policy.Set{}, "Digest", "EnvoyDomains")); diff != "" {
		t.Error(diff)
	}
}

func TestDefaults(t *testing.T) {
	spelledOut := onePolicy("mode: leased", "batch: auto", "shadow: false", "ride_through: 0s", "on_outage: fail-closed",
		"on_state_loss: deny", "max_keys: 5000000", "overrides:", "plans:", "time_zone: UTC", "history: 0",
		"fair: {default_weight: 1, reserve: forecast, max_tenants: 10000}")
	got := mustParse(t, onePolicy("fair: {}"))
	if diff := cmp.Diff(mustParse(t, spelledOut), got, comparePeriods); diff != "" {
		t.Error(diff)
	}
	if got.Policies[0].Settings != policy.DefaultSettings() {
		t.Errorf("settings = %+v, want DefaultSettings", got.Policies[0].Settings)
	}
}

func TestOrdinaryFormsReadAlike(t *testing.T) {
	clean := sample(t)
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	wide := []byte{0xFF, 0xFE}
	for _, unit := range utf16.Encode([]rune(clean)) {
		wide = append(wide, byte(unit&0xFF), byte(unit>>8))
	}
	want := mustParse(t, clean)
	for name, text := range map[string]string{
		"BOM":              "\ufeff" + clean,
		"UTF-16":           string(wide),
		"CRLF":             edit("\n", "\r\n"),
		"CR":               edit("\n", "\r"),
		"no last newline":  strings.TrimSpace(clean),
		"trailing space":   edit("\n", " \t\n"),
		"comments":         edit("\n", " # é\n"),
		"document markers": "---\n" + clean + "...\n---\n# nothing\n",
		"quoted numbers":   edit(": 1000\n", ": \"1000\"\n", ": 16", ": '16'", ": 0.5", `: "0.5"`, "true", `"true"`),
		"underscores":      edit("1000000", "1_000_000", "30000", "30_000"),
		"exponents":        edit("1000000", "1e6", "30000", "3.0E+4", "0.5", "5e-1"),
		"whole decimals":   edit("5000", "5000.0", "200", "+200", "4096", "0x1000"),
		"letter case":      edit("leased", "LEASED", "eoq", "EOQ", "regional-only", "Regional_Only", "month", "Month", "true", "Yes", "30s", "30S"),
		"long units":       edit("1m", "1 minute", "30s", "30 seconds", "month", "1 month"),
		"another unit":     edit("1m", "60s", "30s", "0.5m"),
		"anchors": "x-base: &base {limit: 1, window: 1m, mode: leased}\nx-keys: &keys 1000000\n" +
			edit("    window: 1m\n", "    <<: *base\n", "    mode: leased\n", "", "max_keys: 1000000", "max_keys: *keys"),
		"the first merge wins": edit("    window: 1m\n", "    <<: [{window: 1m}, {window: 1h}]\n"),
	} {
		t.Run(name, func(t *testing.T) {
			if text == clean {
				t.Fatal("the edit changed nothing")
			}
			if diff := cmp.Diff(want, mustParse(t, text), comparePeriods); diff != "" {
				t.Error(diff)
			}
		})
	}
}

func TestTextStaysAsWritten(t *testing.T) {
	const name = "Café 👩\u200d🎨 <b>"
	if got := mustParse(t, "policies: [{name: "+name+", limit: 1, window: 1s}]").Policies[0].Name; got != name {
		t.Errorf("name = %q, want %q", got, name)
	}
	set := mustParse(t, onePolicy(`overrides: {007: 1, no: 2, 1e3: 3, null: 4, 2024-01-02: 5, "<<": 6, 1.10: 999999999999999}`))
	want := map[string]int64{"007": 1, "no": 2, "1e3": 3, "null": 4, "2024-01-02": 5, "<<": 6, "1.10": policy.MaxLimit - 1}
	if diff := cmp.Diff(want, set.Policies[0].Overrides); diff != "" {
		t.Error(diff)
	}
}

func TestRefusalsNameLineAndCause(t *testing.T) {
	route := func(text string) string { return onePolicy() + "envoy:\n  - domain: d\n    routes:\n      - " + text }
	for _, c := range []struct {
		text  string
		line  int
		cause string
	}{
		{"", 1, "no policies"},
		{"# to do\npolicies:\n", 2, "no policies"},
		{"- name: a", 1, "must be keys and values"},
		{"policy: []", 1, `unknown key "policy"`},
		{"policies: {name: a}", 1, "policies must be a list"},
		{"policies:\n  -\n", 2, `needs "name"`},
		{"policies:\n  - name: a\n    window: 1s", 2, `needs "limit"`},
		{"policies:\n\t- name: a", 2, "not tabs"},
		{"```yaml\npolicies: []\n```", 1, "Markdown fence"},
		{"policies:\n  - name:\u00a0a\n    limit: 1", 3, "line 2 has a no-break space"},
		{"policies: []\n---\npolicies: []", 2, "second YAML document"},
		{"policies: []\n# caf\xe9", 2, "not UTF-8"},
		{"policies: []\n\n\x00\x00", 3, "control character"},
		{"policies: &p [*p]", 1, "contains itself"},
		{"policies:\n  - {name: a, limit: 1,000, window: 1s}", 2, `"1,000" has a comma`},
		{"policies: " + strings.Repeat("[", 100_000), 1, "depth"},
		{onePolicy("limt: 5"), 5, `unknown key "limt"`},
		{onePolicy(`"\e[2J": 5`), 5, `unknown key "\x1b[2J"`},
		{onePolicy("depth: 5"), 5, `unknown key "depth"`},
		{onePolicy("limit: 5"), 5, `"limit" is repeated: it is also on line 3`},
		{onePolicy() + "  - {name: a, limit: 1, window: 1s}", 6, `name "a" is repeated`},
		{`policies: [{name: "envoy:a", limit: 1, window: 1s}]`, 1, "kept for imported"},
		{`policies: [{name: "a\nb", limit: 1, window: 1s}]`, 1, "control character"},
		{`policies: [{name: "", limit: 1, window: 1s}]`, 1, "1 to 128 bytes"},
		{withLimit(""), 3, "limit has no value"},
		{withLimit("1,000"), 3, `"1,000" has a comma`},
		{withLimit("1.000"), 3, "ambiguous"},
		{withLimit("010"), 3, "leading zero"},
		{withLimit("1 000"), 3, "must be a number"},
		{withLimit("1k"), 3, "must be a number"},
		{withLimit(".inf"), 3, "must be a number"},
		{withLimit("1e999999999"), 3, "must be a number"},
		{withLimit("1.5"), 3, "whole number"},
		{withLimit("-1"), 3, "from 0 to 10^15"},
		{withLimit("1000000000000001"), 3, "from 0 to 10^15"},
		{withLimit("18446744073709551617"), 3, "from 0 to 10^15"},
		{withLimit("[1]"), 3, "single value"},
		{withWindow("60"), 4, "no unit"},
		{withWindow("99ms"), 4, "100ms"},
		{withWindow("1M"), 4, "minutes or months"},
		{withWindow("2 weeks"), 4, "neither a duration"},
		{onePolicy("mode: fast"), 5, "one of leased, cached-deny, strict"},
		{onePolicy("shadow: maybe"), 5, "true or false"},
		{onePolicy("batch: 0"), 5, "batch must be from 1"},
		{onePolicy("batch: big"), 5, "one of auto, eoq, predictive"},
		{onePolicy("max_keys: 0"), 5, "max_keys must be from 1"},
		{onePolicy("ride_through: 30"), 5, "with a unit"},
		{onePolicy("ride_through: -1s"), 5, "with a unit"},
		{onePolicy("ride_through: 65s"), 5, "64 windows"},
		{onePolicy("overrides:", "  a: 1", "  a: 2"), 7, `"a" is repeated`},
		{onePolicy("overrides:", "  *:eu: 1"), 6, "put quotes"},
		{onePolicy("overrides:", "  a:"), 6, "has no value"},
		{onePolicy("overrides: {a: 5,000}"), 5, "has a comma"},
		{onePolicy("overrides:", "  ? "+strings.Repeat("k", 1025), "  : 1"), 6, "1 to 1024 bytes"},
		{onePolicy("mode: strict", "batch: 16"), 6, "needs mode leased"},
		{onePolicy("mode: cached-deny", "ride_through: 1s"), 6, "needs mode leased"},
		{onePolicy("sizer: {order_cost: 2}"), 5, "needs batch eoq or predictive"},
		{onePolicy("batch: eoq", "sizer: {order_cost: 0}"), 6, "order_cost must be from"},
		{onePolicy("batch: eoq", "sizer: {predicted_demand: 9}"), 6, "needs batch predictive"},
		{onePolicy("reservation: {hold_cost: .nan}"), 5, "must be a number"},
		{onePolicy("on_outage: regional-only"), 5, "needs regional_limit"},
		{onePolicy("regional_limit: 5"), 5, "needs on_outage regional-only"},
		{onePolicy("time_zone: Mars/Olympus"), 5, `no time zone is named "Mars/Olympus"`},
		{onePolicy("time_zone: Local"), 5, `no time zone is named "Local"`},
		{onePolicy("time_zone: ../../etc/localtime"), 5, "no time zone is named"},
		{onePolicy("time_zone:"), 5, "has no value"},
		{onePolicy("time_zone: Asia/Kolkata"), 5, `"Asia/Kolkata" cannot move a window of 1s`},
		{withWindow("7d\n    time_zone: Africa/Abidjan"), 5, "cannot move a window of 7d"},
		{onePolicy("history: 1001"), 5, "history must be from 0 to 1000"},
		{onePolicy("plans: {pro: -1}"), 5, `the limit of the plan "pro" must be from 0`},
		{onePolicy(`plans: {"pro*": 1}`), 5, "matched exactly"},
		{onePolicy(`plans: {"pro ": 1}`), 5, "a space at one end"},
		{onePolicy(`plans: {"": 1}`), 5, "1 to 128 bytes"},
		{onePolicy("plans: [pro]"), 5, "keys and values"},
		{onePolicy("fair: {plans: {pro: 0}}"), 5, `the weight of the plan "pro" must be from 1`},
		{onePolicy("fair: {}", "plans: {pro: 1}"), 6, "put plans under fair"},
		{onePolicy("fair:"), 5, "fair: {}"},
		{onePolicy("fair: {weights: {a: 0}}"), 5, `the weight for "a" must be from 1`},
		{onePolicy("fair: {caps: {a: -1}}"), 5, `the cap for "a" must be from 0`},
		{onePolicy(`fair: {separator: "/", caps: {a/: 1}}`), 5, `in caps, "a/" names no node`},
		{"policies:\n- {name: a, limit: 1, window: 1m, fair: {caps: {x: 1}}}\n- {name: 'caps:a', limit: 1, window: 1m}", 3, "kept for the caps"},
		{"policies:\n- {name: 'caps:a', limit: 1, window: 1m}\n- {name: a, limit: 1, window: 1m, fair: {caps: {x: 1}}}", 3, "need the name"},
		{onePolicy("fair: {}", "overrides: {a: 1}"), 6, "does not work with fair"},
		{onePolicy("fair: {}", "mode: strict"), 6, "does not work with fair"},
		{onePolicy("fair: {}", "batch: eoq"), 6, "does not work with fair"},
		{onePolicy("fair: {}", "max_keys: 5"), 6, "max_tenants"},
		{"envoy: [{domain: d}, {domain: d}]", 1, `"d" is repeated`},
		{"envoy: [{domain: d, defaults: {limit: 5}}]", 1, `unknown key "limit"`},
		{route("{descriptor: [t], policies: [b]}"), 9, `policy "b", which this file does not have`},
		{route("{descriptor: [t], policies: [a, a]}"), 9, "twice"},
		{route("{descriptor: [], policies: [a]}"), 9, "1 to 32 names"},
		{route("{descriptor: [t], policies: [a]}\n      - {descriptor: [t], policies: [a]}"), 10, "already has a route"},
	} {
		_, err := Parse("p.yaml", []byte(c.text))
		got, ok := errors.AsType[*Error](err)
		if !ok || got.File != "p.yaml" || got.Line != c.line || !strings.Contains(got.Cause, c.cause) {
			t.Errorf("%.200q\ngave %v\nwant p.yaml:%d: ...%s...", c.text, err, c.line, c.cause)
		}
	}
}

func TestSizeLimit(t *testing.T) {
	doubling := func(first, next string) string {
		text := "x-0: &a0 " + first + "\n"
		for i := range 200 {
			text += fmt.Sprintf("x-%d: &a%[1]d "+next+"\n", i+1, i)
		}
		return text + onePolicy()
	}
	for name, text := range map[string]string{
		"as written":       onePolicy() + strings.Repeat("\n", 16<<20+1-len(onePolicy())),
		"lists of lists":   doubling("[]", "[*a%[2]d, *a%[2]d]"),
		"merges of merges": doubling("{}", "{<<: [*a%[2]d, *a%[2]d]}"),
		"one long value":   "x-0: &a " + strings.Repeat("v", 1<<16) + "\nx-1: [" + strings.Repeat("*a,", 256) + "]\n" + onePolicy(),
	} {
		if _, err := Parse("p.yaml", []byte(text)); err == nil || !strings.Contains(err.Error(), "16 MiB") {
			t.Errorf("%s: error = %v, want one that names 16 MiB", name, err)
		}
	}
	mustParse(t, "x-0: &a "+strings.Repeat("v", 1<<16)+"\nx-1: ["+strings.Repeat("*a,", 250)+"]\n"+onePolicy())
}

func TestDigestFollowsMeaning(t *testing.T) {
	if a, b := mustParse(t, withLimit("1")), mustParse(t, withLimit("2")); a.Digest == b.Digest {
		t.Errorf("two limits have the digest %s", a.Digest)
	}
}

func TestAFileWithNoPlansZonesOrHistoryKeepsItsDigest(t *testing.T) {
	if got, want := mustParse(t, sample(t)).Digest, "356c5f394ae958a00c2a5db9e7768c56"; got != want {
		t.Errorf("the digest is %s, want %s", got, want)
	}
}

func TestASetKeepsItsZonesOnTheWayToAnAgent(t *testing.T) {
	set := mustParse(t, `policies:
  - {name: india, limit: 1, window: month, time_zone: Asia/Kolkata, plans: {pro: 5}, history: 0}
  - {name: utc, limit: 1, window: month}
envoy: [{domain: d, routes: [{descriptor: [k], policies: [india, utc]}]}]`)
	encoded, err := json.Marshal(set)
	must(t, err)
	decoded, err := policy.Decode(encoded)
	must(t, err)
	if diff := cmp.Diff(set, decoded, comparePeriods); diff != "" {
		t.Error(diff)
	}
	at := time.Date(2030, 3, 15, 0, 0, 0, 0, time.UTC).UnixMilli()
	for name, want := range map[string]string{
		"india": "2030-02-28T18:30:00Z", "envoy:@over/month in Asia/Kolkata": "2030-02-28T18:30:00Z",
		"utc": "2030-03-01T00:00:00Z", "envoy:@over/month": "2030-03-01T00:00:00Z",
	} {
		p, found := decoded.Find(name)
		if !found {
			t.Fatalf("no policy is named %s", name)
		}
		if got := time.UnixMilli(p.Window.At(at).StartMs).UTC().Format(time.RFC3339); got != want || p.Auxiliary() != p.Imported() {
			t.Errorf("%s starts at %s, want %s; auxiliary is %v", name, got, want, p.Auxiliary())
		}
	}
}

// FuzzParse checks that any input gives either a printable, placed error or a
// set that is within bounds and survives the trip to an agent.
func FuzzParse(f *testing.F) {
	f.Add(sample(f))
	f.Add("x-a: &a {limit: 1e3, window: 10 seconds}\npolicies: [{<<: *a, name: n, fair: {}}]")
	f.Add("policies: [{name: n, limit: 1, window: quarter, time_zone: Asia/Beirut, plans: {pro: 2}, history: 9}]")
	f.Add("envoy: [{domain: d, defaults: {ride_through: 1d, on_outage: fail-open}}]")
	f.Fuzz(func(t *testing.T, text string) {
		set, err := Parse("p.yaml", []byte(text))
		if err != nil {
			if _, ok := errors.AsType[*Error](err); !ok || strings.ContainsAny(err.Error(), "\n\r\x1b") {
				t.Fatalf("the error %q is a %T", err, err)
			}
			return
		}
		for _, p := range set.Policies {
			if p.Name == "" || p.Limit < 0 || p.Limit > policy.MaxLimit || p.Window.Validate() != nil || p.MaxKeys < 1 {
				t.Fatalf("accepted %+v", p)
			}
		}
		encoded, err := json.Marshal(set)
		if err != nil {
			t.Fatal(err)
		}
		decoded, err := policy.Decode(encoded)
		if err != nil {
			t.Fatal(err)
		}
		if diff := cmp.Diff(set, decoded, comparePeriods); diff != "" {
			t.Fatal(diff)
		}
	})
}

func BenchmarkParseManyOverrides(b *testing.B) {
	var text strings.Builder
	text.WriteString(onePolicy("overrides:"))
	for i := range 100_000 {
		fmt.Fprintf(&text, "      customer-%d: %d\n", i, i+1)
	}
	data := []byte(text.String())
	b.SetBytes(int64(len(data)))
	for b.Loop() {
		if _, err := Parse("p.yaml", data); err != nil {
			b.Fatal(err)
		}
	}
}
