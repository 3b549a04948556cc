package drill

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
)

// MaxWatch bounds a watch, which keeps every call in memory.
const MaxWatch = time.Hour

const (
	watchRate     = 40 // checks a second to each agent
	progressEvery = 2 * time.Second
)

// A Watch loads a live deployment, on a key of its own, while its operator
// breaks it.
type Watch struct {
	Agents []fleet.Client
	Policy string
	// Algorithm, Limit and Window are the policy's, where replies do not tell them: Limit is
	// for a bucket, and Window for a bucket or a sliding window.
	Algorithm coordinator.Algorithm
	Limit     int64
	Window    time.Duration
	For       time.Duration
	// Timeout bounds each call.
	Timeout time.Duration
	// Progress gets a line every few seconds.
	Progress io.Writer
}

// Run sends checks until the time is up or ctx ends, and judges the answers.
func (w Watch) Run(ctx context.Context) (Result, error) {
	if w.Timeout <= 0 {
		return Result{}, fmt.Errorf("the time-out must be above zero, not %v", w.Timeout)
	}
	if w.For < time.Second || w.For > MaxWatch {
		return Result{}, fmt.Errorf("a watch lasts from 1s to %v, not %v", MaxWatch, w.For)
	}
	if err := w.checkBound(); err != nil {
		return Result{}, err
	}
	load := fleet.Load{Policy: w.Policy, Key: "tranche-drill-" + strings.ToLower(rand.Text()), For: w.For, Timeout: w.Timeout}
	prepare := w.paceStock
	if w.Algorithm == coordinator.FixedWindow {
		prepare = w.paceWindows
	}
	if err := prepare(ctx, &load); err != nil {
		return Result{}, err
	}
	if err := w.requireAlgorithm(ctx, load); err != nil {
		return Result{}, err
	}
	fmt.Fprintf(w.Progress, "Offering twice the limit to %d agents for %v, on the key %s. Break things now.\n", len(w.Agents), w.For, load.Key)

	traffic := load.Start(ctx)
	for left := w.For; left > progressEvery; left -= progressEvery {
		since := time.Now()
		if fleet.Sleep(ctx, progressEvery) != nil {
			break
		}
		trace := traffic.Trace()
		fmt.Fprintf(w.Progress, "%6.0fs %s\n", time.Since(trace.Began).Seconds(), describeAnswers(spending(trace.Since(since))))
	}
	return w.judge(traffic.Wait())
}

func (w Watch) paceWindows(ctx context.Context, load *fleet.Load) error {
	pace := &pacer{checksPerSecond: watchRate * float64(len(w.Agents))}
	for _, agent := range w.Agents {
		if err := pace.start(ctx, agent, *load); err != nil {
			return fmt.Errorf("%s: %w", agent.URL, err)
		}
		load.Targets = append(load.Targets, fleet.Target{Region: agent.URL, Limiter: pacedAgent{agent, pace}, Rate: watchRate})
	}
	load.NextCost = pace.nextCost
	return nil
}

func (w Watch) judge(all fleet.Trace) (Result, error) {
	budget, knowsWindow := w.stockBudget(all), true
	if w.Algorithm == coordinator.FixedWindow {
		budget, knowsWindow = inferBudget(all)
	}
	trace := spending(all)
	result := judge("watch", fmt.Sprintf("The policy %q on %d live agents.", w.Policy, len(w.Agents)), trace, budget)
	if result.Admitted == 0 {
		err := fmt.Errorf("nothing was admitted, so there is nothing to judge: %s", describeAnswers(trace))
		if failed := trace.Where(func(call fleet.Call) bool { return call.Err != nil }).Calls; len(failed) > 0 {
			err = fmt.Errorf("%w; the first failure was %+q", err, failed[0].Err.Error())
		}
		return Result{}, err
	}
	if !knowsWindow {
		result.WindowMs = 0
	}
	longest, ended := longestFault(trace)
	result.RecoveryMs, result.Recovered = longest.Milliseconds(), ended
	return result, nil
}

// spending leaves out the checks that only looked.
func spending(trace fleet.Trace) fleet.Trace {
	return trace.Where(func(call fleet.Call) bool { return call.Cost > 0 })
}

// inferBudget finds the windows from the replies, without trusting this
// machine's clock: each call overlapped the window whose end it was told, which
// bounds the difference between the two clocks from both sides.
func inferBudget(trace fleet.Trace) (budget fleet.Budget, sawBoundary bool) {
	decided := trace.Where(func(call fleet.Call) bool { return decisive(call.Last) }).Calls
	var ends windowEnds
	for _, call := range decided {
		ends.add(call.Last.ResetAtMs)
		budget.Limit = max(budget.Limit, call.Last.Limit)
	}
	if ends.length == 0 {
		budget.Boundary, budget.Window = trace.Began, 2*MaxWatch
		return budget, false
	}
	budget.Window = ends.length
	// The local moment of the coordinator's boundary at ends.latestMs.
	var earliest, latest time.Time
	for i, call := range decided {
		ahead := time.Duration(ends.latestMs-call.Last.ResetAtMs) * time.Millisecond
		if from := call.Began.Add(ahead); i == 0 || from.After(earliest) {
			earliest = from
		}
		if to := call.Ended.Add(ahead + budget.Window); i == 0 || to.Before(latest) {
			latest = to
		}
	}
	half := latest.Sub(earliest) / 2
	budget.Boundary, budget.Slack = earliest.Add(half), half.Abs()+time.Millisecond
	return budget, true
}

// decisive reports whether a decision carries its window's true end, which one made in an outage may not.
func decisive(d fleet.Decision) bool {
	return d.ResetAtMs > 0 && (d.Reason == fleet.OK || d.Reason == fleet.OverLimit || d.Reason == fleet.OverShare || d.Reason == fleet.Shadow)
}

// windowEnds learns the length of windows from their ends.
type windowEnds struct {
	latestMs int64
	length   time.Duration // 0 until two ends are known
}

func (w *windowEnds) add(endMs int64) {
	if gap := (time.Duration(endMs-w.latestMs) * time.Millisecond).Abs(); w.latestMs != 0 && gap != 0 {
		// Euclid's algorithm, since an outage may hide some ends.
		for w.length != 0 {
			gap, w.length = w.length, gap%w.length
		}
		w.length = gap
	}
	w.latestMs = max(w.latestMs, endMs)
}

// longestFault returns the longest time for which an agent turned checks away
// for a fault, and whether each had stopped by the end.
func longestFault(trace fleet.Trace) (longest time.Duration, ended bool) {
	ended = true
	for _, region := range trace.Regions() {
		calls := trace.In(region).Calls
		slices.SortFunc(calls, func(a, b fleet.Call) int { return a.Began.Compare(b.Began) })
		var since time.Time
		for _, call := range calls {
			if call.Faulted() == 0 {
				since = time.Time{}
				continue
			}
			since = cmp.Or(since, call.Began)
			longest = max(longest, call.Began.Sub(since))
		}
		ended = ended && since.IsZero()
	}
	return longest, ended
}

func describeAnswers(trace fleet.Trace) string {
	var parts []string
	for reason, n := range trace.Reasons() {
		name := strings.ToLower(strings.TrimPrefix(string(reason), "REASON_"))
		parts = append(parts, fmt.Sprintf("%+q: %d", name, n))
	}
	slices.Sort(parts)
	return cmp.Or(strings.ReplaceAll(strings.Join(parts, ", "), `"`, ""), "no check fell due")
}
