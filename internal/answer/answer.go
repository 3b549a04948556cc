// Package answer turns the decisions about one call into a status and header fields, the
// same way for the Go middleware, the interceptors and the agent's /auth.
package answer

import (
	"net/http"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/federate"
)

// BlockedMessage is all that a blocked caller is told.
const BlockedMessage = "access is blocked"

// Part is one policy's decision about a call.
type Part struct {
	Policy   string
	Decision federate.Decision
}

// Deciding returns the part that speaks for a call with one or more. For a denied call that
// is the denial that is hardest to get past. Otherwise it is the policy with the least left.
func Deciding(parts []Part) *Part {
	deciding := &parts[0]
	for i := 1; i < len(parts); i++ {
		if outranks(&parts[i].Decision, &deciding.Decision) {
			deciding = &parts[i]
		}
	}
	return deciding
}

func outranks(a, b *federate.Decision) bool {
	switch {
	case rank(a) != rank(b):
		return rank(a) > rank(b)
	case a.Allowed:
		return a.Remaining < b.Remaining
	}
	return a.RetryAfter > b.RetryAfter
}

// rank puts an outage below every other denial, so that failing open admits no call that a limit refused.
func rank(decision *federate.Decision) int {
	switch {
	case decision.Allowed && !hasBudget(decision):
		return 0
	case decision.Allowed:
		return 1
	case decision.Reason == federate.ReasonUnavailable:
		return 2
	case decision.Reason == federate.ReasonFenced:
		return 3
	case decision.Reason == federate.ReasonCostTooLarge:
		return 5
	case decision.Reason == federate.ReasonBlocked:
		return 6
	}
	return 4
}

// Refusal returns the code of a denial, and a message that is fit to show the caller.
// The code is 0 for an allowed call. gRPC numbers its codes the same way.
func (p *Part) Refusal() (code connect.Code, message string) {
	switch decision := &p.Decision; {
	case decision.Allowed:
		return 0, ""
	case decision.Reason == federate.ReasonBlocked:
		return connect.CodePermissionDenied, BlockedMessage
	case decision.Reason == federate.ReasonUnavailable || decision.Reason == federate.ReasonFenced:
		return connect.CodeUnavailable, "the rate limiter is unavailable"
	case decision.Reason == federate.ReasonCostTooLarge && decision.Limit == 0:
		return connect.CodeResourceExhausted, "the rate limit is 0, so no request is allowed"
	case decision.Reason == federate.ReasonCostTooLarge:
		return connect.CodeResourceExhausted, "the request costs more than the rate limit allows"
	case decision.Concurrent:
		return connect.CodeResourceExhausted, "too many requests at once"
	}
	return connect.CodeResourceExhausted, "rate limit exceeded"
}

// Status is the HTTP status of a call that was refused with a code.
func Status(code connect.Code) int {
	switch code {
	case connect.CodeResourceExhausted:
		return http.StatusTooManyRequests
	case connect.CodePermissionDenied:
		return http.StatusForbidden
	case connect.CodeInvalidArgument:
		return http.StatusBadRequest
	case connect.CodeNotFound:
		return http.StatusNotFound
	case connect.CodeInternal:
		return http.StatusInternalServerError
	default:
		return http.StatusServiceUnavailable
	}
}
