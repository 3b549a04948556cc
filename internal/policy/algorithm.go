package policy

import (
	"cmp"
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stock"
)

// Algorithm says when spent credit comes back.
type Algorithm string

// The algorithms. Fixed is empty, which keeps it out of a set's JSON and digest.
const (
	Fixed       Algorithm = ""
	Bucket      Algorithm = "bucket"
	Sliding     Algorithm = "sliding"
	Concurrency Algorithm = "concurrency"
)

// The bounds and default of a [Policy.TTL].
const (
	MinTTL     = Duration(stock.MinTTL)
	MaxTTL     = Duration(stock.MaxTTL)
	DefaultTTL = Duration(stock.DefaultTTL)
)

var algorithms = map[Algorithm]coordinator.Algorithm{
	Bucket: coordinator.TokenBucket, Sliding: coordinator.SlidingWindow, Concurrency: coordinator.Concurrency,
}

// String returns the algorithm as the policy file spells it.
func (a Algorithm) String() string { return cmp.Or(string(a), "fixed") }

// HasStock reports whether keys have a stock of credit that comes back, in place of fixed windows.
func (s Settings) HasStock() bool { return s.Algorithm != Fixed }

// StockRule returns the figures of a policy that [Settings.HasStock].
func (p *Policy) StockRule() stock.Rule {
	rule := stock.Rule{
		Algorithm: algorithms[p.Algorithm], Limit: p.Limit, Burst: cmp.Or(p.Burst, p.Limit),
		TTL: time.Duration(p.TTL), RideThrough: time.Duration(p.RideThrough),
	}
	if p.Algorithm != Concurrency {
		rule.Window = p.Window.Length()
	}
	return rule
}

// FenceEndMs is when the policy grants again, if leases that may be lost can last until beforeMs.
// A bucket is then empty.
func (p *Policy) FenceEndMs(beforeMs int64) int64 {
	switch p.Algorithm {
	case Bucket, Concurrency:
		return beforeMs
	case Sliding:
		return beforeMs + p.Window.Length().Milliseconds()
	}
	return p.Window.At(beforeMs - 1).EndMs
}

// Describe puts the rule into words, for a key with the given limit.
func (p *Policy) Describe(limit int64) string {
	switch p.Algorithm {
	case Bucket:
		rule := p.StockRule()
		return fmt.Sprintf("%d %s, %d at once", limit, cmp.Or(rates[rule.Window], "every "+p.Window.String()), rule.Size(limit))
	case Sliding:
		return fmt.Sprintf("%d in any %s", limit, p.Window)
	case Concurrency:
		return fmt.Sprintf("%d at once, each for %s unless renewed", limit, p.TTL.Short())
	}
	return fmt.Sprintf("%d per %s", limit, p.WindowName())
}

var rates = map[time.Duration]string{
	time.Second: "a second", time.Minute: "a minute", time.Hour: "an hour", 24 * time.Hour: "a day", 7 * 24 * time.Hour: "a week",
}

// Short writes a positive duration as a window is written, such as 5m for 5m0s.
func (d Duration) Short() string { return coordinator.Every(time.Duration(d)).String() }

// conflict refuses a setting that the algorithm has no use for.
func (a Algorithm) conflict(key, why string) error {
	return invalid(key, "%s does not work with algorithm %s: %s", key, a, why)
}

func (s Settings) validateAlgorithm() error {
	const sized = "its leases size themselves"
	switch {
	case !s.HasStock():
		return nil
	case s.Batch.Method != BatchAuto:
		return invalid("batch", "batch %s does not work with algorithm %s: %s", s.Batch, s.Algorithm, sized)
	case s.Sizer != nil:
		return s.Algorithm.conflict("sizer", sized)
	case s.Algorithm == Concurrency && s.OnOutage == RegionalOnly:
		return invalid("on_outage", "on_outage regional-only does not work with algorithm concurrency: regional_limit is counted in windows")
	}
	return nil
}

func (p *Policy) validateAlgorithm() error {
	switch a := p.Algorithm; {
	case p.Burst != 0 && a != Bucket:
		return invalid("burst", "burst needs algorithm bucket, not %s", a)
	case p.TTL != 0 && a != Concurrency:
		return invalid("ttl", "ttl needs algorithm concurrency, not %s", a)
	case a == Fixed:
		return nil
	case p.Fair != nil:
		return a.conflict("fair", "tenants share a budget only in fixed windows")
	case p.TimeZone != "":
		return a.conflict("time_zone", "nothing begins at midnight")
	case p.History != nil:
		return a.conflict("history", "usage is kept only for fixed windows")
	case a == Concurrency && p.Reservation != nil:
		return a.conflict("reservation", "a permit has no cost to settle")
	case p.Window == coordinator.Month || p.Window == coordinator.Quarter || p.Window == coordinator.Year:
		return invalid("window", "window %s does not work with algorithm %s: %ss differ in length, so write it in days, like 30d",
			p.Window, a, p.Window)
	case p.Burst != 0 && p.Limit == 0:
		return invalid("burst", "burst needs a limit above 0: the bucket would never fill")
	}
	if rule := p.StockRule(); p.Algorithm == Bucket && rule.Refill() > stock.MaxRefill {
		return invalid("burst", "burst %d would take over %s to fill at %d per %s", p.Burst, Duration(stock.MaxRefill).Short(), p.Limit, p.Window)
	}
	return nil
}
