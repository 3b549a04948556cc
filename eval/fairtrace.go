package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fairload"
	"github.com/tranche/tranche/internal/testkit/fairsim"
)

var traceLimit = flag.Int64("limit", 0, "for fair-trace and fair-trace-agents: the budget for a minute; 0 is two thirds of the mean demand")

const traceMinutes, traceScoredFrom = 20, 2

// A fairReplay returns a window for each minute of a trace.
type fairReplay func(fairsim.Trace) ([]fairsim.Window, error)

func fairTraceSimulated(_ context.Context, l *lab.Lab) error {
	return replayFairly(l, "fair-trace", "a fair policy, in the simulator", func(trace fairsim.Trace) ([]fairsim.Window, error) {
		result := trace.Replay(fairsim.Config{Seed: fairFirstSeed})
		if result.Overshoot > 0 {
			return nil, fmt.Errorf("the limit was exceeded by %d", result.Overshoot)
		}
		return result.Windows, result.Invalid
	})
}

func fairTraceAgents(ctx context.Context, l *lab.Lab) error {
	return replayFairly(l, "fair-trace-agents", "a fair policy, on three agents", func(trace fairsim.Trace) (windows []fairsim.Window, err error) {
		err = withBinaries(ctx, func(f *fleet.Fleet, binaries fleet.Binaries) error {
			plan := fairload.TracePlan(trace)
			plan.Binaries = binaries
			d, err := f.Deploy(ctx, plan)
			if err == nil {
				windows, err = fairload.Replay(ctx, d, trace)
			}
			return err
		})
		return windows, err
	})
}

func replayFairly(l *lab.Lab, name, label string, replay fairReplay) error {
	trace, err := loadFairTrace(*traceFile, *traceLimit)
	if err != nil {
		return err
	}
	if *traceFile == "" {
		fmt.Fprintf(l.Out, "no -trace, so the traffic is generated from seed %d and the docs are left alone\n", fairFirstSeed)
		l = &lab.Lab{Out: l.Out}
	}
	fmt.Fprintf(l.Out, "%d calls in %d minutes, under a limit of %d a minute\n", len(trace.Calls), trace.Minutes, trace.Limit)
	windows, err := replay(trace)
	if err != nil {
		return err
	}
	table := lab.Table{Header: []string{"Limiter", "Budget used, worst / median", "Light tenants' cost served", "Error, median"}}
	row := func(label string, windows []fairsim.Window) {
		s := fairsim.Summarize(windows[traceScoredFrom:])
		table.Add(label, fmt.Sprintf("%.1f%% / %.1f%%", 100*s.WorstUsed, 100*s.MedianUsed),
			fmt.Sprintf("%.1f%%", 100*fairsim.LightServed(windows[traceScoredFrom:])), fmt.Sprintf("%.1f%%", 100*s.MedianError))
	}
	row("first come, first served, in one process", trace.FirstCome())
	row(label, windows)
	return l.Table(name, table)
}

func loadFairTrace(path string, limit int64) (fairsim.Trace, error) {
	if limit < 0 || limit > coordinator.MaxLimit {
		return fairsim.Trace{}, fmt.Errorf("-limit is %d, and must be from 0 to %d", limit, int64(coordinator.MaxLimit))
	}
	trace := fairsim.GenerateTrace(fairFirstSeed, traceMinutes)
	if path != "" {
		calls, err := readMinutes(path)
		if err != nil {
			return fairsim.Trace{}, fmt.Errorf("%s: %w", path, err)
		}
		trace = fairsim.NewTrace(calls, int(min(calls[len(calls)-1].AtMs/60_000+1, traceMinutes)))
	}
	if limit > 0 {
		trace.Limit = limit
	}
	return trace, nil
}

// readMinutes reads a log that has a call in a scored minute.
func readMinutes(path string) ([]calllog.Call, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	log, err := calllog.Read(file, calllog.Format{MaxCalls: 200_000, MaxKeyBytes: coordinator.MaxKeyBytes, LeastCost: 1, Regions: true})
	if err != nil {
		return nil, err
	}
	for _, c := range log.Calls {
		if minute := c.AtMs / 60_000; minute >= traceScoredFrom && minute < traceMinutes {
			return log.Calls, nil
		}
	}
	return nil, errors.New("no call falls in minutes 3 to 20, which are scored; is at_ms in milliseconds from the start?")
}
