package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// No credit of these comes back while a test runs.
const algorithmPolicies = `policies:
  - {name: api, algorithm: bucket, limit: 60, window: week, burst: 5, plans: {pro: 120}, allowance: off}
  - {name: login, algorithm: sliding, limit: 8, window: 1d}
  - {name: streams, algorithm: concurrency, limit: 20, ttl: 1h}
`

func startAlgorithms(t *testing.T, config coordinatord.Config) *coordinatordtest.Server {
	s := coordinatordtest.Start(t, algorithmPolicies, config)
	t.Setenv("TRANCHE_COORDINATOR", s.URL())
	return s
}

// take has a region charge calls to the key k, and lease a part of it.
func take(t *testing.T, s *coordinatordtest.Server, policy string, calls, part int64) {
	t.Helper()
	p, _ := s.Policies().Find(policy)
	rule := p.StockRule()
	request := coordinator.StockRequest{Stock: rule.ID(policy), Key: "k", Holder: 1, Step: 1, Want: part}
	if calls > 0 {
		request.Calls = []coordinator.Calls{{Cost: 1, Count: calls}}
	}
	_, err := s.Lease(t.Context(), coordinator.Batch{Region: "<east>", Stocks: []coordinator.StockRequest{request}})
	fleettest.Must(t, err)
}

func expectPage(t *testing.T, url, pattern string) {
	t.Helper()
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	fleettest.Must(t, err)
	response, err := http.DefaultClient.Do(request)
	fleettest.Must(t, err)
	defer response.Body.Close()
	page, err := io.ReadAll(response.Body)
	fleettest.Must(t, err)
	if !regexp.MustCompile("(?s)" + pattern).Match(page) {
		t.Errorf("%s lacks %s:\n%s", url, pattern, page)
	}
}

func TestValidateDescribesEachAlgorithm(t *testing.T) {
	file := accesstest.File(t, algorithmPolicies)
	runCommand(t, 0, `api +60 a week, 5 at once.*login +8 in any 1d.*streams +20 at once, each for 1h unless renewed`, "validate", file)
	if shown := runCommand(t, 0, `"burst": 5.*"ttl": "1h0m0s"`, "validate", "--json", file); strings.Count(shown, `"window"`) != 2 {
		t.Errorf("a concurrency policy is shown with a window:\n%s", shown)
	}
}

func TestReportsShowAStockAndNoWindow(t *testing.T) {
	s := startAlgorithms(t, coordinatord.Config{})
	take(t, s, "api", 5, 0)
	take(t, s, "streams", 0, 20)
	shown := runCommand(t, 0, `api \(bucket, leased\).*limit +60 a week, 5 at once; the policy's own\nowed +5, .*held +0 .*free +0 of 5\nthrottled +yes, all of it is spent`, "explain", "api", "k") +
		runCommand(t, 0, `8 in any 1d.*free +8 of 8\nset aside +\d+ of what is free.*throttled +no\n`, "explain", "login", "k") +
		runCommand(t, 0, `each for 1h.*\nheld +20 .*20 by <east>\nfree +0 of 20\nthrottled +perhaps`, "explain", "streams", "k")
	if strings.Contains(shown, "window") {
		t.Errorf("explain speaks of a window:\n%s", shown)
	}
	runCommand(t, 0, `"window": "",\s+"windowStartMs": "0",\s+"windowEndMs": "0".*"algorithm": "concurrency".*"held": "20"`, "explain", "streams", "k", "--json")
	take(t, s, "login", 8, 0)
	runCommand(t, 0, `owed +8,.*set aside +0; the key is recalled\nthrottled +yes`, "explain", "login", "k")
	runCommand(t, 2, `"api" has the algorithm bucket, and usage is kept only for fixed windows`, "usage", "api")

	expectPage(t, s.URL()+"/key?key=k", `60 a week, 5 at once.*no fixed window.*<b>5</b> of 5 out now, and 0 free.*not yet back<td class="n">5<.*Held by <bdi>&lt;east&gt;`)
	expectPage(t, s.URL()+"/?policy=api&key=k", `<b>5</b> of 5 out; 60 a week, 5 at once.*owed or unnamed <b>5<.*concurrency: 20 at once`)
	expectPage(t, s.URL()+"/metrics", `algorithm="bucket",policy="api"} 1.*policy_burst{policy="api"} 5\n.*ttl_seconds{policy="streams"} 3600.*window_seconds{policy="login"} 86400\n#`)
}

