package sample

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/policy/policyfile"
)

func describe(t *testing.T, policies string) (lines []string) {
	t.Helper()
	set, err := policyfile.Parse("policies.yaml", []byte("policies:\n"+policies))
	if err != nil {
		t.Fatal(err)
	}
	for _, l := range loads(set, []Region{{Name: "busy", Share: 0.75}, {Name: "quiet", Share: 0.25}}) {
		line := fmt.Sprintf("%s: cost %d at %.4g and %.4g", l.Key, l.Cost, l.Targets[0].Rate, l.Targets[1].Rate)
		if l.Work != nil {
			line += ", held"
		}
		lines = append(lines, line)
	}
	return lines
}

func TestTrafficIsTwiceTheLimitAtABoundedRate(t *testing.T) {
	for settings, want := range map[string][]string{
		`limit: 600, window: 1m`:                                {"sample: cost 1 at 15 and 5"},
		`limit: 600, window: 1m, overrides: {"s*": 60}`:         {"sample: cost 1 at 1.5 and 0.5"},
		`limit: 600, window: 1m, overrides: {"*": 0}`:           {"sample: cost 1 at 0.75 and 0.25"},
		`limit: 600, window: 1m, keys: address`:                 {"198.51.100.1: cost 1 at 15 and 5"},
		`limit: 1000, window: month`:                            {"sample: cost 1 at 0.75 and 0.25"},
		`limit: 1e15, window: 1s`:                               {"sample: cost 40000000000000 at 37.5 and 12.5"},
		`limit: 1e6, window: 1s, algorithm: bucket, burst: 100`: {"sample: cost 100 at 37.5 and 12.5"},
		`limit: 2, algorithm: concurrency`:                      {"sample: cost 1 at 3 and 1, held"},
		`limit: 1200, window: 1m, fair: {weights: {"pro:*": 2, acme: 9, "*": 1}}`: {
			"sample: cost 1 at 15 and 5", "pro:sample: cost 1 at 15 and 5",
		},
	} {
		if got := describe(t, "  - {name: p, "+settings+"}"); !slices.Equal(got, want) {
			t.Errorf("%s: got %q, want %q", settings, got, want)
		}
	}
}

func TestALargeFileGetsABoundedNumberOfLoads(t *testing.T) {
	var file strings.Builder
	for i := range 20 {
		fmt.Fprintf(&file, `  - {name: p%d, limit: 9, window: 1m, fair: {weights: {"a*": 1, "b*": 2, "c*": 3, "d*": 4, "e*": 5}}}`+"\n", i)
	}
	if got := len(describe(t, file.String())); got != maxPolicies*maxTenants {
		t.Errorf("there are %d loads", got)
	}
}
