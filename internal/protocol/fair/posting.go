package fair

import (
	"math"
	"strconv"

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
)

// posting sums up a tenant's last report: how much it could end with in
// this window, and in the next.
type posting struct {
	amount, next float64
	made         bool
}

// report makes the member's next note for the board.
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
