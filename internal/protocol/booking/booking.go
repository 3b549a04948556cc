// Package booking is a reservation as a region's escrow keeps it: its id, its stored form, and
// the rules for who gives back what it did not use. It does no I/O. A driver changes a [Booking]
// by compare-and-set, so each rule holds however many processes race.
package booking

import (
	"slices"

	"github.com/tranche/tranche/coordinator"
)

// Booking is one reservation. Its times are on the coordinator's clock.
type Booking struct {
	Cost, OpenedMs int64
	// Reason, Limit, Remaining and ResetAtMs are the decision that admitted it.
	Reason                      uint8
	Limit, Remaining, ResetAtMs int64
	Budgets                     []Budget
	Credits                     []Credit
	Permit                      Permit

	// Used is what has been debited, and after the settlement the total cost.
	Used int64
	// SettledBy is 0 while it is open, and then a random number of the call that settled it.
	SettledBy                    uint64
	Refunded, Charged, Shortfall int64
	// CollectedBy is who sees to the credits that have IssuerFirst or Fair: 0 for nobody yet,
	// [Issuer], or a random number of the process that took over.
	CollectedBy uint64

	// writers has a random number of each of the last writes, by revision.
	writers [8]uint32
}

// Issuer is the process that made the reservation, in [Booking.CollectedBy].
const Issuer = 1

// Budget is a key that debits and the settlement apply to.
type Budget struct{ Policy, Key string }

// Way is how a credit's unused part goes back.
type Way uint8

// The ways. They are stored, so they never change.
const (
	// ByIssuer needs the receipt in the issuer's memory.
	ByIssuer Way = iota
	// ToBalance adds it to the escrow's balance for the window.
	ToBalance
	// ToLedger sends it to a stock's ledger.
	ToLedger
	// ByAdoption has the process in [Booking.CollectedBy], and no other, adopt it in the window's ledger and return it.
	ByAdoption
)

// Credit is what one ledger paid for the reservation, in one window.
type Credit struct {
	// Budget is the place in Booking.Budgets, counted from 1. It is 0 for a cap.
	Budget      int64
	Policy, Key string
	Amount      int64
	// Window ends when a refund becomes worthless. For a stock it has no start.
	Window coordinator.Window
	Way    Way
	// IssuerFirst says that the issuer can make better use of the refund, and that Way is for when it is gone.
	IssuerFirst bool
	// Fair says that the refund must also come off a tenant's use, at the issuer or else at whoever takes over.
	Fair bool
	// Done says that Way has been taken.
	Done bool

	// Counted says that the call is usage in Window. It and Terms are for ToBalance and ByAdoption.
	Counted bool
	Terms   coordinator.Terms

	// The rest is for ToLedger. The ledger knows a repeat by Holder, until RefundByMs.
	Stock      coordinator.StockID
	Holder     coordinator.HolderID
	RefundByMs int64
}

// Permit has no Holds if the reservation needed none.
type Permit struct {
	Holds []Hold
	// EndsMs is 0 once it has been given up, and Released says that the ledgers know.
	EndsMs   int64
	Reason   uint8
	Released bool
}

// Hold is a permit's part of one key's stock, leased under an id of its own.
type Hold struct {
	Policy, Key string
	// Amount is 0 if the limit does not count the permit.
	Amount int64
	// Sending Step again renews the lease, and the next step releases it.
	Holder         coordinator.HolderID
	Step           int64
	CoveredUntilMs int64
	// Reason is why the permit may outlast the lease, if it may.
	Reason uint8
}

// Clone returns a copy that shares nothing that changes.
func (b *Booking) Clone() Booking {
	clone := *b
	clone.Credits, clone.Permit.Holds = slices.Clone(b.Credits), slices.Clone(b.Permit.Holds)
	return clone
}

// Settled reports whether the reservation is over.
func (b *Booking) Settled() bool { return b.SettledBy != 0 }

// Unused is what a settled reservation held and did not need.
func (b *Booking) Unused() int64 { return max(b.Cost-b.Used, 0) }

// Refund is a credit's part of [Booking.Unused].
func (b *Booking) Refund(c *Credit) int64 { return min(b.Unused(), c.Amount) }

// TakesWay reports whether a credit goes back by its Way, and so never through the issuer.
func (b *Booking) TakesWay(c *Credit) bool {
	return b.Settled() && c.Way != ByIssuer && (!c.IssuerFirst || b.CollectedBy > Issuer)
}

// Due reports whether any process may send a credit its Way.
func (b *Booking) Due(c *Credit) bool {
	return b.TakesWay(c) && c.Way != ByAdoption && !c.Done && b.Refund(c) > 0
}

// AwaitsCollector reports whether some refund waits for the issuer, or for another process to take over.
func (b *Booking) AwaitsCollector() bool {
	return b.Settled() && b.Unused() > 0 && b.CollectedBy == 0 &&
		slices.ContainsFunc(b.Credits, func(c Credit) bool { return c.IssuerFirst || c.Fair })
}

// AwaitsRelease reports whether the permit is given up, and the ledgers may not know.
func (b *Booking) AwaitsRelease() bool {
	return len(b.Permit.Holds) > 0 && b.Permit.EndsMs == 0 && !b.Permit.Released
}

// Undelivered reports whether any process that reads the booking has something to send.
func (b *Booking) Undelivered() bool {
	return b.AwaitsRelease() || slices.ContainsFunc(b.Credits, func(c Credit) bool { return b.Due(&c) })
}

// Sign marks the write that makes a revision, so that its writer can tell it from another's after a lost reply.
func (b *Booking) Sign(revision int64, mark uint32) { b.writers[revision%int64(len(b.writers))] = mark }

// Signed reports whether a revision was written with the mark. One that is eight writes old is forgotten.
func (b *Booking) Signed(revision int64, mark uint32) bool {
	return b.writers[revision%int64(len(b.writers))] == mark
}
