package federate

import (
	"context"
	"time"

	"github.com/tranche/tranche/internal/protocol/check"
)

// A call is taken again this often if a boundary falls between its caps and its share.
const boundaryRetries = 2

// chargesOnCaps gives each charge the caps that count now, and returns them all. capped is also
// true if some do not count yet.
func chargesOnCaps(charges []charge) (all []charge, capped bool) {
	for i := range charges {
		if c := &charges[i]; c.state.caps != nil {
			first := len(all)
			c.newCapsAtMs = 0
			for node := range c.state.caps.Over(c.Key) {
				if capped = true; c.state.caps.counts(node, c.Limiter.group.uplink) {
					all = append(all, charge{Check: Check{c.Limiter, node, c.Cost}, state: c.state.capped})
				} else {
					c.newCapsAtMs = c.state.caps.phase.FromMs
				}
			}
			c.caps = all[first:]
		}
	}
	// The list may have moved as it grew.
	rest := all
	for i := range charges {
		if c := &charges[i]; len(c.caps) > 0 {
			c.caps, rest = rest[:len(c.caps)], rest[len(c.caps):]
		}
	}
	return all, capped
}

// takeCapped asks the caps first, and each share only for what its caps have paid, so a call that
// a cap denies is neither use nor demand. After an error nothing is spent.
func takeCapped(ctx context.Context, charges []charge, partial bool, waited time.Duration, retries int) (time.Duration, error) {
	caps, capped := chargesOnCaps(charges)
	if !capped {
		return takeFromMeters(ctx, charges, partial, waited)
	}
	waited, err := takeFromMeters(ctx, caps, partial, waited)
	if err != nil {
		return waited, err
	}
	for i := range charges {
		c := &charges[i]
		for j := range c.caps {
			c.Cost = min(c.Cost, c.caps[j].taken.Receipt.Taken)
		}
	}
	if waited, err = takeFromMeters(ctx, charges, partial, waited); err != nil {
		return waited, err
	}
	for i := range charges {
		c := &charges[i]
		if len(c.caps) > 0 {
			c.Cost = c.caps[0].Cost
		}
		if !c.straddles() {
			c.answerUnderCaps(ctx)
			continue
		}
		c.withdraw(ctx)
		if c.taken.Reason = check.Unavailable; retries == 0 {
			continue
		}
		if waited, err = takeCapped(ctx, charges[i:i+1], partial, waited, retries-1); err != nil {
			withdrawAll(ctx, charges)
			return waited, err
		}
	}
	return waited, nil
}

// straddles reports whether the share was paid in a window that one of the caps was not.
func (c *charge) straddles() bool {
	if c.taken.Receipt.Taken == 0 || c.state.caps == nil {
		return false
	}
	window := c.state.Period.At(c.taken.Receipt.Paid.LatestMs)
	for i := range c.caps {
		if paid := c.caps[i].taken.Receipt.Paid; paid.LatestMs < window.StartMs || paid.EarliestMs >= window.EndMs {
			return true
		}
	}
	return c.newCapsAtMs != 0 && window.EndMs > c.newCapsAtMs
}

// answerUnderCaps makes one verdict of the share's and the caps', and leaves the caps charged
// for what the share paid.
func (c *charge) answerUnderCaps(ctx context.Context) {
	own := &c.taken
	if refuser := c.refusingCap(); refuser != nil && own.Reason != check.Blocked {
		// An outage never hides a denial, as the policy might then admit the call.
		denies := refuser.taken.Reason != check.Unavailable || refuser.taken.TooLarge
		if own.Reason == check.Admitted || own.Reason == check.Unavailable || denies && refuser.taken.Receipt.Taken == own.Receipt.Taken {
			t := &refuser.taken
			own.Reason, own.TooLarge, own.Shed, own.RetryAfter = t.Reason, t.TooLarge, t.Shed, t.RetryAfter
			own.Limit, own.Remaining, own.ResetAtMs = t.Limit, t.Remaining, max(own.ResetAtMs, t.ResetAtMs)
		}
	}
	// A call that the policy may admit in an outage still counts against the caps that could pay.
	mayDegrade := own.Reason == check.Unavailable && !own.TooLarge && c.state.OnOutage != FailClosed
	for i := range c.caps {
		node, back := &c.caps[i], int64(0)
		if !mayDegrade {
			back = node.cutTo(ctx, own.Receipt.Taken)
		}
		own.Limit, own.Remaining = min(own.Limit, node.taken.Limit), min(own.Remaining, node.taken.Remaining+back)
		own.Waited = own.Waited || node.taken.Waited
	}
}

// refusingCap returns the cap that paid least, or nil if all paid in full. One that is out
// of reach comes after one that denies.
func (c *charge) refusingCap() (refuser *charge) {
	outage := func(c *charge) bool { return reasonOf(&c.taken) == ReasonUnavailable }
	for i := range c.caps {
		switch node := &c.caps[i]; {
		case reasonOf(&node.taken) == ReasonOK:
		case refuser == nil, outage(refuser) && !outage(node),
			outage(refuser) == outage(node) && node.taken.Receipt.Taken < refuser.taken.Receipt.Taken:
			refuser = node
		}
	}
	return refuser
}

// cutCaps leaves each cap charged for at most keep.
func (c *charge) cutCaps(keep int64) {
	for i := range c.caps {
		c.caps[i].cutTo(context.Background(), keep) // A cap has no overdraft, so this never waits.
	}
}