func TestKeysSettingsApplyToAStockButCreditDoesNot(t *testing.T) {
	startAlgorithms(t, coordinatord.Config{})
	runCommand(t, 2, `"api" has the algorithm bucket, and a grant belongs to a fixed window`, "key", "grant", "api", "k", "5")
	runCommand(t, 2, `"login" has the algorithm sliding, and a reset belongs to a fixed window`, "key", "reset", "login", "k")
	if trail := runCommand(t, 0, "", "audit", "--key", "k"); strings.Contains(trail, "grant") || strings.Contains(trail, "reset") {
		t.Errorf("a refusal changed the key:\n%s", trail)
	}
	// A zone would move a fixed week or day, and so restart its budget.
	runCommand(t, 0, `^key .*api +120 +the plan pro +none: bucket, 120 a week, 10 at once`, "key", "set", "k", "--plan", "pro", "--time-zone", "Asia/Tokyo")
	runCommand(t, 0, `free +10 of 10`, "explain", "api", "k")
	runCommand(t, 0, `streams +3 +its own limit +none: concurrency, 3 at once`, "key", "limit", "streams", "k", "3")
	runCommand(t, 0, `free +3 of 3`, "explain", "streams", "k")
	runCommand(t, 0, `blocked +yes`, "key", "block", "k")
	runCommand(t, 0, `free +0 of 0\nthrottled +yes, the key is blocked`, "explain", "login", "k")
}

func TestAFenceEndsWhenTheStockGrantsAgain(t *testing.T) {
	s := startAlgorithms(t, coordinatord.Config{})
	for policy, length := range map[string]time.Duration{"login": 24 * time.Hour, "streams": 105 * time.Minute} {
		var answer struct {
			Fences []struct {
				Policy  string
				UntilMs int64 `json:",string"`
			}
		}
		began := time.Now()
		fleettest.Must(t, json.Unmarshal([]byte(runCommand(t, 0, "", "fence", policy, "--json")), &answer))
		p, _ := s.Policies().Find(policy)
		rule := p.StockRule()
		result, err := s.Lease(t.Context(), coordinator.Batch{Stocks: []coordinator.StockRequest{{Stock: rule.ID(policy), Key: "k", Holder: 1, Step: 1}}})
		fleettest.Must(t, err)
		opensMs := result.Stocks[0].NowMs + result.Stocks[0].PauseMs
		if len(answer.Fences) != 1 || answer.Fences[0].UntilMs != opensMs || fenceEndMs(p, began.UnixMilli()) > opensMs || fenceEndMs(p, 1) < length.Milliseconds() {
			t.Errorf("%s opens at %d, but the fences are %+v", policy, opensMs, answer.Fences)
		}
		runCommand(t, 0, `throttled +yes, fenced until`, "explain", policy, "k")
		runCommand(t, 0, `none`, "fence", "--lift", policy)
	}
	runCommand(t, 0, `api, fenced until \S+ \(operator\); its buckets then fill from empty`, "fence", "api")
}

func TestAStoreAtLevelOneSaysWhatItCannotServe(t *testing.T) {
	dir := t.TempDir()
	fleettest.Must(t, os.WriteFile(filepath.Join(dir, "witness.json"), []byte(`{"version":1,"epochs":[69134737708181869]}`), 0o600))
	startAlgorithms(t, coordinatord.Config{DataDir: dir})
	runCommand(t, 0, "grant nothing, .* level 1: api, login, streams; run `tranche upgrade`", "status")
	runCommand(t, 0, "throttled +yes, the store serves this algorithm only after `tranche upgrade`", "explain", "api", "k")
	runCommand(t, 0, `raised`, "upgrade")
	if status := runCommand(t, 0, "", "status"); strings.Contains(status, "grant nothing") {
		t.Errorf("the warning outlives the upgrade:\n%s", status)
	}
}

func TestAgentsFollowKeysAndReportDenialsUnderAStock(t *testing.T) {
	startDev(t, accesstest.File(t, algorithmPolicies))
	eventually := func(pattern string, args ...string) {
		t.Helper()
		fleettest.Eventually(t, coordinatordtest.Patience, func(ctx context.Context) error {
			var output strings.Builder
			root := command()
			root.SetArgs(args)
			root.SetOut(&output)
			root.SetErr(&output)
			if cli.Run(ctx, root); !regexp.MustCompile("(?s)" + pattern).MatchString(output.String()) {
				return fmt.Errorf("tranche %q lacks %s:\n%s", args, pattern, &output)
			}
			return nil
		})
	}
	eventually(`^allowed: 0 of 5 left`, "check", "api", "k", "--cost", "5")
	eventually(`^denied \(over limit\).*retry in 2h4`, "check", "api", "k")
	runCommand(t, 0, `the plan pro`, "key", "set", "big", "--plan", "pro")
	eventually(`of 10 left`, "check", "api", "big", "--cost", "0")
	runCommand(t, 0, `blocked`, "key", "block", "bad")
	eventually(`^denied \(blocked\)`, "check", "login", "bad")
	runCommand(t, 2, `streams.*Acquire`, "check", "streams", "k")
	eventually(`owed +5,.*throttled +yes.*us-east +over limit`, "explain", "api", "k")
	eventually(`api +k`, "top")
}
