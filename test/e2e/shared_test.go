package e2e

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/rediscoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const sharedPolicies = `
policies:
  - {name: tokens, limit: 100000, window: 365d}
  - {name: strict, limit: 100000, window: 365d, mode: strict}
  - {name: cached, limit: 100000, window: 365d, mode: cached-deny}
  - {name: ride, limit: 100000, window: 365d, ride_through: 2s}
  - {name: fair, limit: 100000, window: 365d, fair: {}}
  - {name: reserved, limit: 100000, window: 365d, fair: {reserve: window}}
  - {name: sliding, limit: 100000, window: 24h, algorithm: sliding, allowance: "off"}
  - {name: streams, algorithm: concurrency, limit: 30, ttl: 5m}
`

// sharedLedgers has the fixed windows among them, each with the ledger's key for "k".
var sharedLedgers = map[string]string{"tokens": "k", "strict": "k", "cached": "k", "ride": "k", "fair": "", "reserved": ""}

// expectCharged checks that each budget has exactly an amount out, with none leased on top.
func expectCharged(ctx context.Context, coord coordinator.Backend, want int64) error {
	window := coordinator.Every(365 * 24 * time.Hour).At(time.Now().UnixMilli())
	for policy, key := range sharedLedgers {
		if usage, err := coord.Inspect(ctx, policy, key, window); err != nil || usage.Out != want {
			return errors.Join(fmt.Errorf("%s has %d out, want %d", policy, usage.Out, want), err)
		}
	}
	result, err := coord.Lease(ctx, coordinator.Batch{Stocks: []coordinator.StockRequest{{
		Stock: coordinator.StockID{Policy: "sliding", Algorithm: coordinator.SlidingWindow, WindowMs: (24 * time.Hour).Milliseconds()},
		Key:   "k", Holder: 1, Step: 1, Terms: coordinator.Terms{Limit: 100_000, HorizonMs: coordinator.BaseHorizonMs},
	}}})
	if err != nil {
		return err
	}
	reply, spent := result.Stocks[0], int64(0)
	for _, debt := range reply.Debts {
		spent += debt.Amount
	}
	if spent != want || reply.Elsewhere != 0 {
		return fmt.Errorf("sliding has %d spent and %d leased, want %d spent", spent, reply.Elsewhere, want)
	}
	return nil
}

func TestStreamsOutliveTheirAgentBehindALoadBalancer(t *testing.T) {
	const streams, reserved, chunk, chunks = 30, 100, 10, 3
	f := fleettest.New(t)
	store := f.Redis()
	d := deploy(t, f, fleet.Plan{
		Backend: store.URL(), Policies: sharedPolicies, Regions: slices.Repeat([]string{"us-east"}, 3),
		AgentArgs: []string{"--escrow", f.Redis().URL(), "--coordinator-timeout", "10s"},
	})
	var limiters []*client.Limiter
	for _, agent := range d.Agents {
		c, err := client.New(client.Config{Agent: agent.URL, Timeout: patience})
		fleettest.Must(t, err)
		t.Cleanup(func() { _ = c.Close() })
		limiters = append(limiters, c.Policy("tokens"))
	}
	anyAgent := func() *client.Limiter { return limiters[rand.IntN(len(limiters))] }
	estimate := client.Estimate{Key: "k", Cost: reserved, With: []client.Check{{Policy: "streams", Key: "k", Cost: 1}}}
	for _, policy := range []string{"strict", "cached", "ride", "fair", "reserved", "sliding"} {
		estimate.Also = append(estimate.Also, client.Budget{Policy: policy, Key: "k"})
	}
	reserve := func(at *client.Limiter, want federate.Reason) federate.Reservation {
		held, err := at.Reserve(t.Context(), estimate)
		if err != nil || held.Decision.Reason != want {
			t.Fatalf("Reserve = %+v, %v; want %v", held, err, want)
		}
		return held
	}
	coord, err := rediscoord.Open(t.Context(), store.URL()+"?timeout=30s")
	fleettest.Must(t, err)
	t.Cleanup(func() { _ = coord.Close() })
	awaitCharge := func(want int64) {
		fleettest.Eventually(t, patience, func(ctx context.Context) error { return expectCharged(ctx, coord, want) })
	}

	var open []federate.Reservation
	for i := range streams {
		open = append(open, reserve(limiters[i%3], federate.ReasonOK))
	}
	for round := range chunks {
		if round == 1 {
			// The agents now hold nothing but their reservations.
			awaitCharge(streams * reserved)
			d.Agents[0].Kill()
			limiters = limiters[1:]
		}
		for _, held := range open {
			if granted, _, err := anyAgent().DebitReservation(t.Context(), held.ID, chunk); granted != chunk || err != nil {
				t.Fatalf("a debit got %d, %v", granted, err)
			}
		}
	}
	reserve(anyAgent(), federate.ReasonOverLimit)
	for _, held := range open {
		if err := anyAgent().ReservationPermit(held).Err(); err != nil {
			t.Errorf("a stream's permit has %v", err)
		}
		for _, cost := range []int64{chunk * chunks, 0} {
			if got, err := anyAgent().Settle(t.Context(), held.ID, cost); got != (federate.Settlement{Refunded: reserved - chunk*chunks}) || err != nil {
				t.Fatalf("Settle = %+v, %v", got, err)
			}
		}
	}
	awaitCharge(streams * chunk * chunks)
	estimate.With[0].Cost = streams
	reserve(anyAgent(), federate.ReasonOK)
}
