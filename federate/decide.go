package federate

import (
	"cmp"
	"context"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/regional"
)

// A denial that may end before the window does suggests a retry this soon.
const retrySoon = time.Second

// charge follows one check from the meter's answer to its decision.
type charge struct {
	Check
	state    *limiterState
	taken    meter.Taken
	decision Decision
	// overdrawn is what the escrow counted for a regional-only admission, in window.
	overdrawn int64
	window    coordinator.Window
	incurred  bool
	// reserved leaves it open to be undone until it is settled. Once it is kept, it is never undone.
	reserved, kept bool
	// avoidsAllowance has the cost leased.
	avoidsAllowance bool
	// caps has a charge under the hidden policy for each of the tenant's capped nodes.
	caps []charge
	// newCapsAtMs is when the caps that were left out begin to count, if any were.
	newCapsAtMs int64
}

// decide sets the decision, under the policy's outage and shadow settings.
func (c *charge) decide(ctx context.Context) { c.decideAs(ctx, true) }

// preview is decide, but counts nothing in the escrow.
func (c *charge) preview(ctx context.Context) { c.decideAs(ctx, false) }

func (c *charge) decideAs(ctx context.Context, final bool) {
	if c.decision = c.describe(); c.decision.Allowed || c.decision.Reason == ReasonBlocked {
		return
	}
	outage := c.decision.Reason == ReasonUnavailable && !c.Limiter.closed.Load()
	switch {
	case outage && c.state.OnOutage == FailOpen, outage && c.state.OnOutage == RegionalOnly && c.overdraw(ctx, final):
		c.allowAs(ReasonDegraded)
	case c.state.Shadow:
		c.allowAs(ReasonShadow)
	}
}

// period is the key's, which may be on a cycle of its own.
func (c *charge) period() coordinator.Period { return c.state.engine.TermsOf(c.Key).Period }

func (c *charge) allowAs(reason Reason) {
	c.decision.Allowed, c.decision.Reason, c.decision.RetryAfter = true, reason, 0
}

// overdraw reports whether the region's own limit has room for what the meter
// did not pay, and takes that room if final.
func (c *charge) overdraw(ctx context.Context, final bool) (fits bool) {
	up := c.Limiter.group.uplink
	if c.window, fits = up.OverdraftWindow(c.period()); !fits {
		return false
	}
	owed, now := c.Cost-c.taken.Receipt.Taken, int64(0)
	if final {
		now = owed
	}
	ctx, cancel := escrowContext(ctx)
	defer cancel()
	remaining, fits := up.Overdraw(ctx, c.overdraft(now))
	if !fits || remaining < owed-now {
		return false
	}
	c.overdrawn, c.decision.Remaining = now, min(remaining, c.decision.Limit)
	return true
}

func (c *charge) overdraft(cost int64) regional.Overdraft {
	return regional.Overdraft{
		Policy: c.state.Name, Key: c.state.meter.LedgerKey(c.Key), Window: c.window, Cost: cost, Limit: c.state.RegionalLimit,
	}
}

// undo gives back up to amount of what the check took, and says how much of that
// was credit of the global limit.
func (c *charge) undo(ctx context.Context, amount int64) int64 {
	if back := min(amount, c.overdrawn); back > 0 {
		c.overdrawn -= back
		c.Limiter.group.uplink.RefundOverdraft(ctx, c.overdraft(back))
	}
	for i := range c.caps {
		c.caps[i].taken.Undo(amount)
	}
	return c.taken.Undo(amount)
}

// keepAllBut ends the time in which a bucket's or a sliding window's charge can be undone, and
// lets [Limiter.Refund] give it back instead, less an amount that has been.
func (c *charge) keepAllBut(undone int64) {
	amount := c.taken.Receipt.Taken - undone
	if stock, able := c.taken.Payer.(meter.StockPayer); able && amount > 0 && c.state.Algorithm != Concurrency {
		c.kept = true
		stock.Keep(c.taken.Key, c.taken.Receipt, amount)
	}
}

