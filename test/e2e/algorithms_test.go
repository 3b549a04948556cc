package e2e

import (
	"iter"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// Every stock is back within a second, so that faults and bursts meet many refills. It is
// large enough for each agent's seat to have a part.
const stockSize = 24

var stockBudgets = []fleet.Budget{
	{Algorithm: coordinator.TokenBucket, Limit: stockSize, Burst: stockSize, Window: time.Second},
	{Algorithm: coordinator.SlidingWindow, Limit: stockSize, Window: time.Second},
	{Algorithm: coordinator.Concurrency, Limit: 6, TTL: time.Second},
}

// stockPolicies names each policy after its algorithm.
func stockPolicies() string {
	text := "policies:\n"
	for _, budget := range stockBudgets {
		text += budget.Policy(budget.Algorithm.String())
	}
	return text
}

// cycle repeats a schedule. Each step is a millisecond, and the checks that are due then.
func cycle(period time.Duration, due [][2]int) iter.Seq2[time.Duration, int] {
	return func(yield func(time.Duration, int) bool) {
		for start := time.Duration(0); ; start += period {
			for _, step := range due {
				if !yield(start+time.Duration(step[0])*time.Millisecond, step[1]) {
					return
				}
			}
		}
	}
}

// Each agent gets the same schedule, so their bursts coincide.
var (
	// overloaded never lets up, and has a burst on each side of every second.
	overloaded = cycle(time.Second, [][2]int{{10, stockSize}, {150, 3}, {290, 3}, {430, 3}, {570, 3}, {710, 3}, {850, 3}, {990, stockSize}})
	// refilled empties the stock just before and after it is back. It then calls slowly, so that
	// seats and leases hold credit while the rest fills up.
	refilled = cycle(3700*time.Millisecond, [][2]int{{0, stockSize}, {950, stockSize}, {1120, stockSize}, {2400, 1}, {2900, 1}, {3400, 1}})
	// crowded asks for permits steadily, and for several at once about when leases and permits end.
	crowded = cycle(time.Second, [][2]int{{0, 3}, {250, 1}, {500, 1}, {750, 2}})
)

// A stockRig is three agents, 100 ms from the coordinators, under load on every algorithm.
type stockRig struct {
	*fleet.Deployment
	t     *testing.T
	f     *fleettest.Fleet
	loads []stockLoad
}

type stockLoad struct {
	*fleet.Traffic
	key    string
	budget fleet.Budget
}

// start deploys the plan. Each list of arguments adds an agent to the region "shared".
func (r *stockRig) start(plan fleet.Plan, shared ...[]string) {
	plan.Links, plan.RoundTrip, plan.Policies = true, 100*time.Millisecond, stockPolicies()
	// The tests run side by side, and none is about how soon the store answers.
	plan.AgentArgs = []string{"--coordinator-timeout", "2s"}
	r.Deployment = deploy(r.t, r.f, plan)
	for _, args := range shared {
		_, err := r.AddAgent(r.t.Context(), "shared", args...)
		r.f.Must(err)
	}
	r.f.Must(fleet.Sleep(r.t.Context(), stockBudgets[0].UntilBoundary()))
	for _, budget := range stockBudgets {
		if budget.Algorithm == coordinator.Concurrency {
			r.offer(budget, "crowded", crowded)
			continue
		}
		r.offer(budget, "overloaded", overloaded)
		r.offer(budget, "refilled", refilled)
	}
	r.awaitGrants("the start")
}

func (r *stockRig) offer(budget fleet.Budget, key string, due iter.Seq2[time.Duration, int]) {
	load := fleet.Load{Policy: budget.Algorithm.String(), Key: key}
	for _, agent := range r.Agents {
		load.Targets = append(load.Targets, fleet.Target{Region: agent.Name(), Limiter: agent.Client, Due: due})
	}
	if budget.Algorithm == coordinator.Concurrency {
		// Some callers outlast a lease, and some die with their permit.
		load.Work = func() fleet.Work {
			lengthsMs := []int{50, 50, 200, 200, 500, 2000}
			return fleet.Work{For: time.Duration(lengthsMs[rand.N(len(lengthsMs))]) * time.Millisecond, Dies: rand.N(8) == 0}
		}
	}
	r.loads = append(r.loads, stockLoad{load.Start(r.t.Context()), key, budget})
}

// awaitGrants waits until every agent has admitted a new call under every algorithm.
func (r *stockRig) awaitGrants(after string) {
	r.t.Helper()
	since := time.Now()
	for _, load := range r.loads {
		if load.key == "refilled" {
			continue
		}
		if err := load.AwaitGrantsSince(r.t.Context(), since, patience); err != nil {
			r.t.Errorf("%s did not admit after %s: %v", load.budget.Algorithm, after, err)
		}
	}
	r.t.Logf("every agent admitted within %v of %s", time.Since(since).Round(time.Millisecond), after)
}

// awaitNewGrants outwaits the leases from before a fault, whose grants would prove nothing.
func (r *stockRig) awaitNewGrants(after string) {
	r.t.Helper()
	r.f.Must(fleet.Sleep(r.t.Context(), coordinator.BaseHorizonMs*time.Millisecond))
	r.awaitGrants(after)
}

// breakAgents kills one agent, and pauses another until its leases have ended and their
// credit has gone to others.
func (r *stockRig) breakAgents() {
	r.f.Must(r.Agents[1].Pause())
	wake := time.Now().Add(3500 * time.Millisecond)
	r.f.Must(r.Agents[2].Restart(r.t.Context()))
	r.f.Must(fleet.Sleep(r.t.Context(), time.Until(wake)))
	r.f.Must(r.Agents[1].Resume())
	r.awaitGrants("a kill and a pause")
}

// moveStore restarts the coordinators on an empty store. Only Raft keeps one in its data directory.
func (r *stockRig) moveStore(backend string) {
	for _, c := range r.Coordinators {
		c.Kill()
	}
	for _, c := range r.Coordinators {
		args := append(c.Args(), "--backend", backend)
		if backend == "raft" {
			dir, err := r.f.Dir("replacement")
			r.f.Must(err)
			args = append(args, "--data-dir", dir)
		}
		c.SetArgs(args...)
		r.f.Must(c.Relaunch())
	}
	for _, c := range r.Coordinators {
		r.f.Must(c.WaitReady(r.t.Context()))
	}
}

func (r *stockRig) flush(redis *fleet.Redis) {
	_, err := redis.Do(r.t.Context(), "FLUSHALL")
	r.f.Must(err)
}

func (r *stockRig) judge() {
	r.awaitNewGrants("the store's loss")
	fenced := 0
	for _, load := range r.loads {
		r.t.Logf("%s, %s:", load.budget.Algorithm, load.key)
		trace := load.Stop()
		if fleettest.Bounded(r.t, trace, load.budget); trace.Count(fleet.OverLimit) == 0 {
			r.t.Error("nothing was denied for the limit, so the bound was not tested")
		}
		fenced += trace.Count(fleet.Fenced)
	}
	if fenced == 0 {
		r.t.Error("no call met a fence, so the store's loss went unnoticed")
	}
}

func TestEveryAlgorithmKeepsItsBoundThroughFaults(t *testing.T) {
	// Each starts the rig, breaks it, and ends with a store that has forgotten everything.
	plays := map[string]func(*stockRig){
		"memory": func(r *stockRig) {
			r.start(fleet.Plan{Backend: "memory"})
			r.breakAgents()
			r.moveStore("memory")
		},
		"raft": func(r *stockRig) {
			r.start(fleet.Plan{Coordinators: 3})
			r.breakAgents()
			leader, err := r.Leader(r.t.Context())
			r.f.Must(err)
			leader.Kill()
			r.awaitNewGrants("the leader's death")
			r.moveStore("raft")
		},
		"redis": func(r *stockRig) {
			redis := r.f.Redis()
			r.start(fleet.Plan{Backend: redis.URL()})
			r.breakAgents()
			r.flush(redis)
		},
		"postgres": func(r *stockRig) {
			postgres := r.f.Postgres()
			_, err := postgres.Query(r.t.Context(), "CREATE DATABASE empty")
			r.f.Must(err)
			r.start(fleet.Plan{Backend: postgres.URL()})
			r.breakAgents()
			r.moveStore(fleet.PostgresURL(postgres.Addr, "empty"))
		},
		"etcd": func(r *stockRig) {
			etcd, empty := r.f.Etcd(3), r.f.Etcd(1)
			r.start(fleet.Plan{Backend: etcd.URL()})
			r.breakAgents()
			leader, err := etcd.Leader(r.t.Context())
			r.f.Must(err)
			leader.Kill()
			r.awaitNewGrants("the leader's death")
			r.moveStore(empty.URL())
		},
		"escrow": func(r *stockRig) {
			store, escrow := r.f.Redis(), r.f.Redis()
			args := []string{"--escrow", escrow.URL()}
			r.start(fleet.Plan{Backend: store.URL(), Regions: []string{"alone"}}, args, args)
			r.flush(escrow)
			r.breakAgents()
			r.flush(store)
		},
	}
	threeAtOnce(t, []string{"etcd", "postgres", "memory", "raft", "redis", "escrow"}, func(t *testing.T, name string) {
		r := &stockRig{t: t, f: fleettest.New(t)}
		plays[name](r)
		r.judge()
	})
}

// threeAtOnce runs a subtest for each name. These mostly wait, and t.Parallel would run only one for each core.
func threeAtOnce(t *testing.T, names []string, test func(t *testing.T, name string)) {
	var running errgroup.Group
	running.SetLimit(3)
	for _, name := range names {
		running.Go(func() error {
			t.Run(name, func(t *testing.T) { test(t, name) })
			return nil
		})
	}
	_ = running.Wait() // None returns an error.
}
