// Package agent is the region daemon: it follows the coordinator's policies, and
// answers checks from leased credit.
package agent

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/daemon/envoy"
	"github.com/tranche/tranche/internal/observe/denials"
	"github.com/tranche/tranche/internal/observe/heavy"
	"github.com/tranche/tranche/internal/observe/telemetry"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/enforce"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
	"github.com/tranche/tranche/internal/usage"
	"github.com/tranche/tranche/regional"
)

// Config describes an agent.
type Config struct {
	Region      string
	Listen      serve.Config
	Guard       *access.Guard
	Coordinator remote.Config
	// Escrow may be nil. The caller closes it after Run.
	Escrow regional.RegionalEscrow
	// MaxKeys and Timeout are MaxHeldKeys and Timeout of [federate.GroupConfig].
	MaxKeys int
	Timeout time.Duration
	// TrustedProxies are those whose X-Forwarded-For /auth believes.
	TrustedProxies address.Proxies
	// EnvoyListen is the address of Envoy's gRPC service. Empty means none.
	EnvoyListen string
	Envoy       envoy.Options
	Telemetry   telemetry.Config
	// DenialInterval is the least time between two logged denials of one kind. Zero logs none.
	DenialInterval time.Duration
	Log            *slog.Logger
}

// Agent is one region's daemon.
type Agent struct {
	config Config
	log    *slog.Logger
	http   *serve.Server
	coord  *remote.Coordinator
	group  *federate.Group
	keys   *enforce.Keys
	usage  *usage.Recorder
	heavy  *heavy.Tracker
	denied *denials.Counter
	envoy  *envoy.Service
	// envoyListener is nil without Config.EnvoyListen.
	envoyListener net.Listener

	telemetry *telemetry.Telemetry
	denials   *telemetry.Denials
	// untrustedProxy warns of a missing --trusted-proxies.
	untrustedProxy sync.Once

	// policies is nil until the first have arrived, and missing then says why.
	policies atomic.Pointer[policy.Set]
	missing  atomic.Pointer[error]
}

var errNoPolicies = errors.New("the agent has yet to get its policies from the coordinator")

// New binds the address and starts calling the coordinator. Run serves it.
func New(config Config) (*Agent, error) {
	a := &Agent{config: config, log: config.Log.With("region", config.Region), heavy: heavy.NewTracker(), denied: denials.NewCounter()}
	config.Coordinator.Logger = a.log
	var err error
	if a.coord, err = remote.New(config.Coordinator); err != nil {
		return nil, fmt.Errorf("--coordinator: %w", err)
	}
	if a.http, err = serve.Listen(config.Listen, config.Guard, a.ready, a.log); err != nil {
		return nil, errors.Join(err, a.coord.Close())
	}
	if a.telemetry, err = telemetry.New(config.Telemetry, "regionagent", a.log); err != nil {
		return nil, errors.Join(err, a.http.Close(), a.coord.Close())
	}
	a.keys = enforce.NewKeys(a.coord, a.log)
	a.usage = usage.NewRecorder(a.coord, config.Region, a.log)
	a.denials = telemetry.NewDenials(a.log, config.DenialInterval)
	a.group, err = federate.NewGroup(a.telemetry.Trips(config.Region, a.coord), federate.GroupConfig{
		Region: config.Region, Escrow: config.Escrow, MaxHeldKeys: config.MaxKeys, Timeout: config.Timeout, Logger: a.log,
	})
	if err != nil {
		a.telemetry.Close()
		return nil, errors.Join(err, a.http.Close(), a.coord.Close())
	}
	if err := a.openEnvoy(); err != nil {
		return nil, errors.Join(err, a.Close())
	}
	a.routes()
	return a, nil
}

// routes is where every service and page is mounted.
func (a *Agent) routes() {
	a.http.HandleRPC(tranchev1connect.NewLimiterServiceHandler(limiterService{a}, serve.Options(), a.telemetry.RPC()))
	a.telemetry.Agent(a.config.Region, a.group, a.Ready, a.coord.InUse)
	a.http.Handle("GET /metrics", access.CheckOrRead, a.telemetry.Metrics())
	a.http.HandleForwarded("/auth", access.Check, http.HandlerFunc(a.serveAuth))
	a.envoyRoutes()
}

// URL is where the agent is reached.
func (a *Agent) URL() string { return a.http.URL() }

// Ready says why the agent should get no traffic, or nil.
func (a *Agent) Ready() error { return a.http.Ready() }

// Close releases an agent that will not be run.
func (a *Agent) Close() error {
	defer a.telemetry.Close()
	return errors.Join(a.http.Close(), a.closeEnvoy(), a.group.Close(), a.coord.Close())
}

// Run serves until ctx ends. It then finishes its calls and gives its credits back.
func (a *Agent) Run(ctx context.Context) error {
	a.log.Info("agent listening", "url", a.URL(), "coordinator", a.coord.InUse())
	listeners, ctx := errgroup.WithContext(ctx)
	listeners.Go(func() error { return a.http.Serve(ctx) })
	listeners.Go(func() error { return a.serveEnvoy(ctx) })

	var chores sync.WaitGroup
	chores.Go(func() {
		enforce.Follow(ctx, a.coord, a.keys, a.log, a.apply, func(err error) { a.missing.Store(&err) })
	})
	chores.Go(func() { a.denials.Run(ctx) })
	chores.Go(func() { a.heavy.Run(ctx, a.coord, a.config.Region, a.log) })
	// The last report of denials waits for the last call, and does not hold up the return of credit.
	var reporting sync.WaitGroup
	counting, stopCounting := context.WithCancel(context.WithoutCancel(ctx))
	reporting.Go(func() { a.denied.Run(counting, a.coord, a.config.Region, a.log) })
	chores.Go(func() { a.usage.Run(counting) })

	err := listeners.Wait()
	stopCounting()
	chores.Wait()
	a.envoy.Close()
	err = errors.Join(err, a.group.Close())
	a.usage.Close()
	reporting.Wait()
	err = errors.Join(err, a.coord.Close())
	a.telemetry.Close()
	a.log.Info("agent stopped")
	return err
}

func (a *Agent) ready() error {
	if a.policies.Load() != nil {
		return nil
	}
	if cause := a.missing.Load(); cause != nil {
		return fmt.Errorf("%w: %w", errNoPolicies, *cause)
	}
	return errNoPolicies
}

// apply puts each new set of policies in force. Old policies go last, since Envoy
// calls count against them until the rules have been switched.
func (a *Agent) apply(set *policy.Set) {
	err := enforce.Add(a.group, set, func(p *policy.Policy, config *federate.Config) {
		config.Observer = a.denied.Observer(p, a.observe)
		a.keys.Attach(p, config, a.usage.For(p))
	})
	if err != nil {
		a.log.Error("some policies were not applied", "error", err)
	}
	if err := a.envoy.Update(set, a.keys.Source); err != nil {
		a.log.Error("the Envoy rules were not applied, so the old ones and their policies stay", "error", err)
	} else {
		enforce.Prune(a.group, set)
	}
	a.policies.Store(set)
	a.log.Info("policies loaded", "digest", set.Digest)
}

// observe sees every decision, on the caller's goroutine.
func (a *Agent) observe(event federate.Event) {
	a.heavy.Observe(event.Policy, event.Key, event.Cost)
	a.denials.Observe(&event)
}
