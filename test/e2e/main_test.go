// Package e2e tests the built commands as real processes on real stores, from
// the callers' side. Its tests depend on timing, so none runs beside another.
// All of them are in the long tier.
package e2e

import (
	"context"
	"flag"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// patience is how long a test waits for what has no deadline of its own.
const patience = 30 * time.Second

var binaries fleet.Binaries

func TestMain(m *testing.M) {
	flag.Parse()
	if testing.Short() {
		fmt.Println("in the long tier: `make test-all` runs this package")
		return
	}
	var err error
	if binaries, err = fleet.Build(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	m.Run()
}

// deploy starts plan on the commands that TestMain built.
func deploy(t *testing.T, f *fleettest.Fleet, plan fleet.Plan) *fleet.Deployment {
	t.Helper()
	plan.Binaries = binaries
	d, err := f.Deploy(t.Context(), plan)
	f.Must(err)
	return d
}

// tranche runs the operator's tool, expects an exit status and returns the output.
func tranche(t *testing.T, d *fleet.Deployment, wantStatus int, args ...string) string {
	t.Helper()
	output, status, err := d.Tranche(t.Context(), args...)
	if err != nil || status != wantStatus {
		t.Fatalf("tranche %v: status %d, want %d, error %v:\n%s", args, status, wantStatus, err, output)
	}
	return output
}
