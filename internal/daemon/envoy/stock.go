package envoy

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
)

// stockTerms describe a bucket or a sliding window, and are zero for fixed windows.
//
// Flags and shared accounts end with a window, so these policies have neither. Hits that
// are denied take nothing, or a caller who keeps trying would never let enough come back.
// Late hits that do not fit are owed at this agent alone, which pays as credit returns.
type stockTerms struct {
	id coordinator.StockID
	// refill is the time in which all of a key's credit comes back.
	refill time.Duration
	// ownBurst says that a decision's limit is a burst, and not the rule's rate.
	ownBurst bool
}

func stockTermsOf(p *policy.Policy) stockTerms {
	if !p.HasStock() {
		return stockTerms{}
	}
	rule := p.StockRule()
	return stockTerms{id: rule.ID(p.Name), refill: rule.Refill(), ownBurst: rule.Burst != rule.Limit}
}

func (t *stockTerms) exists() bool { return t.id.Algorithm != coordinator.FixedWindow }

// span is how long a debt lasts after its last charge, as one in a fixed window ends with that.
func (t *stockTerms) span() time.Duration {
	return max(t.refill, time.Duration(t.id.WindowMs)*time.Millisecond)
}

// windowOf tells a budget's debts apart. A stock has no windows, so all of its debts are one.
func (t *stockTerms) windowOf(d federate.Decision) int64 {
	if t.exists() {
		return 0
	}
	return d.ResetAtMs
}

// perUnit is the key's limit for each window.
func (c *charge) perUnit() int64 {
	if c.stock.ownBurst && c.keys != nil && !c.blocked() {
		return c.keys.figureOf(c.key, c.standing.era)
	}
	return c.decision.Limit
}

// stockWaitMs is the time until denied hits would fit, or otherwise until all of the stock is back.
func (c *charge) stockWaitMs(nowMs int64) int64 {
	longestMs := c.stock.span().Milliseconds()
	waitMs := min(c.decision.ResetAtMs-nowMs, longestMs)
	switch missing := max(c.item.hits, 1) - c.left(); {
	case !c.denied:
	case max(c.item.hits, 1) > c.decision.Limit:
		// They never fit, so the caller should not hurry back.
		waitMs = longestMs
	case c.decision.RetryAfter > 0 && c.debt == 0:
		return (c.decision.RetryAfter + time.Millisecond - 1).Milliseconds()
	case c.stock.id.Algorithm == coordinator.TokenBucket && c.decision.Allowed && c.perUnit() > 0:
		// The limiter only looked, so it gave no time.
		waitMs = int64(min(float64(missing)*float64(c.stock.id.WindowMs)/float64(c.perUnit()), float64(longestMs)))
	case c.debt > 0:
		waitMs = longestMs
	}
	return max(waitMs, 1)
}

// reopensAtMs orders denials.
func (c *charge) reopensAtMs() int64 {
	if !c.stock.exists() {
		return c.decision.ResetAtMs
	}
	nowMs := localMs()
	return nowMs + c.stockWaitMs(nowMs)
}
