package drill

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const (
	monthlyLimit = 10_000
	// killMayCost is a thousandth of the limit.
	killMayCost = monthlyLimit / 1000
	// The timeline follows slowKey, which is called from start to end.
	slowKey, restartedKey, unseenKey = "slow", "restarted", "unseen"
	// slowPause keeps a key well under the rate at which it gets a lease.
	slowPause = 250 * time.Millisecond
	// seatPatience is how long an agent has to take a seat.
	seatPatience = 5 * time.Second
)

// A seatDrill makes its calls between faults and never across one, so that every call
// has an answer and each credit can be accounted for.
type seatDrill struct {
	*stage
	calls  *keyCalls
	probes int
	// slowCalls is the calls that an allowance should have paid, and waited those that it did not.
	slowCalls, waited int
	// seatless says that some agent never took a seat, so none is waited for again.
	seatless bool
}

func seatLoss(ctx context.Context, s *stage) (Result, error) {
	return playSeats(ctx, s, func(ctx context.Context, p *fleet.Process) error { return p.Stop(ctx) })
}

func seatsUnclosed(ctx context.Context, s *stage) (Result, error) {
	return playSeats(ctx, s, func(_ context.Context, p *fleet.Process) error { p.Kill(); return nil })
}

// playSeats ends each agent with stop, in its rolling restart.
func playSeats(ctx context.Context, s *stage, stop func(context.Context, *fleet.Process) error) (Result, error) {
	if s.Algorithm != coordinator.FixedWindow {
		return Result{}, cannotError("it tests a monthly quota, so it needs the algorithm fixed")
	}
	if err := s.deployMonthly(ctx); err != nil {
		return Result{}, err
	}
	d := &seatDrill{stage: s, calls: newKeyCalls()}
	agents := s.deployment.Agents
	acts := []act{{what: "sa-east joins", do: func(ctx context.Context) error {
		_, err := s.deployment.AddAgent(ctx, "sa-east")
		return err
	}}}
	if s.Backend != "memory" {
		acts = append(acts, act{what: "restart each coordinator", do: d.restartCoordinators})
	}
	for _, agent := range agents {
		acts = append(acts, act{what: "restart " + agent.Region, do: func(ctx context.Context) error {
			if err := stop(ctx, agent.Process); err != nil {
				return err
			}
			return agent.Restart(ctx)
		}})
	}
	if err := d.between(ctx, acts, slowKey, restartedKey); err != nil {
		return Result{}, err
	}
	d.note(d.calls.began, "spend all of another key")
	served := d.calls.exhaust(ctx, s.deployment.Agents, restartedKey)

	// The agent dies with a call that it has not reported, which a freed seat would admit again.
	if err := d.between(ctx, []act{{what: "kill -9 and restart " + agents[0].Region, do: agents[0].Restart}}, slowKey); err != nil {
		return Result{}, err
	}
	d.note(d.calls.began, "spend all the rest")
	var spending sync.WaitGroup
	var slowServed, unseenServed bool
	spending.Go(func() { slowServed = d.calls.exhaust(ctx, s.deployment.Agents, slowKey) })
	spending.Go(func() { unseenServed = d.calls.exhaust(ctx, s.deployment.Agents, unseenKey) })
	spending.Wait()
	return d.result(served && slowServed && unseenServed), ctx.Err()
}

func (s *stage) deployMonthly(ctx context.Context) error {
	if left := fleet.Monthly(monthlyLimit).UntilBoundary(); left < 2*time.Minute {
		fmt.Fprintln(s.Progress, "      waiting for the month to end")
		if err := fleet.Sleep(ctx, left+time.Second); err != nil {
			return err
		}
	}
	s.budget = fleet.Monthly(monthlyLimit)
	_, err := s.deploy(ctx, fleet.Plan{
		Coordinators: s.replicas(), Policies: fmt.Sprintf("policies:\n  - {name: %s, limit: %d, window: month}\n", policyName, monthlyLimit),
	})
	return err
}

func (d *seatDrill) restartCoordinators(ctx context.Context) error {
	for _, c := range d.deployment.Coordinators {
		if err := c.Stop(ctx); err != nil {
			return err
		}
		if err := c.Restart(ctx); err != nil {
			return err
		}
	}
	return nil
}

// between calls the keys at every agent, before the acts and after each.
func (d *seatDrill) between(ctx context.Context, acts []act, keys ...string) error {
	if err := d.callSlowly(ctx, keys); err != nil {
		return err
	}
	for _, a := range acts {
		d.note(d.calls.began, a.what)
		if err := a.do(ctx); err != nil {
			return fmt.Errorf("%s: %w", a.what, err)
		}
		if err := d.callSlowly(ctx, keys); err != nil {
			return err
		}
	}
	return nil
}

func (d *seatDrill) callSlowly(ctx context.Context, keys []string) error {
	if err := fleet.Sleep(ctx, slowPause); err != nil {
		return err
	}
	for _, agent := range d.deployment.Agents {
		if err := d.awaitSeat(ctx, agent); err != nil {
			return err
		}
	}
	for _, agent := range d.deployment.Agents {
		for _, key := range keys {
			local, err := d.decidedLocally(ctx, agent, key)
			if err != nil {
				return err
			}
			if d.slowCalls++; !local {
				d.waited++
			}
		}
	}
	return nil
}

// awaitSeat tries new keys until one is admitted with no lease, which only a seat can do.
func (d *seatDrill) awaitSeat(ctx context.Context, agent *fleet.Agent) error {
	for deadline := time.Now().Add(seatPatience); !d.seatless; d.seatless = time.Now().After(deadline) {
		d.probes++
		if local, err := d.decidedLocally(ctx, agent, fmt.Sprint("probe-", d.probes)); local || err != nil {
			return err
		}
		if err := fleet.Sleep(ctx, 50*time.Millisecond); err != nil {
			return err
		}
	}
	return nil
}

// decidedLocally makes one call, and reports whether it was admitted without waiting.
func (d *seatDrill) decidedLocally(ctx context.Context, agent *fleet.Agent, key string) (bool, error) {
	const waits = "tranche_decisions_waited_total"
	before, err := fleet.Scrape(ctx, agent.URL)
	if err != nil {
		return false, err
	}
	call := d.calls.call(ctx, agent, key, 1)
	after, err := fleet.Scrape(ctx, agent.URL)
	return call.Reasons[fleet.OK] > 0 && len(after.Select(waits)) > 0 && after.Sum(waits) == before.Sum(waits), err
}

func (d *seatDrill) result(served bool) Result {
	result := judge("", "", d.calls.trace(slowKey), d.budget)
	result.WindowMs, result.Recovered = 0, served
	lost := map[string]int64{slowKey: max(monthlyLimit-result.Admitted, 0)}
	for _, key := range []string{restartedKey, unseenKey} {
		verdict := fleet.Judge(d.calls.trace(key), d.budget)
		result.Overshoot += verdict.Overshoot
		lost[key] = max(monthlyLimit-verdict.Admitted, 0)
	}
	result.Claims = []Claim{
		{What: fmt.Sprintf("calls on slow keys, of %d, that no allowance paid", d.slowCalls), Got: int64(d.waited)},
		{What: "credit that a key lost to the join and the restarts", Got: lost[restartedKey]},
		{What: "credit that a key in use had lost after the kill", Got: lost[slowKey], Most: killMayCost},
		{What: "credit that an unseen key had lost after the kill", Got: lost[unseenKey], Most: killMayCost},
	}
	return result
}
