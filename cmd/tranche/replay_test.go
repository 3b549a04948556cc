package main

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/sheet"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const replayPolicies = `policies:
  - {name: api, limit: 2, window: 1m, overrides: {"big:*": 10}, plans: {pro: 3}}
  - {name: weekly, limit: 1, window: week}
  - {name: monthly, limit: 1, window: month, time_zone: Asia/Kolkata}
  - {name: llm, limit: 8, window: 1m, fair: {weights: {heavy: 3}}}
`

func TestReplayDeniesAsOneCentralLimiterWould(t *testing.T) {
	t.Setenv("TRANCHE_POLICIES", accesstest.File(t, replayPolicies))
	rows := []string{
		"0,ann,1", "10,ann,1", "20,ann,1", "59999,ann,1", "60000,ann,2", "60001,ann,0", "61000,ann,1",
		"5,big:1,9", "6,big:1,2", "7,big:1,1", "8,quiet,1",
	}
	trace := accesstest.File(t, "at_ms,key,cost\n"+strings.Join(rows, "\n"))
	want := runCommand(t, 0, `calls denied +4 of 11 \(36.36%\)\ncost denied +5 of 20 .*keys denied +2 of 3 .*\n`+
		`ann +3 +7 +2 \(policy\) +2 +\+20ms +\+1m1s\nbig:1 +1 +3 +10 \(override\) +1 +\+6ms +\+6ms\n$`, "replay", trace, "--policy", "api")
	slices.Reverse(rows)
	saved := accesstest.File(t, "\ufeffCalls\r\nAt Ms;Key;Cost\r\n"+strings.ReplaceAll(strings.Join(rows, "\r\n"), ",", ";"))
	if got := runCommand(t, 0, "", "replay", saved, "--policy", "api"); got != "skipped above the header: \"Calls\"\n"+want {
		t.Errorf("reversed and saved by a spreadsheet, the trace gives\n%s", got)
	}
	runCommand(t, 0, `\nann [^\n]*\nand 1 more`, "replay", trace, "--policy", "api", "--top", "1")
	runCommand(t, 0, `ann +1 +7 +3 \(plan\) +1 +2030-01-01T00:00:59Z`, "replay", trace, "--policy", "api", "--start", "2030-01-01",
		"--keys", accesstest.File(t, "key,plan\nann,pro\nquiet,old (retired)\n"))
	runCommand(t, 0, `\nann +5 +7 `, "replay", trace, "--policy", "weekly")

	var report replayReport
	fleettest.Must(t, json.Unmarshal([]byte(runCommand(t, 0, "", "replay", trace, "--policy", "api", "--json")), &report))
	if report.Denied != 4 || len(report.Top) != 2 || report.Top[0].LastDeniedMs != 61000 {
		t.Errorf("the JSON holds %+v", report)
	}
	runCommand(t, 0, `"denied": 0.*"top": \[\]`, "replay", accesstest.File(t, "at_ms,key\n0,a\n"), "--policy", "api", "--json")

	var awkward strings.Builder
	out := sheet.NewWriter(&awkward)
	out.Row("at_ms", "key", "cost")
	out.Row("0", hostile, "3")
	fleettest.Must(t, out.Flush())
	runCommand(t, 0, `\nx\\x1b`, "replay", accesstest.File(t, awkward.String()), "--policy", "api")
}

func TestReplayFollowsZonesAndCycles(t *testing.T) {
	t.Setenv("TRANCHE_POLICIES", accesstest.File(t, replayPolicies))
	// Midnight in Kolkata falls between each key's two calls.
	midnightMs, text := time.Date(2030, 1, 31, 18, 30, 0, 0, time.UTC).UnixMilli(), "at_ms,key,region\n"
	for _, key := range []string{"india", "utc", "late"} {
		text += fmt.Sprintf("%d,%s,eu-west\n%d,%[2]s,us-east\n", midnightMs-1, key, midnightMs)
	}
	trace, keys := accesstest.File(t, text), accesstest.File(t, "key,plan,cycle_day,time_zone\nutc,,,UTC\nlate,,15,\n")
	runCommand(t, 0, `calls denied +0 of 6.*no column cost`, "replay", trace, "--policy", "monthly")
	runCommand(t, 0, `calls denied +2 of 6.*\nlate .*\nutc [^\n]*2030-01-31T18:30:00Z\n$`, "replay", trace, "--policy", "monthly", "--keys", keys)
	runCommand(t, 2, `dated already`, "replay", trace, "--policy", "monthly", "--start", "2030-01-01")
}

func TestReplaySharesAFairBudgetByWeight(t *testing.T) {
	trace := "at_ms,key\n" + strings.Repeat("0,light\n", 10) + strings.Repeat("9,heavy\n", 10) + strings.Repeat("60000,light\n", 9)
	runCommand(t, 0, `calls denied +13 of 29.*WEIGHT.*\nlight +9 +19 +1 \(policy\) +2 .*\nheavy +4 +10 +3 \(override\)`,
		"replay", accesstest.File(t, trace), "--policy", "llm", "--policies", accesstest.File(t, replayPolicies))
}

func TestReplayFollowsOrganisationsAndCaps(t *testing.T) {
	policies := `policies: [{name: llm, limit: 12, window: 1m, fair: {separator: /, weights: {big: 2}, caps: {big/batch: 1}}}]`
	trace := "at_ms,key\n" + strings.Repeat("0,big/search\n0,big/batch\n0,wide/a\n0,wide/b\n", 10)
	runCommand(t, 0, `\nbig/batch +9 .*\nwide/a +8 .*\nwide/b +8 .*\nbig/search +3 `,
		"replay", accesstest.File(t, trace), "--policy", "llm", "--policies", accesstest.File(t, policies))
}

func TestReplayFollowsBucketsAndSlidingWindows(t *testing.T) {
	t.Setenv("TRANCHE_POLICIES", accesstest.File(t, `policies:
  - {name: bucket, algorithm: bucket, limit: 60, window: 1m, burst: 2, overrides: {big: 120}, plans: {pro: 90}}
  - {name: sliding, algorithm: sliding, limit: 2, window: 1m, overrides: {big: 4}, plans: {pro: 3}}
  - {name: streams, algorithm: concurrency, limit: 2}
