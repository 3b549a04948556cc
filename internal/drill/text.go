package drill

import (
	"fmt"
	"math"
	"strings"
	"text/tabwriter"
	"time"
)

const (
	textRows = 15
	barWidth = 30
)

// Timeline draws admissions against the limit for a terminal.
func (r Result) Timeline() string {
	// Where there are enough windows to fill a timeline, none is split.
	least, length := time.Duration(0), r.trace.Ended.Sub(r.trace.Began)
	if r.Fixed() && length > 3*r.budget.Window {
		least = r.budget.Window
	}
	steps := r.timeline(max(least, roundUp(length/textRows)))
	peak := r.peak(steps)
	cells := func(amount int64) int { return int(math.Round(barWidth * float64(amount) / float64(peak))) }

	var text strings.Builder
	shown := "most in use"
	if r.Fixed() {
		shown = "admitted"
	}
	fmt.Fprintf(&text, "%s: %s against a limit of %s\n", r.Name, shown, r.Budget())
	for i, s := range steps {
		under, over := cells(min(s.admitted, r.line())), 0
		if s.admitted > r.line() {
			over = max(1, cells(s.admitted)-under)
		}
		bar := strings.Repeat("█", under) + strings.Repeat("·", cells(r.line())-under) + "│" + strings.Repeat("!", over)
		var notes []string
		if !r.Fixed() {
			notes = append(notes, fmt.Sprint(s.granted, " admitted"))
		}
		if s.unserved > 0 {
			notes = append(notes, fmt.Sprintf("%.0f%% unserved", math.Ceil(100*float64(s.unserved)/float64(s.offered))))
		}
		for _, event := range r.Events {
			if at := time.Duration(event.AtMs) * time.Millisecond; at >= s.from && (at < s.to || i == len(steps)-1) {
				notes = append(notes, "← "+event.What)
			}
		}
		row := fmt.Sprintf("%7.1fs %-*s %*d  %s", s.from.Seconds(), barWidth+2, bar, len(fmt.Sprint(peak)), s.admitted, strings.Join(notes, "  "))
		text.WriteString(strings.TrimRight(row, " ") + "\n")
	}
	for _, claim := range r.Claims {
		fmt.Fprintf(&text, "    %v\n", claim)
	}
	return text.String()
}

// Summary is a table of the results, and the scenarios that did not run.
func (r Report) Summary() string {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "SCENARIO\tOFFERED\tADMITTED\tOVERSHOOT\tRECOVERY\tVERDICT")
	for _, s := range r.Scenarios {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%s\t%s\n", s.Name, s.Offered, s.Admitted, s.Overshoot, s.Recovery(), s.Verdict())
	}
	_ = table.Flush() // a strings.Builder cannot fail
	for _, s := range r.Scenarios {
		if s.Degraded+s.Shadow > 0 {
			fmt.Fprintf(&text, "%s: the policy also allowed %d as degraded and %d in shadow\n", s.Name, s.Degraded, s.Shadow)
		}
	}
	for _, s := range r.Skipped {
		fmt.Fprintf(&text, "skipped %s: %s\n", s.Name, s.Reason)
	}
	return text.String()
}
