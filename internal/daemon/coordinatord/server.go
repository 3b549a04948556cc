// Package coordinatord is the coordinator daemon: it puts the policies in
// front of a back end, and serves both to agents and operators.
package coordinatord

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/daemon/denialbook"
	"github.com/tranche/tranche/internal/daemon/history"
	"github.com/tranche/tranche/internal/daemon/raftadmin"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/engine/kindguard"
	"github.com/tranche/tranche/internal/observe/statuspage"
	"github.com/tranche/tranche/internal/observe/telemetry"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
)

// Config describes a coordinator.
type Config struct {
	Listen serve.Config
	Guard  *access.Guard
	// Policies is watched for changes. FixedPolicies, if set, is served instead.
	// With neither, the policies are those in the store.
	Policies      policyfile.Source
	FixedPolicies *policy.Set
	// Open opens the store. It is tried again unless its error wraps
	// [coordinator.ErrInvalid] or [coordinator.ErrNewerFormat].
	Open func(context.Context) (coordinator.Backend, error)
	// DataDir keeps what must outlast the store's memory. Empty keeps nothing.
	DataDir string
	// FenceOnStart declares that the store has lost writes, before the first grant.
	FenceOnStart bool
	// TrustClock accepts any leap of the store's clock, as when a laptop wakes.
	TrustClock bool
	Telemetry  telemetry.Config
	Log        *slog.Logger
}

// Server is one coordinator.
type Server struct {
	config   Config
	log      *slog.Logger
	http     *serve.Server
	watcher  *policyfile.Watcher
	witness  *witness
	kinds    *kindguard.Guard
	registry *registry.Registry
	history  *history.History
	recalls  recallWatcher
	denials  *denialbook.Book
	// stored is nil unless the policies come from the store.
	stored  *storedPolicies
	sources *sourceBoard

	telemetry *telemetry.Telemetry
	measured  *telemetry.Store
	page      *statuspage.Page

	rules atomic.Pointer[rules]
	// policyError is why the files as they stand are not in force.
	policyError atomic.Pointer[error]
	// barredAtMs is about when a caller of release 1 last asked under a policy with caps.
	barredAtMs atomic.Int64
	// store is nil until the back end is open, and fenced if that was asked for.
	store    atomic.Pointer[coordinator.Backend]
	health   health
	stopping chan struct{}
}

// New reads the policies and the data directory, and binds the address. Run serves it.
func New(config Config) (*Server, error) {
	s := &Server{config: config, log: config.Log, kinds: kindguard.New(config.Log, true), stopping: make(chan struct{})}
	var err error
	set := config.FixedPolicies
	if set == nil && config.Policies.File == "" && config.Policies.EnvoyDir == "" {
		s.stored = &storedPolicies{}
		s.rules.Store(unreadRules())
	} else if set == nil {
		if s.watcher, err = policyfile.NewWatcher(config.Policies); err != nil {
			return nil, err
		}
		set = s.watcher.Current()
	}
	if s.http, err = serve.Listen(config.Listen, config.Guard, s.ready, s.log); err != nil {
		return nil, err
	}
	s.sources = newSourceBoard(s.backend, s.ownSource)
	if s.witness, err = openWitness(config.DataDir); err == nil {
		s.registry, err = registry.Open(registry.Config{DataDir: config.DataDir, Shelves: s.shelves, NowMs: s.nowMs, Log: s.log})
	}
	if err == nil && set != nil {
		err = s.Adopt(set)
	}
	if err == nil {
		s.telemetry, err = telemetry.New(config.Telemetry, "coordinatord", s.log)
	}
	if err != nil {
		return nil, errors.Join(err, s.http.Close())
	}
	s.denials = denialbook.New(denialbook.Config{Shelves: s.shelves, NowMs: s.nowMs, Log: s.log})
	s.history = history.New(history.Config{Shelves: s.shelves, NowMs: s.nowMs, Policies: s.Policies, Rule: s.usageRule, KeyChanges: s.registry.Page, Log: s.log})
	s.routes()
	return s, nil
}

