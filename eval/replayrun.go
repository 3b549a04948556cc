package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const replayTimeout = 5 * time.Second

// A replayRun is one deployment of a setup.
type replayRun struct {
	*fleet.Deployment
	setup     replaySetup
	allowance string
	start     time.Time
}

// replay returns a row for each policy, from a new deployment.
func (s replaySetup) replay(ctx context.Context, allowance string, calls []calllog.Call) (rows []replayRow, err error) {
	err = withBinaries(ctx, func(f *fleet.Fleet, binaries fleet.Binaries) error {
		run := &replayRun{setup: s, allowance: allowance}
		if err := run.deploy(ctx, f, binaries); err != nil {
			return err
		}
		run.start = replayStart(time.Now())
		rows, err = run.measure(ctx, calls)
		return err
	})
	return rows, err
}

// replayStart picks a boundary of 20 s from which the whole replay lies in one minute,
// which is the hardest case for a limit per minute.
func replayStart(now time.Time) time.Time {
	const step = 20 * time.Second
	start := now.Truncate(step).Add(step)
	for start.Sub(start.Truncate(time.Minute))+replaySpan > time.Minute {
		start = start.Add(step)
	}
	return start
}

func (r *replayRun) deploy(ctx context.Context, f *fleet.Fleet, binaries fleet.Binaries) (err error) {
	policies := "policies:\n"
	for _, p := range r.setup.policies {
		settings := fmt.Sprintf("ride_through: %v, allowance: %s", p.rideThrough, r.allowance)
		if p.calendar == "" {
			policies += p.budget.Policy(p.name, settings)
		} else {
			policies += fmt.Sprintf("  - {name: %s, limit: %d, window: %s, %s}\n", p.name, p.budget.Limit, p.calendar, settings)
		}
	}
	r.Deployment, err = f.Deploy(ctx, fleet.Plan{Binaries: binaries, Policies: policies, Regions: []string{}, Links: true, RoundTrip: replayRoundTrip})
	if err != nil {
		return err
	}
	for region := range calllog.Regions {
		var args []string
		if r.setup.escrows {
			escrow, err := f.StartRedis(ctx)
			if err != nil {
				return err
			}
			args = []string{"--escrow", escrow.URL()}
		}
		for range r.setup.agentsPerRegion {
			if _, err := r.LaunchAgent(fmt.Sprint("region-", region), args...); err != nil {
				return err
			}
		}
	}
	for _, agent := range r.Agents {
		if err := agent.WaitReady(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (r *replayRun) sleepUntil(ctx context.Context, sinceStart time.Duration) error {
	return fleet.Sleep(ctx, time.Until(r.start.Add(sinceStart)))
}

// measure returns a row for each policy.
func (r *replayRun) measure(ctx context.Context, calls []calllog.Call) ([]replayRow, error) {
	answers := make([][]fleet.Call, len(r.setup.policies))
	var warm []replayCounts
	var cutFrom, cutTo time.Time
	group, running := errgroup.WithContext(ctx)
	for i, p := range r.setup.policies {
		group.Go(func() (err error) {
			answers[i], err = r.offer(running, p.name, calls)
			return err
		})
	}
	group.Go(func() (err error) {
		if err := r.sleepUntil(running, replayWarmUp); err != nil {
			return err
		}
		if warm, err = r.readCounts(running); err == nil && r.setup.cut {
			cutFrom, cutTo, err = r.cutOff(running)
		}
		return err
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	final, err := r.readCounts(ctx)
	if err != nil {
		return nil, err
	}
	rows := make([]replayRow, len(answers))
	for i, p := range r.setup.policies {
		rows[i] = replayRow{
			setup: r.setup, policy: p, allowance: r.allowance, counts: final[i].since(warm[i]),
			replayVerdict: judgeReplay(calls, answers[i], p.budget, cutFrom, cutTo),
		}
	}
	return rows, nil
}

// offer makes each call when it falls due, however slowly earlier ones are answered.
func (r *replayRun) offer(ctx context.Context, policy string, calls []calllog.Call) ([]fleet.Call, error) {
	var inFlight sync.WaitGroup
	defer inFlight.Wait()
	send := func(agent *fleet.Agent, key string, cost int64) fleet.Call {
		ctx, cancel := context.WithTimeout(ctx, replayTimeout)
		defer cancel()
		return agent.Target(0).Call(ctx, fleet.Check{Policy: policy, Key: key, Cost: cost}, 1)
	}
	if err := r.sleepUntil(ctx, 0); err != nil {
		return nil, err
	}
	// With one call each at the start, the policy's first 2 s are the same in every agent.
	for i, agent := range r.Agents {
		inFlight.Go(func() { send(agent, fmt.Sprint("first-", i), 1) })
	}
	random := rand.New(rand.NewPCG(replaySeed, 0))
	answers := make([]fleet.Call, len(calls))
	for i, call := range calls {
		if err := r.sleepUntil(ctx, time.Duration(call.AtMs)*time.Millisecond); err != nil {
			return nil, err
		}
		agent := r.Agents[call.Region*r.setup.agentsPerRegion+random.IntN(r.setup.agentsPerRegion)]
		inFlight.Go(func() { answers[i] = send(agent, call.Key, call.Cost) })
	}
	return answers, r.sleepUntil(ctx, replaySpan)
}

// cutOff makes all traffic to the coordinator vanish for a while, and says when.
func (r *replayRun) cutOff(ctx context.Context) (from, to time.Time, err error) {
	if err := r.sleepUntil(ctx, replayCutAt); err != nil {
		return from, to, err
	}
	for _, agent := range r.Agents {
		agent.Links[0].BlackHole()
	}
	from = time.Now()
	err = fleet.Sleep(ctx, replayCutFor)
	to = time.Now()
	for _, agent := range r.Agents {
		err = errors.Join(err, agent.Links[0].Heal())
	}
	return from, to, err
}

// replayCounts are the daemons' own counts for one policy.
type replayCounts struct{ decisions, waited, requests int }

func (c replayCounts) since(earlier replayCounts) replayCounts {
	return replayCounts{c.decisions - earlier.decisions, c.waited - earlier.waited, c.requests - earlier.requests}
}

// readCounts returns the counts of each policy, over all the daemons.
func (r *replayRun) readCounts(ctx context.Context) ([]replayCounts, error) {
	urls := []string{r.Coordinators[0].URL}
	for _, agent := range r.Agents {
		urls = append(urls, agent.URL)
	}
	counts := make([]replayCounts, len(r.setup.policies))
	// In turn, as thirty scrapes at once would delay the calls that are being timed.
	for i, url := range urls {
		metrics, err := fleet.Scrape(ctx, url)
		if err != nil {
			return nil, fmt.Errorf("%w; is the machine busy?", err)
		}
		const waited = "tranche_decisions_waited_total"
		if i > 0 && len(metrics.Select(waited)) == 0 {
			return nil, fmt.Errorf("an agent has no metric %s", waited)
		}
		for p, policy := range r.setup.policies {
			sum := func(name string) int { return int(metrics.Sum(name, fmt.Sprintf("policy=%q", policy.name))) }
			counts[p].decisions += sum("tranche_decisions_total")
			counts[p].waited += sum(waited)
			counts[p].requests += sum("tranche_coordinator_lease_requests_total") + sum("tranche_coordinator_seat_requests_total")
		}
	}
	return counts, nil
}
