package drill

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/drill/fleet/skew"
)

// A Scenario is one way to break a deployment.
type Scenario struct {
	Name, About string
	// Broken marks a deployment that is wrong on purpose. It runs only by name.
	Broken bool

	window time.Duration // zero means 1 s
	play   func(context.Context, *stage) error
	// script replaces play in a scenario that has claims of its own.
	script func(context.Context, *stage) (Result, error)
}

// Scenarios lists the scenarios in the order that they run.
func Scenarios() []Scenario {
	return []Scenario{
		{Name: "leader-kill", About: "The leader of three nodes is killed, and later returns.", play: leaderKill},
		{Name: "leader-pause", About: "The leader of three nodes freezes, then wakes believing that it still leads.", play: leaderPause},
		{Name: "region-partition", About: "One region's packets to and from the coordinator vanish for a while.", play: regionPartition},
		{Name: "coordinator-outage", About: "The only coordinator is down across several window boundaries.", play: coordinatorOutage},
		{Name: "agent-crash", About: "An agent is killed while it holds credit, and restarts in the same window.", play: agentCrash},
		// The window is long enough for the new store to start inside it.
		{Name: "store-amnesia", About: "The store forgets everything in mid-window, just as an agent dies.", play: storeAmnesia, window: 4 * time.Second},
		{Name: "escrow-loss", About: "The Redis that two agents share credit through is flushed, then killed.", play: escrowLoss},
		{Name: "clock-skew", About: "Every agent's wall clock is an hour and part of a window behind the coordinator's.", play: clockSkew},
		{Name: "rolling-restart", About: "Each coordinator and then each agent restarts in turn.", play: rollingRestart},
		{Name: "seat-loss", About: "Agents that hold seats in a monthly quota are joined by another and restarted, and one is killed.", script: seatLoss},
		{Name: "damaged-disk", About: "A bit flips in the log of each Raft node in turn, and of a node with no peers.", script: damagedDisk},
		{Name: "hung-disk", About: "The Raft leader's disk stops finishing its writes.", script: hungDisk},
		{Name: "distant-nodes", About: "Three Raft nodes 150 ms apart restart in turn, and then the leader is killed.", script: distantNodes},
		{Name: "flood", About: "One policy gets far more new keys than its agent can take to the store.", script: flood},
		{Name: "split-brain", About: "Broken on purpose: each region has a store of its own, so the drill must fail.", play: splitBrain, Broken: true},
		{Name: "seats-unclosed", About: "Broken on purpose: as seat-loss, but every agent restarts by kill -9, so the drill must fail.", script: seatsUnclosed, Broken: true},
	}
}

func kill(p *fleet.Process) func(context.Context) error {
	return func(context.Context) error { p.Kill(); return nil }
}

func plain(do func() error) func(context.Context) error {
	return func(context.Context) error { return do() }
}

// restart is a planned one, on SIGTERM.
func restart(what string, p *fleet.Process, then time.Duration) act {
	return act{what: "restart " + what, then: then, do: func(ctx context.Context) error {
		if err := p.Stop(ctx); err != nil {
			return err
		}
		return p.Restart(ctx)
	}}
}

func leaderKill(ctx context.Context, s *stage) error {
	leader, err := s.deployWithLeader(ctx)
	if err != nil {
		return err
	}
	return s.play(ctx,
		act{what: "kill -9 the leader", do: kill(leader), startsRecovery: true, then: outlast},
		act{what: "restart it", do: leader.Restart})
}

func leaderPause(ctx context.Context, s *stage) error {
	leader, err := s.deployWithLeader(ctx)
	if err != nil {
		return err
	}
	return s.play(ctx,
		act{what: "SIGSTOP the leader", do: plain(leader.Pause), startsRecovery: true, then: outlast},
		act{what: "SIGCONT", do: plain(leader.Resume), then: time.Second})
}

func (s *stage) deployWithLeader(ctx context.Context) (*fleet.Process, error) {
	switch s.Backend {
	case "raft":
		d, err := s.deploy(ctx, fleet.Plan{Coordinators: 3})
		if err != nil {
			return nil, err
		}
		leader, err := d.Leader(ctx)
		if err != nil {
			return nil, err
		}
		return leader.Process, nil
	case "etcd":
		etcd, err := s.fleet.StartEtcd(ctx, 3)
		if err != nil {
			return nil, err
		}
		if _, err := s.deploy(ctx, fleet.Plan{Backend: etcd.URL()}); err != nil {
			return nil, err
		}
		leader, err := etcd.Leader(ctx)
		if err != nil {
			return nil, err
		}
		return leader.Process, nil
	}
	return nil, cannotError("only the raft and etcd back ends elect a leader")
}

