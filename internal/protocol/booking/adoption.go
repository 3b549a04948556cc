package booking

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// Adoption is a holder that takes refunds to one ledger, which has charged them to other holders.
// One request moves them to this holder and the next returns them. Both carry running totals,
// so a repeat changes nothing.
type Adoption struct {
	// next has the total of the refunds in Spent. All that was adopted is returned at once.
	next coordinator.Request
	// confirmed is how much of the returned total the ledger has answered for.
	confirmed int64
}

// NewAdoption starts from zero, in a credit's ledger.
func NewAdoption(c *Credit, holder coordinator.HolderID) Adoption {
	return Adoption{next: coordinator.Request{Policy: c.Policy, Key: c.Key, Window: c.Window, Terms: c.Terms, Holder: holder, Adopts: true}}
}

// Add takes on a refund that no other process will make.
func (a *Adoption) Add(refund int64) { a.next.Spent = min(a.next.Spent+refund, coordinator.MaxTotal) }

// Request returns what to send, and whether the ledger has yet to answer it.
func (a *Adoption) Request() (request coordinator.Request, due bool) {
	return a.next, a.next.Spent > a.next.Have || a.next.Returned > a.confirmed
}

// Accept applies a reply. What the ledger would not move stays spent. fresh is an id never used before.
func (a *Adoption) Accept(sent *coordinator.Request, reply *coordinator.Reply, fresh coordinator.HolderID) {
	next := &a.next
	switch {
	case sent.Holder != next.Holder, reply.Outcome == coordinator.Unavailable:
	case reply.Outcome == coordinator.Retired:
		// The old id's last return may have arrived, so it is not made again.
		next.Holder, next.Spent = fresh, next.Spent-next.Have
		next.Have, next.Returned, next.Epoch, a.confirmed = 0, 0, 0, 0
	default:
		if ledger.Applied(reply) && reply.Outcome != coordinator.Fenced && reply.Granted >= next.Have {
			next.Have, next.Returned, next.Epoch = reply.Granted, reply.Granted, reply.Epoch
		}
		next.Spent = max(next.Spent-max(sent.Spent-next.Have, 0), next.Have)
		a.confirmed = max(a.confirmed, sent.Returned)
	}
}
