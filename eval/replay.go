package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/drill/fleet"
)

var traceFile = flag.String("trace", "", "for the replays and fair traces: a CSV `file` with the columns at_ms, key, region and cost")

const (
	replaySeed      = 1
	replaySpan      = 40 * time.Second
	replayWarmUp    = 2 * time.Second
	replayRoundTrip = 100 * time.Millisecond
	// A replay starts on a boundary of 20 s, so this cut has one in its middle.
	replayCutAt, replayCutFor = 12500 * time.Millisecond, 15 * time.Second
)

// A replayPolicy is a row of the table.
type replayPolicy struct {
	label, name string
	budget      fleet.Budget
	// calendar, if set, is the window as the policy file spells it.
	calendar    string
	rideThrough time.Duration
}

// A replaySetup is a deployment, each of whose policies gets the whole log.
type replaySetup struct {
	policies        []replayPolicy
	agentsPerRegion int
	escrows, cut    bool
}

func replaySetups() []replaySetup {
	short := fleet.Budget{Limit: 60, Window: 20 * time.Second}
	return []replaySetup{
		{agentsPerRegion: 1, policies: []replayPolicy{
			{label: "60 per 20 s", name: "short", budget: short},
			{label: "10,000 a month", name: "monthly", budget: fleet.Monthly(10_000), calendar: "month"},
			{label: "20 a minute", name: "tight", budget: fleet.Budget{Limit: 20, Window: time.Minute}},
		}},
		{agentsPerRegion: 1, cut: true, policies: []replayPolicy{
			{label: "60 per 20 s, cut off for 15 s", name: "riding", budget: short, rideThrough: 30 * time.Second},
		}},
		{agentsPerRegion: 10, escrows: true, policies: []replayPolicy{
			{label: "60 a minute, 30 agents on 3 escrows", name: "shared", budget: fleet.Budget{Limit: 60, Window: time.Minute}},
		}},
	}
}

// replayTrace replays a folded log on real daemons, with allowances and without.
func replayTrace(ctx context.Context, l *lab.Lab) error {
	return replayAll(ctx, l, "replay", replaySetups())
}

// replayAlgorithms does the same for a bucket and a sliding window.
func replayAlgorithms(ctx context.Context, l *lab.Lab) error {
	bucket, sliding := bucketOf(1, time.Second, 20), slidingOf(60, 20*time.Second)
	setup := replaySetup{agentsPerRegion: 1, policies: []replayPolicy{
		{label: bucket.label, name: "bucket", budget: bucket.Budget},
		{label: sliding.label, name: "sliding", budget: sliding.Budget},
	}}
	return replayAll(ctx, l, "replay-algorithms", []replaySetup{setup})
}

func replayAll(ctx context.Context, l *lab.Lab, name string, setups []replaySetup) error {
	calls, err := loadTrace(*traceFile)
	if err != nil {
		return err
	}
	if *traceFile == "" {
		fmt.Fprintf(l.Out, "no -trace, so the traffic is generated from seed %d and the docs are left alone\n", replaySeed)
		l = &lab.Lab{Out: l.Out}
	}
	var rows []replayRow
	for _, setup := range setups {
		var measured [2][]replayRow
		for i, allowance := range []string{"auto", "off"} {
			if measured[i], err = setup.replay(ctx, allowance, calls); err != nil {
				return fmt.Errorf("%s, allowance %s: %w", setup.policies[0].label, allowance, err)
			}
			for _, row := range measured[i] {
				fmt.Fprintln(l.Out, row)
			}
		}
		for p := range setup.policies {
			rows = append(rows, measured[0][p], measured[1][p])
		}
	}
	return publishReplay(l, name, rows)
}

func loadTrace(path string) ([]calllog.Call, error) {
	if path == "" {
		return calllog.Fold(calllog.Generate(replaySeed), replaySpan), nil
	}
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	// 100,000 calls folded into 40 s are already 2,500 a second for each policy. Folding puts a number before each key.
	log, err := calllog.Read(file, calllog.Format{MaxCalls: 100_000, MaxKeyBytes: coordinator.MaxKeyBytes - 24, LeastCost: 1, Regions: true})
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	calls := calllog.Fold(log.Calls, replaySpan)
	if calls[len(calls)-1].AtMs < replayWarmUp.Milliseconds() {
		return nil, fmt.Errorf("%s: every call falls in the first %v, which are left out; is at_ms in milliseconds?", path, replayWarmUp)
	}
	return calls, nil
}

// publishReplay only prints the tables if any row has overshoot.
func publishReplay(l *lab.Lab, name string, rows []replayRow) error {
	var exceeded error
	table := lab.Table{Header: []string{"Limit", "`allowance`", "Calls", "Waited", "Took 50 ms or more", "Wrongly denied", "Overshoot", "Requests per check"}}
	for _, r := range rows {
		table.Add(r.policy.label, r.allowance, fmt.Sprint(r.all.calls), percent(r.counts.waited, r.counts.decisions), percent(r.slow, r.all.calls),
			fmt.Sprint(r.all.wronglyDenied), fmt.Sprint(r.overshoot), fmt.Sprintf("%.3f", float64(r.counts.requests)/float64(max(r.counts.decisions, 1))))
		if r.overshoot > 0 {
			exceeded = errors.Join(exceeded, fmt.Errorf("the limit was exceeded by %d at %s, allowance %s", r.overshoot, r.policy.label, r.allowance))
			l = &lab.Lab{Out: l.Out}
		}
	}
	err := errors.Join(exceeded, l.Table(name, table))
	if local := localShares(rows); len(local.Rows) > 0 {
		err = errors.Join(err, l.Table(name+"-local", local))
	}
	return err
}

// localShares takes the rows in pairs, with allowances and without.
func localShares(rows []replayRow) lab.Table {
	table := lab.Table{Header: []string{"Share of calls", "`allowance: auto`", "`allowance: off`"}}
	served := func(s service) string {
		return fmt.Sprintf("%s of %d", percent(s.calls-s.wronglyDenied, s.calls), s.calls)
	}
	inRegion := func(r replayRow) string {
		return fmt.Sprintf("%s of %d", percent(r.all.calls-r.slow, r.all.calls), r.all.calls)
	}
	for i := 0; i+1 < len(rows); i += 2 {
		auto, off := rows[i], rows[i+1]
		if auto.setup.cut {
			table.Add("served during the cut", served(auto.inCut), served(off.inCut))
			table.Add("the same, on keys unseen before it", served(auto.unseenInCut), served(off.unseenInCut))
		}
		if auto.setup.escrows {
			table.Add("answered inside their region, with 30 agents", inRegion(auto), inRegion(off))
		}
	}
	return table
}

func percent(part, whole int) string {
	if whole == 0 {
		return "none"
	}
	return fmt.Sprintf("%.2f%%", 100*float64(part)/float64(whole))
}
