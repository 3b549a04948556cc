package fleet

import (
	"slices"
	"time"

	"github.com/tranche/tranche/internal/ideal"
)

// A Call is one request, as its caller saw it.
type Call struct {
	Region       string
	Began, Ended time.Time
	// Cost is each check's.
	Cost int64
	// Reasons counts the call's checks. OK, Degraded and Shadow were allowed.
	Reasons map[Reason]int
	// Last is the final decision, if Err is nil.
	Last Decision
	Err  error
	// HeldUntil is as in [ideal.Call], for a call that got a permit.
	HeldUntil time.Time
}

// A Trace is every call of a load.
type Trace struct {
	Began, Ended time.Time
	Calls        []Call
}

// Between keeps the calls that began at or after from, and before to.
func (t Trace) Between(from, to time.Time) Trace {
	t = t.Where(func(c Call) bool { return !c.Began.Before(from) && c.Began.Before(to) })
	if from.After(t.Began) {
		t.Began = from
	}
	if to.Before(t.Ended) {
		t.Ended = to
	}
	return t
}

// Since keeps the calls that began at or after from.
func (t Trace) Since(from time.Time) Trace { return t.Between(from, t.Ended.Add(time.Hour)) }

// In keeps one region's calls.
func (t Trace) In(region string) Trace {
	return t.Where(func(c Call) bool { return c.Region == region })
}

// Regions lists, in order, the regions that were called.
func (t Trace) Regions() []string {
	var regions []string
	for _, call := range t.Calls {
		if !slices.Contains(regions, call.Region) {
			regions = append(regions, call.Region)
		}
	}
	slices.Sort(regions)
	return regions
}

// Reasons counts the checks by their answer.
func (t Trace) Reasons() map[Reason]int {
	counts := map[Reason]int{}
	for _, call := range t.Calls {
		for reason, n := range call.Reasons {
			counts[reason] += n
		}
	}
	return counts
}

// Admissions lists the calls that count against the limit.
func (t Trace) Admissions() (admitted []ideal.Call) {
	for _, call := range t.Calls {
		if cost := int64(call.Reasons[OK]) * call.Cost; cost > 0 {
			admitted = append(admitted, ideal.Call{Began: call.Began, Ended: call.Ended, Cost: cost, HeldUntil: call.HeldUntil})
		}
	}
	return admitted
}

// Count returns how many checks got one answer.
func (t Trace) Count(reason Reason) int { return t.Reasons()[reason] }

// Checks returns how many checks fell due.
func (t Trace) Checks() int {
	total := 0
	for _, call := range t.Calls {
		total += call.Checks()
	}
	return total
}

// Latency returns a quantile, from 0 to 1, of the time that calls took.
func (t Trace) Latency(quantile float64) time.Duration {
	if len(t.Calls) == 0 {
		return 0
	}
	took := make([]time.Duration, len(t.Calls))
	for i, call := range t.Calls {
		took[i] = call.Ended.Sub(call.Began)
	}
	slices.Sort(took)
	return took[min(int(quantile*float64(len(took))), len(took)-1)]
}

// LongestGap returns the longest time that any region went without a grant.
// A load above the limit has gaps of up to a window without any fault.
func (t Trace) LongestGap() time.Duration {
	var longest time.Duration
	for _, region := range t.Regions() {
		moments := []time.Time{t.Began, t.Ended}
		for _, call := range t.Calls {
			if call.Region == region && call.Reasons[OK] > 0 {
				moments = append(moments, call.Ended)
			}
		}
		slices.SortFunc(moments, time.Time.Compare)
		for i := 1; i < len(moments); i++ {
			longest = max(longest, moments[i].Sub(moments[i-1]))
		}
	}
	return longest
}

// Recovery returns how long after a moment the last check was turned away for
// a fault (Unavailable, Fenced or Failed), or 0 if none was. It reports whether
// every region was granted a check after its own last such answer.
func (t Trace) Recovery(after time.Time) (took time.Duration, recovered bool) {
	recovered = len(t.Calls) > 0
	for _, region := range t.Regions() {
		lastFault, lastGrant := after, time.Time{}
		for _, call := range t.In(region).Calls {
			if call.Faulted() > 0 && call.Began.After(lastFault) {
				lastFault = call.Began
			}
			if call.Reasons[OK] > 0 && call.Began.After(lastGrant) {
				lastGrant = call.Began
			}
		}
		took = max(took, lastFault.Sub(after))
		recovered = recovered && lastGrant.After(lastFault)
	}
	return took, recovered
}

// Checks returns how many checks the call carried.
func (c Call) Checks() int {
	total := 0
	for _, n := range c.Reasons {
		total += n
	}
	return total
}

// Faulted counts the checks turned away for a fault rather than for the limit.
func (c Call) Faulted() int { return c.Reasons[Unavailable] + c.Reasons[Fenced] + c.Reasons[Failed] }

// Where keeps the calls that keep accepts.
func (t Trace) Where(keep func(Call) bool) Trace {
	var kept []Call
	for _, call := range t.Calls {
		if keep(call) {
			kept = append(kept, call)
		}
	}
	t.Calls = kept
	return t
}
