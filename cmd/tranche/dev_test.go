package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// runDev runs the command until the test ends, and returns the URL of its first region.
func runDev(t *testing.T, args ...string) (agent fleet.Client) {
	output, err := os.Create(filepath.Join(t.TempDir(), "output"))
	fleettest.Must(t, err)
	root := command()
	root.SetArgs(append([]string{"dev", "--port", "0"}, args...))
	root.SetOut(output)
	root.SetErr(t.Output())
	coordinatordtest.Run(t, func(ctx context.Context) error {
		defer output.Close()
		if status := cli.Run(ctx, root); status != 0 {
			return fmt.Errorf("the exit status is %d", status)
		}
		return nil
	})
	fleettest.Eventually(t, time.Minute, func(context.Context) error {
		banner, _ := os.ReadFile(output.Name())
		match := regexp.MustCompile(`us-east +(\S+)\n`).FindSubmatch(banner)
		if match == nil {
			return fmt.Errorf("the banner is %q", banner)
		}
		agent.URL = string(match[1])
		return nil
	})
	return agent
}

func TestDevAddsARoundTripAndSpendsOnlyItsSampleKey(t *testing.T) {
	const roundTrip = 40 * time.Millisecond
	agent := runDev(t, "--round-trip", roundTrip.String(), "--traffic", "--policies", accesstest.File(t, commandPolicies))
	fleettest.Eventually(t, time.Minute, func(ctx context.Context) error {
		decision, err := agent.Check(ctx, fleet.Check{Policy: "api", Key: "sample"})
		if err == nil && (decision.Limit != 2 || decision.Remaining != 0) {
			err = fmt.Errorf("the sample key has %+v", decision)
		}
		return err
	})
	began := time.Now()
	decision, err := agent.Check(t.Context(), fleet.Check{Policy: "api", Key: "acme", Cost: 2})
	if took := time.Since(began); err != nil || !decision.Allowed || took < roundTrip {
		t.Errorf("a strict check of another key gave %+v and %v after %v", decision, err, took)
	}
}

func TestDevRefusesARoundTripOutOfRange(t *testing.T) {
	for _, bad := range []string{"-1ms", "2s"} {
		runCommand(t, 2, `--round-trip is 0 to 1s, not `+bad, "dev", "--port", "0", "--round-trip="+bad)
	}
}

func TestTheSummaryOfTrafficCountsSlowAndFailedChecks(t *testing.T) {
	call := func(took time.Duration, reason fleet.Reason, checks int, err error) fleet.Call {
		return fleet.Call{Ended: time.Time{}.Add(took), Reasons: map[fleet.Reason]int{reason: checks}, Err: err}
	}
	got := summarize(fleet.Trace{Calls: []fleet.Call{
		call(time.Millisecond, fleet.OK, 7, nil), call(time.Second, fleet.OverLimit, 2, nil), call(0, fleet.Failed, 1, errors.New("no\x1b")),
	}}, 100*time.Millisecond)
	if want := `10 checks, 7 allowed; median 1ms, and 70% took less than the 100ms round trip; 1 failed, the first with: no\x1b`; strings.TrimSpace(got) != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
