package main

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func TestExplainAndTheStatusPageShowTheTree(t *testing.T) {
	store, decade := memcoord.New(), coordinator.Every(3650*24*time.Hour)
	const policies = `policies: [{name: llm, limit: 1000, window: 3650d, fair: {separator: /, weights: {big: 3, big/search: 2}, caps: {big/batch: 200}}}]`
	server := coordinatordtest.Start(t, policies, coordinatord.Config{Open: coordinatordtest.On(store)})
	url := server.URL()
	t.Setenv("TRANCHE_COORDINATOR", url)
	r := fair.Report{
		Member: 1, Sequence: 1, WindowMs: decade.At(time.Now().UnixMilli()).StartMs, EveryMs: 600_000, Separator: "/",
		Branches: []fair.Branch{{ID: fair.IDOf("big"), Label: "big", Weight: 3, Share: 750}, {ID: fair.IDOf("wide"), Label: "wide", Weight: 1, Share: 250}},
	}
	claim := func(name string, parent, weight, used, share int64) *fair.Claim {
		r.Claims = append(r.Claims, fair.Claim{Tenant: fair.IDOf(name), Label: name, Parent: parent, Weight: weight, Asked: used, Used: used, Cap: share})
		return &r.Claims[len(r.Claims)-1]
	}
	claim("big/search", 1, 2, 400, 500)
	claim("big/batch", 1, 1, 200, 200).HardCap = fair.HardCap{Limit: 200, Set: true}
	claim("big", 0, 3, 7, 900) // Caps at several members can add up to more than the share above.
	claim("wide/<b>\x1b[2J", 2, 1, 9, 9)
	for team := range 100 {
		claim(fmt.Sprint("wide/", team), 2, 1, 1, 2)
	}
	_, err := store.Exchange(t.Context(), coordinator.Exchange{
		Topic: fair.Topic("llm", decade), Post: []coordinator.Note{{Name: "a", Body: r.Encode()}}, LifetimeMs: 600_000,
	})
	fleettest.Must(t, err)

	runCommand(t, 0, `weight +2, .*tree +> big: weight 3, used 607 of a share of 750; asked for 607\n`+
		` +> big/search: weight 2, used 400 of a share of 500.*\n +big/batch: .* hard cap 200.*\n +its own calls: weight 1, used 7 of a share of 750;.*\n +wide: weight 1, used 109 `,
		"explain", "llm", "big//search")
	runCommand(t, 0, `throttled +yes, "big/batch" has used its hard cap`, "explain", "llm", "big/batch")
	runCommand(t, 0, `> wide/99: .*\n +and 95 smaller\n`, "explain", "llm", "wide/99")
	runCommand(t, 0, `> new: weight 1; no agent reports it\n +> new/team: `, "explain", "llm", "new/team")
	runCommand(t, 0, `"tree".*"name": *"big/batch".*"hardCap": *"?200`, "explain", "llm", "big/search", "--json")
	runCommand(t, 0, ``, "key", "block", "big")
	runCommand(t, 0, `throttled +yes, "big" is blocked`, "explain", "llm", "big/search")

	response, err := http.Get(url + "/?policy=llm&key=big")
	fleettest.Must(t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	fleettest.Must(t, err)
	page := string(body)
	for _, want := range []string{"Hard cap", `depth1"><a href="key?policy=llm&amp;key=big%2fbatch"`, "its own calls", "wide/&lt;b&gt;", "96 smaller siblings"} {
		if !strings.Contains(page, want) {
			t.Errorf("the page lacks %q:\n%s", want, page)
		}
	}

	server.SetPolicies(strings.Replace(policies, "caps: {", "caps: {wide: 5, ", 1))
	fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error {
		if text := runCommand(t, 0, `throttled +no`, "explain", "llm", "wide/new"); !strings.Contains(text, "hard cap 5 from 20") {
			return fmt.Errorf("the new cap has no date:\n%s", text)
		}
		return nil
	})
}

func TestValidateShowsASeparatorAndCaps(t *testing.T) {
	file := filepath.Join(t.TempDir(), "policies.yaml")
	fleettest.Must(t, os.WriteFile(file, []byte("policies: [{name: llm, limit: 10, window: 1m, fair: {separator: /, caps: {big: 5}}}]"), 0o600))
	runCommand(t, 0, `separator "/" +caps: big 5`, "validate", file)
}
