package main

import (
	"context"
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/daemon/dev"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// hostile would clear the screen, ring, reverse the text and start a new line.
const hostile = "x\x1b[2J\a\u009b\u202e\x7f\n\t\"<b>"

const commandPolicies = `policies:
  - {name: api, limit: 2, window: 3650d, mode: strict, overrides: {"x\e*": 5}}
  - {name: other, limit: 1, window: 3650d}
`

// runCommand expects an exit status and output that matches a regular expression.
func runCommand(t *testing.T, wantStatus int, pattern string, args ...string) string {
	t.Helper()
	var output strings.Builder
	root := command()
	root.SetArgs(args)
	root.SetOut(&output)
	root.SetErr(&output)
	status := cli.Run(t.Context(), root)
	if status != wantStatus || !regexp.MustCompile("(?s)"+pattern).MatchString(output.String()) {
		t.Errorf("tranche %q: status %d, want %d and %s:\n%s", args, status, wantStatus, pattern, &output)
	}
	if strings.ContainsAny(output.String(), "\x1b\a\u009b\u202e\x7f") {
		t.Errorf("tranche %q printed a control character: %q", args, &output)
	}
	return output.String()
}

// startDev points the commands at a new deployment, through the environment.
func startDev(t *testing.T, policyFile string) *dev.Deployment {
	t.Helper()
	d, err := dev.New(dev.Config{Policies: policyfile.Source{File: policyFile}, Log: slog.New(slog.NewTextHandler(t.Output(), nil))})
	fleettest.Must(t, err)
	ready := make(chan struct{})
	coordinatordtest.Run(t, func(ctx context.Context) error { return d.Run(ctx, func() { close(ready) }) })
	<-ready
	t.Setenv("TRANCHE_COORDINATOR", d.Coordinator.URL())
	t.Setenv("TRANCHE_AGENT", d.Agents[0].URL())
	return d
}

func TestCheckExplainAndFence(t *testing.T) {
	d := startDev(t, accesstest.File(t, commandPolicies))
	runCommand(t, 0, `^allowed: 1 of 2 left until 20`, "check", "api", "k")
	runCommand(t, 1, `^denied \(over limit\): 1 of 2 left .*retry in`, "check", "api", "k", "--cost", "2")
	runCommand(t, 0, `"remaining": "0"`, "check", "api", "k", "--json", "--agent", d.Agents[1].URL())
	runCommand(t, 1, `"allowed": false`, "check", "api", "k", "--json")
	runCommand(t, 2, `not_found.*nope`, "check", "nope", "k")
	runCommand(t, 0, `1 to eu-west.*1 to us-east.*free +0.*yes, all of the limit`, "explain", "api", "k")
	runCommand(t, 2, `1 to 1024 bytes`, "explain", "api", "")

	runCommand(t, 0, `back end +memory.*epoch +[0-9a-f]{16}.*api, other.*fences +none.*us-east, last contact`, "status")
	runCommand(t, 0, `^fences +api, fenced until \S+ \(operator\)\n$`, "fence", "api")
	runCommand(t, 1, `denied \(fenced\)`, "check", "api", "fresh")
	runCommand(t, 0, `throttled +yes, fenced`, "explain", "api", "fresh")
	runCommand(t, 0, `"cause": "FENCE_CAUSE_OPERATOR"`, "status", "--json")
	runCommand(t, 0, `api, fenced.*other, fenced`, "fence", "--reset-clock")
	runCommand(t, 0, `^fences +api, [^\n]*\n$`, "fence", "--lift", "other")
	runCommand(t, 0, `fences +none`, "fence", "--lift")
	runCommand(t, 2, `not_found`, "fence", "typo")
	runCommand(t, 2, `policy is empty`, "fence", "")
}

func TestUsersTextStaysText(t *testing.T) {
	startDev(t, accesstest.File(t, commandPolicies))
	runCommand(t, 0, `4 of 5`, "check", "api", hostile)
	runCommand(t, 0, regexp.QuoteMeta(`x\x1b[2J\a\u009b\u202e\x7f\n\t"<b>`)+`.*override "x\\x1b\*"`, "explain", "api", hostile)
	runCommand(t, 2, `not_found`, "check", hostile, "k")
	runCommand(t, 2, `no such file`, "validate", hostile)
	runCommand(t, 2, `unknown`, "--"+hostile)
	var explained struct{ Key string }
	fleettest.Must(t, json.Unmarshal([]byte(runCommand(t, 0, "", "explain", "api", hostile, "--json")), &explained))
	if explained.Key != hostile {
		t.Errorf("the JSON holds the key %q", explained.Key)
	}
}

func TestValidate(t *testing.T) {
	good, bad := accesstest.File(t, commandPolicies), accesstest.File(t, "policies:\n  - name: api\n    limit: 1\n    window: 60\n")
	runCommand(t, 0, `^valid, digest \w+\n +api +2 per 3650d`, "validate", good)
	if set, err := policy.Decode([]byte(runCommand(t, 0, "", "validate", "--json", good))); err != nil || set.Policies[0].Overrides["x\x1b*"] != 5 {
		t.Errorf("--json gave %+v, %v", set, err)
	}
	runCommand(t, 1, regexp.QuoteMeta(bad)+`:4.*no unit`, "validate", bad)
	runCommand(t, 1, `"error": ".*no unit`, "validate", bad, "--json")
	runCommand(t, 1, `16 MiB`, "validate", accesstest.File(t, strings.Repeat("#", 16<<20+1)))
	runCommand(t, 0, `valid`, "validate", "--envoy-config", "../../deploy/envoy/rules")
	runCommand(t, 2, `give a policy file`, "validate")
}

func TestValidateNamesShadowPolicies(t *testing.T) {
	file := accesstest.File(t, "policies: [{name: trial, limit: 1, window: 1m, shadow: true}, {name: api, limit: 1, window: 1m}]")
	runCommand(t, 0, `trial [^\n]*leased +shadow: enforces nothing\n +api [^\n]*leased\n$`, "validate", file)
}

func TestValidateSaysWhatToTakeFromAKubernetesObject(t *testing.T) {
	for kind, want := range map[string]string{"ConfigMap": "whole Kubernetes ConfigMap.*`data`", "Secret": `the kind "Secret".*data`} {
		file := filepath.Join(t.TempDir(), "rules.yaml")
		fleettest.Must(t, os.WriteFile(file, []byte("apiVersion: v1\nkind: "+kind+"\ndata:\n  a.yaml: 'domain: a'\n"), 0o600))
		runCommand(t, 1, `rules.yaml:2: .*`+want, "validate", file)
		runCommand(t, 1, `rules.yaml:2: .*`+want, "validate", "--envoy-config", filepath.Dir(file))
	}
}

func TestTheWrongSchemeIsNamed(t *testing.T) {
	own := accesstest.NewAuthority(t).Issue("admin", time.Hour)
	guard := coordinatordtest.Guard(t, access.Config{CertFile: own.CertFile, KeyFile: own.KeyFile})
	secure := coordinatordtest.Start(t, commandPolicies, coordinatord.Config{Guard: guard})
	runCommand(t, 2, `internal: .*use https://`, "status", "--coordinator", "http://"+secure.Addr)
	plain := coordinatordtest.Start(t, commandPolicies, coordinatord.Config{})
	runCommand(t, 2, `unavailable: .*use http://`, "status", "--coordinator", "https://"+plain.Addr)
}

func TestDevServesItsSampleWithTheCurlThatItPrints(t *testing.T) {
	var banner strings.Builder
	d := startDev(t, "")
	printWelcome(&banner, d)
	if want := `-d '{"policy":"api","key":"acme","cost":1}' ` + d.Agents[0].URL() + "/tranche.v1.LimiterService/Check"; !strings.Contains(banner.String(), want) {
		t.Errorf("the banner lacks %s:\n%s", want, &banner)
	}
	runCommand(t, 0, `4999 of 5000`, "check", "api", "acme")
	runCommand(t, 0, `search \(bucket`, "explain", "search", "acme")
	runCommand(t, 0, `login \(sliding`, "explain", "login", "acme")
	runCommand(t, 0, `streams \(concurrency`, "explain", "streams", "acme")
}

func TestDevPrintsOnlyCallsThatItsPoliciesTake(t *testing.T) {
	var banner strings.Builder
	printWelcome(&banner, startDev(t, accesstest.File(t, `policies:
  - {name: jobs, algorithm: concurrency, limit: 1}
  - {name: api, limit: 2, window: 1h, keys: address}
`)))
	const want = `(?s)'\{"policy":"api","key":"192.0.2.7"\S+ \S+/Check\n.*'\{"checks":\[\{"policy":"jobs"\S+ \S+/Acquire\n.*/Release\n$`
	if !regexp.MustCompile(want).MatchString(banner.String()) {
		t.Errorf("the banner is:\n%s", &banner)
	}
}

func TestFlagsEnvironmentAndFailover(t *testing.T) {
	d := startDev(t, accesstest.File(t, commandPolicies))
	f := fleettest.New(t)
	dead := f.Link(strings.TrimPrefix(d.Coordinator.URL(), "http://"))
	dead.Refuse()
	runCommand(t, 0, `memory`, "status", "--coordinator", "http://"+dead.Addr+","+d.Coordinator.URL())
	runCommand(t, 2, `the coordinator at http://`+dead.Addr, "status", "--coordinator", "http://"+dead.Addr)

	t.Setenv("TRANCHE_COST", "2")
	t.Setenv("TRANCHE_VERSION", "1.2.3")
	runCommand(t, 0, `0 of 2`, "check", "api", "a")
	runCommand(t, 0, `1 of 2`, "check", "api", "b", "--cost", "1")
	t.Setenv("TRANCHE_COST", "many")
	runCommand(t, 2, `TRANCHE_COST`, "check", "api", "c")
	runCommand(t, 0, `^tranche version \S+`, "--version")
	runCommand(t, 2, `usage: tranche check POLICY KEY`, "check", "api")
	for _, args := range [][]string{{"--coordinator", "http://u:hunter2@h"}, {"redis://:hunter2@h"}, {"-coordinator=http://u:hunter2@h"}} {
		if output := runCommand(t, 2, "", append([]string{"status"}, args...)...); strings.Contains(output, "hunter2") {
			t.Errorf("%q showed a password: %s", args, output)
		}
	}
}
