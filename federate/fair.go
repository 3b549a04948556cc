package federate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/internal/engine/pool"
	"github.com/tranche/tranche/internal/policy/pattern"
	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
	"github.com/tranche/tranche/regionpool"
)

const (
	defaultMaxTenants = 10_000
	mostTenants       = 1_000_000
)

// Fair makes a policy's keys tenants of one budget, which they share by weighted
// max-min fairness over all regions. The zero value gives equal weights.
//
// Each process is a member of the [regionpool.RegionFairPool] with the policy's name
// and window. Members exchange forecasts through
// the coordinator's [coordinator.Board].
// With a coordinator that has none, the policy acts as [ReserveWindow], and a
// tenant's weight counts once in each process that it calls.
type Fair struct {
	// Separator, such as "/", makes tenants paths of up to four nodes. The budget is
	// divided among the top nodes, and each node's share among its children. Weights
	// and Weight then apply to each node, such as "acme" and "acme/search", and count
	// among its siblings. A * matches within one segment. Empty segments, and those
	// past the fourth, are ignored.
	Separator string
	// Weights gives tenants a weight from 1 to 1,000,000. An exact name wins, then
	// the longest pattern with a *.
	Weights map[string]int64
	// Weight takes the place of Weights. It is called again for every tenant several
	// times a second, so its answers may change. It must be quick, give every
	// process the same answer, and not call the limiter. Below 1 means DefaultWeight.
	Weight func(tenant string) int64
	// Caps bounds what a tenant, or with a Separator a node and all beneath it, is admitted
	// in a window over all regions. A pattern gives each match a cap of its own. A cap that
	// [Group.Set] adds to a running policy counts from the next window, and one that the
	// policy starts with counts at once. Every process needs the same Caps, whose ledgers
	// are under the policy name "caps:" + Name.
	Caps map[string]int64
	// DefaultWeight is for all other tenants. The default is 1.
	DefaultWeight int64
	Reserve       Reserve
	// MaxTenants bounds the tenants that a process tells apart. Later ones share one
	// entry of the default weight. The default is 10,000, and the most 1,000,000.
	MaxTenants int
}

// Reserve says how much of a tenant's share is kept for it.
type Reserve uint8

const (
	// ReserveForecast keeps what a tenant is expected to use, and lends the rest.
	ReserveForecast Reserve = iota
	// ReserveWindow keeps a tenant's whole share from its first call to the end of
	// the window, used or not.
	ReserveWindow
)

// FairShare returns a limiter for one process whose tenants share limit equally
// in each window. No tenant is admitted out of another's limit/N, N being the
// number that have called in the window.
func FairShare(limit int64, window time.Duration) (*Limiter, error) {
	return WeightedFairShare(limit, window, nil)
}

// WeightedFairShare is [FairShare] with shares by weight, as in [Fair.Weight].
// What the shares leave over goes to whoever asks first.
func WeightedFairShare(limit int64, window time.Duration, weight func(tenant string) int64) (*Limiter, error) {
	return New(memcoord.New(), Config{Limit: limit, Window: window, Fair: &Fair{Weight: weight, Reserve: ReserveWindow}})
}

func (f *Fair) validate(c *Config) error {
	if err := tenantpath.CheckSeparator(f.Separator); err != nil {
		return fmt.Errorf("Fair.Separator: %w", err)
	}
	for name, weight := range f.Weights {
		if err := tenantpath.CheckNode(name, f.Separator); err != nil {
			return fmt.Errorf("Fair.Weights: %w", err)
		}
		if weight < 1 || weight > fair.MaxWeight {
			return fmt.Errorf("Fair.Weights[%q] is %d, outside 1 to %d", name, weight, fair.MaxWeight)
		}
	}
	switch {
	case f.DefaultWeight < 0 || f.DefaultWeight > fair.MaxWeight:
		return fmt.Errorf("Fair.DefaultWeight is %d, outside 1 to %d", f.DefaultWeight, fair.MaxWeight)
	case f.MaxTenants < 0 || f.MaxTenants > mostTenants:
		return fmt.Errorf("Fair.MaxTenants is %d, outside 1 to %d", f.MaxTenants, mostTenants)
	case f.Reserve > ReserveWindow:
		return errors.New("its Fair.Reserve is not one of the constants")
	case f.Weight != nil && len(f.Weights) > 0:
		return errors.New("it has both Fair.Weights and Fair.Weight")
	case len(c.Overrides) > 0 || c.LimitOf != nil:
		return errors.New("a fair policy has one limit: give tenants weights instead of Overrides or LimitOf")
	case c.Mode != Leased || c.Sizer != Auto:
		return errors.New("a fair policy is always Leased, and sizes its leases from its forecasts")
	case c.MaxKeys != 0:
		return errors.New("a fair policy takes Fair.MaxTenants instead of MaxKeys")
	}
	return f.validateCaps()
}

// joinPool makes the policy a member of the pool with its name in the store.
func (s *settings) joinPool(store regionpool.Store, region string) error {
	joined, err := regionpool.New(store, regionpool.Config{Name: s.Name, Period: s.Period, Limit: s.Limit, ResumeOnLoss: s.ResumeOnLoss})
	if err != nil {
		return fmt.Errorf("%w: policy %q: %w", ErrInvalid, s.Name, err)
	}
	weight := s.Fair.Weight
	if weight == nil {
		weights := pattern.NewPaths(s.Fair.Weights, s.Fair.Separator)
		weight = func(tenant string) int64 {
			weight, _, _ := weights.Lookup(tenant)
			return weight
		}
	}
	s.engine.Pool = (*pool.Pool)(joined)
	s.engine.Fair = fair.Policy{
		Budget: s.engine.Pool.Budget(s.RideThrough), Region: region,
		Separator: s.Fair.Separator, Weight: weight, DefaultWeight: cmp.Or(s.Fair.DefaultWeight, 1),
		ReserveWindow: s.Fair.Reserve == ReserveWindow, MaxTenants: cmp.Or(s.Fair.MaxTenants, defaultMaxTenants),
		RideThrough: s.RideThrough, Batch: s.Batch,
	}
	return nil
}

// boardless is the pool's store on a coordinator that has no board.
type boardless struct{ coordinator.GlobalCoordinator }

func (boardless) Exchange(context.Context, coordinator.Exchange) (coordinator.Notices, error) {
	return coordinator.Notices{}, errors.ErrUnsupported
}

func poolStore(coord coordinator.GlobalCoordinator) regionpool.Store {
	if store, ok := coord.(regionpool.Store); ok {
		return store
	}
	return boardless{coord}
}
