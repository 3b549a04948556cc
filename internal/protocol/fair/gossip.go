package fair

import (
	"math"
	"strconv"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
)

const (
	// A table up to this size is posted whole. A larger one is posted a page at a
	// time, together with the claims that have moved.
	wholeTable      = 512
	minPages        = 16
	claimsPerPage   = 4000
	maxMovedClaims  = 2000
	nestedClaimSize = 3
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
	// posting: the exchange under way carries one.
	announced, posting bool
	failures           int
	blind              bool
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

// posting sums up a tenant's last report: how much it could end with in
// this window, and in the next.
type posting struct {
	amount, next float64
	made         bool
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
	if m.gossip.posting = active; active {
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

func (m *Member) report(env Env) coordinator.Note {
	m.gossip.sequence++
	a := m.credit.present
	r := Report{Member: m.gossip.id, Sequence: m.gossip.sequence, Region: m.policy.Region, WindowMs: m.window.StartMs, Held: a.Spent + a.Held + a.part(), Spent: m.spent()}
	if !m.leaving() && m.gossip.exchangeAt != clock.Never {
		r.EveryMs = max(m.gossip.exchangeAt.Sub(env.Now), env.Link.RoundTrip).Milliseconds()
	}
	r.Separator = m.policy.Separator
	pages := m.pages()
	page, moved := uint64(m.gossip.sequence)%pages, 0
	for _, t := range m.table.tenants {
		if !t.local() {
			continue
		}
		// Demand far above the share changes nobody's plan.
		o, used := &t.outlook, float64(t.used)
		amount := max(used, min(used+o.rest, 2*t.share))
		if uint64(t.id>>1)%pages != page {
			tolerance := max(min(math.Sqrt(amount*o.lump), float64(m.limit)/1000), 1)
			if moved >= maxMovedClaims || t.posted.made && math.Abs(amount-t.posted.amount) <= tolerance {
				continue
			}
			moved += m.policy.claimSize()
		}
		t.posted = posting{amount: amount, next: min(o.next, 2*t.share), made: true}
		limit := t.cap
		if t.blocked {
			limit = t.used
		}
		r.Claims = append(r.Claims, Claim{
			Tenant: t.id, Label: labelOf(t.name), Weight: t.weight, Asked: rounded(t.now.sum), Used: t.used + t.rebated, Cap: limit + t.rebated,
			Rest: m.dither(o.rest), High: rounded(o.high), Next: m.dither(o.next), Grain: t.grain(),
			Parent: t.parent.list(&r), HardCap: t.hardCap, Rebate: t.rebate,
		})
	}
	return coordinator.Note{Name: strconv.FormatUint(m.gossip.id, 16) + "/" + strconv.FormatUint(page, 10), Body: r.Encode()}
}

// pages is how many reports it takes to post every claim.
func (m *Member) pages() uint64 {
	if len(m.table.byName) <= wholeTable {
		return 1
	}
	return uint64(max(minPages, len(m.table.byName)*m.policy.claimSize()/claimsPerPage+1))
}

func rounded(amount float64) int64 { return int64(min(math.Round(amount), coordinator.MaxTotal)) }

// dither rounds up or down at random, so that many small forecasts keep their sum.
func (m *Member) dither(amount float64) int64 {
	return rounded(amount + float64(m.credit.env.Random()>>11)/(1<<53) - 0.5 + 1e-9)
}

// Absorb ends an exchange, and plans anew.
func (m *Member) Absorb(env Env, news *News) {
	m.gossip.exchanging, m.gossip.informed, m.gossip.absorbedAt = false, !m.gossip.resting, env.Now
	if m.gossip.announced = m.gossip.posting; !m.gossip.announced && m.waiting.Len() > 0 && env.Link.Clock.Known() {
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
	if news == nil && m.gossip.posting && !m.gossip.blind {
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