// expectRefunds tells the payers that a reservation on the charge opened (+1) or ended (-1).
func (c *charge) expectRefunds(change int32) {
	c.taken.ExpectRefunds(change)
	for i := range c.caps {
		c.caps[i].taken.ExpectRefunds(change)
	}
}

// withdraw undoes all of a check whose call was not admitted after all, and says how much
// credit went back. A window that has ended meanwhile takes none, but must not count it as usage.
func (c *charge) withdraw(ctx context.Context) (back int64) { return c.cutTo(ctx, 0) }

// cutTo is withdraw for all but keep.
func (c *charge) cutTo(ctx context.Context, keep int64) (back int64) {
	c.cutCaps(keep)
	if extra := min(c.overdrawn, c.overdrawn+c.taken.Receipt.Taken-keep); extra > 0 {
		c.overdrawn -= extra
		c.Limiter.group.uplink.RefundOverdraft(ctx, c.overdraft(extra))
	}
	extra := c.taken.Receipt.Taken - keep
	if extra <= 0 || c.kept {
		return 0
	}
	unseen := c.taken
	unseen.Receipt.Unseen = true
	back = unseen.Undo(extra)
	if recorder := c.state.engine.Recorder; back < extra && recorder != nil {
		if window := c.period().At(unseen.Receipt.Paid.MiddleMs()); window.EndMs <= c.Limiter.group.uplink.LatestMs() {
			recorder.Record(c.Key, window, back-extra)
		}
	}
	c.taken.Receipt.Taken = keep
	return back
}

// describe is the decision of a policy that admits nothing outside its limit.
func (c *charge) describe() Decision {
	t := &c.taken
	decision := Decision{Reason: reasonOf(t), Limit: t.Limit, Remaining: max(min(t.Remaining, t.Limit), 0), ResetAtMs: t.ResetAtMs}
	if decision.Reason == ReasonOK {
		decision.Allowed = true
		return decision
	}
	nowMs := c.Limiter.group.uplink.EarliestMs()
	if decision.ResetAtMs == 0 {
		decision.ResetAtMs = c.period().At(nowMs).EndMs
	}
	untilReset := time.Duration(max(decision.ResetAtMs-nowMs, 1)) * time.Millisecond
	switch decision.Reason {
	case ReasonCostTooLarge:
	case ReasonBlocked:
		decision.RetryAfter = t.RetryAfter
	case ReasonUnavailable:
		decision.RetryAfter = retrySoon
	default:
		decision.RetryAfter = min(cmp.Or(t.RetryAfter, untilReset), untilReset)
	}
	return decision
}

func reasonOf(t *meter.Taken) Reason {
	if t.TooLarge && t.Reason != check.Blocked {
		return ReasonCostTooLarge
	}
	return [...]Reason{
		check.Admitted: ReasonOK, check.OverLimit: ReasonOverLimit, check.OverShare: ReasonOverShare,
		check.Fenced: ReasonFenced, check.TooManyKeys: ReasonTooManyKeys, check.Unavailable: ReasonUnavailable,
		check.Blocked: ReasonBlocked,
	}[t.Reason]
}

// record counts the decision and shows it to the observer. It also frees caps that were
// held for an admission in an outage, if there was none.
func (c *charge) record() {
	if c.decision.Reason != ReasonDegraded || c.incurred {
		c.cutCaps(c.taken.Receipt.Taken)
	}
	c.Limiter.counts.decided(c.decision.Reason, c.taken.Receipt.Taken)
	if c.taken.Waited {
		c.Limiter.counts.waited.Add(1)
	}
	if c.taken.Shed {
		c.Limiter.counts.shed.Add(1)
	}
	if c.state.Observer != nil {
		c.state.Observer(Event{Policy: c.state.Name, Key: c.Key, Cost: c.Cost, Decision: c.decision, Incurred: c.incurred})
	}
	if !c.reserved {
		c.keepAllBut(0)
	}
}
