package answer

import (
	"cmp"
	"net/http"
	"net/url"
	"strconv"
	"time"

	"github.com/tranche/tranche/federate"
)

const largestInteger = 999_999_999_999_999 // in a Structured Field

// SetFields sets Retry-After and the fields of the IETF draft "RateLimit header fields for HTTP".
// RateLimit and RateLimit-Policy list every policy. RateLimit-Limit, -Remaining and -Reset, from
// the draft's early versions, describe the [Deciding] one.
func SetFields(header http.Header, parts []Part) {
	deciding := Deciding(parts)
	// All values are cut from one string, because /auth sets them on every call.
	var f fields
	text := make([]byte, 0, 256)
	if wait, ok := retrySeconds(&deciding.Decision); ok {
		text = f.end("Retry-After", strconv.AppendInt(text, wait, 10))
	}
	if decision := &deciding.Decision; hasBudget(decision) {
		now := time.Now()
		text = f.end("Ratelimit-Limit", appendAmount(text, decision.Limit))
		text = f.end("Ratelimit-Remaining", appendAmount(text, decision.Remaining))
		// Permits come back when work ends, so there is no time to name.
		if !decision.Concurrent {
			text = f.end("Ratelimit-Reset", strconv.AppendInt(text, resetSeconds(decision, now), 10))
		}
		text = f.end("Ratelimit-Policy", appendQuotas(text, parts))
		text = f.end("Ratelimit", appendRemainders(text, parts, now))
	}
	f.set(header, string(text))
}

// hasBudget is false in an outage, when the budget is not known, for a blocked key, which has
// none, and for a shadow policy's denial, which must not make callers slow down.
func hasBudget(decision *federate.Decision) bool {
	switch decision.Reason {
	case federate.ReasonUnavailable, federate.ReasonFenced, federate.ReasonDegraded, federate.ReasonShadow, federate.ReasonBlocked:
		return false
	}
	return true
}

func appendQuotas(text []byte, parts []Part) []byte {
	start := len(text)
	for i := range parts {
		if p := &parts[i]; hasBudget(&p.Decision) {
			text = appendAmount(append(appendItem(text, start, p.Policy), ";q="...), p.Decision.Limit)
			if p.Decision.Concurrent {
				text = append(text, `;qu="concurrent-requests"`...)
			}
		}
	}
	return text
}

func appendRemainders(text []byte, parts []Part, now time.Time) []byte {
	start := len(text)
	for i := range parts {
		if p := &parts[i]; hasBudget(&p.Decision) {
			text = appendAmount(append(appendItem(text, start, p.Policy), ";r="...), p.Decision.Remaining)
			if !p.Decision.Concurrent {
				text = strconv.AppendInt(append(text, ";t="...), resetSeconds(&p.Decision, now), 10)
			}
		}
	}
	return text
}

// appendItem adds a policy's name, as a Structured Fields string, to the list that begins at start.
func appendItem(text []byte, start int, policy string) []byte {
	if len(text) > start {
		text = append(text, ", "...)
	}
	text = append(text, '"')
	text = append(text, url.PathEscape(cmp.Or(policy, "default"))...)
	return append(text, '"')
}

func appendAmount(text []byte, amount int64) []byte {
	return strconv.AppendInt(text, min(amount, largestInteger), 10)
}

// retrySeconds reports false for a call that was allowed, or that no wait would help.
func retrySeconds(decision *federate.Decision) (int64, bool) {
	hopeless := decision.Reason == federate.ReasonCostTooLarge || decision.Reason == federate.ReasonBlocked && decision.RetryAfter == 0
	return max(seconds(decision.RetryAfter), 1), !decision.Allowed && !hopeless
}

func resetSeconds(decision *federate.Decision, now time.Time) int64 {
	if wait, ok := retrySeconds(decision); ok {
		return wait
	}
	return seconds(time.UnixMilli(decision.ResetAtMs).Sub(now))
}

// seconds rounds up, so that a caller who waits that long is not early.
func seconds(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return int64((d-1)/time.Second) + 1
}

// fields says where each header's value ends in a text that holds them one after another.
type fields struct {
	count int
	names [6]string
	ends  [6]int
}

// end takes a name in the form of [http.CanonicalHeaderKey], and passes the text on.
func (f *fields) end(name string, text []byte) []byte {
	f.names[f.count], f.ends[f.count] = name, len(text)
	f.count++
	return text
}

func (f *fields) set(header http.Header, text string) {
	values, start := make([]string, f.count), 0
	for i := range values {
		values[i], start = text[start:f.ends[i]], f.ends[i]
		header[f.names[i]] = values[i : i+1 : i+1]
	}
}
