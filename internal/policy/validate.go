package policy

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
	"strings"
	"time"
	"unicode"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy/caps"
	"github.com/tranche/tranche/internal/policy/rules"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
	"github.com/tranche/tranche/internal/safetext"
)

// InvalidError is a rule that a policy breaks.
type InvalidError struct {
	// Key is the setting at fault, as the policy file spells it.
	Key   string
	Cause string
}

// Error returns the cause.
func (e *InvalidError) Error() string { return e.Cause }

func invalid(key, format string, args ...any) error {
	return &InvalidError{Key: key, Cause: fmt.Sprintf(format, args...)}
}

// Validate checks a policy that an operator wrote: its name, and that its
// settings work together. It assumes that each number is within its own range.
// An error is an *InvalidError.
func (p *Policy) Validate() error {
	return cmp.Or(p.validateName(), p.validateAlgorithm(), p.Settings.Validate(), p.validateZone(), p.validateRideThrough(), p.validateFair())
}

// Validate is the part of [Policy.Validate] that also applies to an Envoy domain's defaults.
func (s Settings) Validate() error {
	if err := s.validateAlgorithm(); err != nil {
		return err
	}
	switch {
	case s.Mode != Leased && s.Batch.Method != BatchAuto:
		return invalid("batch", "batch %s needs mode leased: mode %s holds no credit", s.Batch, s.Mode)
	case s.Mode != Leased && s.RideThrough > 0:
		return invalid("ride_through", "ride_through needs mode leased: mode %s holds no credit", s.Mode)
	case s.Sizer != nil && !s.Batch.learned():
		return invalid("sizer", "sizer needs batch eoq or predictive, not %s", s.Batch)
	case s.Sizer != nil && s.Sizer.PredictedDemand > 0 && s.Batch.Method != BatchPredictive:
		return invalid("sizer", "predicted_demand needs batch predictive, not %s", s.Batch)
	case s.OnOutage == RegionalOnly && s.RegionalLimit == 0:
		return invalid("on_outage", "on_outage regional-only needs regional_limit")
	case s.OnOutage != RegionalOnly && s.RegionalLimit > 0:
		return invalid("regional_limit", "regional_limit needs on_outage regional-only, not %s", s.OnOutage)
	}
	return nil
}

func (p *Policy) validateName() error {
	switch name := p.Name; {
	case name == "" || len(name) > MaxNameBytes:
		return invalid("name", "a policy's name must be 1 to %d bytes, not %d", MaxNameBytes, len(name))
	case strings.TrimSpace(name) != name || strings.ContainsFunc(name, isControl):
		return invalid("name", "the policy name %s has a control character, or a space at one end", safetext.Quote(name))
	case p.Imported():
		return invalid("name", "the policy name %s starts with %q, which is kept for imported Envoy rules", safetext.Quote(name), rules.PolicyPrefix)
	}
	return nil
}

// isControl includes the characters that break a line or change its direction.
func isControl(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control)
}

// CheckPlanName reports why a plan cannot have a name.
func CheckPlanName(name string) error {
	switch {
	case name == "" || len(name) > MaxNameBytes:
		return fmt.Errorf("a plan's name must be 1 to %d bytes, not %d", MaxNameBytes, len(name))
	case strings.TrimSpace(name) != name || strings.ContainsFunc(name, isControl):
		return fmt.Errorf("the plan name %s has a control character, or a space at one end", safetext.Quote(name))
	case strings.Contains(name, "*"):
		return fmt.Errorf("the plan name %s has a *: plans are matched exactly, and overrides by pattern", safetext.Quote(name))
	}
	return nil
}

// anyZone shows whether a window can be moved, which a zone that agrees with UTC would not.
var anyZone = time.FixedZone("", 3600)

func (p *Policy) validateZone() error {
	if p.TimeZone != "" && p.Window.In(anyZone) == p.Window {
		return invalid("time_zone", "time_zone %s cannot move a window of %s: it needs day, week, month, quarter or year",
			safetext.Quote(p.TimeZone), p.Window)
	}
	return nil
}

func (p *Policy) validateRideThrough() error {
	switch {
	case p.RideThrough <= LongestRideThrough(p.Window):
		return nil
	case p.Algorithm == Concurrency:
		return invalid("ride_through", "ride_through %s is over the limit of %d times the ttl of %s", p.RideThrough, MaxRideThroughWindows, p.TTL.Short())
	}
	return invalid("ride_through", "ride_through %s is over the limit of %d windows of %s", p.RideThrough, MaxRideThroughWindows, p.Window)
}

// LongestRideThrough returns the most that RideThrough may be for the window.
func LongestRideThrough(window coordinator.Period) Duration {
	return Duration(min(window.Length(), math.MaxInt64/MaxRideThroughWindows) * MaxRideThroughWindows)
}

func (p *Policy) validateFair() error {
	conflict := func(key, why string) error {
		return invalid(key, "this %s setting does not work with fair: %s", key, why)
	}
	switch {
	case p.Kind() != KindFair:
		return nil
	case len(p.Overrides) > 0:
		return conflict("overrides", "tenants share one limit, so give them weights")
	case len(p.Plans) > 0:
		return conflict("plans", "tenants share one limit, so put plans under fair, as weights")
	case p.Mode != Leased:
		return conflict("mode", "a fair policy is always leased")
	case p.Batch.learned():
		return conflict("batch", "its batch is auto or a number")
	case p.MaxKeys != DefaultMaxKeys:
		return conflict("max_keys", "use fair.max_tenants")
	case p.AddressKeys && (p.Fair.Separator != "" || len(p.Fair.Weights)+len(p.Fair.Caps) > 0):
		return invalid("keys", "keys address does not work with fair's separator, weights or caps, which match text: use fair.plans for weights")
	}
	return p.Fair.validatePaths()
}

func (f *Fair) validatePaths() error {
	if err := tenantpath.CheckSeparator(f.Separator); err != nil {
		return invalid("fair", "%v", err)
	}
	for _, node := range slices.Sorted(maps.Keys(f.Weights)) {
		if err := tenantpath.CheckNode(node, f.Separator); err != nil {
			return invalid("fair", "in weights, %v", err)
		}
	}
	if err := caps.Check(f.Caps, f.Separator); err != nil {
		return invalid("fair", "in caps, %v", err)
	}
	return nil
}
