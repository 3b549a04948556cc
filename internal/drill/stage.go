package drill

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const (
	policyName     = "drill"
	limitPerSecond = 250
	permitLimit    = 20
	permitTTL      = time.Second
	// meanWork is how long a caller holds a permit. Some hold theirs long enough to renew it.
	meanWork = 400 * time.Millisecond
	// leadIn puts the first fault in a window that has credit both spent and left.
	leadIn = 1300 * time.Millisecond
	// outlast is long enough for all credit that was leased before a fault to expire.
	outlast = 3 * time.Second
	// recoveryPatience is how long service has to come back.
	recoveryPatience = 20 * time.Second
	// busyPatience replaces it when timings are ignored.
	busyPatience = 90 * time.Second
)

// A stage is one scenario's deployment and load.
type stage struct {
	Drill
	binaries   fleet.Binaries
	fleet      *fleet.Fleet
	budget     fleet.Budget
	deployment *fleet.Deployment
	traffic    *fleet.Traffic
	events     []Event
	// couldResume is the moment that recovery is measured from, if there is one.
	couldResume time.Time
}

func budgetFor(algorithm coordinator.Algorithm, window time.Duration) fleet.Budget {
	budget := fleet.Budget{Algorithm: algorithm, Limit: int64(limitPerSecond * window.Seconds()), Window: window}
	switch algorithm {
	case coordinator.TokenBucket:
		budget.Burst = limitPerSecond
	case coordinator.Concurrency:
		budget.Limit, budget.Window, budget.TTL = permitLimit, 0, permitTTL
	default:
	}
	return budget
}

func randomWork() fleet.Work { return fleet.Work{For: rand.N(2 * meanWork)} }

// An act is one thing done to the deployment.
type act struct {
	what string
	do   func(context.Context) error
	// startsRecovery says that service should come back by itself after this act.
	startsRecovery bool
	// then is how long the load goes on before the next act.
	then time.Duration
}

// deploy starts a plan, on a new store unless the plan names one.
func (s *stage) deploy(ctx context.Context, plan fleet.Plan) (d *fleet.Deployment, err error) {
	plan.Binaries, plan.Policies = s.binaries, cmp.Or(plan.Policies, s.policies())
	if plan.Backend == "" {
		if plan.Backend, err = s.fleet.StartBackend(ctx, s.Backend); err != nil {
			return nil, err
		}
	}
	s.deployment, err = s.fleet.Deploy(ctx, plan)
	return s.deployment, err
}

// patience is how long service has to come back.
func (s *stage) patience() time.Duration {
	if s.IgnoreTimings {
		return busyPatience
	}
	return recoveryPatience
}

// replicas is how many coordinators a rolling restart goes through.
func (s *stage) replicas() int {
	if s.Backend == "memory" {
		return 1
	}
	return 3
}

// note records and prints an event, timed from the start of the load.
func (s *stage) note(began time.Time, what string) {
	at := time.Since(began)
	s.events = append(s.events, Event{AtMs: at.Milliseconds(), What: what})
	fmt.Fprintf(s.Progress, "      %4.1fs %s\n", at.Seconds(), what)
}

func (s *stage) policies() string {
	return "policies:\n" + s.budget.Policy(policyName)
}

// load overloads one key.
func (s *stage) load() fleet.Load {
	if s.Algorithm == coordinator.Concurrency {
		load := s.deployment.Load(policyName, "key", overload*permitLimit/meanWork.Seconds())
		load.Work, load.Stagger = randomWork, true
		return load
	}
	load := s.deployment.Load(policyName, "key", overload*limitPerSecond)
	load.Tick = 40 * time.Millisecond // light enough for a small machine
	return load
}

// play starts the load and performs the acts. With none, the fault is in the deployment.
func (s *stage) play(ctx context.Context, acts ...act) error {
	if s.Algorithm == coordinator.FixedWindow {
		if err := fleet.Sleep(ctx, s.budget.UntilBoundary()); err != nil {
			return err
		}
	}
	s.traffic = s.load().Start(ctx)
	began := s.traffic.Trace().Began
	if err := fleet.Sleep(ctx, leadIn); err != nil {
		return err
	}
	if len(acts) == 0 {
		return fleet.Sleep(ctx, outlast)
	}
	for _, a := range acts {
		s.note(began, a.what)
		if a.startsRecovery {
			s.couldResume = time.Now()
		}
		if err := a.do(ctx); err != nil {
			return fmt.Errorf("%s: %w", a.what, err)
		}
		if err := fleet.Sleep(ctx, a.then); err != nil {
			return err
		}
	}
	return nil
}

// finish keeps the load on until every region has been granted a check since its
// last fault, and a second has passed without one. The result shows a time-out.
func (s *stage) finish(ctx context.Context) (fleet.Trace, error) {
	lastAct := time.Now()
	patient, cancel := context.WithTimeout(ctx, s.patience())
	defer cancel()
	for fleet.Sleep(patient, 100*time.Millisecond) == nil {
		took, recovered := s.traffic.Trace().Recovery(lastAct)
		if recovered && time.Since(lastAct)-took > time.Second {
			break
		}
	}
	return s.traffic.Stop(), ctx.Err()
}
