package federate

import (
	"context"
	"crypto/rand"
	"math"
	mathrand "math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/wallet"
	"github.com/tranche/tranche/regional"
)

// The escrow keeps a reservation this long after it expires, so that a late settlement can be repeated.
const keptAfterExpiry = time.Minute

// unshared is why a reservation stays in its process. It ends the id, so that other processes can say.
type unshared string

const (
	noKeeper     unshared = ""
	escrowDown   unshared = "-down"
	escrowFull   unshared = "-full"
	permitLocal  unshared = "-permit"
	severalHomes unshared = "-groups"
)

func whyUnshared(id string) string {
	switch unshared(id[max(strings.LastIndex(id, "-"), 0):]) {
	case escrowDown:
		return "its escrow was out of reach"
	case escrowFull:
		return "its escrow had no room"
	case permitLocal:
		return "the coordinator could not be asked for its permit"
	case severalHomes:
		return "it spans several groups"
	default:
		return "it had no escrow that keeps reservations"
	}
}

// prepareToShare has charges taken so that another process can give them back, unless it says why not.
func (g *Group) prepareToShare(charges []charge, budgets int) (why unshared, able bool) {
	switch {
	case !g.uplink.KeepsReservations():
		return noKeeper, false
	case !g.uplink.EscrowAnswers():
		return escrowDown, false
	}
	for i := range charges {
		if c := &charges[i]; c.Limiter.group != g && (i < budgets || c.state.needsPermit(c.Cost)) {
			return severalHomes, false
		}
	}
	for i := range charges {
		switch c := &charges[i]; {
		case i < budgets:
			// The ledger hears of a tab only later, and until then has nothing to refund.
			c.avoidsAllowance = !g.uplink.Link().Down
		case c.state.needsPermit(c.Cost):
			own := *c.state
			own.meter = &ownPart{Meter: c.state.meter, limiter: c.Limiter}
			c.state = &own
		}
	}
	return "", true
}

// issued is what the process that made a shared reservation keeps of it.
type issued struct {
	*reservation
	receipts []receipt
	// permit is over, and only counted.
	permit *permit
}

// receipt is a budget's or a cap's.
type receipt struct {
	*meter.Taken
	// credit is the index of its first credit in the booking.
	credit  int
	pledged bool
	// handedOver is closed once the ledger has the debt, if only then can others refund it.
	handedOver <-chan struct{}
}

func (r *receipt) redeem(refunded int64, rebated bool) {
	if r.pledged {
		r.Payer.(meter.Pledger).Redeem(r.Key, r.Receipt, refunded, rebated)
	}
}

// share moves a new reservation and its permit to the escrow. If it cannot, it says why and changes nothing.
func (g *Group) share(ctx context.Context, r *reservation, answer *Reservation) (why unshared, shared bool) {
	own, s := &issued{reservation: r}, &stored{group: g}
	if r.permit != "" {
		own.permit, _ = g.permits.find(r.permit)
		if own.permit == nil || !own.permit.describeIn(&s.Permit) {
			return permitLocal, false
		}
	}
	own.describeIn(&s.Booking)
	own.awaitHandOver(ctx)
	own.noteHandOver(&s.Booking)
	s.Permit.EndsMs = min(s.Permit.EndsMs, s.OpenedMs+reservationLifetime.Milliseconds())
	if why, shared = s.add(context.WithoutCancel(ctx)); !shared {
		for i := range own.receipts {
			own.receipts[i].redeem(0, false)
		}
		return why, false
	}
	answer.ID = booking.FormatID(booking.Plain, s.id)
	if own.permit != nil {
		own.permit.handOver()
		answer.ID, answer.Permit = booking.FormatID(booking.WithPermit, s.id), s.describePermit()
	}
	r.expectRefunds(1)
	d := newDuty(s)
	d.issued, d.standIn = own, newStandIn(r)
	g.duties.add(d)
	return "", true
}

// add puts a new booking in the escrow, beside its first credit's balance, with a ticket for each other balance.
func (s *stored) add(ctx context.Context) (why unshared, added bool) {
	s.id = booking.NewID(rand.Text(), s.OpenedMs+(reservationLifetime+keptAfterExpiry).Milliseconds())
	swaps := []regional.Swap{{RecordID: s.id, Data: s.Encode(), Policy: s.Budgets[0].Policy, Key: s.id.Name}}
	// Its numbers grow as it is used.
	if len(swaps[0].Data) > regional.MaxRecordBytes/2 {
		return escrowFull, false
	}
	for i := range s.Credits {
		switch c := &s.Credits[i]; {
		case c.Way != booking.ToBalance:
		case i == 0:
			swaps[0].Policy, swaps[0].Key = c.Policy, c.Key
		default:
			swaps = append(swaps, booking.Ticket(s.id, i, c, 0))
		}
	}
	records, err := s.group.uplink.Swap(ctx, swaps...)
	if err != nil {
		return escrowDown, false
	}
	s.id.Epoch, s.revision = records[0].Epoch, records[0].Revision
	return escrowFull, !slices.ContainsFunc(records, func(r regional.Record) bool { return r.Revision == 0 })
}

