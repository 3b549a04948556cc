// Package drill breaks a deployment under load and reports what its callers saw.
package drill

import (
	"fmt"
	"slices"
	"time"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/observe/version"
)

// A Report is the outcome of a drill. Its JSON form is what --json prints.
type Report struct {
	Began time.Time `json:"began"`
	// Version is the release of the program that ran the drill.
	Version string `json:"version"`
	// Targets are the agents' URLs, or a description of a throwaway deployment.
	Targets   []string  `json:"targets"`
	Scenarios []Result  `json:"scenarios"`
	Skipped   []Skipped `json:"skipped"`
}

// NewReport returns an empty report of a drill that begins now.
func NewReport(targets ...string) Report {
	return Report{
		Began: time.Now().UTC().Truncate(time.Second), Version: version.String(), Targets: targets,
		Scenarios: []Result{}, Skipped: []Skipped{},
	}
}

// Skipped names a scenario that could not run here.
type Skipped struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
}

// A Result is one scenario's outcome. Amounts are sums of costs.
type Result struct {
	Name      string `json:"name"`
	About     string `json:"about"`
	Offered   int64  `json:"offered"`
	Admitted  int64  `json:"admitted"`
	Overshoot int64  `json:"overshoot"`
	// RecoveryMs is how long checks were still turned away for the fault, from the
	// moment that service could resume. Where there is no one such moment, as in a
	// watch, it is the longest such stretch.
	RecoveryMs int64 `json:"recoveryMs"`
	// Recovered says that every region was serving at the end.
	Recovered bool `json:"recovered"`
	// Passed says that there was no overshoot, and that a scenario recovered and kept its claims.
	Passed bool `json:"passed"`
	// Unserved was answered unavailable or fenced, or not at all.
	Unserved int64 `json:"unserved"`
	// Degraded and Shadow were allowed outside the limit, and are not in Admitted.
	Degraded int64 `json:"degraded"`
	Shadow   int64 `json:"shadow"`
	// Algorithm is as a policy file spells it, and Burst is a bucket's.
	Algorithm string `json:"algorithm"`
	Limit     int64  `json:"limit"`
	Burst     int64  `json:"burst,omitempty"`
	// WindowMs is 0 for a concurrency limit, or if the run saw no fixed window end.
	WindowMs int64   `json:"windowMs"`
	Events   []Event `json:"events"`
	Claims   []Claim `json:"claims,omitempty"`

	trace  fleet.Trace
	budget fleet.Budget
}

// An Event is something that the drill did, timed from the start of the load.
type Event struct {
	AtMs int64  `json:"atMs"`
	What string `json:"what"`
}

// A Claim is a figure that a scenario measured, and the most that it may be.
type Claim struct {
	What string `json:"what"`
	Got  int64  `json:"got"`
	Most int64  `json:"most"`
	// Timing marks a figure that depends on the machine's speed.
	Timing bool `json:"timing,omitempty"`
	// Ignored says that the figure is only reported.
	Ignored bool `json:"ignored,omitempty"`
}

// Held reports whether the figure is within its bound.
func (c Claim) Held() bool { return c.Got <= c.Most }

func (c Claim) String() string {
	if c.Held() {
		return fmt.Sprintf("%s: %d (at most %d)", c.What, c.Got, c.Most)
	}
	if c.Ignored {
		return fmt.Sprintf("%s: %d, over the bound of %d, which is ignored", c.What, c.Got, c.Most)
	}
	return fmt.Sprintf("%s: %d, OVER the bound of %d", c.What, c.Got, c.Most)
}

func (r Result) claimsHeld() bool {
	return !slices.ContainsFunc(r.Claims, func(c Claim) bool { return !c.Held() && !c.Ignored })
}

// Passed reports whether every scenario that ran passed.
func (r Report) Passed() bool {
	return !slices.ContainsFunc(r.Scenarios, func(result Result) bool { return !result.Passed })
}

// Verdict is the result in a word or two.
func (r Result) Verdict() string {
	switch {
	case r.Overshoot > 0:
		return "OVERSHOOT"
	case !r.claimsHeld():
		return "CLAIM FAILED"
	case !r.Passed:
		return "NO RECOVERY"
	case !r.Recovered:
		return "held, still down"
	}
	return "held"
}

// Recovery is RecoveryMs for people.
func (r Result) Recovery() string {
	if !r.Recovered {
		return "none"
	}
	return (time.Duration(r.RecoveryMs) * time.Millisecond).String()
}

func judge(name, about string, trace fleet.Trace, budget fleet.Budget) Result {
	verdict := fleet.Judge(trace, budget)
	return Result{
		Name: name, About: about, Offered: verdict.Offered, Admitted: verdict.Admitted, Overshoot: verdict.Overshoot,
		Passed: verdict.Overshoot == 0, Unserved: verdict.Faulted, Degraded: verdict.Degraded, Shadow: verdict.Shadow,
		Algorithm: budget.Algorithm.String(), Burst: budget.Burst,
		Limit: budget.Limit, WindowMs: budget.Window.Milliseconds(), Events: []Event{}, trace: trace, budget: budget,
	}
}
