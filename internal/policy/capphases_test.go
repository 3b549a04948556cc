package policy_test

import (
	"encoding/json"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/caps"
)

func TestOnlyNewlyCappedNodesWaitForTheNextWindow(t *testing.T) {
	setOf := func(entries ...string) *policy.Set {
		fair := &policy.Fair{Caps: map[string]int64{}}
		for _, entry := range entries {
			fair.Caps[entry] = 10
		}
		return &policy.Set{Version: policy.FormatVersion, Policies: []policy.Policy{{Name: "llm", Window: coordinator.Every(time.Second), Fair: fair}}}
	}
	last := &policy.Set{}
	for _, step := range []struct {
		nowMs  int64
		set    *policy.Set
		fromMs map[string]int64
	}{
		{100, setOf("trial:a"), map[string]int64{"trial:a": 0}},
		{200, setOf("trial:*"), map[string]int64{"trial:a": 0, "trial:b": 1000}},
		{300, setOf("trial:*", "big"), map[string]int64{"trial:a": 0, "trial:b": 1000, "big": 1000}},
		{1100, setOf("trial:*", "trial:c", "big", "wide"), map[string]int64{"trial:b": 0, "trial:c": 0, "big": 0, "wide": 2000}},
	} {
		document, err := json.Marshal(step.set.Succeeding(last, step.nowMs))
		if err == nil {
			last, err = policy.Decode(document)
		}
		if err != nil {
			t.Fatal(err)
		}
		fair := last.Policies[0].Fair
		for node, want := range step.fromMs {
			if got := caps.New(fair.Caps, "").In(fair.CapPhase).CountsFromMs(node); got != want {
				t.Errorf("at %d, the cap of %s counts from %d, want %d", step.nowMs, node, got, want)
			}
		}
	}
}
