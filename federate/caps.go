package federate

import (
	"fmt"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/fairmeter"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// capSettings are a fair policy's caps, and the hidden policy whose keys are the capped nodes.
type capSettings struct {
	*caps.Table
	hidden *settings
}

func (f *Fair) validateCaps() error {
	for node, limit := range f.Caps {
		if limit < 0 || limit > coordinator.MaxLimit {
			return fmt.Errorf("Fair.Caps[%q] is %d, outside 0 to 10^15", node, limit)
		}
	}
	if err := caps.Check(f.Caps, f.Separator); err != nil {
		return fmt.Errorf("Fair.Caps: %w", err)
	}
	return nil
}

// addCaps completes the settings of a policy that has joined its pool. The hidden policy has
// no outage or shadow setting, as the fair one's decide each call.
func (g *Group) addCaps(s *settings) error {
	if len(s.Fair.Caps) == 0 {
		return nil
	}
	table := caps.New(s.Fair.Caps, s.Fair.Separator)
	hidden, err := g.newSettings(&Config{
		Name: caps.PolicyName(s.Name), Limit: s.Limit, Period: s.Period, Allowance: AllowanceOff,
		RideThrough: s.RideThrough, ResumeOnLoss: s.ResumeOnLoss,
		LimitOf: func(node string) int64 {
			if limit, capped := table.Of(node); capped {
				return limit
			}
			return s.Limit
		},
	})
	s.caps, s.engine.Fair.Cap, s.engine.Fair.Capped = &capSettings{table, hidden}, table.Of, s.hasCapOver
	return err
}

// refuseCapsName keeps a policy out of the ledgers of another's caps. The group is locked.
func (g *Group) refuseCapsName(s *settings) error {
	fair, isHidden := caps.FairName(s.Name)
	if l := g.Limiter(fair); isHidden && l != nil && l.state.Load().caps != nil {
		return fmt.Errorf("%w: the name %q is kept for the caps of the policy %q", ErrInvalid, s.Name, fair)
	}
	if s.caps != nil && g.Limiter(s.caps.hidden.Name) != nil {
		return fmt.Errorf("%w: policy %q: its caps need the name %q, which another policy has", ErrInvalid, s.Name, s.caps.hidden.Name)
	}
	return nil
}

// applyCaps returns the state of the hidden policy, or nil if s has no caps. old may be nil.
func (l *Limiter) applyCaps(old *limiterState, s *settings) *limiterState {
	if s.caps == nil {
		return nil
	}
	if old != nil && old.Fair != nil {
		for _, entry := range caps.Added(old.Fair.Caps, s.Fair.Caps, old.Fair.Separator, s.Fair.Separator) {
			l.group.log.Info(caps.FirstWindow, "policy", s.Name, "cap", entry)
		}
	}
	hidden := s.caps.hidden
	if old != nil && old.capped != nil && old.capped.meter.Revise(&hidden.engine) {
		return &limiterState{settings: hidden, meter: old.capped.meter}
	}
	// Its counts are its own, or Stats would show each call twice.
	return &limiterState{settings: hidden, meter: l.group.keys.NewTable(&hidden.engine, new(meter.Counts))}
}

func (s *settings) hasCapOver(key string) bool {
	if s.caps != nil {
		for range s.caps.Over(key) {
			return true
		}
	}
	return false
}

// admitCapped is the warm path of a capped tenant, which its meter's own refuses.
func (s *limiterState) admitCapped(key string, cost int64) (limit, remaining, resetAtMs int64) {
	var nodes [tenantpath.MaxDepth]string
	var paidUntilMs [tenantpath.MaxDepth]int64
	paid, fits := 0, true
	limit, remaining = coordinator.MaxLimit, coordinator.MaxLimit
	for node := range s.caps.Over(key) {
		most, left, untilMs := s.capped.meter.Admit(node, cost)
		if fits = most > 0; !fits {
			break
		}
		nodes[paid], paidUntilMs[paid], limit, remaining = node, untilMs, min(limit, most), min(remaining, left)
		if paid++; untilMs != paidUntilMs[0] {
			fits = false
			break
		}
	}
	if fits && paid > 0 {
		if most, left := s.meter.(*fairmeter.Meter).AdmitCapped(key, cost, paidUntilMs[0]); most > 0 {
			return min(limit, most), min(remaining, left), paidUntilMs[0]
		}
	}
	for i := range paid {
		s.refundCap(nodes[i], cost, paidUntilMs[i])
	}
	return 0, 0, 0
}

// refundCap gives credit back to a node's cap, in the window that ends at resetAtMs.
func (s *limiterState) refundCap(node string, amount, resetAtMs int64) {
	taken := s.capped.meter.Receipt(node, amount, resetAtMs)
	taken.Undo(amount)
}

// refund is [Limiter.Refund] for valid input.
func (l *Limiter) refund(s *limiterState, key string, cost int64) int64 {
	if s.caps == nil {
		return s.meter.Refund(key, cost)
	}
	// The window is read first, so that a boundary cannot move the refund into a later one.
	window := s.Period.At(l.group.uplink.EarliestMs())
	refunded := s.meter.Refund(key, cost)
	for node := range s.caps.Over(key) {
		s.refundCap(node, refunded, window.EndMs)
	}
	return refunded
}
