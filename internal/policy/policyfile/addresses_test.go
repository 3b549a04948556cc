package policyfile

import (
	"strings"
	"testing"
)

func TestAnotherSpellingOfARangeKeepsTheDigest(t *testing.T) {
	digest := func(settings ...string) string { return mustParse(t, onePolicy(settings...)).Digest }
	if digest("keys: address", `overrides: {10.20.0.0/22: 1, "2001:db8::/64": 2, 10.0.0.1: 3}`) !=
		digest("keys: address", `overrides: {"64:ff9b::10.20.0.0/118": 1, "2001:DB8::7": 2, 10.0.0.1/32: 3}`) {
		t.Error("two spellings have two digests")
	}
	if digest() != digest("keys: text") || digest() == digest("keys: address") {
		t.Error("the digest does not follow the meaning of keys")
	}
}

func TestARangeWithoutAddressKeysDrawsAWarning(t *testing.T) {
	const ranged = "overrides: {10.20.0.0/22: 0}"
	if warnings := mustParse(t, onePolicy(ranged)).Warnings; len(warnings) != 1 || !strings.Contains(warnings[0], `"10.20.0.0/22" matches only that text`) {
		t.Errorf("got %q", warnings)
	}
	// The middleware writes an IPv6 client's key as a /64, so that one does match.
	for _, settings := range [][]string{{ranged, "keys: address"}, {`overrides: {"2001:db8::/64": 1, 10.0.0.1: 2, a/8: 3}`}} {
		if warnings := mustParse(t, onePolicy(settings...)).Warnings; len(warnings) > 0 {
			t.Errorf("%s: got %q", settings, warnings)
		}
	}
}

func TestWhatAddressKeysCannotTakeIsRefusedByName(t *testing.T) {
	const route = "}]\nenvoy: [{domain: edge, routes: [{descriptor: [a, b], policies: [p]}]"
	for settings, want := range map[string]string{
		`overrides: {"10.*": 1}`:                          `"10.*" is not an IP address or a CIDR range`,
		`overrides: {10.20.1.7/22: 1}`:                    "write 10.20.0.0/22 for the range",
		`overrides: {"2001:db8::/96": 1}`:                 "IPv6 counts by /64",
		`overrides: {"2001:db8::1": 1, "2001:db8::2": 2}`: "are both for 2001:db8::/64",
		`fair: {separator: /}`:                            "keys address does not work with fair's",
		`fair: {weights: {10.0.0.0/8: 2}}`:                "keys address does not work with fair's",
		"shadow: false" + route:                           "its descriptor must have one entry",
	} {
		_, err := Parse("p.yaml", []byte("policies: [{name: p, limit: 5, window: 1m, keys: address, "+settings+"}]"))
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", settings, err, want)
		}
	}
}
