package ideal

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// Call is a call that was admitted, at some moment from Began to Ended.
type Call struct {
	Began, Ended time.Time
	Cost         int64
	// Refunds are for a bucket or a sliding window.
	Refunds []Refund
	// HeldUntil is for Concurrency: when Release was sent or, if that is sooner, the last
	// expiry that the caller was told. The permit is surely held from Ended until then.
	HeldUntil time.Time
}

// Refund gives back part of a call's cost, at some moment from Began to Ended. A bucket
// gains it then. A sliding window forgets that much of the call from then on.
type Refund struct {
	Began, Ended time.Time
	Amount       int64
}

// Verdict is the span of time that came closest to its bound, or went furthest past it.
type Verdict struct {
	// From and To are equal for Concurrency.
	From, To time.Time
	// Admitted is net of refunds. Bound is rounded down.
	Admitted, Bound int64
}

// Overshoot is 0 if the bound held over every span.
func (v Verdict) Overshoot() int64 { return max(0, v.Admitted-v.Bound) }

func (v Verdict) String() string {
	return fmt.Sprintf("%d admitted, where the bound is %d, in %v from %s", v.Admitted, v.Bound, v.To.Sub(v.From), v.From.Format("15:04:05.000000"))
}

// Judge checks the rule over every span of time, in n log n steps. The calls may be in any
// order, and their number times their total cost must fit an int64.
//
//   - Bucket: the calls wholly inside a span of length t cost at most Burst + t×Limit/Window,
//     plus the refunds that may have been made in it.
//   - Sliding: the calls wholly inside a span shorter than Window cost at most Limit, less
//     those of their refunds that may have been made by its end. So credit may be spent
//     again exactly one window later.
//   - Concurrency: at most Limit is surely held at any instant.
func (r Rule) Judge(calls []Call) Verdict {
	worst := Verdict{Bound: r.Stock()}
	for _, span := range r.Spans(calls) {
		if span.Admitted-span.Bound > worst.Admitted-worst.Bound {
			worst = span
		}
	}
	return worst
}

// Spans returns the worst span that ends with each admission, in order of time.
func (r Rule) Spans(calls []Call) []Verdict {
	switch {
	case len(calls) == 0:
		return nil
	case r.Algorithm == coordinator.Concurrency:
		return r.permitSpans(calls)
	}
	return r.rateSpans(calls)
}

// A change adds an amount to every span that ends at or after at, and starts at or before reach.
type change struct {
	at, reach time.Time
	amount    int64
}

// inOrder puts what is given back before what is taken at the same instant.
func inOrder(changes []change) []change {
	slices.SortFunc(changes, func(a, b change) int {
		if order := a.at.Compare(b.at); order != 0 {
			return order
		}
		return cmp.Compare(a.amount, b.amount)
	})
	return changes
}

func (r Rule) permitSpans(calls []Call) (spans []Verdict) {
	var changes []change
	for _, call := range calls {
		if call.HeldUntil.After(call.Ended) {
			changes = append(changes, change{at: call.Ended, amount: call.Cost}, change{at: call.HeldUntil, amount: -call.Cost})
		}
	}
	var held int64
	for _, c := range inOrder(changes) {
		if held += c.amount; c.amount > 0 {
			spans = append(spans, Verdict{From: c.at, To: c.at, Admitted: held, Bound: r.Limit})
		}
	}
	return spans
}

// rateSpans moves a span's end through the calls' ends. For each possible start it keeps what
// has been admitted since, plus the refill up to that start, so the greatest is the worst.
func (r Rule) rateSpans(calls []Call) (spans []Verdict) {
	moments, refilled := r.moments(calls)
	upTo := func(t time.Time) int {
		return sort.Search(len(moments), func(i int) bool { return moments[i].After(t) })
	}
	starts := newPeaks(refilled)
	for _, c := range r.changes(calls) {
		if starts.addBefore(upTo(c.reach), c.amount); c.amount <= 0 {
			continue
		}
		first, end := 0, upTo(c.at)
		if r.Algorithm == coordinator.SlidingWindow {
			first = upTo(c.at.Add(-r.Window))
		}
		top := starts.highest(first, end)
		span := Verdict{From: moments[top.index], To: c.at, Admitted: top.whole - refilled[top.index].whole, Bound: r.Stock()}
		if r.Algorithm == coordinator.TokenBucket {
			const endless = 1 << 62
			span.Bound += r.refill(credit{}, span.To.Sub(span.From), endless).whole
		}
		spans = append(spans, span)
	}
	return spans
}

// moments lists the calls' starts and ends in order, with what a bucket has gained by each.
func (r Rule) moments(calls []Call) (moments []time.Time, refilled []credit) {
	var total int64
	for _, call := range calls {
		moments, total = append(moments, call.Began, call.Ended), total+call.Cost
	}
	slices.SortFunc(moments, time.Time.Compare)
	moments = slices.CompactFunc(moments, time.Time.Equal)
	refilled = make([]credit, len(moments))
	for i := 1; i < len(moments) && r.Algorithm == coordinator.TokenBucket; i++ {
		// A gap that pays for every call keeps any span across it within its bound.
		refilled[i] = r.refill(refilled[i-1], moments[i].Sub(moments[i-1]), total)
	}
	return moments, refilled
}

func (r Rule) changes(calls []Call) []change {
	changes := make([]change, 0, len(calls))
	for _, call := range calls {
		changes = append(changes, change{call.Ended, call.Began, call.Cost})
		for _, refund := range call.Refunds {
			c := change{refund.Began, refund.Ended, -refund.Amount}
			if r.Algorithm == coordinator.SlidingWindow {
				if c.reach = call.Began; c.at.Before(call.Ended) {
					c.at = call.Ended
				}
			}
			changes = append(changes, c)
		}
	}
	return inOrder(changes)
}
