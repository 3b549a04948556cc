package e2e

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const observedPolicies = `policies:
  - {name: api, limit: 10, window: 3650d}
  - {name: 'odd"\<b>', limit: 10, window: 3650d}
`

func scrape(t *testing.T, url string) fleet.Metrics {
	t.Helper()
	metrics, err := fleet.Scrape(t.Context(), url)
	fleettest.Must(t, err)
	return metrics
}

// awaitMetric waits for the series with that name and those labels to add up to want.
func awaitMetric(t *testing.T, url string, want float64, name string, labels ...string) {
	t.Helper()
	fleettest.Eventually(t, patience, func(ctx context.Context) error {
		metrics, err := fleet.Scrape(ctx, url)
		present := len(metrics.Select(name)) > 0
		if got := metrics.Sum(name, labels...); err == nil && (got != want || !present) {
			err = fmt.Errorf("%s%v is %v, want %v", name, labels, got, want)
		}
		return err
	})
}

// spendLimit makes 10 admissions and 3 denials under observedPolicies.
func spendLimit(t *testing.T, agent *fleet.Agent, key string) {
	t.Helper()
	for allowed, denied := 0, 0; allowed < 10 || denied < 3; {
		switch decide(t, agent, "api", key, 1).Reason {
		case fleet.OK:
			allowed++
		case fleet.OverLimit:
			denied++
		default:
			fleettest.Must(t, fleet.Sleep(t.Context(), 10*time.Millisecond))
		}
	}
}

func TestMetricsFollowDecisionsFencesAndOutages(t *testing.T) {
	f := fleettest.New(t)
	d := deploy(t, f, fleet.Plan{Policies: observedPolicies, Regions: []string{"east"}})
	agent, coordinator := d.Agents[0], d.Coordinators[0]
	spendLimit(t, agent, "k")
	awaitMetric(t, agent.URL, 10, "tranche_decisions_total", `policy="api"`, `reason="ok"`, `region="east"`)
	awaitMetric(t, agent.URL, 3, "tranche_decisions_total", `reason="over_limit"`)
	awaitMetric(t, agent.URL, 10, "tranche_admitted_cost_total")
	for url, names := range map[string][]string{
		agent.URL:       {"tranche_credit_granted_total", "tranche_agent_trip_duration_seconds_count", "tranche_rpc_duration_seconds_count", "tranche_agent_held_keys"},
		coordinator.URL: {"tranche_coordinator_lease_requests_total", "tranche_coordinator_store_duration_seconds_count", "tranche_raft_leader", "tranche_coordinator_ready"},
	} {
		for _, name := range names {
			if scrape(t, url).Sum(name) < 1 {
				t.Errorf("%s has not moved", name)
			}
		}
	}

	tranche(t, d, 0, "fence", "api")
	awaitMetric(t, coordinator.URL, 1, "tranche_coordinator_fenced")
	awaitAnswer(t, agent, "api", "other", fleet.Fenced)
	awaitMetric(t, agent.URL, 1, "tranche_fenced_windows_total", `policy="api"`)
	f.Must(d.SetPolicies("policies: ["))
	awaitMetric(t, coordinator.URL, 1, "tranche_coordinator_policies_refused")
	awaitMetric(t, agent.URL, 0, "tranche_agent_coordinator_down")
	awaitMetric(t, agent.URL, 1, "tranche_agent_coordinator_in_use", `region="east"`)
	coordinator.Kill()
	awaitMetric(t, agent.URL, 1, "tranche_agent_coordinator_down")
	if scrape(t, agent.URL).Sum("tranche_agent_outages_total") < 1 {
		t.Error("the outage was not counted")
	}
}

func TestDistinctKeysAddNoSeries(t *testing.T) {
	f := fleettest.New(t)
	d := deploy(t, f, fleet.Plan{Policies: observedPolicies, Regions: []string{"east"}, AgentArgs: []string{"--coordinator-timeout", "20s"}})
	agent := d.Agents[0]
	send := func(thousands, first int) {
		checks := make([]fleet.Check, 1000)
		for batch := first; batch < first+thousands; batch++ {
			for i := range checks {
				checks[i] = fleet.Check{Policy: "api", Key: "user:" + strconv.Itoa(batch*1000+i), Cost: 1}
			}
			_, err := agent.CheckBatch(t.Context(), checks...)
			f.Must(err)
		}
		for i := range 20 {
			if _, err := agent.Check(t.Context(), fleet.Check{Policy: "unknown-" + strconv.Itoa(first*20+i), Key: "k"}); err == nil {
				t.Fatal("an unknown policy was served")
			}
		}
	}
	// An RPC's series appear with its first call, and background calls come in their own time.
	series := func() (names []string) {
		for _, url := range []string{agent.URL, d.Coordinators[0].URL} {
			for _, sample := range scrape(t, url) {
				if name := sample.Metric.String(); !strings.Contains(name, `procedure="/tranche.v1.CoordinatorService/`) {
					names = append(names, name)
				}
			}
		}
		return names
	}
	send(1, 0)
	before := series()
	send(100, 1)
	if added := slices.DeleteFunc(series(), func(name string) bool { return slices.Contains(before, name) }); len(added) > 0 {
		t.Errorf("%d series were added, such as %s", len(added), added[0])
	}
	awaitMetric(t, agent.URL, 101_000, "tranche_decisions_total")
}

