package conservation

import (
	"cmp"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/policy"
)

// doubt is how far an agent's idea of the coordinator's clock may be out: by its
// slowest answered trip. A call this near a boundary may pay the windows on both sides.
const doubt = longestDelay + time.Second

// call is one check on its way to an agent.
type call struct {
	policy enforced
	key    string
	slot   int
	region string
	began  time.Time
	agent  *process
}

// ledgers returns those of every window that lies within margin of the call.
func (c call) ledgers(ended time.Time, margin time.Duration) []ledger {
	var ledgers []ledger
	for at := c.began.Add(-margin); !at.After(ended.Add(margin)); {
		l := ledgerOf(c.policy.Policy, c.key, at)
		ledgers, at = append(ledgers, l), time.UnixMilli(l.window.EndMs)
	}
	return ledgers
}

// answeredAs follows a reload of the window. A call whose draw was declined asks again,
// under the policy then in force.
func (c call) answeredAs(d federate.Decision) call {
	resets := func(p enforced) bool { return p.Window.At(time.Now().UnixMilli()).EndMs == d.ResetAtMs }
	if now, ok := c.agent.policy(c.policy.Name); ok && resets(now) && !resets(c.policy) {
		c.policy = now
	}
	return c
}

// account is what callers were told about one ledger.
type account struct {
	// The store must charge from least to most. They differ only for calls near a
	// boundary, and for the few answers that do not say what was spent.
	least, most int64
	// moves are the admissions that were surely in the window, and the refunds that may have been.
	moves []move
	// degraded is what each region admitted under regional-only, out of regionalLimit.
	degraded      map[string]int64
	regionalLimit int64
	// refundedByKey has the agents where Refund may have taken back what a reservation spent.
	refundedByKey []int
}

type move struct {
	at     time.Time
	amount int64
}

// publication is a policy file and when it was written.
type publication struct {
	at       time.Time
	policies []policy.Policy
}

type violation struct {
	ledger ledger
	text   string
}

// oracle keeps the callers' side of the books. It knows only what the API answered.
type oracle struct {
	trace *trace

	mu         sync.Mutex
	files      []publication
	accounts   map[ledger]*account
	violations []violation
	// mayBeDegraded bounds the cost that was allowed outside the limits.
	mayBeDegraded atomic.Int64
	// stateLost says that a store or an escrow has forgotten, so credit and regional counts may be gone.
	stateLost atomic.Bool
}

func newOracle(trace *trace) *oracle { return &oracle{trace: trace, accounts: map[ledger]*account{}} }

// violated keeps the first violation of each ledger.
func (o *oracle) violated(l ledger, format string, args ...any) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if !slices.ContainsFunc(o.violations, func(v violation) bool { return v.ledger == l }) {
		o.violations = append(o.violations, violation{l, fmt.Sprintf(format, args...)})
	}
}

func (o *oracle) published(policies []policy.Policy) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.files = append(o.files, publication{time.Now(), policies})
}

// highestLimit is the highest that anyone may have applied to a policy between two times.
func (o *oracle) highestLimit(name string, from, to time.Time) (highest int64) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for i, file := range o.files {
		replaced := i+1 < len(o.files) && o.files[i+1].at.Add(longestReloadLag+longestDelay).Before(from)
		for _, p := range file.policies {
			if p.Name == name && !replaced && !file.at.After(to) {
				highest = max(highest, p.Limit)
			}
		}
	}
	return highest
}

// bound is the most that a window may admit. Its credit can be leased well before it starts.
func (o *oracle) bound(l ledger) int64 {
	const longestHorizon = 32 * time.Second
	return o.highestLimit(l.policy, time.UnixMilli(l.window.StartMs).Add(-longestHorizon), time.UnixMilli(l.window.EndMs))
}

func (o *oracle) update(ledgers []ledger, change func(*account)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, l := range ledgers {
		if o.accounts[l] == nil {
			o.accounts[l] = &account{}
		}
		change(o.accounts[l])
	}
}

// saw checks the figures in a decision.
func (o *oracle) saw(c call, d federate.Decision) {
	l := ledgerOf(c.policy.Policy, c.key, time.Now())
	most := min(d.Limit, o.bound(l))
	if d.Reason == federate.ReasonDegraded {
		most = max(most, c.policy.RegionalLimit)
	}
	if d.Remaining < 0 || d.Remaining > most {
		o.violated(l, "remaining is out of range: at %v agent %d answered %+v (%v)", o.trace.elapsed(), c.slot, d, d.Reason)
	}
	if (d.Reason == federate.ReasonDegraded || d.Reason == federate.ReasonUnavailable) && o.undisturbed(c) {
		o.violated(l, "an outage was made up: at %v agent %d answered %v over sound links", o.trace.elapsed(), c.slot, d.Reason)
	}
}

// undisturbed reports whether nothing but another agent's silent seat can have held up a call.
func (o *oracle) undisturbed(c call) bool {
	const lately = longestReloadLag + longestDelay + 3*time.Second
	o.mu.Lock()
	defer o.mu.Unlock()
	reloaded := len(o.files) > 1 && time.Since(o.files[len(o.files)-1].at) < lately
	// Far from the coordinator, a call can run out of time while neighbours draw each refill first.
	if c.agent.escrow && c.agent.roundTrip >= far {
		return false
	}
	return c.policy.HasAllowances() && c.policy.Window.Length() >= time.Second && !reloaded && !o.stateLost.Load() && c.agent.running() &&
		c.agent.toCoordinator.soundFor(lately) && c.agent.toEscrow.soundFor(lately)
}

func (o *oracle) decided(c call, d federate.Decision, cost int64) {
	c = c.answeredAs(d)
	if o.saw(c, d); d.Allowed {
		o.admitted(c, d, cost)
	}
}

