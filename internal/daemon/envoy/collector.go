package envoy

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/pause"
)

const (
	// Other agents return idle credit within seconds, so a debt is tried often at
	// first, and then after a quarter of its age.
	shortestPause, longestPause = 250 * time.Millisecond, time.Minute
	// unshownPause is the longest while other agents have yet to hear of a change.
	unshownPause = time.Second
	closeWithin  = time.Second
)

// startCollector makes sure that the locked debts are being tried.
func (d *debts) startCollector() {
	if d.stop != nil {
		return
	}
	ctx, stop := context.WithCancel(context.Background())
	d.stop = stop
	d.collector.Go(func() {
		defer stop()
		for range pause.Every(ctx, shortestPause) {
			due, more := d.due()
			if !more {
				return
			}
			d.tend(ctx, due)
		}
	})
}

// due drops the debts that are done with and returns those to try now. If none is left, the collector must end.
func (d *debts) due() (due []*debt, more bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	now := time.Now()
	for _, one := range d.open {
		moved := (!now.Before(one.due) || d.termsMayHaveChanged(one)) && !d.followTerms(one)
		if moved || one.lapsed() || one.unpaid == 0 && one.shown == 0 && !one.showing && !one.cutOff {
			d.drop(one)
			continue
		}
		if now.Before(one.due) {
			continue
		}
		one.due, due = now.Add(one.pause(now)), append(due, one)
	}
	if len(d.open) == 0 {
		d.stop = nil
	}
	return due, len(d.open) > 0
}

func (one *debt) pause(now time.Time) time.Duration {
	pause := min(now.Sub(one.opened)/4, longestPause)
	if one.stock.exists() {
		// A bucket that is left to fill wastes what it would gain next.
		return min(pause, one.stock.refill/2)
	}
	return pause
}

func (d *debts) drop(one *debt) {
	if d.open[one.budget] == one {
		delete(d.open, one.budget)
		d.count.Store(int64(len(d.open)))
	}
}

// tend pays what it can of the debts, and shows the rest.
func (d *debts) tend(ctx context.Context, some []*debt) {
	for batch := range slices.Chunk(some, federate.MaxChecks) {
		live, payable := d.survey(ctx, batch)
		d.pay(ctx, payable)
		d.findEmptiedAccounts(ctx, live)
		d.show(ctx, live)
		d.findOutagesEnd(ctx, live)

		d.mu.Lock()
		for _, one := range live {
			if (one.toShow() != one.shown || one.cutOff) && time.Until(one.due) > unshownPause {
				one.due = time.Now().Add(unshownPause)
			}
		}
		d.mu.Unlock()
	}
}

// checksOf makes a check of each debt's budget, and drops those whose policy has gone.
func (d *debts) checksOf(some []*debt, cost func(*debt) int64) (checks []federate.Check, checked []*debt) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, one := range some {
		if limiter := d.group.Limiter(one.policy); limiter != nil {
			checks, checked = append(checks, federate.Check{Limiter: limiter, Key: one.limitedKey, Cost: cost(one)}), append(checked, one)
		} else {
			d.drop(one)
		}
	}
	return checks, checked
}

// survey drops the debts whose windows have ended. Of the live ones, it picks those that have credit to be paid from.
func (d *debts) survey(ctx context.Context, some []*debt) (live, payable []*debt) {
	checks, some := d.checksOf(some, func(*debt) int64 { return 0 })
	looks := collect(ctx, checks)
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, one := range some {
		look := looks[i].Decision
		if look.ResetAtMs != 0 && one.stock.windowOf(look) != one.resetAtMs || look.Reason == federate.ReasonTooManyKeys {
			d.drop(one)
			continue
		}
		if live = append(live, one); !look.Allowed || checks[i].Key != one.limitedKey {
			continue
		}
		if !one.fair {
			one.followLimit(look.Limit)
		}
		if look.Remaining > 0 && one.unpaid > 0 {
			payable = append(payable, one)
		}
	}
	return live, payable
}

func (d *debts) pay(ctx context.Context, some []*debt) {
	checks, some := d.checksOf(some, func(one *debt) int64 { return one.unpaid })
	payments := collect(ctx, checks)
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, one := range some {
		paid := payments[i].Paid
		if paid == 0 || !one.keep(checks[i], payments[i]) {
			continue
		}
		d.followTerms(one)
		one.collected = time.Now()
		// A refund may have paid some of it meanwhile, or a reset cancelled it.
		if excess := paid - one.reduce(paid); excess > 0 {
			_, _ = checks[i].Limiter.Refund(checks[i].Key, excess) // It fails only for a policy that has gone.
		}
	}
}

// findEmptiedAccounts finds the debts that must be shown again, as the policy's window has ended and their keys' have not.
func (d *debts) findEmptiedAccounts(ctx context.Context, some []*debt) {
	var wanted []account
	d.mu.Lock()
	for _, one := range some {
		if one.cycleEndMs != 0 && one.shown > 0 {
			wanted = append(wanted, one.account)
		}
	}
	d.mu.Unlock()
	d.accounts.read(ctx, wanted)
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, one := range some {
		if r := d.accounts.last(one.account); r != nil && one.cycleEndMs != 0 && !one.showing {
			one.followAccount(r.untilMs)
		}
	}
}

// findOutagesEnd asks through the flags' policy, which is strict. A budget's own could answer from credit in hand.
func (d *debts) findOutagesEnd(ctx context.Context, some []*debt) {
	var checks []federate.Check
	var cutOff []*debt
	d.mu.Lock()
	for _, one := range some {
		if limiter := d.group.Limiter(one.overPolicy); one.cutOff && limiter != nil {
			checks, cutOff = append(checks, federate.Check{Limiter: limiter, Key: noValue}), append(cutOff, one)
		}
	}
	d.mu.Unlock()
	looks := collect(ctx, checks)
	d.mu.Lock()
	defer d.mu.Unlock()
	for i, one := range cutOff {
		one.cutOff = looks[i].Decision.Reason == federate.ReasonUnavailable
	}
}

// close leaves the debts to the accounts, where they keep their budgets closed.
func (d *debts) close() {
	d.mu.Lock()
	if d.closed = true; d.stop != nil {
		d.stop()
	}
	d.mu.Unlock()
	d.collector.Wait()

	ctx, cancel := context.WithTimeout(context.Background(), closeWithin)
	defer cancel()
	d.mu.Lock()
	unshown := slices.DeleteFunc(slices.Collect(maps.Values(d.open)), func(one *debt) bool {
		one.collected = time.Time{}
		return one.toShow() == one.shown
	})
	d.mu.Unlock()
	live, _ := d.survey(ctx, unshown)
	d.show(ctx, live)

	d.mu.Lock()
	defer d.mu.Unlock()
	if lost := slices.DeleteFunc(live, func(one *debt) bool { return one.toShow() <= one.shown }); len(lost) > 0 {
		d.log.Warn("some Envoy hits were never counted, as the coordinator was out of reach", "budgets", len(lost))
	}
}
