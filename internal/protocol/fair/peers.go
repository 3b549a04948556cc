package fair

import (
	"cmp"
	"math"
	"slices"

	"github.com/tranche/tranche/coordinator"
)

const (
	// A member that has missed this many reports is expected to admit nothing
	// more. Until it has missed goneAfter, it may yet come back.
	silentAfter = 3
	goneAfter   = 30
	jitterMs    = 50
	maxPeers    = 4096
)

// peer is another member, as of its latest report.
type peer struct {
	id                                 uint64
	sequence, windowMs, everyMs, heard int64
	held, spent                        int64
	claims                             int
	silent, gone                       bool
}

// remoteClaim is what a plan needs of another member's [Claim].
type remoteClaim struct {
	peer                          *peer
	sequence, windowMs            int64
	weight, grain                 int64
	asked, used, rest, high, next float64
	// movedMs is when asked was last seen to change, on the board's clock.
	movedMs int64
	// rebate is the claim's own, and refunded the part of used that any member's has taken back.
	rebate, refunded float64
}

func (m *Member) read(news *News) {
	for _, p := range m.gossip.peers {
		if m.gossip.failures > 0 && !p.silent {
			p.heard = news.NowMs // It could not have been heard meanwhile.
		}
	}
	m.gossip.boardMs = news.NowMs
	presentMs := m.policy.Period.At(max(news.NowMs, 0)).StartMs
	if m.credit.present != nil {
		presentMs = m.window.StartMs
	}
	oldestMs := m.policy.Period.At(max(presentMs-1, 0)).StartMs
	for i := range news.Reports {
		r := &news.Reports[i]
		if r.Member == m.gossip.id || r.WindowMs < oldestMs {
			continue
		}
		if p := m.peer(r.Member); p != nil {
			p.heard = max(p.heard, r.PostedMs)
			if r.WindowMs <= presentMs {
				m.merge(p, r)
			}
		}
	}
	// A new member cannot read notes older than this, and all should plan alike.
	lapsed := func(p *peer) bool { return news.NowMs-p.heard > coordinator.MaxNoteLifetimeMs }
	if slices.ContainsFunc(m.gossip.peers, lapsed) {
		m.forget(func(c *remoteClaim) bool { return lapsed(c.peer) }, lapsed)
	}
	for _, p := range m.gossip.peers {
		silenceMs := news.NowMs - p.heard
		p.silent, p.gone = Overdue(p.everyMs, silenceMs), Overdue(p.everyMs*(goneAfter/silentAfter), silenceMs)
	}
}

// Overdue reports whether a member that promised a report every everyMs has
// stopped, after this long a silence.
func Overdue(everyMs, silenceMs int64) bool {
	return everyMs == 0 || silenceMs > silentAfter*everyMs+jitterMs
}

func (m *Member) peer(id uint64) *peer {
	at, found := slices.BinarySearchFunc(m.gossip.peers, id, func(p *peer, id uint64) int { return cmp.Compare(p.id, id) })
	if !found {
		if len(m.gossip.peers) == maxPeers {
			return nil
		}
		m.gossip.peers = slices.Insert(m.gossip.peers, at, &peer{id: id})
	}
	return m.gossip.peers[at]
}

func (m *Member) merge(p *peer, r *Report) {
	if r.Sequence > p.sequence {
		p.sequence, p.windowMs, p.everyMs, p.held, p.spent = r.Sequence, r.WindowMs, r.EveryMs, r.Held, r.Spent
	}
	for i := range r.Claims {
		c := &r.Claims[i]
		claim := remoteClaim{
			peer: p, sequence: r.Sequence, windowMs: r.WindowMs, weight: c.Weight, grain: c.Grain, movedMs: r.PostedMs, rebate: float64(c.Rebate),
			asked: float64(c.Asked), used: float64(c.Used), rest: float64(c.Rest), high: float64(max(c.High, c.Rest)), next: float64(c.Next),
		}
		at := -1
		t := m.table.byID[c.Tenant]
		if t != nil {
			at = slices.IndexFunc(t.remote, func(old remoteClaim) bool { return old.peer == p })
		}
		switch {
		case at >= 0 && t.remote[at].sequence < r.Sequence:
			if old := &t.remote[at]; old.asked == claim.asked && old.windowMs == claim.windowMs {
				claim.movedMs = old.movedMs
			}
			t.remote[at] = claim
		case at < 0 && p.claims <= 2*m.policy.mostEntries():
			t = m.table.entry(c.Tenant)
			t.remote = append(t.remote, claim)
			p.claims++
		default:
			continue
		}
		if !t.local() {
			t.parent, t.hardCap = m.table.reportedBranch(r, c.Parent), c.HardCap
		}
	}
}

// forgetPeers drops what is known only of windows before the previous one.
func (m *Member) forgetPeers(previousMs int64) {
	outdated := func(windowMs int64) bool { return windowMs < previousMs || windowMs > m.window.StartMs }
	m.forget(
		func(c *remoteClaim) bool { return outdated(c.windowMs) || c.peer.gone },
		func(p *peer) bool { return p.gone || outdated(p.windowMs) })
}

// forget drops the unwanted claims, and then the unwanted peers that have none left.
func (m *Member) forget(claim func(*remoteClaim) bool, member func(*peer) bool) {
	for _, t := range m.table.tenants {
		kept := t.remote[:0]
		for i := range t.remote {
			if c := &t.remote[i]; claim(c) {
				c.peer.claims--
			} else {
				kept = append(kept, *c)
			}
		}
		clear(t.remote[len(kept):])
		t.remote = kept
	}
	m.gossip.peers = slices.DeleteFunc(m.gossip.peers, func(p *peer) bool { return p.claims == 0 && member(p) })
}

// stake reads another member's claim as of the present window.
func (m *Member) stake(c *remoteClaim) stake {
	if m.shares.alone {
		return stake{}
	}
	used := c.used - c.refunded
	s := stake{used: used, reach: used + c.rest, high: used + c.high, demand: c.asked + c.rest, called: c.asked > 0}
	if c.windowMs != m.window.StartMs {
		s = stake{reach: c.next, high: c.next + highSigmas*math.Sqrt(c.next*float64(c.grain)), demand: c.next}
	}
	if c.peer.silent {
		s.reach = s.used
	}
	if c.peer.gone {
		s.high, s.called = s.used, false
	}
	return s
}
