package federate

import (
	"cmp"
	"errors"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/holder"
	"github.com/tranche/tranche/internal/protocol/part"
	"github.com/tranche/tranche/internal/protocol/stock"
)

func (s *settings) rule() stock.Rule {
	return stock.Rule{
		Algorithm: coordinator.Algorithm(s.Algorithm), Limit: s.Limit, Burst: cmp.Or(s.Burst, s.Limit),
		Window: s.Period.Length(), TTL: s.TTL, RideThrough: s.RideThrough,
	}
}

func (s *settings) validateAlgorithm(given *Config) error {
	rule, hasStock, permits := s.rule(), s.Algorithm != Fixed, s.Algorithm == Concurrency
	for _, conflict := range []struct {
		broken  bool
		message string
	}{
		{s.Algorithm > Concurrency, "its Algorithm is not one of the constants"},
		{s.Burst != 0 && s.Algorithm != Bucket, "Burst needs the Bucket algorithm"},
		{s.Burst != 0 && s.Limit == 0, "a Burst needs a Limit above 0, as other keys' bursts are in proportion to it"},
		{given.TTL != 0 && !permits, "TTL needs the Concurrency algorithm"},
		{permits && (s.TTL < stock.MinTTL || s.TTL > stock.MaxTTL), "TTL is from 1 s to 24 h"},
		{permits && (given.Window != 0 || given.Period != coordinator.Period{}), "Concurrency has no Window or Period"},
		{permits && s.OnOutage == RegionalOnly, "Concurrency cannot be RegionalOnly, as an escrow counts no permits"},
		{hasStock && s.Fair != nil, "a Fair policy needs the Fixed algorithm"},
		{hasStock && (s.Batch > 0 || s.Sizer != Auto), "Batch and Sizer need the Fixed algorithm"},
		{hasStock && s.Period != coordinator.Period{} && s.Period != coordinator.Every(s.Period.Length()) && s.Period != coordinator.Week, "a calendar Period needs the Fixed algorithm"},
		{s.Algorithm == Bucket && rule.Refill() > stock.MaxRefill, "its Burst would take over ten years to refill"},
	} {
		if conflict.broken {
			return errors.New(conflict.message)
		}
	}
	return nil
}

// addStock completes the settings of a policy that has no fixed window.
func (s *settings) addStock() {
	rule, seats := s.rule(), s.engine.Seats
	seats.Period, seats.Largest = coordinator.Every(rule.Refill()), rule.Size(seats.Largest)
	seats.Terms.Limit, seats.Terms.HorizonMs, seats.Terms.SetAside = rule.Burst, rule.LeaseMs(), 0
	if s.Allowance == AllowanceAuto && s.Mode == Leased {
		seats.Terms.SetAside = rule.SetAside()
	}
	if seats.Limits != 0 {
		seats.Limits = rule.Digest(seats.Limits)
	}
	s.engine.Stock, s.engine.Recorder = &part.Policy{Rule: rule, Mode: holder.Mode(s.Mode), Seats: seats}, nil
}
