package federate

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"time"
	"unicode/utf8"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/policy/pattern"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/protocol/learn"
	"github.com/tranche/tranche/internal/protocol/seat"
	"github.com/tranche/tranche/internal/protocol/sizing"
	"github.com/tranche/tranche/internal/protocol/stock"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

const maxRideThroughWindows = 64

// settings is a checked Config.
type settings struct {
	Config
	engine    meter.Settings
	overrides *pattern.Table[int64]
	// caps is nil unless the policy has some.
	caps *capSettings
}

func (g *Group) newSettings(c *Config) (*settings, error) {
	s := &settings{Config: *c, overrides: pattern.NewOverrides(c.Overrides, keyterms.ControlOf(&c.controlSlot).AddressKeys)}
	s.Name = cmp.Or(c.Name, "default")
	if c.Window != 0 {
		s.Period = coordinator.Every(c.Window)
	}
	if c.Algorithm == Concurrency {
		// Only ride-through and reports of an outage use this period.
		s.TTL = cmp.Or(c.TTL, stock.DefaultTTL)
		s.Period = coordinator.Every(s.TTL.Truncate(time.Millisecond))
	}
	if err := s.validate(c); err != nil {
		return nil, fmt.Errorf("%w: policy %q: %w", ErrInvalid, s.Name, err)
	}
	terms := coordinator.Terms{
		Limit: c.Limit, HorizonMs: coordinator.BaseHorizonMs + c.RideThrough.Milliseconds(),
		MaxKeys: c.MaxKeys, ResumeOnLoss: c.ResumeOnLoss,
	}
	if c.Allowance == AllowanceAuto && c.Mode == Leased && c.Fair == nil && g.uplink.HasSeats() {
		terms.SetAside = seat.SetAside(s.Period, c.Limit)
	}
	budget := wallet.Budget{Name: s.Name, Period: s.Period, Terms: terms}
	s.engine = meter.Settings{LimitOf: s.limitOf, Control: *keyterms.ControlOf(&c.controlSlot), Seats: s.seats(budget), Policy: holder.Policy{
		Budget: budget, Mode: holder.Mode(c.Mode),
		Rules: sizing.Rules{
			RideThrough: c.RideThrough, Batch: c.Batch, Sizer: sizing.Sizer(c.Sizer), PredictDemand: c.PredictDemand,
			Prices: learn.SizerConfig{OrderCost: c.OrderCost, StrandPenalty: c.StrandPenalty},
		},
	}}
	if s.Algorithm != Fixed {
		s.addStock()
	}
	if s.Fair != nil {
		if err := s.joinPool(g.store, g.region); err != nil {
			return nil, err
		}
		return s, g.addCaps(s)
	}
	return s, nil
}

func (s *settings) seats(budget wallet.Budget) seat.Policy {
	control := keyterms.ControlOf(&s.controlSlot)
	policy := seat.Policy{Budget: budget, RideThrough: s.RideThrough, LimitOf: s.limitOf, Largest: coordinator.MaxLimit, Recorder: control.Recorder}
	if source := control.Source; source != nil {
		policy.Changes = source.Stamp
		policy.LimitOf = func(key string) int64 { return s.engine.TermsOf(key).Standing }
	}
	// A function has no digest, so coordinatord cannot vouch for it. A store takes the caller's word.
	if s.LimitOf == nil {
		policy.Limits, policy.Largest = seat.Digest(s.Limit, s.Overrides, control.Plans, control.AddressKeys), s.Limit
		for _, limits := range [...]map[string]int64{s.Overrides, control.Plans} {
			for _, limit := range limits {
				policy.Largest = max(policy.Largest, limit)
			}
		}
	}
	return policy
}

func (s *settings) validate(given *Config) error {
	amounts := map[string]int64{
		"Limit": s.Limit, "Burst": s.Burst, "Batch": s.Batch, "MaxKeys": s.MaxKeys,
		"RegionalLimit": s.RegionalLimit, "MaxReservation": s.MaxReservation,
	}
	for key, limit := range s.Overrides {
		if limit < 0 || limit > coordinator.MaxLimit {
			amounts[fmt.Sprintf("Overrides[%q]", key)] = limit
		}
	}
	for name, amount := range amounts {
		if amount < 0 || amount > coordinator.MaxLimit {
			return fmt.Errorf("%s is %d, outside 0 to 10^15", name, amount)
		}
	}
	for name, price := range map[string]float64{
		"OrderCost": s.OrderCost, "StrandPenalty": s.StrandPenalty, "HoldCost": s.HoldCost, "OverrunCost": s.OverrunCost,
	} {
		if price < 0 || math.IsNaN(price) || math.IsInf(price, 0) {
			return fmt.Errorf("%s is %v; a price is a positive number", name, price)
		}
	}
	if err := s.validateAlgorithm(given); err != nil {
		return err
	}
	for _, rule := range []struct {
		broken  bool
		message string
	}{
		{len(s.Name) > coordinator.MaxKeyBytes || !utf8.ValidString(s.Name), "a Name is at most 1024 bytes of UTF-8"},
		{s.Period == coordinator.Period{}, "it needs a Window"},
		{given.Window != 0 && given.Period != coordinator.Period{}, "it has both a Window and a Period"},
		{s.Mode > Strict || s.Sizer > Predictive || s.OnOutage > FailOpen || s.Allowance > AllowanceOff, "its Mode, Allowance, Sizer or OnOutage is not one of the constants"},
		{s.LimitOf != nil && len(s.Overrides) > 0, "it has both Overrides and LimitOf"},
		{s.Batch > 0 && s.Sizer != Auto, "it has both a fixed Batch and a Sizer"},
		{s.Mode != Leased && (s.Batch > 0 || s.Sizer != Auto || s.RideThrough != 0), "Batch, Sizer and RideThrough need the Leased mode"},
		{s.PredictDemand != nil && s.Sizer != Predictive, "PredictDemand needs the Predictive sizer"},
		{(s.OnOutage == RegionalOnly) != (s.RegionalLimit > 0), "RegionalOnly and RegionalLimit go together"},
		{s.RideThrough < 0 || s.RideThrough/maxRideThroughWindows > s.Period.Length(), "RideThrough is from 0 to 64 windows"},
	} {
		if rule.broken {
			return errors.New(rule.message)
		}
	}
	if s.Fair != nil {
		if err := s.Fair.validate(given); err != nil {
			return err
		}
	}
	return s.Period.Validate()
}

func (s *settings) limitOf(key string) int64 {
	if s.LimitOf != nil {
		return min(max(s.LimitOf(key), 0), coordinator.MaxLimit)
	}
	if limit, _, ok := s.overrides.Lookup(key); ok {
		return limit
	}
	return s.Limit
}

// validateCheck refuses input that is past a limit.
func validateCheck(key string, cost int64) error {
	switch {
	case key == "" || len(key) > coordinator.MaxKeyBytes:
		return fmt.Errorf("%w: a key has 1 to %d bytes, not %d", ErrInvalid, coordinator.MaxKeyBytes, len(key))
	case !utf8.ValidString(key):
		return fmt.Errorf("%w: a key must be valid UTF-8", ErrInvalid)
	}
	return validateCost(cost)
}

func validateCost(cost int64) error {
	if cost < 0 || cost > coordinator.MaxLimit {
		return fmt.Errorf("%w: a cost is from 0 to 10^15, not %d", ErrInvalid, cost)
	}
	return nil
}
