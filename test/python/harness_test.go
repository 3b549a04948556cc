package python

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"testing"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/tier"
)

// No test crosses the end of a window this long.
const testPolicies = `
policies:
  - {name: api, limit: 3, window: 365d, mode: strict}
  - {name: tokens, limit: 100, window: 365d, mode: strict}
  - {name: daily, limit: 60, window: 365d, mode: strict}
  - {name: peers, limit: 3, window: 365d, keys: address}
  - {name: huge, limit: 1000000000000000, window: 365d, mode: strict}
  - {name: none, limit: 0, window: 365d}
  - {name: trial, limit: 0, window: 365d, shadow: true}
  - {name: streams, algorithm: concurrency, limit: 1, ttl: 1h}
  - {name: brief, algorithm: concurrency, limit: 1, ttl: 6s}
`

const (
	patience = coordinatordtest.Patience
	token    = "a-token-for-the-tests"
)

var quiet = slog.New(slog.DiscardHandler)

// world is a coordinator, an agent that lets anyone in, and a Python with the tests' libraries.
type world struct {
	*fleettest.Fleet
	coord *coordinatordtest.Server
	agent string
	// python is the interpreter, and project is clients/python.
	python, project string
}

func newWorld(t *testing.T, policies string) *world {
	tier.Long(t)
	t.Parallel()
	root, err := fleet.ModuleRoot()
	fleettest.Must(t, err)
	w := &world{Fleet: fleettest.New(t), python: filepath.Join(root, ".tools/python/bin/python"), project: filepath.Join(root, "clients/python")}
	if _, err := os.Stat(w.python); err != nil {
		tier.Lacks(t, "%v (`scripts/install python` installs it)", err)
	}
	w.coord = coordinatordtest.Start(t, policies, coordinatord.Config{Log: quiet})
	w.agent = w.startAgent(t, access.Config{})
	return w
}

func (w *world) startAgent(t *testing.T, guard access.Config) (url string) {
	a, err := agent.New(agent.Config{
		Region: "eu", Listen: serve.Config{Address: "127.0.0.1:0"}, Guard: coordinatordtest.Guard(t, guard),
		Coordinator: remote.Config{URLs: []string{w.coord.URL()}}, Timeout: patience, Log: quiet,
	})
	fleettest.Must(t, err)
	coordinatordtest.Run(t, a.Run)
	fleettest.Eventually(t, patience, func(context.Context) error { return a.Ready() })
	return a.URL()
}

// inCheckout runs Python on the package's source and its tests.
func (w *world) inCheckout(name string, env []string, args ...string) fleet.Spec {
	path := fmt.Sprintf("PYTHONPATH=%[1]s/src:%[1]s/tests", w.project)
	return fleet.Spec{Name: name, Path: w.python, Args: args, Env: append([]string{path, "PYTHONDONTWRITEBYTECODE=1"}, env...)}
}

func (w *world) run(t *testing.T, spec fleet.Spec) string {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 6*patience)
	defer cancel()
	output, err := w.Run(ctx, spec)
	if err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
	return output
}
