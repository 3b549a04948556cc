// Package sim runs the production ledger, holder, seats and escrow on fake time, under
// lost, repeated and reordered messages, pauses, restarts, partitions, wrong
// clocks and stores that forget. [Run] plays fixed windows, and [RunStock] the other
// algorithms. A run depends on its seed alone.
package sim

import (
	"container/heap"
	"fmt"
	"hash"
	"hash/fnv"
	"math/rand/v2"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/holder"
)

// Bug is a safety rule that a run breaks on purpose, from outside the production
// code, to show that the simulator would notice.
type Bug uint8

// The bugs.
const (
	NoBug Bug = iota
	// NoFence grants on after a loss of state.
	NoFence
	// ShortFence forgets that windows are leased ahead.
	ShortFence
	// NoEpochs never tells a wiped store what it was.
	NoEpochs
	// ReuseHolderID brings a restarted or evicted holder back under its old id.
	ReuseHolderID
	// TrustLocalClock takes the time from the process's wall clock.
	TrustLocalClock
	// IgnoreRoundTrip treats a reply's stamp as the time of its arrival.
	IgnoreRoundTrip
	// IgnoreLoanDeadline spends a loan after its window.
	IgnoreLoanDeadline
	// StaleDating lets the reply to an earlier request date later calls.
	StaleDating
	// ReturnsAsDeltas applies a repeated return twice.
	ReturnsAsDeltas
	// ReturnBeforeRemoving reports credit as returned while still holding it.
	ReturnBeforeRemoving
	// RefundAnyWindow refunds into the present window, whichever one paid.
	RefundAnyWindow
	// StaleRefill writes a late refill into a balance that has another holder id.
	StaleRefill
	// NoSetAside leases a key's whole limit beside the seats. It and the bugs after it always run with allowances.
	NoSetAside
	// LargeShares gives seats more than the set-aside between them.
	LargeShares
	// NewSeatSkipsList lets a seat cover the keys that were recalled before it was taken.
	NewSeatSkipsList
	// ClearPastTheLine renews an allowance on a report that reached into the set-aside.
	ClearPastTheLine
	// SpendAfterRecall answers recalls and goes on spending.
	SpendAfterRecall
	// AnswerBeforeReport answers a recall before the ledger has the key's tab.
	AnswerBeforeReport
	// ForgetTabs takes tabs as reported without telling the ledger.
	ForgetTabs
	// StaleLimit seats a process whose limit the coordinator never had.
	StaleLimit
	// FreeSilentSeat closes the seats of a process that was killed.
	FreeSilentSeat
	// SeatInFence gives out seats in a fenced window.
	SeatInFence
	// IgnoreCounterEpoch goes on drawing from an escrow that has forgotten the seat.
	IgnoreCounterEpoch
)

// Report is the outcome of a run.
type Report struct {
	// Scenario describes what the seed chose.
	Scenario                 string
	Offered, Admitted, Trips int64
	// OnAllowance counts the admissions that seats paid for.
	OnAllowance int64
	// Overshoot is the most by which any run of windows exceeded its limits.
	Overshoot int64
	// Worst describes the span in which a stock overshot.
	Worst string
	// Stuck is set if service did not come back after the faults ended, or the
	// holders never came to rest.
	Stuck string
	// Digest covers every decision and its time.
	Digest uint64
}

const (
	// Runs start at a Unix time of this order, on no particular boundary.
	originMs    = 1_800_000_000_000
	tripTimeout = 500 * time.Millisecond
	maxEvents   = 2_000_000
)

// world is one run. Its time is the coordinator's true clock.
type world struct {
	bug       Bug
	rand      *rand.Rand
	now       time.Duration
	events    eventQueue
	sequence  int
	scenario  scenario
	policy    holder.Policy
	limit     int64
	store     store
	regions   []*region
	processes []*process
	calls     []*call
	digest    hash.Hash64
	report    Report
	// Messages go wrong until faultsUntil. serve answers those that reach the coordinator.
	faultsUntil time.Duration
	serve       func(coordinator.Batch) (coordinator.Result, bool)
}

// Run plays the seed's scenario.
func Run(seed uint64, bug Bug) Report {
	w := newWorld(seed)
	w.bug = bug
	w.setUp()
	w.runUntil(w.now + w.scenario.length())
	w.report.Scenario, w.report.Digest = fmt.Sprintf("%+v", w.scenario), w.digest.Sum64()
	w.judge()
	return w.report
}

func newWorld(seed uint64) *world {
	w := &world{rand: rand.New(rand.NewPCG(seed, 0x7472616e636865)), digest: fnv.New64a()}
	w.now = w.between(0, time.Hour)
	return w
}

func (w *world) runUntil(end time.Duration) {
	for count := 0; len(w.events) > 0 && w.events[0].at <= end; count++ {
		if count == maxEvents {
			w.report.Stuck = "the holders never came to rest"
			break
		}
		next, _ := heap.Pop(&w.events).(event)
		w.now = next.at
		next.do()
	}
}

func unixMs(at time.Duration) int64 { return originMs + at.Milliseconds() }

func (w *world) between(least, most time.Duration) time.Duration {
	return least + time.Duration(w.rand.Int64N(int64(most-least)+1))
}

func (w *world) chance(probability float64) bool { return w.rand.Float64() < probability }

func pick[T any](w *world, choices ...T) T { return choices[w.rand.IntN(len(choices))] }

func (w *world) after(delay time.Duration, do func()) {
	w.sequence++
	heap.Push(&w.events, event{w.now + max(delay, 0), w.sequence, do})
}

// send delivers a message never, once or twice, each time after its own delay.
func (w *world) send(roundTrip time.Duration, deliver func()) {
	faulty := w.faulty()
	for range 2 {
		delay := w.between(roundTrip/4, roundTrip*3/4)
		if faulty && w.chance(w.scenario.Late) {
			delay = w.between(0, pick(w, tripTimeout/2, 4*tripTimeout))
		}
		if !faulty || !w.chance(w.scenario.Loss) {
			w.after(delay, deliver)
		}
		if !faulty || !w.chance(w.scenario.Repeat) {
			return
		}
	}
}

func (w *world) newEpoch() coordinator.Epoch { return coordinator.NewEpoch(0, w.rand.Uint64()) }

type event struct {
	at       time.Duration
	sequence int
	do       func()
}

// eventQueue implements [heap.Interface].
type eventQueue []event

func (q *eventQueue) Len() int      { return len(*q) }
func (q *eventQueue) Swap(i, j int) { (*q)[i], (*q)[j] = (*q)[j], (*q)[i] }

func (q *eventQueue) Less(i, j int) bool {
	a, b := &(*q)[i], &(*q)[j]
	return a.at < b.at || a.at == b.at && a.sequence < b.sequence
}

func (q *eventQueue) Push(item any) {
	added, _ := item.(event)
	*q = append(*q, added)
}

func (q *eventQueue) Pop() any {
	last := (*q)[len(*q)-1]
	*q = (*q)[:len(*q)-1]
	return last
}
