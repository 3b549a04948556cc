package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/observe/denials"
	"github.com/tranche/tranche/internal/observe/heavy"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/enforce"
	"github.com/tranche/tranche/internal/usage"
	"github.com/tranche/tranche/overload"
)

// leaser decides in this process, as an agent would.
type leaser struct {
	coord *remote.Coordinator
	group *federate.Group
	usage *usage.Recorder
	stop  context.CancelFunc
	tasks sync.WaitGroup
	// reporting is apart, so that the last report of denials does not hold up the return of credit.
	reporting sync.WaitGroup

	// starting ends when the first policies arrive, the coordinator refuses the client, or
	// Config.Timeout passes.
	starting context.Context
	// missing says why there are no policies, and is nil once there are.
	missing atomic.Pointer[error]
}

func newLeaser(config Config) (*leaser, error) {
	switch {
	case config.Region == "":
		return nil, errors.New("leasing from Coordinators needs a Region")
	case config.Throttle != overload.ThrottleConfig{} || len(config.Interceptors) > 0:
		return nil, errors.New("the Throttle and Interceptors settings need Agent")
	}
	coord, err := remote.New(remote.Config{URLs: config.Coordinators, TLS: config.TLS, Token: config.Token, Logger: config.Logger})
	if err != nil {
		return nil, err
	}
	group, err := federate.NewGroup(coord, federate.GroupConfig{
		Region: config.Region, Escrow: config.Escrow, MaxHeldKeys: config.MaxHeldKeys, Logger: config.Logger,
	})
	if err != nil {
		return nil, errors.Join(err, coord.Close())
	}
	l := &leaser{coord: coord, group: group, usage: usage.NewRecorder(coord, config.Region, config.Logger)}
	l.missing.Store(&ErrUnavailable)
	l.follow(config)
	return l, nil
}

// follow keeps the policies current, and reports the heaviest keys and the denials.
func (l *leaser) follow(config Config) {
	ctx, stop := context.WithCancel(context.Background())
	starting, started := context.WithTimeout(ctx, config.Timeout)
	l.stop, l.starting = stop, starting

	tracker, denied := heavy.NewTracker(), denials.NewCounter()
	observe := func(event federate.Event) { tracker.Observe(event.Policy, event.Key, event.Cost) }
	keys := enforce.NewKeys(l.coord, config.Logger)
	adjust := func(p *policy.Policy, c *federate.Config) {
		c.Observer = denied.Observer(p, observe)
		keys.Attach(p, c, l.usage.For(p))
	}
	apply := func(set *policy.Set) {
		if err := enforce.Apply(l.group, set, adjust); err != nil {
			config.Logger.Error("some Tranche policies were not applied", "error", err)
		}
		l.missing.Store(nil)
		started()
	}
	failed := func(err error) {
		switch {
		case l.missing.Load() == nil:
		case misconfigured(err):
			l.missing.Store(&err)
			started()
		default:
			l.missing.Store(&ErrUnavailable)
		}
	}
	l.tasks.Go(func() { enforce.Follow(ctx, l.coord, keys, config.Logger, apply, failed) })
	l.tasks.Go(func() { l.usage.Run(ctx) })
	l.reporting.Go(func() { denied.Run(ctx, l.coord, config.Region, config.Logger) })
	l.tasks.Go(func() { tracker.Run(ctx, l.coord, config.Region, config.Logger) })
}

func (l *leaser) close() error {
	l.stop()
	l.tasks.Wait()
	err := l.group.Close()
	l.usage.Close()
	l.reporting.Wait()
	return errors.Join(err, l.coord.Close())
}

func (l *leaser) limiter(ctx context.Context, name string) (*federate.Limiter, error) {
	if l.missing.Load() != nil {
		select {
		case <-l.starting.Done():
		case <-ctx.Done():
			return nil, ctx.Err()
		}
		if cause := l.missing.Load(); cause != nil {
			return nil, *cause
		}
	}
	if limiter := l.group.Limiter(name); limiter != nil {
		return limiter, nil
	}
	return nil, fmt.Errorf("%w %q", ErrUnknownPolicy, name)
}

func (l *leaser) resolve(ctx context.Context, checks []Check) ([]federate.Check, error) {
	resolved := make([]federate.Check, len(checks))
	for i, check := range checks {
		limiter, err := l.limiter(ctx, check.Policy)
		if err != nil {
			return nil, err
		}
		resolved[i] = federate.Check{Limiter: limiter, Key: check.Key, Cost: check.Cost}
	}
	return resolved, nil
}

func (l *leaser) check(ctx context.Context, check Check) (federate.Decision, error) {
	limiter, err := l.limiter(ctx, check.Policy)
	if err != nil {
		return federate.Decision{}, err
	}
	return limiter.Check(ctx, check.Key, check.Cost)
}

func (l *leaser) checkAll(ctx context.Context, checks []Check) (bool, []federate.Decision, error) {
	resolved, err := l.resolve(ctx, checks)
	if err != nil {
		return false, nil, err
	}
	return federate.CheckAll(ctx, resolved)
}

func (l *leaser) checkBatch(ctx context.Context, checks []Check) ([]federate.Decision, error) {
	resolved, err := l.resolve(ctx, checks)
	if err != nil {
		return nil, err
	}
	return federate.CheckBatch(ctx, resolved)
}

func (l *leaser) acquire(ctx context.Context, checks []Check) (federate.Admission, error) {
	resolved, err := l.resolve(ctx, checks)
	if err != nil {
		return federate.Admission{}, err
	}
	return federate.Acquire(ctx, resolved)
}

func (l *leaser) renew(_ context.Context, permit string) (federate.Permit, error) {
	return l.group.Renew(permit)
}

func (l *leaser) release(_ context.Context, permit string) error { return l.group.Release(permit) }

func (l *leaser) reserve(ctx context.Context, policy string, estimate Estimate) (federate.Reservation, error) {
	limiter, err := l.limiter(ctx, policy)
	if err != nil {
		return federate.Reservation{}, err
	}
	with, err := l.resolve(ctx, estimate.With)
	if err != nil {
		return federate.Reservation{}, err
	}
	also := make([]federate.Budget, len(estimate.Also))
	for i, budget := range estimate.Also {
		if also[i].Limiter, err = l.limiter(ctx, budget.Policy); err != nil {
			return federate.Reservation{}, err
		}
		also[i].Key = budget.Key
	}
	return limiter.Reserve(ctx, federate.Estimate{Key: estimate.Key, Cost: estimate.Cost, PredictedCost: estimate.PredictedCost, Also: also, With: with})
}

func (l *leaser) settle(ctx context.Context, reservation string, cost int64) (federate.Settlement, error) {
	return l.group.Settle(ctx, reservation, cost)
}

func (l *leaser) debit(ctx context.Context, check Check) (int64, federate.Decision, error) {
	limiter, err := l.limiter(ctx, check.Policy)
	if err != nil {
		return 0, federate.Decision{}, err
	}
	return limiter.Debit(ctx, check.Key, check.Cost)
}

func (l *leaser) debitReservation(ctx context.Context, reservation string, cost int64) (int64, federate.Decision, error) {
	return l.group.DebitReservation(ctx, reservation, cost)
}
