// Package relay decides what a process asks of the coordinator on behalf of its
// region's escrow. It does no I/O. For each trip a driver leases from the escrow,
// calls [Plan], and then calls the [Trip]'s methods in the order in which they
// are declared, skipping a stage that has nothing to send. If the escrow fails at
// any stage, the whole trip is lost.
package relay

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

// Trip is one trip through the escrow.
type Trip struct {
	parts []part
}

// part follows one request through the stages.
type part struct {
	request *wallet.Request
	grant   regional.Grant
	step
	// reply is the coordinator's, if it was asked or is down.
	reply *coordinator.Reply
	// released is what this trip took out of the balance.
	released int64
	state    wallet.EscrowState
}

// Peers estimates how many processes share the escrow. A new window's balance
// cannot say, since nobody has drawn from it yet. The zero value knows of none.
type Peers struct {
	count, seenMs int64
}

func (p *Peers) observe(grants []regional.Grant, nowMs int64) {
	const rememberMs = 30_000
	for i := range grants {
		if holders := grants[i].Balance.Holders; holders >= p.count || nowMs-p.seenMs > rememberMs {
			p.count, p.seenMs = holders, nowMs
		}
	}
}

// Plan starts a trip from the escrow's grants. While the coordinator is
// down, nothing is asked of it or released to it.
func Plan(requests []wallet.Request, grants []regional.Grant, peers *Peers, nowMs int64, coordinatorDown bool) *Trip {
	peers.observe(grants, nowMs)
	t := &Trip{parts: make([]part, len(requests))}
	for i := range requests {
		p := &t.parts[i]
		p.request, p.grant = &requests[i], grants[i]
		p.state.Applied = p.grant.Reply.Outcome == coordinator.Served
		if coordinatorDown {
			p.reply, p.state.OutOfSync = &coordinator.Reply{Outcome: coordinator.Unavailable}, p.request.Sync
		} else {
			p.step = planStep(p.request, &p.grant, nowMs, peers.count)
		}
	}
	return t
}

// where lists the parts whose step includes a stage.
func (t *Trip) where(includes func(*part) bool) (parts []*part) {
	for i := range t.parts {
		if includes(&t.parts[i]) {
			parts = append(parts, &t.parts[i])
		}
	}
	return parts
}

func releases(p *part) bool { return p.release }
func asks(p *part) bool     { return p.ask }
func redraws(p *part) bool  { return p.redraw }

// Releases lists the balances to empty.
func (t *Trip) Releases() (ids []regional.BalanceID) {
	for _, p := range t.where(releases) {
		ids = append(ids, balanceID(p.request, &p.grant.Balance))
	}
	return ids
}

// Released takes the escrow's answer to Releases.
func (t *Trip) Released(balances []regional.Balance) {
	for i, p := range t.where(releases) {
		// A balance that has changed its id meanwhile is looked at again on the next trip.
		if p.ask = i < len(balances) && balances[i].Holder != 0; p.ask {
			p.released, p.grant.Balance = balances[i].Released-p.grant.Balance.Released, balances[i]
		}
	}
}

// Upstream lists the requests for the coordinator.
func (t *Trip) Upstream() (requests []coordinator.Request) {
	for _, p := range t.where(asks) {
		requests = append(requests, p.upstream(p.request, &p.grant.Balance))
	}
	return requests
}

// Answered takes the replies to Upstream, or nil if the trip failed, and returns
// what to write to the escrow.
func (t *Trip) Answered(replies []coordinator.Reply) (refills []regional.Refill) {
	for i, p := range t.where(asks) {
		if replies == nil {
			p.redraw, p.reply, p.state.OutOfSync = false, &coordinator.Reply{Outcome: coordinator.Unavailable}, true
		} else {
			refills = append(refills, p.answered(&replies[i]))
		}
	}
	return refills
}

func (p *part) answered(reply *coordinator.Reply) regional.Refill {
	b := &p.grant.Balance
	refill := regional.Refill{BalanceID: balanceID(p.request, b), Reply: *reply}
	var gained int64
	switch p.reply = reply; {
	case ledger.Applied(reply):
		gained = max(reply.Granted-b.Refilled, 0)
	case reply.Outcome == coordinator.Retired:
		p.state.WrittenOff, b.Released = p.released, b.Refilled
	case reply.Outcome != coordinator.WindowOver && reply.Outcome != coordinator.TooManyKeys:
		p.state.OutOfSync = p.released > 0 || p.request.Sync || reply.Outcome == coordinator.Unavailable && max(p.need, p.want) > 0
	}
	if gained > 0 {
		// A policy that has been removed can still reveal a grant whose reply was lost.
		refill.Reply.Outcome = coordinator.Served
	}
	b.Refilled, b.Free, p.redraw = b.Refilled+gained, b.Free+gained, p.redraw && gained > 0
	return refill
}

// Redraws lists the requests to put to the escrow again, now that it has more.
func (t *Trip) Redraws() (requests []coordinator.Request) {
	for _, p := range t.where(redraws) {
		requests = append(requests, p.request.Request)
	}
	return requests
}

// Redrawn takes the escrow's answer to Redraws.
func (t *Trip) Redrawn(grants []regional.Grant) {
	for i, p := range t.where(redraws) {
		p.grant = grants[i]
	}
}

// Replies returns the holders' replies.
func (t *Trip) Replies() []wallet.Reply {
	replies := make([]wallet.Reply, len(t.parts))
	for i := range t.parts {
		p := &t.parts[i]
		if p.state.Unreleased = releasable(&p.grant.Balance); p.state.OutOfSync {
			p.state.Unreleased += p.released
		}
		p.state.Balance, p.state.Holders = p.grant.Balance.Free, p.grant.Balance.Holders
		if p.reply != nil && p.reply.Outcome == coordinator.Served {
			p.state.Limit = p.reply.Limit
		}
		replies[i] = wallet.Reply{Reply: holderReply(p.request, &p.grant, p.reply), Escrow: p.state}
	}
	return replies
}
