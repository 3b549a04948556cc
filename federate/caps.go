package federate

import (
	"fmt"
	"maps"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/fairmeter"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

// capSettings are a fair policy's caps, and the hidden policy whose keys are the capped nodes.
type capSettings struct {
	*caps.Table
	phase  caps.Phase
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
	// The next change is compared with these, and the caller may reuse its map.
	s.Fair = new(*s.Fair)
	s.Fair.Caps = maps.Clone(s.Fair.Caps)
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
	s.caps, s.engine.Fair.Capped = &capSettings{Table: table, hidden: hidden}, s.hasCapOver
	s.engine.Fair.Cap = func(node string) (int64, bool) {
		limit, capped := table.Of(node)
		return limit, capped && s.caps.counts(node, g.uplink)
	}
	return err
}

func (c *capSettings) counts(node string, clock *uplink.Uplink) bool {
	fromMs := c.CountsFromMs(node)
	return fromMs == 0 || clock.LatestMs() >= fromMs
}

// phaseCaps holds the new caps of s back until the next window, and logs them. old may be nil.
func (g *Group) phaseCaps(old *limiterState, s *settings) {
	nowMs := g.uplink.EarliestMs()
	var last caps.Phase
	if old != nil && old.caps != nil {
		last = old.caps.phase
	}
	switch control, window := &s.engine.Control, s.Period.At(nowMs); {
	case control.CapsDated:
		s.caps.phase = caps.Phase{FromMs: control.CapsFromMs, Earlier: control.EarlierCaps}
	case old != nil && old.Fair != nil && old.Period.At(nowMs) == window:
		s.caps.phase = last.Next(caps.Change{
			Before: old.Fair.Caps, After: s.Fair.Caps, Separator: s.Fair.Separator, SeparatorChanged: old.Fair.Separator != s.Fair.Separator,
			NowMs: nowMs, WindowEndMs: window.EndMs,
		})
	}
	if nowMs >= s.caps.phase.FromMs && g.uplink.Link().Clock.Known() {
		s.caps.phase = caps.Phase{}
	}
	s.caps.Table = s.caps.In(s.caps.phase)
	for _, entry := range s.caps.phase.HeldBack(s.Fair.Caps, s.Fair.Separator) {
		if nowMs < s.caps.phase.FromMs && (old == nil || old.Fair == nil || !hasEntry(old.Fair.Caps, entry)) {
			g.log.Info(caps.Notice, "policy", s.Name, "cap", entry, "from", time.UnixMilli(s.caps.phase.FromMs).UTC())
		}
	}
}

func hasEntry(table map[string]int64, entry string) bool {
	_, has := table[entry]
	return has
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
	l.group.phaseCaps(old, s)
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
		// A cap that does not count yet has no credit here, so its tenant takes the slow path.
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
	window := s.Period.At(l.group.uplink.LatestMs())
	refunded := s.meter.Refund(key, cost)
	for node := range s.caps.Over(key) {
		s.refundCap(node, refunded, window.EndMs)
	}
	return refunded
}
