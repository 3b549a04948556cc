package fair

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
)

// A member rests when nobody calls it and its credit is back. Its last report says
// how long to believe it, and the next call first waits for news of the others.

// longestRest bounds the time for which a board that has lost its notes lacks what
// a resting member's tenants used. It is well within a note's lifetime.
const longestRest = 5 * time.Minute

// rouse ends a rest. Every call that Admit leaves, and every refund, comes through here.
func (g *gossip) rouse(env Env) {
	if g.rousedAt = env.Now; g.resting {
		g.resting = false
		g.hurry(env)
	}
}

func (m *Member) mayRest(env Env) bool {
	if m.waiting.Len() > 0 || m.leaving() || m.idleFor(env) <= surelyQuietAfter {
		return false
	}
	for a := range m.credit.wallet.All {
		// Credit in a fenced window cannot go back.
		if a.Held > 0 && a.Outcome != coordinator.Fenced && a.Window.EndMs > m.window.StartMs {
			return false
		}
	}
	return true
}

func (m *Member) idleFor(env Env) time.Duration {
	return env.Now.Sub(max(m.gossip.rousedAt, m.table.lastCall))
}

// restUntil returns when a resting member must next report, from fresh forecasts.
// That is never if its tenants have neither called in this window nor are expected to.
func (m *Member) restUntil(env Env) clock.Mono {
	var called bool
	var rest, next float64
	for _, t := range m.table.tenants {
		if t.local() {
			called, rest, next = called || t.now.calls > 0 || t.rebate > 0, rest+t.outlook.rest, next+t.outlook.next
		}
	}
	if !called && rest+next < 1 {
		return clock.Never
	}
	// Forecasts fade as the silence grows, so each pause may be as long as all before it.
	pause := min(m.idleFor(env), longestRest) / time.Duration(m.pages())
	if rest >= 1 {
		// Others are keeping credit for these calls, and should soon hear if they do not come.
		pause = min(pause, m.policy.Period.Length()/slicesPerWindow)
	}
	windowLeft := time.Duration(m.window.EndMs-env.span().LatestMs+1) * time.Millisecond
	return env.Now.Add(max(min(pause, windowLeft), m.quietPace()))
}

// quietPace is the time between reports once calls have stopped, until the member rests.
func (m *Member) quietPace() time.Duration {
	return min(max(m.policy.Period.Length()/slicesPerWindow, m.tick()), idleExchange)
}
