package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/federate"
)

// A turn includes several of a fair policy's reports.
const fairWarmTurn = time.Second

// fairWarmChecks times a warm fair check from one goroutine and two, in turns with a plain check.
func fairWarmChecks(ctx context.Context, l *lab.Lab) error {
	table := lab.Table{Header: []string{"Reserve", "Tenants", "ns", "Plain check, ns", "Ratio of times", "Checks by 2 goroutines over 1", "Allocations a check"}}
	for _, c := range []struct {
		reserve, tenants string
		fair             federate.Fair
		names            []string
	}{
		{"`forecast`", "10", federate.Fair{}, shuffledKeys(10)},
		{"`forecast`", "10,000", federate.Fair{}, shuffledKeys(10_000)},
		{"`forecast`", "10,000, three deep", federate.Fair{Separator: "/"}, shuffledTeams(10_000)},
		{"`window`", "10,000, three deep", federate.Fair{Separator: "/", Reserve: federate.ReserveWindow}, shuffledTeams(10_000)},
	} {
		cells, err := raceFairChecks(ctx, &c.fair, c.names)
		if err != nil {
			return err
		}
		table.Add(append([]string{c.reserve, c.tenants}, cells...)...)
	}
	return l.Table("fair-warm", table)
}

func raceFairChecks(ctx context.Context, fair *federate.Fair, names []string) (cells []string, err error) {
	plain, err := roomyLimiter()
	if err != nil {
		return nil, err
	}
	defer plain.Close()
	limiter, err := federate.New(memcoord.New(), federate.Config{Limit: coordinator.MaxLimit, Window: time.Minute, Timeout: 10 * time.Second, Fair: fair})
	if err != nil {
		return nil, err
	}
	defer limiter.Close()
	if err := leaseAhead(ctx, limiter, names, time.Second); err != nil {
		return nil, err
	}
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	admittedBefore := limiter.Stats().Admitted
	rates, err := lab.Race(ctx, fairWarmTurn, checksOn(plain, shuffledKeys(1), 1), checksOn(limiter, names, 1), checksOn(limiter, names, 2))
	if err != nil {
		return nil, err
	}
	runtime.ReadMemStats(&after)
	allocations := float64(after.Mallocs-before.Mallocs) / float64(limiter.Stats().Admitted-admittedBefore)
	return []string{
		nanoseconds(rates[1]), nanoseconds(rates[0]),
		fmt.Sprintf("%.2f", rates[0]/rates[1]), fmt.Sprintf("%.2f", rates[2]/rates[1]), fmt.Sprintf("%.3f", allocations),
	}, nil
}

// shuffledTeams is shuffledKeys for tenants three levels deep.
func shuffledTeams(count int) []string {
	names := make([]string, count)
	for i, n := range rand.Perm(count) {
		names[i] = fmt.Sprintf("org%02d/team%d/user%d", n/100, n/10%10, n%10)
	}
	return names
}