// routes is where every service and page is mounted.
func (s *Server) routes() {
	s.http.HandleRPC(tranchev1connect.NewCoordinatorServiceHandler(coordinatorService{s}, serve.Options(), s.telemetry.RPC()))
	s.http.HandleRPC(tranchev1connect.NewAdminServiceHandler(adminService{s}, serve.Options(), s.telemetry.RPC()))
	s.http.HandleRPC(tranchev1connect.NewKeyServiceHandler(keyService{s}, serve.Options(), s.telemetry.RPC()))
	s.http.HandleRPC(raftadmin.NewHandler(s.storeIfOpen, s.audit, serve.Options(), s.telemetry.RPC()))
	s.http.HandleRPC(tranchev1connect.NewDenialServiceHandler(denialService{s}, serve.Options(), s.telemetry.RPC()))
	s.http.HandleRPC(tranchev1connect.NewPolicyServiceHandler(newPolicyService(s), serve.Options(), s.telemetry.RPC()))
	s.http.HandleRPC(tranchev1connect.NewUsageServiceHandler(s, serve.Options(), s.telemetry.RPC()))
	s.observe()
}

// URL is where the server is reached.
func (s *Server) URL() string { return s.http.URL() }

// Ready says why the server cannot grant, or nil.
func (s *Server) Ready() error { return s.http.Ready() }

// Policies returns those in force.
func (s *Server) Policies() *policy.Set { return s.rules.Load().set }

// Reload reads the policy files now, as for SIGHUP.
func (s *Server) Reload() {
	if s.watcher != nil {
		s.watcher.Reload()
	}
}

// Attach gives a store to a server that will be called directly, and not run.
func (s *Server) Attach(store coordinator.Backend) { s.store.Store(&store) }

// Handler is the routes of such a server.
func (s *Server) Handler() http.Handler { return s.http.Handler() }

// Close releases the address of a server that will not be run.
func (s *Server) Close() error {
	s.telemetry.Close()
	return s.http.Close()
}

// Run serves until ctx ends or the back end proves unusable.
func (s *Server) Run(ctx context.Context) error {
	s.log.Info("coordinator listening", "url", s.URL())
	tasks, ctx := errgroup.WithContext(ctx)
	serving, stopServing := context.WithCancel(context.WithoutCancel(ctx))
	defer stopServing()
	context.AfterFunc(ctx, func() {
		// A Raft leader serves through its own hand-over.
		if leader, ok := s.storeIfOpen().(interface{ StepDown() }); ok {
			leader.StepDown()
		}
		close(s.stopping)
		stopServing()
	})
	opening, opened := context.WithTimeout(ctx, promptOpening)
	defer opened()
	tasks.Go(func() error {
		<-opening.Done()
		return s.http.Serve(serving)
	})
	tasks.Go(func() error { return s.monitorStore(ctx, opened) })
	tasks.Go(func() error {
		s.Tend(ctx)
		return nil
	})
	err := tasks.Wait()
	if store, notOpen := s.backend(); notOpen == nil {
		err = errors.Join(err, store.Close())
	}
	s.telemetry.Close()
	s.log.Info("coordinator stopped")
	return err
}

// Tend does the work that no call starts, until ctx ends. Run calls it.
func (s *Server) Tend(ctx context.Context) {
	var chores sync.WaitGroup
	defer chores.Wait()
	for _, chore := range []func(context.Context){s.registry.Run, s.history.Run, s.denials.Run, s.sources.run, s.page.Run} {
		chores.Go(func() { chore(ctx) })
	}
	if s.stored != nil {
		chores.Go(func() { s.followStored(ctx) })
	}
	if s.watcher != nil {
		chores.Go(func() { s.watcher.Run(ctx, s.reload) })
	}
}

var errNotOpen = errors.New("the back end is not open yet")

// backend returns the store, or errNotOpen.
func (s *Server) backend() (coordinator.Backend, error) {
	if store := s.store.Load(); store != nil {
		return *store, nil
	}
	return nil, errNotOpen
}