// admitted books an allowed check. A degraded one is outside the limit, and the store never hears of it.
func (o *oracle) admitted(c call, d federate.Decision, cost int64) {
	if d.Reason == federate.ReasonOK {
		o.spent(c, cost)
		return
	}
	o.mayBeDegraded.Add(cost)
	// An agent counts it in the likeliest window, by a clock that can be off by half a round trip.
	const clockError = 100 * time.Millisecond
	if within := c.ledgers(time.Now(), clockError); c.policy.OnOutage == policy.RegionalOnly && len(within) == 1 {
		o.update(within, func(a *account) {
			if a.degraded == nil {
				a.degraded = map[string]int64{}
			}
			a.degraded[c.region] += cost
			a.regionalLimit = c.policy.RegionalLimit
		})
	}
}

// admittedUnseen books an allowed check whose decision the caller is not shown.
func (o *oracle) admittedUnseen(c call, cost int64) {
	if c.policy.OnOutage == policy.FailClosed {
		o.spent(c, cost)
	} else {
		o.mayBeDegraded.Add(cost)
		o.mayHaveSpent(c, cost)
	}
}

// debited books a debit. A degraded one took an unknown part from held credit.
func (o *oracle) debited(c call, d federate.Decision, granted int64) {
	if c = c.answeredAs(d); d.Reason == federate.ReasonDegraded {
		o.mayBeDegraded.Add(granted)
		o.mayHaveSpent(c, granted)
	} else {
		o.spent(c, granted)
	}
}

func (o *oracle) mayHaveSpent(c call, cost int64) {
	o.trace.noteCall(c, "may have spent", cost)
	o.update(c.ledgers(time.Now(), doubt), func(a *account) { a.most += cost })
}

func (o *oracle) spent(c call, cost int64) {
	o.trace.noteCall(c, "admits", cost)
	now := time.Now()
	o.update(c.ledgers(now, doubt), func(a *account) { a.most += cost })
	if within := c.ledgers(now, 0); len(within) == 1 {
		o.update(within, func(a *account) {
			a.least += cost
			a.moves = append(a.moves, move{now, cost})
		})
	}
}

// refunded books a refund to the window of a call that ended at the given time.
func (o *oracle) refunded(c call, ended time.Time, amount int64) {
	o.trace.noteCall(c, "refunds", amount)
	near := c.ledgers(ended, doubt)
	o.update(near, func(a *account) {
		a.least -= amount
		a.moves = append(a.moves, move{time.Now(), -amount})
		if len(near) == 1 {
			a.most -= amount
		}
	})
}

// mayBeRefunded books a refund that may come later, or never.
func (o *oracle) mayBeRefunded(c call, ended time.Time, amount int64) {
	o.trace.noteCall(c, "may be refunded", amount)
	o.update(c.ledgers(ended, doubt), func(a *account) {
		a.least -= amount
		a.moves = append(a.moves, move{time.Now(), -amount})
	})
}

// mustBeRefunded follows mayBeRefunded, once the refund is due.
func (o *oracle) mustBeRefunded(c call, ended time.Time, amount int64) {
	o.trace.noteCall(c, "must have been refunded", amount)
	if near := c.ledgers(ended, doubt); len(near) == 1 {
		o.update(near, func(a *account) { a.most -= amount })
	}
}

func (o *oracle) refundedByKey(c call, amount int64) {
	o.refunded(c, time.Now(), amount)
	if amount > 0 {
		o.update(c.ledgers(time.Now(), doubt), func(a *account) { a.refundedByKey = append(a.refundedByKey, c.slot) })
	}
}

// settled books a settlement, and checks that an unused reservation was refunded in full.
// It returns what must be refunded later, if the escrow may have been out of reach.
func (o *oracle) settled(h *held, c call, cost int64, s federate.Settlement) (later int64) {
	o.spent(c, s.Charged)
	unused := max(h.Cost-max(cost, h.debited), 0)
	if h.Decision.Reason != federate.ReasonOK {
		// What was not used goes back to the regional limit.
		o.update(h.call.ledgers(h.made, 0), func(a *account) {
			if a.degraded != nil {
				a.degraded[c.region] -= unused
			}
		})
		return 0
	}
	near, due := h.call.ledgers(time.Now(), doubt), h.inOneLedger()
	if h.cutOff(o) {
		later = unused - h.doubtful
		if due {
			// The debits were charged to the same ledger, so all but the true cost must come back.
			later = h.Cost + h.booked + s.Charged - max(cost, h.debited+h.doubtful)
		}
		// Debits that were charged to another ledger free the whole reservation in its own.
		if h.apart > 0 && !due {
			unused = h.Cost
		}
		o.mayBeRefunded(h.call, h.made, min(unused+h.degraded, h.Cost))
		return later
	}
	o.refunded(h.call, h.made, s.Refunded)
	o.update(near, func(a *account) { due = due && !slices.Contains(a.refundedByKey, c.slot) })
	if s.Refunded > unused || s.Refunded < unused-h.doubtful && due {
		o.violated(near[0], "a settlement refunded the wrong amount: at %v agent %d refunded %d of an unused %d", o.trace.elapsed(), c.slot, s.Refunded, unused)
	}
	return 0
}

func (o *oracle) total() (admitted int64) {
	for _, a := range o.accounts {
		admitted += max(a.least, 0)
	}
	return admitted
}

func (l ledger) String() string {
	if l.window == (coordinator.Window{}) {
		return "the fleet"
	}
	length := time.Duration(l.window.EndMs-l.window.StartMs) * time.Millisecond
	return fmt.Sprintf("%s/%s (%v)", l.policy, cmp.Or(l.key, "fair"), length)
}