func repositoryFile(t *testing.T, path string) string {
	t.Helper()
	root, err := fleet.ModuleRoot()
	fleettest.Must(t, err)
	return filepath.Join(root, path)
}

func readRepositoryFile(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(repositoryFile(t, path))
	fleettest.Must(t, err)
	return string(text)
}

// runTool returns the standard output of an installed program.
func runTool(t *testing.T, stdin, program string, args ...string) string {
	t.Helper()
	path, err := fleet.Find(program)
	fleettest.Must(t, err)
	ctx, cancel := context.WithTimeout(t.Context(), 4*patience)
	defer cancel()
	var complaints strings.Builder
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Stdin, cmd.Stderr, cmd.WaitDelay = strings.NewReader(stdin), &complaints, time.Second
	output, err := cmd.Output()
	if err != nil && (cmd.ProcessState == nil || !cmd.ProcessState.Success()) {
		t.Fatalf("%s %v: %v\n%s%s", program, args, err, output, &complaints)
	}
	return string(output)
}

func TestEveryAlertPassesItsPromtoolTest(t *testing.T) {
	runTool(t, "", "promtool", "test", "rules", repositoryFile(t, "deploy/prometheus/alerts_test.yaml"))
	tests := readRepositoryFile(t, "deploy/prometheus/alerts_test.yaml")
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(readRepositoryFile(t, "deploy/prometheus/alerts.yaml"), -1) {
		if !strings.Contains(tests, `alertname="`+alert[1]+`"`) {
			t.Errorf("no test makes %s fire", alert[1])
		}
	}
}

func TestDashboardAlertsAndDocsNameRealMetrics(t *testing.T) {
	f := fleettest.New(t)
	const others = `  - {name: seated, limit: 1000, window: 3650d}
  - {name: bucket, algorithm: bucket, limit: 10, window: 1s}
  - {name: streams, algorithm: concurrency, limit: 10}
`
	d := deploy(t, f, fleet.Plan{Policies: observedPolicies + others, Regions: []string{"east"}})
	spendLimit(t, d.Agents[0], "k")
	decide(t, d.Agents[0], "seated", "k", 1)
	fleettest.Eventually(t, patience, func(context.Context) error {
		if scrape(t, d.Coordinators[0].URL).Sum("tranche_coordinator_seat_requests_total", `policy="seated"`) == 0 {
			return errors.New("no seat request was counted")
		}
		return nil
	})
	var exposed string
	for _, url := range []string{d.Agents[0].URL, d.Coordinators[0].URL} {
		text, err := fleet.Get(t.Context(), url+"/metrics")
		f.Must(err)
		runTool(t, text, "promtool", "check", "metrics")
		exposed += text
	}

	dashboard := readRepositoryFile(t, "deploy/grafana/tranche.json")
	var parsed struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	f.Must(json.Unmarshal([]byte(dashboard), &parsed))
	metricName := regexp.MustCompile(`\b(?:tranche|process|go)_[a-z_]+`)
	rules := "groups:\n- name: dashboard\n  rules:\n"
	for _, panel := range parsed.Panels {
		for _, target := range panel.Targets {
			if !metricName.MatchString(target.Expr) {
				t.Errorf("the query %q names no metric", target.Expr)
			}
			rules += "  - {record: query, expr: " + strconv.Quote(strings.ReplaceAll(target.Expr, "$__rate_interval", "1m")) + "}\n"
		}
	}
	queries := filepath.Join(t.TempDir(), "queries.yaml")
	f.Must(os.WriteFile(queries, []byte(rules), 0o600))
	runTool(t, "", "promtool", "check", "rules", "--lint=none", queries)

	docs := readRepositoryFile(t, "docs/observability.md")
	for _, name := range metricName.FindAllString(dashboard+readRepositoryFile(t, "deploy/prometheus/alerts.yaml")+docs, -1) {
		if !regexp.MustCompile(`(?m)^(# TYPE )?` + name + `[{ ]`).MatchString(exposed) {
			t.Errorf("no daemon exposes %s", name)
		}
	}
	for _, family := range regexp.MustCompile(`# TYPE (tranche_\w+)`).FindAllStringSubmatch(exposed, -1) {
		if !strings.Contains(docs, "`"+family[1]+"`") {
			t.Errorf("the docs leave out %s", family[1])
		}
	}
}
