package client_test

import (
	"context"
	"errors"
	"log/slog"
	"testing"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// No test crosses the end of a window this long.
const policies = `
policies:
  - {name: api, limit: 10, window: 365d, mode: strict}
  - {name: tokens, limit: 100, window: 365d, mode: strict}
  - {name: trial, limit: 0, window: 365d, shadow: true}
  - {name: leased, limit: 100000, window: 365d, batch: 1000}
  - {name: streams, algorithm: concurrency, limit: 1, ttl: 1h}
  - {name: brief, algorithm: concurrency, limit: 1, ttl: 8s}
`

const patience = coordinatordtest.Patience

var quiet = slog.New(slog.DiscardHandler)

func open(t *testing.T, config client.Config) *client.Client {
	t.Helper()
	if config.Logger == nil {
		config.Logger = quiet
	}
	c, err := client.New(config)
	fleettest.Must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

// startAgent returns the URL of a ready agent.
func startAgent(t *testing.T, coordinatorURL string, guard access.Config) string {
	t.Helper()
	a, err := agent.New(agent.Config{
		Region: "eu", Listen: serve.Config{Address: "127.0.0.1:0"}, Guard: coordinatordtest.Guard(t, guard),
		Coordinator: remote.Config{URLs: []string{coordinatorURL}}, Timeout: patience, Log: quiet,
	})
	fleettest.Must(t, err)
	coordinatordtest.Run(t, a.Run)
	fleettest.Eventually(t, patience, func(context.Context) error { return a.Ready() })
	return a.URL()
}

// bothWays runs a test against an agent, and again leasing in process. The guard
// is on whichever daemon the client calls.
func bothWays(t *testing.T, guard access.Config, test func(t *testing.T, config client.Config, coord *coordinatordtest.Server)) {
	t.Run("agent", func(t *testing.T) {
		coord := coordinatordtest.Start(t, policies, coordinatord.Config{})
		test(t, client.Config{Agent: startAgent(t, coord.URL(), guard), Timeout: patience}, coord)
	})
	t.Run("in process", func(t *testing.T) {
		coord := coordinatordtest.Start(t, policies, coordinatord.Config{Guard: coordinatordtest.Guard(t, guard)})
		test(t, client.Config{Coordinators: []string{coord.URL()}, Region: "eu", Timeout: patience}, coord)
	})
}

func withClient(t *testing.T, test func(t *testing.T, c *client.Client)) {
	bothWays(t, access.Config{}, func(t *testing.T, config client.Config, _ *coordinatordtest.Server) { test(t, open(t, config)) })
}

func expect(t *testing.T, limiter *client.Limiter, key string, cost int64, want federate.Reason) federate.Decision {
	t.Helper()
	decision, err := limiter.Check(t.Context(), key, cost)
	if allowed := want == federate.ReasonOK || want == federate.ReasonShadow; err != nil || decision.Reason != want || decision.Allowed != allowed {
		t.Fatalf("Check(%q, %d) = %+v, %v; want %v", key, cost, decision, err, want)
	}
	return decision
}

// expectLeft spends exactly what should be left.
func expectLeft(t *testing.T, limiter *client.Limiter, key string, want int64) {
	t.Helper()
	expect(t, limiter, key, want, federate.ReasonOK)
	expect(t, limiter, key, 1, federate.ReasonOverLimit)
}

func expectError(t *testing.T, what string, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("%s: error %v, want %v", what, err, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func lastOf[A, B any](_ A, _ B, err error) error { return err }