`))
	// Each key calls five times just before a minute ends, and then at these moments.
	text := "at_ms,key\n"
	for _, key := range []string{"ann", "big", "cat"} {
		text += strings.Repeat("59000,"+key+"\n", 5)
		for _, atMs := range []int{59_500, 59_999, 60_000, 118_999, 119_000} {
			text += fmt.Sprintf("%d,%s\n", atMs, key)
		}
	}
	trace, keys := accesstest.File(t, text), accesstest.File(t, "key,plan\ncat,pro\n")
	runCommand(t, 0, `\nann +5 +10 +60, burst 2 \(policy\) +1 +\+59s +\+59.999s\ncat +4 +10 +90, burst 3 \(plan\) .*\nbig +2 +10 +120, burst 4 \(override\)`,
		"replay", trace, "--policy", "bucket", "--keys", keys)
	runCommand(t, 0, `\nann +7 +10 +2 \(policy\) +2 +\+59s +\+1m58.999s\ncat +6 +10 +3 \(plan\) .*\nbig +5 +10 +4 \(override\)`,
		"replay", trace, "--policy", "sliding", "--keys", keys)
	runCommand(t, 0, `"algorithm": "bucket",\s+"limit": 60,\s+"burst": 2`, "replay", trace, "--policy", "bucket", "--json")
	runCommand(t, 2, `"streams" has the algorithm concurrency.*how long each call lasted`, "replay", trace, "--policy", "streams")
}

func TestReplayNamesWhatIsWrong(t *testing.T) {
	trace := accesstest.File(t, "at_ms,key\n0,a\n")
	t.Chdir(t.TempDir())
	runCommand(t, 2, `no policies.yaml in this folder.*--policies`, "replay", trace, "--policy", "api")
	fleettest.Must(t, os.WriteFile("policies.yaml", []byte(replayPolicies), 0o600))
	runCommand(t, 0, `calls denied +0 of 1`, "replay", trace, "--policy", "api")
	runCommand(t, 2, `give --policy; policies.yaml has api, weekly`, "replay", trace)
	runCommand(t, 2, `no policy is named "nope"`, "replay", trace, "--policy", "nope")
	runCommand(t, 2, `line 3: at_ms is "soon"`, "replay", accesstest.File(t, "at_ms,key\n0,a\nsoon,a\n"), "--policy", "api")
	runCommand(t, 2, `may be Unix seconds`, "replay", accesstest.File(t, "at_ms,key\n1800000000,a\n"), "--policy", "api")
	runCommand(t, 2, `line 2: no policy has the plan "gold"`, "replay", trace, "--policy", "api", "--keys", accesstest.File(t, "key,plan\na,gold\n"))
	runCommand(t, 2, `line 2: no time zone is named "Mars"`, "replay", trace, "--policy", "api", "--keys", accesstest.File(t, "key,time_zone\na,Mars\n"))
}
