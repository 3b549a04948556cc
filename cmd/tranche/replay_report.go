package main

import (
	"fmt"
	"io"
	"time"

	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/replay"
)

// datedFromMs begins the year 2000. An earlier time counts from the start of a recording.
const datedFromMs = 946_684_800_000

type replayReport struct {
	Policy    string `json:"policy"`
	Algorithm string `json:"algorithm"`
	Limit     int64  `json:"limit"`
	Burst     int64  `json:"burst,omitempty"`
	Window    string `json:"window"`
	Fair      bool   `json:"fair"`
	// FirstMs and LastMs are the times of the trace's first and last calls.
	FirstMs int64 `json:"firstMs"`
	LastMs  int64 `json:"lastMs"`
	replay.Tally
	HasCosts   bool          `json:"hasCosts"`
	Keys       int           `json:"keys"`
	DeniedKeys int           `json:"deniedKeys"`
	Top        []*replay.Key `json:"top"`

	// bound is the limit in words.
	bound string
}

func newReplayReport(p *policy.Policy, log calllog.Log, result replay.Result, top int) *replayReport {
	listed := result.DeniedKeys
	if top > 0 {
		listed = listed[:min(len(listed), top)]
	}
	rule := p.StockRule()
	report := &replayReport{
		Algorithm: rule.Algorithm.String(), bound: fmt.Sprintf("%d per %s", p.Limit, p.WindowName()),
		Policy: p.Name, Limit: p.Limit, Window: p.WindowName(), Fair: p.Kind() == policy.KindFair,
		FirstMs: log.Calls[0].AtMs, LastMs: log.Calls[len(log.Calls)-1].AtMs, Tally: result.Tally, HasCosts: log.HasCosts,
		Keys: result.Keys, DeniedKeys: len(result.DeniedKeys), Top: append([]*replay.Key{}, listed...),
	}
	if p.HasStock() {
		report.bound = p.Describe(p.Limit) + ","
	}
	if p.Algorithm == policy.Bucket {
		report.Burst = rule.Burst
	}
	return report
}

func (p *replayReport) print(w io.Writer) error {
	part := func(denied, all int64) string {
		return fmt.Sprintf("%d of %d (%.2f%%)", denied, all, 100*float64(denied)/float64(max(all, 1)))
	}
	r, scope, figure := newReport(w), "for each key", "LIMIT"
	if p.Fair {
		scope, figure = "shared fairly", "WEIGHT"
	}
	r.row("policy", fmt.Sprintf("%s, %s %s", p.Policy, p.bound, scope))
	r.row("trace", p.when(p.FirstMs)+" to "+p.when(p.LastMs))
	r.row("calls denied", part(p.Denied, p.Calls))
	if p.HasCosts {
		r.row("cost denied", part(p.DeniedCost, p.Cost))
	} else {
		r.row("cost", "1 for each call, as the trace has no column cost")
	}
	r.row("keys denied", part(int64(p.DeniedKeys), int64(p.Keys)))
	if len(p.Top) > 0 {
		r.row()
		r.row("KEY", "DENIED", "CALLS", figure, "WINDOWS", "FIRST DENIED", "LAST DENIED")
	}
	for _, key := range p.Top {
		amount := fmt.Sprint(key.Limit)
		if p.Fair {
			amount = fmt.Sprint(key.Weight)
		} else if p.Burst > 0 {
			amount += fmt.Sprint(", burst ", key.Burst)
		}
		r.row(key.Key, fmt.Sprint(key.Denied), fmt.Sprint(key.Calls), fmt.Sprintf("%s (%s)", amount, key.Origin),
			fmt.Sprint(key.DeniedWindows), p.when(key.FirstDeniedMs), p.when(key.LastDeniedMs))
	}
	if more := p.DeniedKeys - len(p.Top); more > 0 {
		r.row(fmt.Sprintf("and %d more; --top 0 lists all", more))
	}
	return r.flush()
}

func (p *replayReport) when(atMs int64) string {
	if p.LastMs < datedFromMs {
		return "+" + (time.Duration(atMs) * time.Millisecond).String()
	}
	return clockTime(atMs)
}
