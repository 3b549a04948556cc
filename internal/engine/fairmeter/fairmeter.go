// Package fairmeter runs a fair policy on real clocks and locks, as one member of
// the policy's pool.
package fairmeter

import (
	"math/rand/v2"
	"sync"
	"time"

	"github.com/tranche/tranche/internal/engine/meter"
	"github.com/tranche/tranche/internal/engine/uplink"
	"github.com/tranche/tranche/internal/protocol/check"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/fair"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// Meter is the meter of a fair policy.
type Meter struct {
	uplink *uplink.Uplink
	lane   *uplink.Lane
	counts *meter.Counts
	gossip *Gossip
	tills  tills

	// mu guards the rest. It comes before a till's lock.
	mu       sync.Mutex
	settings *meter.Settings
	member   *fair.Member
	visits   visits
	// tickAt is when the timer will next fire.
	tickAt         clock.Mono
	queued, closed bool
	// unwatch is nil if keys have no settings.
	unwatch func()
}

// New joins the pool in the settings, which must be on the gossip's board. The
// meter is silent until its first call.
func New(gossip *Gossip, s *meter.Settings, counts *meter.Counts) *Meter {
	f := &Meter{
		uplink: gossip.uplink, lane: gossip.uplink.NewLane(s.Name), gossip: gossip, counts: counts, settings: s,
		member: fair.NewMember(policyOf(s), rand.Uint64), visits: visits{bookedAt: clock.Never}, tickAt: clock.Never,
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	f.member.OpenTill(&f.tills.first.Till, &f.tills.first.mu)
	f.watch()
	return f
}

func (f *Meter) lock() fair.Env {
	f.mu.Lock()
	return fair.Env{Link: f.uplink.Link(), Now: f.uplink.Now(), Escrow: f.uplink.EscrowAnswers(), Stopping: f.uplink.Stopping()}
}

// unlockAfterCall is unlock, but quick for a call that left nothing to do.
func (f *Meter) unlockAfterCall(env fair.Env) {
	if f.member.Unsettled(env) {
		f.unlock(env)
	} else {
		f.mu.Unlock()
	}
}

// unlock does what the member asks for after a step.
func (f *Meter) unlock(env fair.Env) {
	finished := f.member.Finished(env)
	trip := f.member.WantsTrip(env) && f.enqueue()
	if at := f.member.TickAt(env); at < f.tickAt && !f.uplink.Stopped() {
		f.tickAt = at
		time.AfterFunc(at.Sub(env.Now), f.Tick)
	}
	f.bookVisit(env)
	tally := f.member.TakeTally()
	f.counts.Add(tally)
	f.uplink.NoteWriteOff(f.settings.Name, tally)
	if f.closed {
		f.uplink.SetLeaving(f, !finished)
	}
	f.mu.Unlock()
	if trip {
		f.uplink.Kick()
	}
}

func (f *Meter) enqueue() bool {
	if f.queued {
		return false
	}
	f.queued = true
	f.lane.Enqueue(f, true)
	return true
}

// Tick implements [uplink.Leaver].
func (f *Meter) Tick() {
	env := f.lock()
	defer f.unlock(env)
	f.tickAt = clock.Never
	f.member.Tick(env)
}

// WriteOff implements [uplink.Leaver].
func (f *Meter) WriteOff() {
	env := f.lock()
	defer f.unlock(env)
	f.member.WriteOff(env)
}

// Receipt implements [meter.Meter].
func (f *Meter) Receipt(key string, cost, resetAtMs int64) meter.Taken {
	return meter.Admitted(f, key, cost, resetAtMs)
}

// Take implements [meter.Meter].
func (f *Meter) Take(key string, ask check.Ask, waits *meter.WaitSet) (result meter.Taken, waiting *meter.WaitSet) {
	env := f.lock()
	// The policy's weight function runs inside, and may panic.
	defer f.unlockAfterCall(env)
	result.Payer, result.Key = f, key
	call := f.member.Try(env, key, result.Screen(ask, f.settings.Terms.Limit), &result.Verdict)
	if call == nil {
		return result, nil
	}
	if !env.Link.Clock.Known() {
		// The queue is held until the first reply, which then brings a tick.
		f.enqueue()
	}
	return meter.Taken{}, waits.Add(&call.Call, result, func() { f.cancel(call) })
}

func (f *Meter) cancel(call *fair.Call) {
	env := f.lock()
	defer f.unlock(env)
	f.member.Cancel(call)
}

// Undo implements [meter.Payer].
func (f *Meter) Undo(key string, receipt check.Receipt, amount int64) int64 {
	env := f.lock()
	defer f.unlock(env)
	return f.member.Refund(env, key, receipt, amount)
}

// ExpectRefunds implements [meter.Payer].
func (f *Meter) ExpectRefunds(change int32) {
	env := f.lock()
	defer f.unlock(env)
	f.member.ExpectRefunds(change)
}

// Refund implements [meter.Meter].
func (f *Meter) Refund(key string, amount int64) int64 {
	env := f.lock()
	defer f.unlock(env)
	return f.member.RefundUsed(env, key, amount)
}

// LedgerKey implements [meter.Meter]. All tenants share one ledger.
func (*Meter) LedgerKey(string) string { return "" }

// Requests implements [uplink.Leaser].
func (f *Meter) Requests(requests []wallet.Request) []wallet.Request {
	env := f.lock()
	defer f.unlock(env)
	f.queued = false
	f.member.Tick(env)
	return f.member.Requests(env, requests)
}

// Accept implements [uplink.Leaser].
func (f *Meter) Accept(requests []wallet.Request, replies []wallet.Reply) {
	env := f.lock()
	defer f.unlock(env)
	f.member.Accept(env, requests, replies)
}

// Revise implements [meter.Meter].
func (f *Meter) Revise(s *meter.Settings) bool {
	env := f.lock()
	defer f.unlock(env)
	if s.Pool == nil || s.Period != f.settings.Period {
		return false
	}
	f.settings = s
	f.watch()
	f.member.Revise(env, policyOf(s))
	return true
}

// Close implements [meter.Meter].
func (f *Meter) Close() {
	env := f.lock()
	defer f.unlock(env)
	if f.closed = true; f.unwatch != nil {
		f.unwatch()
	}
	f.member.Leave(env)
}
