package coordinatord

import (
	"fmt"

	"github.com/tranche/tranche/internal/policy/policydiff"
)

// leastNoticeMs keeps the warning about a short window for long enough to be read.
const leastNoticeMs = 60_000

// A restart is a reload after which a policy's earlier spend no longer counts.
type restart struct {
	policy  string
	warning string
	// untilMs is when that spend would have stopped counting anyway.
	untilMs int64
}

// restartsBetween returns the restarts that a reload causes, and the earlier ones that still matter.
func restartsBetween(last, next *rules, nowMs int64) []restart {
	var restarts []restart
	fresh := map[string]bool{}
	for _, r := range policydiff.Restarts(last.set, next.set, nowMs) {
		fresh[r.To.Name] = true
		restarts = append(restarts, restart{r.To.Name, restartWarning(r, nowMs), max(r.UntilMs, nowMs+leastNoticeMs)})
	}
	for _, r := range last.restarts {
		if !fresh[r.policy] && next.has(r.policy) && r.untilMs > nowMs {
			restarts = append(restarts, r)
		}
	}
	return restarts
}

func restartWarning(r policydiff.Restart, nowMs int64) string {
	at := rfc3339(nowMs)
	switch {
	case r.From.Name != r.To.Name:
		return fmt.Sprintf("the policy %q was added as %q was removed; if that is a rename, what was spent under the old name no longer counts",
			r.To.Name, r.From.Name)
	case r.From.Algorithm != r.To.Algorithm:
		return fmt.Sprintf("the algorithm of the policy %q changed from %s to %s at %s, so what was spent before then no longer counts",
			r.To.Name, r.From.Algorithm, r.To.Algorithm, at)
	case r.From.Window.String() != r.To.Window.String():
		return fmt.Sprintf("the window of the policy %q changed from %s to %s at %s, so what was spent under %[2]s no longer counts",
			r.To.Name, r.From.WindowName(), r.To.WindowName(), at)
	case r.From.TimeZone == r.To.TimeZone:
		return fmt.Sprintf("new rules for the time zone %s moved the window of the policy %q at %s, so what was spent before then no longer counts",
			r.To.ZoneName(), r.To.Name, at)
	}
	return fmt.Sprintf("the time zone of the policy %q changed from %s to %s at %s, so what was spent before then no longer counts, except for keys with a zone of their own",
		r.To.Name, r.From.ZoneName(), r.To.ZoneName(), at)
}

func describeRestarts(restarts []restart, nowMs int64) []string {
	var warnings []string
	for _, r := range restarts {
		if nowMs < r.untilMs {
			warnings = append(warnings, r.warning)
		}
	}
	if more := len(warnings) - mostNamed; more > 0 {
		return append(warnings[:mostNamed], fmt.Sprintf("%d more policies changed their windows, algorithms or names", more))
	}
	return warnings
}
