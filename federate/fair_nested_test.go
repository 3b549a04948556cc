package federate_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/protocol/keyterms"
)

const nestedLimit = 1200

func nested(reserve federate.Reserve) federate.Fair {
	return federate.Fair{Separator: "/", Weights: map[string]int64{"big": 3}, Reserve: reserve}
}

// expectNodes holds each node's total to within 1% of the limit.
func (w fairWorld) expectNodes(admitted, want map[string]int64) {
	w.Helper()
	for node, amount := range want {
		var got int64
		for tenant, cost := range admitted {
			if tenant == node || strings.HasPrefix(tenant, node+"/") {
				got += cost
			}
		}
		if w.Logf("%s got %d of %d", node, got, amount); max(got-amount, amount-got) > nestedLimit/100 {
			w.Errorf("%s got %d, want %d", node, got, amount)
		}
	}
}

func TestOrganisationsShareByWeightWhateverTheirTeams(t *testing.T) {
	for _, regions := range []int{1, 3} {
		t.Run(fmt.Sprint(regions, " regions"), func(t *testing.T) {
			forEachReserve(t, 2*time.Millisecond, func(w fairWorld, reserve federate.Reserve) {
				var callers []caller
				for region := range regions {
					limiter := w.join(federate.Config{Region: fmt.Sprint("r", region), Limit: nestedLimit, Window: 10 * time.Second, Fair: new(nested(reserve))})
					callers = append(callers, caller{limiter, "big/one"})
					for team := range 6 {
						callers = append(callers, caller{limiter, fmt.Sprint("wide/", team)})
					}
				}
				for range 3 {
					admitted := w.compete(1200/regions, time.Duration(regions)*6*time.Millisecond, callers...)
					w.expectNodes(admitted, map[string]int64{"big": 900, "wide": 300, "wide/0": 50})
					sleepIntoNext(10 * time.Second)
				}
			})
		})
	}
}

func TestWhatACappedNodeLeavesGoesToItsSiblingsFirst(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		fair := nested(reserve)
		fair.Caps = map[string]int64{"big/batch": 100, "trial:*": 40}
		limiter := w.join(federate.Config{Limit: nestedLimit, Window: time.Minute, Fair: &fair})
		callers := []caller{{limiter, "big/batch"}, {limiter, "big/search"}, {limiter, "trial:x/a"}, {limiter, "trial:x/b"}, {limiter, "wide/a"}}
		for range 2 {
			w.expectNodes(w.compete(1200, 40*time.Millisecond, callers...), map[string]int64{"big/batch": 100, "big/search": 770, "trial:x": 40, "wide": 290})
			w.check(limiter, "big/batch", 1, federate.ReasonOverLimit)
			sleepIntoNext(time.Minute)
		}
	})
}

func TestInventingTeamsGainsNothing(t *testing.T) {
	for _, c := range []struct {
		name, format string
		maxTenants   int
	}{{"teams", "wide/%d", 0}, {"past max_tenants", "wide/%d", 3}, {"odd paths", "wide//a/b/c/%d/", 0}} {
		t.Run(c.name, func(t *testing.T) {
			forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
				fair := nested(reserve)
				fair.MaxTenants = c.maxTenants
				limiter := w.join(federate.Config{Limit: nestedLimit, Window: time.Minute, Fair: &fair})
				admitted := map[string]int64{}
				for round := range 1500 {
					callers := []caller{{limiter, fmt.Sprintf(c.format, round)}}
					if round >= 10 {
						callers = append(callers, caller{limiter, "big/late"})
					}
					for tenant, cost := range w.compete(1, 30*time.Millisecond, callers...) {
						admitted[tenant] += cost
					}
				}
				// The rest of the budget is all that the inventor can have had.
				w.expectNodes(admitted, map[string]int64{"big": 900})
			})
		})
	}
}

func TestABurstOfNewTeamsStaysInsideItsOrganisation(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(federate.Config{Limit: nestedLimit, Window: time.Minute, Fair: new(nested(reserve))})
		for user := range 100 {
			w.check(limiter, fmt.Sprint("big/", user), 1, federate.ReasonOK)
		}
		w.compete(100, time.Millisecond, caller{limiter, "big/0"})
		var taken int64
		for team := range 300 {
			taken += w.compete(10, 0, caller{limiter, fmt.Sprint("wide/", team)})[fmt.Sprint("wide/", team)]
		}
		if w.Logf("the burst took %d", taken); taken > 300+nestedLimit/100 {
			w.Errorf("the burst took %d, and its organisation's share is 300", taken)
		}
	})
}

func TestPlansAndBlocksApplyToNodes(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		desk := newTenantDesk()
		limiter := w.join(desk.config(nestedLimit, time.Minute, nested(reserve)))
		callers := []caller{{limiter, "big/a"}, {limiter, "acme/a"}, {limiter, "acme/b"}}
		w.compete(10, 30*time.Millisecond, callers...)
		desk.set("acme", keyterms.Terms{Weight: 9})
		w.expectNodes(w.compete(1000, 30*time.Millisecond, callers...), map[string]int64{"big": 290, "acme/a": 440, "acme/b": 440})

		sleepIntoNext(time.Minute)
		desk.set("acme", blockedTenant)
		for _, tenant := range []string{"acme", "acme/a", "acme/new", "/acme//a/b/c/d/e"} {
			w.check(limiter, tenant, 1, federate.ReasonBlocked)
		}
		w.expectNodes(w.compete(600, 30*time.Millisecond, callers...), map[string]int64{"big": 600, "acme": 0})
		desk.set("acme", keyterms.Terms{Weight: 9})
		w.check(limiter, "acme/a", 1, federate.ReasonOK)
	})
}

func TestAnOddPathIsRefundedOnlyWhatItSpent(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		limiter := w.join(federate.Config{Limit: nestedLimit, Window: time.Minute, Fair: new(nested(reserve))})
		w.check(limiter, "big/a", 100, federate.ReasonOK)
		w.check(limiter, "big//a", 10, federate.ReasonOK)
		if back, err := limiter.Refund("big//a", 50); back != 10 || err != nil {
			w.Errorf("the refund is %d, %v; want 10", back, err)
		}
		if d := w.check(limiter, "/big/a", 0, federate.ReasonOK); d.Remaining != nestedLimit-100 {
			w.Errorf("%d remain, want %d", d.Remaining, nestedLimit-100)
		}
	})
}

func TestASeparatorCanBeAddedWhileTenantsCall(t *testing.T) {
	forEachReserve(t, 0, func(w fairWorld, reserve federate.Reserve) {
		group, err := federate.NewGroup(w, federate.GroupConfig{})
		if err != nil {
			w.Fatal(err)
		}
		w.Cleanup(func() { _ = group.Close() })
		set := func(fair federate.Fair) *federate.Limiter {
			limiter, err := group.Set(federate.Config{Name: "llm", Limit: nestedLimit, Window: time.Minute, Fair: &fair})
			if err != nil {
				w.Fatal(err)
			}
			return limiter
		}
		limiter := set(federate.Fair{Reserve: reserve})
		callers := []caller{{limiter, "big/a"}, {limiter, "wide/a"}, {limiter, "wide/b"}}
		w.compete(10, 30*time.Millisecond, callers...)
		set(nested(reserve))
		w.expectNodes(w.compete(1200, 30*time.Millisecond, callers...), map[string]int64{"big": 890, "wide": 280})
	})
}
