package compat_test

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func TestTheReleasedPolicyKeysStillRead(t *testing.T) {
	if _, err := policyfile.Load(policyfile.Source{File: "testdata/policies.yaml", EnvoyDir: "testdata/envoy"}); err != nil {
		t.Error(err)
	}
}

// The parser lists a mapping's keys when it refuses an unknown one.
func TestThePolicyFileKeepsItsKeys(t *testing.T) {
	const inPolicy, inDomain = "policies: [{name: p, limit: 1, window: 1s, %s}]", "envoy: [{domain: d, %s}]"
	listed := regexp.MustCompile(`unknown key "nonsense" in .*: the keys are (.*)`)
	var lines []string
	for mapping, file := range map[string]string{
		"file":        "nonsense: 1",
		"policy":      fmt.Sprintf(inPolicy, "nonsense: 1"),
		"fair":        fmt.Sprintf(inPolicy, "fair: {nonsense: 1}"),
		"sizer":       fmt.Sprintf(inPolicy, "batch: eoq, sizer: {nonsense: 1}"),
		"reservation": fmt.Sprintf(inPolicy, "reservation: {nonsense: 1}"),
		"envoy":       fmt.Sprintf(inDomain, "nonsense: 1"),
		"defaults":    fmt.Sprintf(inDomain, "defaults: {nonsense: 1}"),
		"route":       fmt.Sprintf(inDomain, "routes: [{nonsense: 1}]"),
	} {
		_, err := policyfile.Parse("policies.yaml", []byte(file))
		match := listed.FindStringSubmatch(fmt.Sprint(err))
		if match == nil {
			t.Fatalf("%s gave %v", file, err)
		}
		for key := range strings.SplitSeq(match[1], ", ") {
			lines = append(lines, mapping+": "+key)
		}
	}
	compare(t, "policy-keys.txt", lines)
}

// The fixture is the sample, in the form that `tranche apply` stores. Every back end keeps these bytes in its journal.
func TestStoredPoliciesOfVersion1OpenAndLoseNothing(t *testing.T) {
	stored, err := os.ReadFile("testdata/stored-policies-1.json")
	fleettest.Must(t, err)
	set, err := policy.Decode(stored)
	fleettest.Must(t, err)
	for i := range set.Policies {
		if p := &set.Policies[i]; !p.Imported() {
			fleettest.Must(t, p.Validate())
		}
	}
	// An agent compares digests, so sealing the set again must give the stored one.
	fleettest.Must(t, set.Seal())
	again, err := json.Marshal(set)
	fleettest.Must(t, err)
	if diff := cmp.Diff(strings.TrimSpace(string(stored)), string(again)); diff != "" {
		t.Errorf("written again, the policies differ:\n%s", diff)
	}
}
