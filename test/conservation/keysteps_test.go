package conservation

import (
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/policy"
)

// A change is in force everywhere this long after its command has returned.
const inForceWithin = 500 * time.Millisecond

func planned(window coordinator.Period, limit, pro int64) policy.Policy {
	return policy.Policy{Name: "api", Limit: limit, Window: window, Plans: map[string]int64{"pro": pro}, Settings: policy.DefaultSettings()}
}

// company is three agents, each 100 ms from a coordinator of its own.
type company struct {
	*world
	daemons []*daemon
}

func inCompany(t *testing.T, p policy.Policy, escrow bool, test func(c company)) {
	t.Helper()
	inControlPlane(t, []policy.Policy{p}, 0, func(w *world, daemons []*daemon) {
		for i, d := range daemons {
			w.start(place{region: fmt.Sprint("region", i%2), roundTrip: 100 * time.Millisecond, escrow: escrow, via: d})
		}
		test(company{w, daemons})
	})
}

// changed waits for a change to be in force.
func changed[Response any](response Response, err error) Response {
	if err != nil {
		panic(err)
	}
	time.Sleep(inForceWithin)
	return response
}

func (c company) check(agent int, key string, cost int64) federate.Decision {
	c.Helper()
	decision, err := c.agents[agent%len(c.agents)].group.Limiter("api").Check(c.Context(), key, cost)
	must(c.T, err)
	return decision
}

func (c company) spend(key string, calls int) {
	c.Helper()
	for i := range calls {
		if decision := c.check(i, key, 1); !decision.Allowed {
			c.Fatalf("call %d of %d on %s got %+v", i+1, calls, key, decision)
		}
	}
}

// expectLeft deals calls round the agents until they have admitted none for 3 s.
func (c company) expectLeft(when, key string, want, limit int64) {
	c.Helper()
	var admitted int64
	for i, last := 0, time.Now(); time.Since(last) < 3*time.Second; i++ {
		decision := c.check(i, key, 1)
		if decision.Limit != limit || decision.Remaining > limit {
			c.Fatalf("%s: a decision is %+v, want the limit %d", when, decision, limit)
		}
		if decision.Allowed {
			admitted, last = admitted+1, time.Now()
		} else {
			time.Sleep(50 * time.Millisecond)
		}
	}
	if admitted != want {
		c.Errorf("%s: %d was admitted, want %d; the next call gets %+v", when, admitted, want, c.check(0, key, 1))
	}
}

func TestChangesLeaveExactlyTheRightAmount(t *testing.T) {
	for _, window := range []coordinator.Period{coordinator.Month, coordinator.Every(time.Minute)} {
		for _, escrow := range []bool{false, true} {
			t.Run(fmt.Sprintf("%v escrow %v", window, escrow), func(t *testing.T) {
				inCompany(t, planned(window, 2000, 3000), escrow, func(c company) {
					ctx, first, second := c.Context(), c.daemons[0].keys(), c.daemons[1].keys()
					c.spend("a", 700)
					changed(first.SetKey(ctx, &tranchev1.SetKeyRequest{Key: "a", Plan: new("pro")}))
					c.expectLeft("after an upgrade", "a", 2300, 3000)

					grant := &tranchev1.GrantKeyRequest{Policy: "api", Key: "a", Amount: 25, Id: "g"}
					changed(first.GrantKey(ctx, grant))
					changed(second.GrantKey(ctx, grant))
					c.expectLeft("after a grant and its repeat", "a", 25, 3025)

					reset := &tranchev1.ResetKeyRequest{Policy: "api", Key: "a", Id: "r"}
					changed(first.ResetKey(ctx, reset))
					c.spend("a", 1000)
					changed(second.ResetKey(ctx, reset))
					c.spend("a", 1000)
					c.expectLeft("after a reset and its repeat", "a", 1025, 3025)

					if left := time.Until(time.UnixMilli(window.At(time.Now().UnixMilli()).EndMs)); left < time.Minute {
						// The rest may not fit in this window, so it starts the next in the same state.
						time.Sleep(left + time.Second)
						changed(first.GrantKey(ctx, &tranchev1.GrantKeyRequest{Policy: "api", Key: "a", Amount: 25}))
						c.expectLeft("in the next window", "a", 3025, 3025)
					}
					changed(second.ResetKey(ctx, &tranchev1.ResetKeyRequest{Policy: "api", Key: "a"}))
					c.spend("a", 500)
					// The agents still hold credit as this one begins.
					changed(first.ResetKey(ctx, &tranchev1.ResetKeyRequest{Policy: "api", Key: "a"}))
					c.expectLeft("after two more resets", "a", 3025, 3025)
				})
			})
		}
	}
}

