package relay

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

const (
	// What one process learned upstream serves the whole region for this long.
	freshMs = 300
	// A balance that has not moved for this long goes back upstream.
	idleMs = 900
	// A balance in use reports upstream at least this often, so that the ledger does not fold it.
	keepAliveMs = 10_000
	// maxPeers keeps a batch times the peers from overflowing.
	maxPeers = 1000
)

// step is what one grant calls for.
type step struct {
	// ask says that the coordinator must be asked.
	ask bool
	// release says that the balance must be emptied first.
	release bool
	// redraw says that the holder may get more once the balance is refilled.
	redraw bool
	// least, need and want are amounts on top of what was refilled.
	least, need, want int64
}

// planStep looks at the escrow's answer to a holder's request.
func planStep(r *wallet.Request, grant *regional.Grant, nowMs, peers int64) step {
	b := &grant.Balance
	if b.Holder == 0 {
		return step{}
	}
	fresh := b.RefilledMs != 0 && nowMs-b.RefilledMs < freshMs
	open := !fresh || b.UpstreamOutcome == coordinator.Served || b.UpstreamOutcome == coordinator.Retired
	served := grant.Reply.Outcome == coordinator.Served
	if served && open && !r.Release {
		if refill := planRefill(r, grant, fresh, peers); refill.ask {
			return refill
		}
	}
	if releasable(b) > 0 && (r.Release || open && nowMs-b.MovedMs >= idleMs) {
		return step{ask: true, release: true}
	}
	wantsNews := served && !fresh && !r.Release && (!r.Asks() || b.Free == 0)
	return step{ask: r.Sync || wantsNews || b.Refilled > 0 && nowMs-b.RefilledMs >= keepAliveMs}
}

// planRefill returns the zero step if the balance needs nothing, or can get nothing.
func planRefill(r *wallet.Request, grant *regional.Grant, fresh bool, peers int64) step {
	b, granted := &grant.Balance, grant.Reply.Granted
	// One refill is half of what the region's holders would lease between them.
	batch := min(max(r.Want-max(r.Need, r.Have), 0), r.Terms.Limit) * min(max(peers, 2), maxPeers) / 2
	lowParts := int64(4)
	if r.Pool > 0 {
		batch, lowParts = r.Pool, 2
	}
	most := max(r.Need, r.Want, granted) - granted - b.Free + r.Spare
	if r.Need > granted {
		refill := step{ask: true, redraw: true, least: r.Least - granted - b.Free, need: r.Need - granted - b.Free}
		refill.want = refill.need + batch
		if fresh {
			// The key is busy in the region, even if it is cold in each process.
			refill.want = max(refill.want, refill.need*min(max(2*b.Holders, 1), maxPeers))
		}
		refill.want = min(refill.want, most)
		refill.ask = !fresh || b.UpstreamFree >= max(refill.least, 1)
		return refill
	}
	// Only the draw that crosses the low mark refills, so holders do not race.
	drawn, low := granted-r.Have, min(batch, most+b.Free)/lowParts
	crossed := b.Free <= low && (b.Free+drawn > low || !fresh && drawn == 0)
	want := min(batch-b.Free, most)
	return step{ask: want > 0 && crossed && (!fresh || b.UpstreamFree >= 2), redraw: granted <= max(r.Need, r.Have), want: want}
}

// releasable leaves out credit that the balance was granted under an id that has retired.
func releasable(b *regional.Balance) int64 { return min(b.Free, b.Refilled-b.Released) }

// balanceID names the balance that answered a request.
func balanceID(r *wallet.Request, b *regional.Balance) regional.BalanceID {
	return regional.BalanceID{Policy: r.Policy, Key: r.Key, Window: r.Window, Holder: b.Holder}
}

// upstream returns the request to make in the balance's name.
func (s step) upstream(r *wallet.Request, b *regional.Balance) coordinator.Request {
	total := func(amount int64) int64 { return min(b.Refilled+max(amount, 0), coordinator.MaxTotal) }
	return coordinator.Request{
		Policy: r.Policy, Key: r.Key, Window: r.Window, Terms: r.Terms,
		Holder: b.Holder, Have: b.Refilled, Epoch: b.Epoch, Returned: b.Released,
		Least: total(s.least), Need: total(s.need), Want: total(s.want),
	}
}

// holderReply turns the escrow's last grant into the holder's reply. upstream is the
// coordinator's reply on this trip, or nil if it was not asked; an outage is a
// reply with the outcome Unavailable.
func holderReply(r *wallet.Request, grant *regional.Grant, upstream *coordinator.Reply) coordinator.Reply {
	reply, b := grant.Reply, &grant.Balance
	outcome, free := b.UpstreamOutcome, b.UpstreamFree
	if upstream != nil {
		outcome, free, reply.Awaited = upstream.Outcome, upstream.Free, upstream.Awaited
	} else if b.RefilledMs == 0 {
		outcome, free = coordinator.Served, r.Terms.Limit
	}
	reply.Limit, reply.Free = r.Terms.Limit, b.Free
	if outcome == coordinator.Served || outcome == coordinator.Retired {
		reply.Free += free
		return reply
	}
	starved := reply.Granted <= r.Have && (r.Need > reply.Granted || b.Free == 0)
	if reply.Outcome == coordinator.Served && starved {
		reply.Outcome = outcome
	} else if reply.Outcome == coordinator.Served {
		// The coordinator grants nothing just now. If Free were only the balance, the
		// holder would deny as "over the limit". A higher figure keeps it asking, so
		// that it hears the real reason when the balance runs out.
		reply.Free = max(reply.Free, b.UpstreamFree, r.Need-reply.Granted, 1)
	}
	return reply
}
