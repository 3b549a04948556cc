package answer_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/answer"
)

func allowed(policy string, limit, remaining int64, reset time.Duration) answer.Part {
	return answer.Part{Policy: policy, Decision: federate.Decision{
		Allowed: true, Limit: limit, Remaining: remaining, ResetAtMs: time.Now().Add(reset).UnixMilli(),
	}}
}

func denied(policy string, reason federate.Reason, wait time.Duration) answer.Part {
	return answer.Part{Policy: policy, Decision: federate.Decision{Reason: reason, Limit: 5, RetryAfter: wait}}
}

func TestTheFieldsListEveryPolicyAndDescribeTheDecidingOne(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		day, second := allowed("a day", 100, 40, time.Hour), allowed("second", 5, 4, time.Millisecond)
		shadow, permits := allowed("trial", 1, 0, time.Second), allowed("busy", 3, 2, 0)
		shadow.Decision.Reason, permits.Decision.Concurrent = federate.ReasonShadow, true
		for name, c := range map[string]struct {
			parts []answer.Part
			// want is Retry-After, Limit, Remaining, Reset, Policy and RateLimit.
			want string
		}{
			"allowed":   {[]answer.Part{day, shadow, second}, `|5|4|1|"a%20day";q=100, "second";q=5|"a%20day";r=40;t=3600, "second";r=4;t=1`},
			"permits":   {[]answer.Part{second, permits}, `|3|2||"second";q=5, "busy";q=3;qu="concurrent-requests"|"second";r=4;t=1, "busy";r=2`},
			"a shadow":  {[]answer.Part{shadow}, `|||||`},
			"an outage": {[]answer.Part{day, denied("b", federate.ReasonUnavailable, time.Second)}, `1|||||`},
			"two denials": {
				[]answer.Part{denied("a", federate.ReasonOverLimit, time.Second), denied("b", federate.ReasonOverShare, time.Minute)},
				`60|5|0|60|"a";q=5, "b";q=5|"a";r=0;t=1, "b";r=0;t=60`,
			},
		} {
			header := http.Header{}
			answer.SetFields(header, c.parts)
			var got []string
			for _, field := range strings.Fields("Retry-After RateLimit-Limit RateLimit-Remaining RateLimit-Reset RateLimit-Policy RateLimit") {
				got = append(got, header.Get(field))
			}
			if got := strings.Join(got, "|"); got != c.want {
				t.Errorf("%s: the fields are\n%s, want\n%s", name, got, c.want)
			}
		}
	})
}

func TestTheHardestDenialDecidesInAnyOrder(t *testing.T) {
	parts := []answer.Part{allowed("allowed", 5, 0, 0)}
	for _, next := range []struct {
		reason federate.Reason
		status int
	}{
		{federate.ReasonUnavailable, 503}, {federate.ReasonFenced, 503}, {federate.ReasonOverLimit, 429},
		{federate.ReasonCostTooLarge, 429}, {federate.ReasonBlocked, 403},
	} {
		parts = append(parts, denied("denied", next.reason, 0))
		for range 2 {
			deciding := answer.Deciding(parts)
			if code, _ := deciding.Refusal(); deciding.Decision.Reason != next.reason || answer.Status(code) != next.status {
				t.Errorf("%v decides with %d, want %v with %d", deciding.Decision.Reason, answer.Status(code), next.reason, next.status)
			}
			slices.Reverse(parts)
		}
	}
}