func TestTimedChangesEndByThemselves(t *testing.T) {
	inCompany(t, planned(coordinator.Month, 10_000, 20_000), false, func(c company) {
		ctx, keys, until := c.Context(), c.daemons[0].keys(), time.Now().Add(time.Minute)
		c.spend("blocked", 900)
		changed(keys.BlockKey(ctx, &tranchev1.BlockKeyRequest{Key: "blocked", UntilMs: until.UnixMilli()}))
		changed(keys.LimitKey(ctx, &tranchev1.LimitKeyRequest{Policy: "api", Key: "slowed", Limit: new(int64(5)), UntilMs: until.UnixMilli()}))
		for i := range c.agents {
			if d := c.check(i, "blocked", int64(i)); d.Reason != federate.ReasonBlocked || d.Allowed || (d.RetryAfter-time.Until(until)).Abs() > time.Second {
				c.Errorf("a blocked key got %+v", d)
			}
		}
		c.expectLeft("under its own limit", "slowed", 5, 5)
		if charged := c.charged(ledgerOf(c.policies[0], "blocked", time.Now())); charged != 900 {
			c.Errorf("the blocked key is charged %d for 900 admitted", charged)
		}
		time.Sleep(time.Until(until) + inForceWithin)
		c.expectLeft("after its block", "blocked", 9100, 10_000)
		c.expectLeft("after its own limit", "slowed", 9995, 10_000)
	})
}

func TestABlockBeatsShadowAndFailOpen(t *testing.T) {
	p := planned(coordinator.Month, 10, 20)
	p.Shadow, p.OnOutage = true, policy.FailOpen
	inCompany(t, p, false, func(c company) {
		changed(c.daemons[0].keys().BlockKey(c.Context(), &tranchev1.BlockKeyRequest{Key: "a"}))
		c.agents[0].toCoordinator.cut(5 * time.Second)
		c.check(0, "other", 1)
		if d := c.check(0, "a", 1); d.Allowed || d.Reason != federate.ReasonBlocked || d.RetryAfter != 0 {
			c.Errorf("a blocked key got %+v in an outage", d)
		}
	})
}

func TestKeysOnDifferentCyclesAreDecidedLocally(t *testing.T) {
	zones := []string{"", "Asia/Kolkata", "Australia/Lord_Howe", "America/New_York"}
	inCompany(t, planned(coordinator.Month, 10_000, 1_000_000), false, func(c company) {
		var rows []*tranchev1.KeyRow
		for i := range 31 * len(zones) {
			rows = append(rows, &tranchev1.KeyRow{Key: fmt.Sprint(i), CycleDay: new(int32(i%31 + 1)), TimeZone: &zones[i/31]})
		}
		changed(c.daemons[0].keys().ImportKeys(c.Context(), &tranchev1.ImportKeysRequest{Rows: rows}))
		c.spend("first", len(c.agents))
		time.Sleep(time.Second)
		for _, row := range rows {
			zone, err := time.LoadLocation(row.GetTimeZone())
			must(c.T, err)
			for i := range c.agents {
				began, decision := time.Now(), c.check(i, row.Key, 1)
				end := time.UnixMilli(decision.ResetAtMs).In(zone)
				if !decision.Allowed || time.Since(began) > 0 || end.Day() != min(int(row.GetCycleDay()), end.AddDate(0, 1, -end.Day()).Day()) || end.Hour()+end.Minute() != 0 {
					c.Fatalf("%v got %+v, until %v, after %v", row, decision, end, time.Since(began))
				}
			}
		}
	})
}

func TestAChangedCycleIsANewBudget(t *testing.T) {
	inCompany(t, planned(coordinator.Month, 2000, 3000), false, func(c company) {
		c.spend("a", 1500)
		changed(c.daemons[0].keys().SetKey(c.Context(), &tranchev1.SetKeyRequest{Key: "a", CycleDay: new(int32(15))}))
		c.expectLeft("on the new cycle", "a", 2000, 2000)
		changed(c.daemons[0].keys().ClearKey(c.Context(), &tranchev1.ClearKeyRequest{Key: "a"}))
		c.expectLeft("back on the old cycle", "a", 500, 2000)
	})
}

func TestAnAgentThatMissesAChangeGetsNoNewSeat(t *testing.T) {
	inCompany(t, planned(coordinator.Every(10*time.Second), 600, 6000), false, func(c company) {
		c.spend("other", len(c.agents))
		c.agents[0].toCoordinator.losesKeys.Store(true)
		changed(c.daemons[1].keys().BlockKey(c.Context(), &tranchev1.BlockKeyRequest{Key: "a"}))
		time.Sleep(15 * time.Second)
		if decision := c.check(0, "a", 1); decision.Allowed {
			c.Errorf("a window after its block, a key got %+v", decision)
		}
	})
}

// An agent's clock for settings lags by a trip, so for a moment it sees a grant in the next window.
func TestNoAllowanceCarriesAGrantIntoTheNextWindow(t *testing.T) {
	const limit, keys, length = 600, 20, 10 * time.Second
	inCompany(t, planned(coordinator.Every(length), limit, limit), false, func(c company) {
		boundary := time.Now().Truncate(length).Add(2 * length)
		time.Sleep(time.Until(boundary) - length/2)
		for i := range keys {
			_, err := c.daemons[0].keys().GrantKey(c.Context(), &tranchev1.GrantKeyRequest{Policy: "api", Key: fmt.Sprint(i), Amount: 1000 * limit})
			must(c.T, err)
		}
		var calls sync.WaitGroup
		for i := range keys {
			calls.Go(func() {
				time.Sleep(time.Until(boundary) + time.Duration(i)*5*time.Millisecond)
				if d := c.check(0, fmt.Sprint(i), limit+1); d.Allowed {
					c.Errorf("%d ms into the next window, a call above the limit got %+v", 5*i, d)
				}
			})
		}
		for time.Now().Before(boundary) {
			c.check(0, "keeps the seats", 1)
			time.Sleep(200 * time.Millisecond)
		}
		calls.Wait()
	})
}
