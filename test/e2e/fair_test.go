package e2e

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fairload"
	"github.com/tranche/tranche/internal/testkit/fairsim"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// A stall of the machine can spoil any one window, so this judges the median of
// three, at a fifth of the load. `go run ./eval fair-agents` scores every window.
func TestFairWorkloadsOnRealAgents(t *testing.T) {
	f := fleettest.New(t)
	run := fairload.Run{Workloads: fairsim.Named(), Windows: 5, Shrink: 5, Seed: 1}
	// In memory, since a disk that another program keeps busy stalls for whole windows.
	backend, err := f.StartBackend(t.Context(), "memory")
	f.Must(err)
	plan := run.Plan()
	plan.Backend = backend
	results, err := run.Offer(t.Context(), deploy(t, f, plan))
	f.Must(err)
	for i, windows := range results {
		score := fairsim.Summarize(windows[2:])
		t.Logf("%s: %+v", run.Workloads[i].Name, score)
		if score.MedianUsed < 0.98 || score.MedianError > 0.02 {
			t.Errorf("%s: want 98%% used and 2%% error at most, got %+v", run.Workloads[i].Name, windows)
		}
	}
}

func TestFairPolicyOnEveryBackEnd(t *testing.T) {
	for _, kind := range []string{"memory", "raft", "redis", "postgres", "etcd", "escrow"} {
		t.Run(kind, func(t *testing.T) {
			f := fleettest.New(t)
			store, args := kind, []string(nil)
			if kind == "escrow" {
				store, args = "memory", []string{"--escrow", f.Redis().URL(), "--coordinator-timeout", "5s"}
			}
			backend, err := f.StartBackend(t.Context(), store)
			f.Must(err)
			stayInThisHour(t)
			d := deploy(t, f, fleet.Plan{
				Backend: backend, Regions: []string{"us-east", "eu-west"}, AgentArgs: args,
				Policies: fleet.PolicyFile("llm", 4000, time.Hour, `fair: {weights: {"gold:*": 3}}`),
			})
			east, west := d.Agents[0], d.Agents[1]
			admitted := map[string]int64{}
			offer := func(agent *fleet.Agent, tenant string) fleet.Decision {
				decision := decide(t, agent, "llm", tenant, 10)
				if decision.Allowed {
					admitted[tenant] += 10
				}
				return decision
			}
			// The gold tenant calls in both regions, and still counts once.
			fleettest.Eventually(t, patience, func(context.Context) error {
				var last fleet.Decision
				for range 50 {
					offer(east, "gold:acme")
					offer(west, "gold:acme")
					last = offer(west, "free")
				}
				if admitted["gold:acme"]+admitted["free"] < 4000 || last.Reason != fleet.OverShare {
					return fmt.Errorf("admitted %v, and the last answer was %+v", admitted, last)
				}
				return nil
			})
			if gold, free := admitted["gold:acme"], admitted["free"]; gold+free != 4000 || gold < 2920 || gold > 3080 {
				t.Errorf("admitted %v, want 3000 and 1000", admitted)
			}
			if kind == "escrow" && escrowMetric(t, d.Agents, "tranche_agent_escrow_trips") == 0 {
				t.Error("no lease went through the escrow")
			}
			fleettest.Eventually(t, patience, func(context.Context) error {
				output := tranche(t, d, 0, "explain", "llm", "gold:acme")
				for _, want := range []string{`3, from "gold:*"`, fmt.Sprintf("used %d of a cap of", admitted["gold:acme"]), "us-east: used", "eu-west: used"} {
					if !strings.Contains(output, want) {
						return fmt.Errorf("explain lacks %q:\n%s", want, output)
					}
				}
				t.Log(output)
				return nil
			})
			if output := tranche(t, d, 0, "explain", "llm", "stranger"); !strings.Contains(output, "1, the default") {
				t.Errorf("explain shows no default weight:\n%s", output)
			}
		})
	}
}

func TestAThousandPoliciesCostLittleIdleOrBusy(t *testing.T) {
	const count, span = 1000, 2 * time.Second
	file, checks := "policies:\n", []fleet.Check{}
	for i := range count {
		file += fmt.Sprintf("  - {name: fair-%d, limit: 1000, window: 1m, fair: {}}\n  - {name: plain-%[1]d, limit: 1000, window: 1m}\n", i)
		checks = append(checks, fleet.Check{Policy: fmt.Sprint("fair-", i), Key: "tenant", Cost: 1})
	}
	f := fleettest.New(t)
	d := deploy(t, f, fleet.Plan{Backend: "memory", Regions: []string{"us-east"}, Links: true, Policies: file})
	agent := d.Agents[0]
	// measure returns the coordinator's metrics after a span in which step ran twice a second.
	measure := func(name string, step func()) fleet.Metrics {
		const calls = "tranche_rpc_duration_seconds_count"
		before, err := fleet.Scrape(t.Context(), d.Coordinators[0].URL)
		f.Must(err)
		began, connections := time.Now(), agent.Links[0].Connections()
		for time.Since(began) < span {
			step()
			f.Must(fleet.Sleep(t.Context(), time.Second/2))
		}
		after, err := fleet.Scrape(t.Context(), d.Coordinators[0].URL)
		f.Must(err)
		took := time.Since(began).Seconds()
		t.Logf("%s: %.1f RPCs and %.1f new connections a second",
			name, (after.Sum(calls)-before.Sum(calls))/took, float64(agent.Links[0].Connections()-connections)/took)
		return after
	}
	boardCalls := func(metrics fleet.Metrics, method string) float64 {
		return metrics.Sum("tranche_rpc_duration_seconds_count", `procedure="/tranche.v1.CoordinatorService/`+method+`"`)
	}
	idle := measure("idle", func() {})
	if asked := boardCalls(idle, "Exchange") + boardCalls(idle, "ExchangeAll") +
		idle.Sum("tranche_coordinator_lease_requests_total") + idle.Sum("tranche_coordinator_seat_requests_total"); asked > 0 {
		t.Errorf("policies that nobody called asked the coordinator %v things", asked)
	}
	callAll := func() {
		_, err := agent.CheckBatch(t.Context(), checks...)
		f.Must(err)
	}
	measure("waking", callAll)
	measure("busy", callAll)
	fleettest.Eventually(t, patience, func(ctx context.Context) error {
		callAll()
		if metrics, err := fleet.Scrape(ctx, d.Coordinators[0].URL); err != nil || boardCalls(metrics, "ExchangeAll") == 0 {
			return errors.Join(errors.New("no exchanges have shared a call"), err)
		}
		return nil
	})
}
