package fleet

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/ideal"
)

// A Budget is the bound that a trace is judged against.
type Budget struct {
	Algorithm coordinator.Algorithm
	Limit     int64
	// Burst is a bucket's, and has no default.
	Burst int64
	// Window is unused by a concurrency limit, and TTL by the others.
	Window, TTL time.Duration
	// Boundary is any moment, by this machine's clock, at which a window starts.
	// Zero means the Unix epoch.
	Boundary time.Time
	// Slack widens each call on both sides, when Boundary is only known that well.
	Slack time.Duration
}

// Monthly returns a budget for the present calendar month. Its later windows have this
// month's length, so it suits a run that ends before the next month does.
func Monthly(limit int64) Budget {
	now := time.Now().UTC()
	first := time.Date(now.Year(), now.Month(), 1, 0, 0, 0, 0, time.UTC)
	return Budget{Limit: limit, Window: first.AddDate(0, 1, 0).Sub(first), Boundary: first}
}

// A Tally sums costs.
type Tally struct {
	Offered int64
	// Admitted leaves out Degraded and Shadow, which the limit does not cover.
	Admitted, Degraded, Shadow int64
	// Faulted was turned away as Unavailable, Fenced or Failed.
	Faulted int64
	// Overshoot is the part of Admitted that fits in no fixed window. Under any other
	// algorithm it is the most by which one span of time went past its bound.
	Overshoot int64
}

// A WindowTally is one window's part of a report.
type WindowTally struct {
	Start time.Time
	Tally
}

// A Report is the verdict on a trace.
type Report struct {
	Tally
	// Used is the fraction of the budget admitted, over the windows that the
	// load covered from end to end. It is 0 if there were none.
	Used    float64
	Windows []WindowTally
	// Worst replaces Used and Windows where there are no fixed windows.
	Worst ideal.Verdict
}

// Judge checks the guarantee from outside: for any n windows in a row, the calls
// that lie wholly within them admitted at most n × Limit.
//
// It gives each admission the earliest window with room that its call overlaps,
// serving first the calls that ended soonest. That places everything if and only
// if every run keeps its bound, so what is left over is the overshoot.
//
// The other algorithms are judged over every span of time, by [ideal.Rule.Judge].
func Judge(trace Trace, budget Budget) Report {
	if budget.Algorithm != coordinator.FixedWindow {
		return judgeSpans(trace, budget)
	}
	first, last := budget.Index(trace.Began), budget.Index(trace.Ended.Add(-1))
	var admissions []admission
	for _, call := range trace.Calls {
		a := admission{
			first: budget.Index(call.Began.Add(-budget.Slack)),
			last:  budget.Index(call.Ended.Add(budget.Slack)),
			cost:  int64(call.Reasons[OK]) * call.Cost,
		}
		first, last = min(first, a.first), max(last, a.last)
		admissions = append(admissions, a)
	}

	report := Report{Windows: make([]WindowTally, max(0, last-first+1))}
	slices.SortFunc(admissions, func(a, b admission) int { return cmp.Compare(a.last, b.last) })
	for _, a := range admissions {
		place(a.cost, report.Windows[a.first-first:a.last-first+1], budget.Limit)
	}
	for _, call := range trace.Calls {
		report.Windows[budget.Index(call.Began)-first].addOffer(call)
	}

	var used, available float64
	for i := range report.Windows {
		w := &report.Windows[i]
		w.Start = budget.boundary().Add(time.Duration(first+int64(i)) * budget.Window)
		report.add(w.Tally)
		if !w.Start.Before(trace.Began) && !w.Start.Add(budget.Window).After(trace.Ended) {
			used, available = used+float64(w.Admitted), available+float64(budget.Limit)
		}
	}
	if available > 0 {
		report.Used = used / available
	}
	return report
}