func regionPartition(ctx context.Context, s *stage) error {
	d, err := s.deploy(ctx, fleet.Plan{Links: true})
	if err != nil {
		return err
	}
	agent := d.Agents[0]
	return s.play(ctx,
		act{what: "cut off " + agent.Region, do: plain(func() error { agent.Links[0].BlackHole(); return nil }), then: outlast},
		act{what: "heal the link", do: plain(agent.Links[0].Heal), startsRecovery: true})
}

func coordinatorOutage(ctx context.Context, s *stage) error {
	d, err := s.deploy(ctx, fleet.Plan{})
	if err != nil {
		return err
	}
	return s.play(ctx,
		act{what: "kill -9 the coordinator", do: kill(d.Coordinators[0].Process), then: outlast},
		act{what: "restart it", do: d.Coordinators[0].Restart, startsRecovery: true})
}

func agentCrash(ctx context.Context, s *stage) error {
	d, err := s.deploy(ctx, fleet.Plan{})
	if err != nil {
		return err
	}
	agent := d.Agents[0]
	return s.play(ctx, act{what: "kill -9 and restart " + agent.Region, do: agent.Restart, startsRecovery: true, then: time.Second})
}

// storeAmnesia also kills an agent. The other agents tell the emptied store what they
// were granted, so only the fence keeps the dead agent's credit from being granted
// again.
func storeAmnesia(ctx context.Context, s *stage) error {
	forget, err := s.deployForgetful(ctx)
	if err != nil {
		return err
	}
	agent := s.deployment.Agents[0]
	return s.play(ctx,
		act{what: "kill -9 " + agent.Region + " and empty the store", startsRecovery: true, then: outlast, do: func(ctx context.Context) error {
			agent.Kill()
			return forget(ctx)
		}},
		act{what: "restart " + agent.Region, do: agent.Restart})
}

// deployForgetful returns a way to empty the store. Except on Redis, that also deletes
// the coordinator's witness.json, so only the agents still know the old epoch.
func (s *stage) deployForgetful(ctx context.Context) (forget func(context.Context) error, err error) {
	if s.Backend == "redis" {
		redis, err := s.fleet.StartRedis(ctx)
		if err != nil {
			return nil, err
		}
		_, err = s.deploy(ctx, fleet.Plan{Backend: redis.URL()})
		return flush(redis), err
	}
	d, err := s.deploy(ctx, fleet.Plan{})
	if err != nil {
		return nil, err
	}
	emptyStore, storeErr := s.fleet.StartBackend(ctx, s.Backend)
	emptyDir, dirErr := s.fleet.Dir("replacement")
	c := d.Coordinators[0]
	c.SetArgs(append(c.Args(), "--backend", emptyStore, "--data-dir", emptyDir)...)
	return c.Restart, errors.Join(storeErr, dirErr)
}

func flush(redis *fleet.Redis) func(context.Context) error {
	return func(ctx context.Context) error {
		_, err := redis.Do(ctx, "FLUSHALL")
		return err
	}
}

func escrowLoss(ctx context.Context, s *stage) error {
	escrow, err := s.fleet.StartRedis(ctx)
	if err != nil {
		return err
	}
	d, err := s.deploy(ctx, fleet.Plan{Regions: []string{"eu-west"}})
	if err != nil {
		return err
	}
	for range 2 {
		if _, err := d.AddAgent(ctx, "us-east", "--escrow", escrow.URL()); err != nil {
			return err
		}
	}
	return s.play(ctx,
		act{what: "FLUSHALL the escrow", do: flush(escrow), then: time.Second},
		act{what: "kill -9 the escrow", do: kill(escrow.Process), startsRecovery: true, then: 2 * time.Second},
		act{what: "restart it", do: escrow.Restart})
}

// clockSkew keeps the skew away from whole windows, where it would not show.
func clockSkew(ctx context.Context, s *stage) error {
	const ahead = time.Hour + 370*time.Millisecond
	url, err := skew.StartCoordinator(s.fleet, s.policies(), ahead)
	if err != nil {
		return err
	}
	s.budget.Boundary = time.Unix(0, 0).Add(-ahead)
	if s.deployment, err = s.fleet.Deploy(ctx, fleet.Plan{Binaries: s.binaries, CoordinatorURL: url}); err != nil {
		return err
	}
	return s.play(ctx)
}

func rollingRestart(ctx context.Context, s *stage) error {
	d, err := s.deploy(ctx, fleet.Plan{Coordinators: s.replicas()})
	if err != nil {
		return err
	}
	const pause = 500 * time.Millisecond
	var acts []act
	for i, c := range d.Coordinators {
		acts = append(acts, restart(fmt.Sprint("coordinator ", i+1), c.Process, pause))
	}
	for _, agent := range d.Agents {
		acts = append(acts, restart(agent.Region, agent.Process, pause))
	}
	return s.play(ctx, acts...)
}

func splitBrain(ctx context.Context, s *stage) error {
	if _, err := s.deploy(ctx, fleet.Plan{Backend: "memory", Coordinators: 3, Split: true}); err != nil {
		return err
	}
	return s.play(ctx)
}
