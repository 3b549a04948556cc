package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func TestDrillFailsABrokenLimiterOfEachAlgorithm(t *testing.T) {
	threeAtOnce(t, []string{"bucket", "sliding", "concurrency"}, func(t *testing.T, algorithm string) {
		got := drillReport(t, toolOnly(t), 1, "split-brain", "--algorithm", algorithm).Scenarios[0]
		if got.Overshoot == 0 || got.Algorithm != algorithm {
			t.Errorf("%+v", got)
		}
	})
}

func TestDrillWatchJudgesEachAlgorithm(t *testing.T) {
	d := deploy(t, fleettest.New(t), fleet.Plan{Backend: "memory", Policies: stockPolicies()})
	urls := d.Agents[0].URL + "," + d.Agents[1].URL + "," + d.Agents[2].URL
	for _, budget := range stockBudgets {
		name := budget.Algorithm.String()
		args := []string{"watch", "--agent", urls, "--policy", name, "--for", "1s"}
		if output := tranche(t, d, 2, append([]string{"drill"}, args...)...); !strings.Contains(output, "give its --algorithm") {
			t.Errorf("%s, taken for a fixed window, gave %q", name, output)
		}
		args = append(args, "--algorithm", name, "--window", budget.Window.String())
		if budget.Algorithm == coordinator.TokenBucket {
			args = append(args, "--limit", fmt.Sprint(budget.Limit))
		}
		if got := drillReport(t, d, 0, args...).Scenarios[0]; got.Limit != budget.Limit || got.Burst != budget.Burst || got.Offered <= got.Admitted {
			t.Errorf("%+v", got)
		}
	}
	for want, args := range map[string][]string{
		"fixed, bucket, sliding or concurrency": {"drill", "--algorithm", "leaky"},
		"needs the algorithm fixed":             {"drill", "seat-loss", "--algorithm", "bucket"},
	} {
		if output := tranche(t, d, 2, args...); !strings.Contains(output, want) {
			t.Errorf("%v: %s", args, output)
		}
	}
}
