package main

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sort"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const (
	plotWindow = 2 * time.Second
	// The load begins shortly before a boundary, where the algorithms differ most.
	plotQuiet, plotLength = 1500 * time.Millisecond, 7 * time.Second
	plotWork              = 500 * time.Millisecond
	plotRate              = 50 // calls a second to each agent
)

// plotPart draws each algorithm's admissions over an ideal limiter's, on the same arrivals.
func plotPart() algorithmPart {
	budgets := []labelledBudget{
		{"fixed, 60 per 2 s", fleet.Budget{Limit: 60, Window: plotWindow}},
		{"sliding, 60 in 2 s", slidingOf(60, plotWindow).Budget},
		{"bucket, 60 per 2 s, burst 30", bucketOf(60, plotWindow, 30).Budget},
		{"concurrency 6, 0.5 s each", fleet.Budget{Algorithm: coordinator.Concurrency, Limit: 6, TTL: permitTTL}},
	}
	late := shape{"plot", func(random *rand.Rand, _ int, perSecond float64) schedule {
		return func(yield func(time.Duration, int) bool) {
			for at := range poisson(random, perSecond) {
				if !yield(plotQuiet+at, 1) {
					return
				}
			}
		}
	}}
	return algorithmPart{budgets, func(ctx context.Context, agents []*fleet.Agent) (func(*lab.Lab) error, error) {
		err := fleet.Sleep(ctx, budgets[0].UntilBoundary())
		var traffic []*fleet.Traffic
		for _, b := range budgets {
			load := offerShape(agents, b.Budget, late, plotRate)
			if load.For = plotLength; b.Algorithm == coordinator.Concurrency {
				load.Work = func() fleet.Work { return fleet.Work{For: plotWork} }
			}
			traffic = append(traffic, load.Start(ctx))
		}
		chart := lab.Chart{
			Title: "150 calls a second from 1.5 s on: Tranche (line) and an ideal central limiter (band)",
			X:     lab.Axis{Label: "seconds", Ticks: []float64{1, 2, 3, 4, 5, 6, 7}}, Y: lab.Axis{Label: "calls admitted so far"},
		}
		for i, b := range budgets {
			trace := traffic[i].Wait()
			var admitted []time.Time
			for _, call := range trace.Admissions() {
				admitted = append(admitted, call.Ended)
			}
			series := runningTotal(admitted, trace.Began)
			series.Name, series.Reference = b.label, runningTotal(idealAdmissions(trace, b.Budget, plotWork), trace.Began).Y
			chart.Series, err = append(chart.Series, series), errors.Join(err, sound(trace, b))
		}
		return func(l *lab.Lab) error { return l.Plot("algorithms", chart) }, err
	}}
}

func runningTotal(moments []time.Time, origin time.Time) (series lab.Series) {
	slices.SortFunc(moments, time.Time.Compare)
	for at := time.Second; at <= plotLength; at += 40 * time.Millisecond {
		series.Add(at.Seconds(), float64(sort.Search(len(moments), func(i int) bool { return moments[i].Sub(origin) > at })))
	}
	return series
}
