package policyfile_test

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/policy/pattern"
	"github.com/tranche/tranche/internal/policy/policyfile"
)

func withFair(settings string) []byte {
	return []byte("policies: [{name: llm, limit: 10, window: 1m, fair: {" + settings + "}}]")
}

func TestABadSeparatorOrPathIsRefused(t *testing.T) {
	for settings, want := range map[string]string{
		`separator: ""`:                           "separator has no value",
		`separator: "*"`:                          "without a *",
		`separator: "\t"`:                         "printable",
		`separator: /, weights: {"big/": 2}`:      `"big/" names no node`,
		`separator: /, weights: {"a/b/c/d/e": 2}`: "1 to 4 segments",
	} {
		if _, err := policyfile.Parse("test", withFair(settings)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", settings, err, want)
		}
	}
}

func TestAFlatPolicyIsEncodedWithoutASeparator(t *testing.T) {
	set, err := policyfile.Parse("test", withFair(`weights: {"big/": 2}`))
	if err != nil {
		t.Fatal(err)
	}
	if text, err := json.Marshal(set.Policies[0]); err != nil || strings.Contains(string(text), "separator") {
		t.Errorf("got %s, %v", text, err)
	}
}

func TestAStarStaysInsideOneSegment(t *testing.T) {
	weights := pattern.NewPaths(map[string]int64{"pro:*": 2, "*/batch": 5}, "/")
	for node, want := range map[string]int64{"pro:acme": 2, "pro:acme/search": 0, "pro:acme/batch": 5, "a/b/batch": 0} {
		if got, _, _ := weights.Lookup(node); got != want {
			t.Errorf("%s has weight %d, want %d", node, got, want)
		}
	}
}
