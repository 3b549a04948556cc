package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const sharedPolicies = `
policies:
  - {name: tokens, limit: 100000, window: 365d}
  - {name: streams, algorithm: concurrency, limit: 30, ttl: 5m}
`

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
	reserve := func(at *client.Limiter, want federate.Reason) federate.Reservation {
		held, err := at.Reserve(t.Context(), estimate)
		if err != nil || held.Decision.Reason != want {
			t.Fatalf("Reserve = %+v, %v; want %v", held, err, want)
		}
		return held
	}
	ledger := escrowLedger(t, store, "tokens", 365*24*time.Hour)
	awaitCharge := func(want int64) {
		fleettest.Eventually(t, patience, func(context.Context) error {
			if out := ledger(time.Now()); out != want {
				return fmt.Errorf("the ledger has %d out, want %d", out, want)
			}
			return nil
		})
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
