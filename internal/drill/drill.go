package drill

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
)

// Backends are the kinds of store that a drill can start.
var Backends = []string{"raft", "memory", "redis", "postgres", "etcd"}

// A Drill runs scenarios, each on a throwaway deployment on loopback.
type Drill struct {
	// Backend is one of Backends.
	Backend string
	// Algorithm is that of the policy under load.
	Algorithm coordinator.Algorithm
	// IgnoreTimings reports the claims that depend on the machine's speed, and lets none of them fail a scenario.
	IgnoreTimings bool
	// Progress gets a line for each thing that the drill does.
	Progress io.Writer
	// Finished, if set, sees each result as soon as it is known.
	Finished func(Result)
}

// A cannotError says why a scenario does not apply to a back end or a machine.
type cannotError string

func (e cannotError) Error() string { return string(e) }

// Run runs the named scenarios. With no names it runs all that are meant to
// pass, and skips those that it cannot. After an error, the report holds the
// scenarios that had finished.
func (d Drill) Run(ctx context.Context, names ...string) (Report, error) {
	if !slices.Contains(Backends, d.Backend) {
		// The value is not repeated: it may be a URL with a password.
		return Report{}, fmt.Errorf("a drill starts a store of its own, so the back end is one of %s; drill watch tests a live deployment", strings.Join(Backends, ", "))
	}
	report := NewReport("a throwaway deployment on loopback, with the " + d.Backend + " back end")
	chosen, err := choose(names)
	if err != nil {
		return report, err
	}
	binaries, err := findBinaries(ctx, d.Progress)
	if err != nil {
		return report, err
	}
	for i, scenario := range chosen {
		fmt.Fprintf(d.Progress, "[%d/%d] %s: %s\n", i+1, len(chosen), scenario.Name, scenario.About)
		result, err := d.perform(ctx, scenario, binaries)
		_, missing := errors.AsType[*fleet.MissingError](err)
		_, cannot := errors.AsType[cannotError](err)
		switch {
		case (missing || cannot) && len(names) == 0:
			report.Skipped = append(report.Skipped, Skipped{scenario.Name, err.Error()})
			fmt.Fprintf(d.Progress, "      skipped: %v\n", err)
		case ctx.Err() != nil:
			return report, fmt.Errorf("interrupted in %s", scenario.Name)
		case err != nil:
			return report, fmt.Errorf("%s: %w", scenario.Name, err)
		default:
			report.Scenarios = append(report.Scenarios, result)
			if d.Finished != nil {
				d.Finished(result)
			}
		}
	}
	return report, nil
}

func choose(names []string) ([]Scenario, error) {
	all := Scenarios()
	if len(names) == 0 {
		return slices.DeleteFunc(all, func(s Scenario) bool { return s.Broken }), nil
	}
	var chosen []Scenario
	for _, name := range names {
		i := slices.IndexFunc(all, func(s Scenario) bool { return s.Name == name })
		if i < 0 {
			known := make([]string, len(all))
			for i, s := range all {
				known[i] = s.Name
			}
			return nil, fmt.Errorf("no scenario is named %q; there are %s", name, strings.Join(known, ", "))
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}

func (d Drill) perform(ctx context.Context, scenario Scenario, binaries fleet.Binaries) (result Result, err error) {
	f, err := fleet.New()
	if err != nil {
		return Result{}, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	s := &stage{Drill: d, binaries: binaries, fleet: f, budget: budgetFor(d.Algorithm, cmp.Or(scenario.window, time.Second))}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if scenario.script != nil {
		result, err = scenario.script(ctx, s)
	} else {
		result, err = s.underLoad(ctx, scenario.play)
	}
	if err != nil {
		return Result{}, err
	}
	result.Name, result.About, result.Events = scenario.Name, scenario.About, append(result.Events, s.events...)
	for i := range result.Claims {
		result.Claims[i].Ignored = d.IgnoreTimings && result.Claims[i].Timing
	}
	result.Passed = result.Overshoot == 0 && result.Recovered && result.claimsHeld()
	if !result.Passed && !scenario.Broken {
		fmt.Fprintf(d.Progress, "%s failed. The ends of its logs:\n%s", scenario.Name, f.Logs(30))
	}
	return result, nil
}

// underLoad plays a scenario that overloads one key, and times its recovery.
func (s *stage) underLoad(ctx context.Context, play func(context.Context, *stage) error) (Result, error) {
	if err := play(ctx, s); err != nil {
		return Result{}, err
	}
	trace, err := s.finish(ctx)
	if err != nil {
		return Result{}, err
	}
	result := judge("", "", trace, s.budget)
	took, recovered := trace.Recovery(cmp.Or(s.couldResume, trace.Began))
	if s.couldResume.IsZero() {
		took, _ = longestFault(trace)
	}
	result.RecoveryMs, result.Recovered = took.Milliseconds(), recovered
	return result, nil
}
