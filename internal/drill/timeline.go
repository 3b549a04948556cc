package drill

import (
	"fmt"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
)

// A step is one row or bar of a timeline.
type step struct {
	// from and to are measured from the start of the load.
	from, to time.Duration
	// admitted is the window's total so far, or the highest of several windows. Where there
	// are no fixed windows, it is the most of the stock that was in use at any admission.
	admitted          int64
	offered, unserved int64
	// granted is what the step itself admitted. It is counted only where there are no fixed windows.
	granted int64
}

// timeline cuts the run into steps at least that long, which line up with its windows.
func (r Result) timeline(least time.Duration) []step {
	if len(r.trace.Calls) == 0 {
		return nil
	}
	if !r.Fixed() {
		return r.stockTimeline(least)
	}
	windows := fleet.Judge(r.trace, r.budget).Windows
	window, length := r.budget.Window, r.trace.Ended.Sub(r.trace.Began)
	// A span is one window or several, and is cut into this many parts.
	span, parts := (least + window - 1).Truncate(window), max(1, int(window/least))
	part := span / time.Duration(parts)

	// Step i starts at edge(i), counted from the first window's start.
	edge := func(i int) time.Duration { return time.Duration(i/parts)*span + time.Duration(i%parts)*part }
	origin := windows[0].Start
	stepAt := func(moment time.Time) int {
		since := moment.Sub(origin)
		return int(since/span)*parts + min(int(since%span/part), parts-1)
	}
	first, last := stepAt(r.trace.Began), stepAt(r.trace.Ended.Add(-1))
	steps := make([]step, last-first+1)
	within := func(moment time.Time) *step { return &steps[min(max(stepAt(moment), first), last)-first] }
	for _, call := range r.trace.Calls {
		within(call.Ended).admitted += int64(call.Reasons[fleet.OK]) * call.Cost
		within(call.Began).unserved += int64(call.Faulted()) * call.Cost
		within(call.Began).offered += int64(call.Checks()) * call.Cost
	}

	var soFar int64
	for i := range steps {
		s, from, to := &steps[i], edge(first+i), edge(first+i+1)
		s.from, s.to = max(0, origin.Add(from).Sub(r.trace.Began)), min(length, origin.Add(to).Sub(r.trace.Began))
		var total int64
		for _, w := range windows[from/window : min(len(windows), int((to+window-1)/window))] {
			total = max(total, w.Admitted)
		}
		// A window's last step shows the judge's total, which has placed the calls
		// that straddle a boundary.
		if soFar += s.admitted; to%window == 0 {
			s.admitted, soFar = total, 0
		} else {
			s.admitted = min(soFar, total)
		}
	}
	return steps
}

// stockTimeline has a step above the stock exactly when a span that ends in it broke the bound.
func (r Result) stockTimeline(every time.Duration) []step {
	length := r.trace.Ended.Sub(r.trace.Began)
	steps := make([]step, max(1, (length+every-1)/every))
	for i := range steps {
		steps[i].from, steps[i].to = time.Duration(i)*every, min(length, time.Duration(i+1)*every)
	}
	within := func(moment time.Time) *step {
		return &steps[min(max(int(moment.Sub(r.trace.Began)/every), 0), len(steps)-1)]
	}
	for _, call := range r.trace.Calls {
		within(call.Ended).granted += int64(call.Reasons[fleet.OK]) * call.Cost
		within(call.Began).unserved += int64(call.Faulted()) * call.Cost
		within(call.Began).offered += int64(call.Checks()) * call.Cost
	}
	for _, span := range r.budget.Rule().Spans(r.trace.Admissions()) {
		s := within(span.To)
		s.admitted = max(s.admitted, r.line()+span.Admitted-span.Bound)
	}
	return steps
}

// Fixed reports whether the budget has fixed windows.
func (r Result) Fixed() bool { return r.budget.Algorithm == coordinator.FixedWindow }

// line is the height in a timeline that must not be passed.
func (r Result) line() int64 { return r.budget.Rule().Stock() }

// roundUp returns the next duration that reads well on an axis.
func roundUp(d time.Duration) time.Duration {
	for power := time.Millisecond; ; power *= 10 {
		for _, round := range []time.Duration{power, 2 * power, 5 * power} {
			if round >= d {
				return round
			}
		}
	}
}

// peak is the value that fills a timeline's scale.
func (r Result) peak(steps []step) int64 {
	peak := max(r.line(), 1)
	for _, s := range steps {
		peak = max(peak, s.admitted)
	}
	return peak
}

// Budget describes the limit.
func (r Result) Budget() string {
	switch {
	case r.budget.Algorithm == coordinator.TokenBucket:
		return fmt.Sprintf("%d at once, refilled at %d per %v", r.Burst, r.Limit, r.budget.Window)
	case r.budget.Algorithm == coordinator.SlidingWindow:
		return fmt.Sprintf("%d in any %v", r.Limit, r.budget.Window)
	case r.budget.Algorithm == coordinator.Concurrency:
		return fmt.Sprintf("%d permits", r.Limit)
	case r.WindowMs == 0:
		return fmt.Sprintf("%d in this window", r.Limit)
	}
	return fmt.Sprintf("%d per %v", r.Limit, r.budget.Window)
}