func judgeSpans(trace Trace, budget Budget) Report {
	report := Report{Worst: budget.Rule().Judge(trace.Admissions())}
	report.Overshoot = report.Worst.Overshoot()
	for _, call := range trace.Calls {
		report.addOffer(call)
		report.Admitted += int64(call.Reasons[OK]) * call.Cost
	}
	return report
}

// String sums the report up, with each window's admissions or the worst span.
func (r Report) String() string {
	if !r.Worst.To.IsZero() {
		return fmt.Sprintf("offered %d, admitted %d, overshoot %d, faulted %d, degraded %d, shadow %d; at worst %v",
			r.Offered, r.Admitted, r.Overshoot, r.Faulted, r.Degraded, r.Shadow, r.Worst)
	}
	var text strings.Builder
	fmt.Fprintf(&text, "offered %d, admitted %d, overshoot %d, used %.4f, faulted %d, degraded %d, shadow %d; by window:",
		r.Offered, r.Admitted, r.Overshoot, r.Used, r.Faulted, r.Degraded, r.Shadow)
	for _, w := range r.Windows {
		fmt.Fprintf(&text, " %d", w.Admitted)
	}
	return text.String()
}

// An admission may count in any window from first to last.
type admission struct {
	first, last, cost int64
}

func place(cost int64, windows []WindowTally, limit int64) {
	for i := range windows {
		fits := min(cost, max(0, limit-windows[i].Admitted))
		windows[i].Admitted += fits
		cost -= fits
	}
	last := &windows[len(windows)-1]
	last.Admitted += cost
	last.Overshoot += cost
}

// addOffer counts all of a call but its admissions.
func (t *Tally) addOffer(call Call) {
	t.Offered += int64(call.Checks()) * call.Cost
	t.Degraded += int64(call.Reasons[Degraded]) * call.Cost
	t.Shadow += int64(call.Reasons[Shadow]) * call.Cost
	t.Faulted += int64(call.Faulted()) * call.Cost
}

func (t *Tally) add(other Tally) {
	t.Offered += other.Offered
	t.Admitted += other.Admitted
	t.Degraded += other.Degraded
	t.Shadow += other.Shadow
	t.Faulted += other.Faulted
	t.Overshoot += other.Overshoot
}

// Rule is the bound of a budget that has no fixed windows.
func (b Budget) Rule() ideal.Rule {
	return ideal.Rule{Algorithm: b.Algorithm, Limit: b.Limit, Burst: b.Burst, Window: b.Window}
}

// Policy returns a line of a policy file's list. Each setting is a further one, such as "mode: strict".
func (b Budget) Policy(name string, settings ...string) string {
	fields := []string{"name: " + name, fmt.Sprint("limit: ", b.Limit)}
	if b.Algorithm != coordinator.FixedWindow {
		fields = append(fields, fmt.Sprint("algorithm: ", b.Algorithm))
	}
	if b.Algorithm == coordinator.Concurrency {
		fields = append(fields, fmt.Sprintf("ttl: %dms", b.TTL.Milliseconds()))
	} else {
		fields = append(fields, fmt.Sprintf("window: %dms", b.Window.Milliseconds()))
	}
	if b.Algorithm == coordinator.TokenBucket {
		fields = append(fields, fmt.Sprint("burst: ", b.Burst))
	}
	return "  - {" + strings.Join(append(fields, settings...), ", ") + "}\n"
}

// UntilBoundary returns what is left of the current window.
func (b Budget) UntilBoundary() time.Duration {
	now := time.Now()
	return b.boundary().Add(time.Duration(b.Index(now)+1) * b.Window).Sub(now)
}

func (b Budget) boundary() time.Time {
	if b.Boundary.IsZero() {
		return time.Unix(0, 0)
	}
	return b.Boundary.Round(0)
}

// Index numbers the window that holds a moment.
func (b Budget) Index(moment time.Time) int64 {
	since := moment.Sub(b.boundary())
	if since%b.Window < 0 {
		return int64(since/b.Window) - 1
	}
	return int64(since / b.Window)
}