// describeIn fills in a booking, and pledges the credit that others may refund.
func (own *issued) describeIn(b *booking.Booking) {
	d := &own.decision
	b.Cost, b.OpenedMs = own.cost, own.limiter.group.uplink.EarliestMs()
	b.Reason, b.Limit, b.Remaining, b.ResetAtMs = uint8(d.Reason), d.Limit, d.Remaining, d.ResetAtMs
	for i := range own.budgets {
		c := &own.budgets[i].charge
		b.Budgets = append(b.Budgets, booking.Budget{Policy: c.Limiter.name, Key: c.Key})
		own.addCredits(b, c, int64(i+1))
		for j := range c.caps {
			own.addCredits(b, &c.caps[j], 0)
		}
	}
}

func (own *issued) addCredits(b *booking.Booking, c *charge, budget int64) {
	if c.taken.Receipt.Taken == 0 {
		return
	}
	kept := receipt{Taken: &c.taken, credit: len(b.Credits)}
	credit := booking.Credit{Budget: budget, Policy: c.state.Name, Key: c.Key, Amount: c.taken.Receipt.Taken, IssuerFirst: true}
	var looks []wallet.Request
	if payer, able := c.taken.Payer.(meter.Pledger); able {
		looks = payer.Pledge(c.taken.Receipt)
	}
	switch kept.pledged = len(looks) > 0; {
	case kept.pledged:
		credit.Way, credit.Fair = booking.ByAdoption, c.state.Fair != nil
		if !slices.ContainsFunc(looks, func(r wallet.Request) bool { return r.Route == wallet.Direct }) {
			credit.Way, credit.IssuerFirst = booking.ToBalance, false
		}
		for _, look := range looks {
			credit.Key, credit.Window, credit.Terms = look.Key, look.Window, look.Terms
			credit.Counted = look.Window.Contains(c.taken.Receipt.Paid.MiddleMs())
			b.Credits = append(b.Credits, credit)
		}
	case c.state.engine.Stock != nil:
		kept.handedOver = c.describeStock(&credit)
		b.Credits = append(b.Credits, credit)
	default:
		credit.Window = c.period().At(c.taken.Receipt.Paid.LatestMs)
		b.Credits = append(b.Credits, credit)
	}
	own.receipts = append(own.receipts, kept)
}

// describeStock completes the credit of a bucket or a sliding window. While a sliding window's debt is
// with the issuer, the ledger would refund a later call's in its place. So that debt is handed over first.
func (c *charge) describeStock(credit *booking.Credit) (handedOver <-chan struct{}) {
	paid, rule := &c.taken.Receipt, c.state.engine.Stock
	credit.Way, credit.IssuerFirst, credit.Window.EndMs = booking.ToLedger, paid.From != check.FromPool, math.MaxInt64
	credit.Stock, credit.Holder = rule.ID(c.state.Name), newHolderID()
	if rule.Algorithm != coordinator.SlidingWindow {
		return nil
	}
	credit.Window.EndMs = rule.BackAtMs(c.Limiter.group.uplink.Link(), paid.At)
	if !credit.IssuerFirst {
		return nil
	}
	credit.Way = booking.ByIssuer
	return c.taken.Payer.(meter.StockPayer).HandOver(c.taken.Key)
}

// awaitHandOver gives the ledger one time-out. The issuer's duty notes a hand-over that comes later.
func (own *issued) awaitHandOver(ctx context.Context) {
	up := own.limiter.group.uplink
	giveUpAt := up.Now().Add(up.Timeout())
	for _, r := range own.receipts {
		if r.handedOver != nil && !up.Link().Down {
			select {
			case <-r.handedOver:
			case <-ctx.Done():
			case <-time.After(giveUpAt.Sub(up.Now())):
			}
		}
	}
}

// noteHandOver lets others refund the debts that the ledger now has, and reports whether that is a change.
func (own *issued) noteHandOver(b *booking.Booking) (changed bool) {
	for _, r := range own.receipts {
		select {
		case <-r.handedOver:
			c := &b.Credits[r.credit]
			changed, c.Way = changed || c.Way != booking.ToLedger, booking.ToLedger
		default:
		}
	}
	return changed
}

func newHolderID() coordinator.HolderID { return coordinator.HolderID(mathrand.Uint64() | 1) }

// collect gives back what only the issuer can, and tells its meters of the rest.
func (own *issued) collect(ctx context.Context, s *stored) {
	for i := range own.budgets {
		own.budgets[i].keepAllBut(s.Unused())
	}
	for i := range own.receipts {
		r, refunded := &own.receipts[i], int64(0)
		c := &s.Credits[r.credit]
		if s.TakesWay(c) {
			refunded = s.Refund(c)
		}
		if r.redeem(refunded, s.CollectedBy > booking.Issuer); refunded > 0 {
			r.ExpectRefunds(-1)
			r.Receipt.Taken = 0
		}
	}
	for i := range s.Credits {
		if c := &s.Credits[i]; c.Way == booking.ToBalance && s.TakesWay(c) && s.Unused() > 0 {
			s.group.balances.watch(c, s.group.uplink.Now())
		}
	}
	for i := range own.budgets {
		own.budgets[i].undo(ctx, s.Unused())
	}
	own.limiter.estimator.observe(own.predicted, s.Used)
	own.end()
}

func (own *issued) end() {
	own.expectRefunds(-1)
	own.limiter.group.reservations.returnRoom(own.limiter.name)
	own.uncountPermit()
}

func (own *issued) uncountPermit() {
	if own.permit != nil {
		own.permit.countOpen(-1)
		own.permit = nil
	}
}
