package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fairload"
	"github.com/tranche/tranche/internal/testkit/fairsim"
)

const (
	fairFirstSeed = 1_000_000
	fairWorkloads = 200
)

func fairTable(first string) lab.Table {
	return lab.Table{Header: []string{first, "`forecast`: used", "error", "`window`: used", "error"}}
}

// fairRow scores the windows that each reserve gave, forecast first.
func fairRow(name string, windows [2][]fairsim.Window) []string {
	row := []string{name}
	for _, scored := range windows {
		s := fairsim.Summarize(scored)
		row = append(row,
			fmt.Sprintf("%.1f%% / %.1f%%", 100*s.WorstUsed, 100*s.MedianUsed), fmt.Sprintf("%.2f%% / %.2f%%", 100*s.WorstError, 100*s.MedianError))
	}
	return row
}

func fairSimulated(ctx context.Context, l *lab.Lab) error {
	table := fairTable("Workload")
	var failure error
	var mu sync.Mutex
	sound := func(name string, result *fairsim.Result) {
		if result.Overshoot > 0 || result.Invalid != nil {
			mu.Lock()
			defer mu.Unlock()
			failure = errors.Join(failure, fmt.Errorf("%s has overshoot %d", name, result.Overshoot), result.Invalid)
		}
	}
	for _, w := range fairsim.Named() {
		var windows [2][]fairsim.Window
		for reserve := range windows {
			result := fairsim.Run(fairsim.Config{Seed: fairFirstSeed, Workload: w, ReserveWindow: reserve == 1})
			sound(w.Name, &result)
			windows[reserve] = result.Settled()
		}
		table.Add(fairRow(w.Name, windows)...)
	}
	for _, scenario := range []fairsim.Scenario{
		fairsim.Steady, fairsim.Noisy, fairsim.Lumpy, fairsim.TenantStops, fairsim.RegionDies, fairsim.RegionDead,
	} {
		var windows [2][]fairsim.Window
		var runs sync.WaitGroup
		for reserve := range windows {
			runs.Go(func() {
				for seed := uint64(fairFirstSeed); seed < fairFirstSeed+fairWorkloads && ctx.Err() == nil; seed++ {
					scored, result := scenario.Run(seed, reserve == 1)
					sound(fmt.Sprint(scenario.Name, ", seed ", seed), &result)
					windows[reserve] = append(windows[reserve], scored...)
				}
			})
		}
		runs.Wait()
		if ctx.Err() != nil {
			return ctx.Err()
		}
		row := fairRow(scenario.Name, windows)
		fmt.Fprintln(l.Out, strings.Join(row, "  ")) // Each row takes a while.
		table.Add(row...)
	}
	return errors.Join(failure, l.Table("fair", table))
}

func fairAgents(ctx context.Context, l *lab.Lab) error {
	const windows, settledFrom, randomWorkloads = 7, 2, 5
	binaries, err := fleet.Build(ctx)
	if err != nil {
		return err
	}
	var random []fairsim.Workload
	for i := range uint64(randomWorkloads) {
		random = append(random, fairsim.Random(fairFirstSeed+i))
	}
	var names []string
	scored := map[string][2][]fairsim.Window{}
	for i, workloads := range [][]fairsim.Workload{fairsim.Named(), random} {
		for reserve := range 2 {
			run := fairload.Run{Workloads: workloads, ReserveWindow: reserve == 1, Windows: windows, Shrink: 1, Seed: fairFirstSeed}
			results, err := offerToAgents(ctx, binaries, run)
			if err != nil {
				return err
			}
			for w, result := range results {
				name := [...]string{workloads[w].Name, fmt.Sprint(randomWorkloads, " random workloads")}[i]
				row, seen := scored[name]
				if !seen {
					names = append(names, name)
				}
				row[reserve] = append(row[reserve], result[settledFrom:]...)
				scored[name] = row
			}
		}
	}
	table := fairTable("Workload")
	for _, name := range names {
		table.Add(fairRow(name, scored[name])...)
	}
	return l.Table("fair-agents", table)
}

func offerToAgents(ctx context.Context, binaries fleet.Binaries, run fairload.Run) (windows [][]fairsim.Window, err error) {
	f, err := fleet.New()
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, f.Close()) }()
	plan := run.Plan()
	plan.Binaries = binaries
	d, err := f.Deploy(ctx, plan)
	if err != nil {
		return nil, err
	}
	return run.Offer(ctx, d)
}
