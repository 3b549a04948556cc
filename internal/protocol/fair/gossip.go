package fair

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
)

const (
	// Notes may become visible out of order, so each read overlaps the last.
	rereadMs = 100
	// Until it rests, a member with nothing to say still reads this often.
	idleExchange = 2 * time.Second
	// Surges bring an exchange forward at most this many times a tick.
	maxHurried = 4
	// After this many failed exchanges a member falls back on the weighted rule.
	blindAfter = 3
)

// gossip is a member's side of the board.
type gossip struct {
	id       uint64
	sequence int64
	peers    []*peer
	// informed: an exchange has ended since the member last rested. Until then calls
	// wait, or it would hand out shares as if it were the only one.
	informed bool
	// A member starts resting. rousedAt is the last time that it had reason not to.
	resting  bool
	rousedAt clock.Mono
	// announced: an exchange has carried a report since the member last doubled its
	// spending. Until then, calls that needed a lease also wait for an exchange.
	// reporting: the exchange under way carries one.
	announced, reporting bool
	failures             int
	blind                bool
	// boardMs is the board's clock at the last read.
	boardMs int64

	// hastened: exchangeAt has come forward since the last exchange began.
	exchanging, hastened bool
	absorbedAt           clock.Mono
	exchangeAt           clock.Mono
	// hurried counts the exchanges brought forward since hurriedFrom.
	hurried     int
	hurriedFrom clock.Mono
}

// ExchangeAt returns when the next exchange is due, or [clock.Never] during one
// and while only a call could give the member something to say.
func (m *Member) ExchangeAt() clock.Mono {
	if m.gossip.exchanging {
		return clock.Never
	}
	return m.gossip.exchangeAt
}

// hurry brings the next exchange forward to now.
func (g *gossip) hurry(env Env) { g.hurryTo(env.Now) }

func (g *gossip) hurryTo(at clock.Mono) {
	if g.exchangeAt > at {
		g.exchangeAt, g.hastened = at, true
	}
}

// quicken brings the next exchange forward if it was set at the slow pace of a quiet member.
func (m *Member) quicken(env Env) {
	if m.gossip.exchangeAt.Sub(env.Now) > m.tick() {
		m.gossip.hurry(env)
	}
}

// announce hurries the news of a surge, if that is cheap.
func (m *Member) announce(env Env) {
	if env.Now.Sub(m.gossip.hurriedFrom) >= m.tick() {
		m.gossip.hurried, m.gossip.hurriedFrom = 0, env.Now
	}
	if len(m.table.tenants) <= smallTable && m.gossip.exchangeAt > env.Now && m.gossip.hurried < maxHurried {
		m.gossip.hurried++
		m.gossip.hurry(env)
	}
	m.quicken(env)
}

// Exchange returns the member's next visit to the board. The pool sets its topic.
func (m *Member) Exchange(env Env) coordinator.Exchange {
	m.countTills()
	exchange := coordinator.Exchange{Read: !m.leaving(), SinceMs: max(m.gossip.boardMs-rereadMs, 0)}
	every := m.tick()
	// In short windows a call can wait so long that its tenant leaves the table.
	active := m.advance(env) && (len(m.table.byName) > 0 || m.table.overflow != nil || m.waiting.Len() > 0)
	switch {
	case !active && env.Link.Clock.Known():
		every = idleExchange
	case m.credit.quiet && env.Now.Sub(m.table.lastCall) > quietAfter:
		every = m.quietPace()
	}
	m.gossip.exchanging, m.gossip.hastened, m.gossip.exchangeAt = true, false, env.Now.Add(every)
	if m.gossip.reporting = active; active {
		m.recordUsage()
		m.table.reweigh()
		m.forecast(env)
	}
	if m.gossip.resting = m.mayRest(env); m.gossip.resting {
		m.gossip.exchangeAt = m.restUntil(env)
	}
	if active {
		exchange.Post = []coordinator.Note{m.report(env)}
		exchange.LifetimeMs = min(m.window.EndMs-m.window.StartMs+2*idleExchange.Milliseconds(), coordinator.MaxNoteLifetimeMs)
	}
	return exchange
}

// Absorb ends an exchange, and plans anew.
func (m *Member) Absorb(env Env, news *News) {
	m.gossip.exchanging, m.gossip.informed, m.gossip.absorbedAt = false, !m.gossip.resting, env.Now
	if m.gossip.announced = m.gossip.reporting; !m.gossip.announced && m.waiting.Len() > 0 && env.Link.Clock.Known() {
		m.gossip.hurry(env)
	}
	known := m.advance(env)
	if news != nil {
		m.read(news)
		m.gossip.failures = 0
	} else if m.gossip.failures = max(m.gossip.failures, 1); !env.Link.Down {
		// An outage of the whole coordinator is no reason to change the rule.
		m.gossip.failures++
	}
	m.gossip.blind = m.gossip.failures > 0 && (m.gossip.blind || m.gossip.boardMs == 0 || m.gossip.failures > blindAfter)
	if news == nil && m.gossip.reporting && !m.gossip.blind {
		// The others may not have heard of a rest, and would take it for a death.
		m.gossip.hurryTo(env.Now.Add(idleExchange))
	}
	if known && !m.leaving() {
		m.countTills()
		m.credit.noteExchange(env, m.lookahead(env), m.spent())
		m.plan(env)
		m.rebalance(env)
		for _, t := range m.table.tenants {
			if t.eager && env.Now.Sub(t.surgedAt) >= m.tick() {
				t.eager = false
			}
		}
	}
	m.serve(env)
}
