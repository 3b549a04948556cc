package fair

import (
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

const (
	// MaxWeight bounds a tenant's weight.
	MaxWeight = 1_000_000
	// WeightScale is the ledger's weight for one unit of a tenant's, which
	// leaves room to split a tenant among members.
	WeightScale = 1024
	// A clock that is this far behind the open window has been set back.
	setBackMs = 5000
)

// Policy describes a budget and how it is shared.
type Policy struct {
	wallet.Budget
	Region string
	// Separator, unless it is empty, makes tenants paths, as package tenantpath reads them.
	Separator string
	// Cap, which may be nil, gives a node's hard cap for one window. The member only plans
	// with it, as a ceiling on the node's demand: another ledger must enforce it.
	Cap func(node string) (limit int64, capped bool)
	// Capped, which may be nil, reports whether any of a tenant's nodes has a hard cap, or is about
	// to. The short cuts then admit it only once the driver has charged those.
	Capped func(tenant string) bool
	// Weight gives a node's weight among its siblings. DefaultWeight stands in for a result below
	// 1, and is the weight of the overflow entry.
	Weight        func(tenant string) int64
	DefaultWeight int64
	// ReserveWindow keeps a tenant's guarantee from its first call to the end of
	// the window, whether or not it is expected to use it.
	ReserveWindow bool
	MaxTenants    int
	RideThrough   time.Duration
	// Batch, if above zero, bounds the credit held for calls that have yet to come.
	Batch int64
	// Source, which may be nil, blocks tenants, and its weights come before Weight's.
	Source keyterms.Source
	// Recorder may be nil. It hears of most use at the next exchange.
	Recorder keyterms.Recorder
}

// Env is everything outside a member, for the length of one step.
type Env struct {
	Now  clock.Mono
	Link *wallet.Link
	// Escrow says that the region has an escrow and it is answering.
	Escrow bool
	// Stopping says that the process is about to end.
	Stopping bool
}

func (e Env) span() clock.Span { return e.Link.Clock.Span(e.Now) }

// Member is one process's part in a fair budget.
//
// Its present window is the latest that the coordinator's clock may be in. A
// call counts in the window that was present when it began, and returns once
// that window has surely started.
type Member struct {
	policy Policy
	// limit is the coordinator's, which may differ from the policy's for a moment.
	limit       int64
	window      coordinator.Window
	slicesPerMs float64

	table   table
	shares  shares
	credit  credit
	gossip  gossip
	lending lending

	waiting check.Queue[*Call]
	// pass counts the passes over waiting.
	pass uint64
}

// NewMember returns a member that draws its ids from random.
func NewMember(policy Policy, random func() uint64) *Member {
	m := &Member{policy: policy, limit: policy.Terms.Limit, gossip: gossip{id: random(), resting: true, exchangeAt: clock.Never}, pass: 1}
	m.table = newTable(&m.policy)
	m.credit.env = wallet.Env{Budget: &m.policy.Budget, Random: random}
	m.shares.byForecast.Member, m.shares.byWeight.Member = m, m
	m.shares.allocator = m.chooseAllocator()
	return m
}

// Revise follows a change of policy. The name and period must stay the same.
// Tenants keep their entries and what they have used.
func (m *Member) Revise(env Env, policy Policy) {
	m.emptyTills()
	change := policy.Terms.Limit - m.policy.Terms.Limit
	separator := m.policy.Separator
	if m.policy, m.limit = policy, policy.Terms.Limit; policy.Separator != separator {
		m.table.regrow()
	}
	m.credit.wallet.Revise(m.books(env), change)
	m.table.reweigh()
	if !m.gossip.resting || m.gossip.exchangeAt != clock.Never {
		m.gossip.hurry(env)
	}
	if m.advance(env) {
		m.credit.present.refused = 0
		m.plan(env)
		m.rebalance(env)
	}
}

// advance moves to the present window, and reports whether there is one.
func (m *Member) advance(env Env) bool {
	if !env.Link.Clock.Known() {
		return false
	}
	if latestMs := env.span().LatestMs; latestMs >= m.window.EndMs || latestMs < m.window.StartMs-setBackMs {
		m.roll(env, m.policy.Period.At(latestMs))
	}
	return true
}

// roll starts a window.
func (m *Member) roll(env Env, next coordinator.Window) {
	m.emptyTills()
	m.recordUsage()
	previous := m.policy.Period.At(next.StartMs - 1)
	passed := int64(1)
	if m.window != previous {
		passed = min(2+max(previous.StartMs-m.window.EndMs, 0)/m.policy.Period.Length().Milliseconds(), idleWindows+1)
	}
	m.window, m.slicesPerMs = next, slicesPerWindow/float64(next.EndMs-next.StartMs)
	m.forgetPeers(previous.StartMs)
	m.table.endWindows(passed)
	if ended := m.credit.present; ended != nil {
		m.credit.sharersBefore = ended.sharers
	}
	m.credit.present, m.credit.outs = m.credit.wallet.Open(m.books(env), next), [len(m.credit.outs)]int64{}
	m.plan(env)
	m.rebalance(env)
}

// position is how far the present window has run, in slices.
func (m *Member) position(latestMs int64) float64 {
	return float64(max(latestMs-m.window.StartMs, 0)) * m.slicesPerMs
}

// tick is the time between reports while calls are coming.
func (m *Member) tick() time.Duration {
	return min(max(m.policy.Period.Length()/slicesPerWindow, 20*time.Millisecond), 300*time.Millisecond)
}

// lookahead is how much of the future a lease covers. A member that dies
// strands about this much of its demand.
func (m *Member) lookahead(env Env) time.Duration {
	return max(2*m.tick()+env.Link.RoundTrip, min(m.policy.Period.Length()/20, 1500*time.Millisecond))
}

// Leave refuses the waiting calls and starts giving everything back. The member
// takes no more calls. It makes one more exchange, and trips until it is Finished.
func (m *Member) Leave(env Env) {
	m.emptyTills()
	m.recordUsage()
	m.credit.wallet.Leave(m.books(env))
	m.serve(env)
	for a := range m.credit.wallet.All {
		a.Due = a.Granted > 0 || a.weight > 0
	}
}

func (m *Member) leaving() bool { return m.credit.wallet.Leaving() }

// Finished reports whether a member that has left has nothing more to do.
func (m *Member) Finished(env Env) bool { return m.credit.wallet.Finished(m.books(env)) }

// WriteOff gives up on the credit that has not gone back.
func (m *Member) WriteOff(env Env) { m.credit.wallet.WriteOff(m.books(env)) }

// ExpectRefunds changes the count of open reservations. A member that has left can
// take their refunds for as long as they last.
func (m *Member) ExpectRefunds(change int32) { m.credit.wallet.ExpectRefunds(change) }

// TakeTally returns the credit that has moved since the last call.
func (m *Member) TakeTally() (tally wallet.Tally) {
	tally, m.credit.env.Tally = m.credit.env.Tally, wallet.Tally{}
	return tally
}
