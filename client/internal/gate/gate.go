// Package gate turns a decision into an answer, the same way for HTTP, Connect and gRPC.
package gate

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"net/netip"
	"net/url"
	"strconv"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
)

const blockedMessage = "access is blocked"

// Gate admits calls to one server.
type Gate struct {
	limiter  client.Checker
	failOpen bool
	// label is the policy's name as a Structured Fields string.
	label    string
	errorLog rate.Sometimes
	// concurrent is set while the policy is known to be a concurrency limit.
	concurrent atomic.Bool
}

// New returns a gate. With failOpen it admits calls while the limiter is unavailable.
func New(limiter client.Checker, failOpen bool) *Gate {
	return &Gate{
		limiter:  limiter,
		failOpen: failOpen,
		label:    `"` + url.PathEscape(cmp.Or(limiter.Name(), "default")) + `"`,
		errorLog: rate.Sometimes{Interval: 10 * time.Second},
	}
}

// Answer says what to do with a call.
type Answer struct {
	// Code is 0 for a call that goes ahead. gRPC numbers its codes the same way.
	Code connect.Code
	// Message is fit to show the caller.
	Message string
	// Header has the rate limit fields, and may be nil.
	Header   http.Header
	Decision federate.Decision
	// Decided is false if the check failed with an error.
	Decided bool

	// permit is nil unless the call holds one.
	permit   *client.Permit
	failOpen bool
}

// Admit charges one call. One that goes ahead runs in [Answer.Context], and ends with [Answer.Release].
func (g *Gate) Admit(ctx context.Context, key string, cost int64) Answer {
	permit, decision, err := g.decide(ctx, key, cost)
	if err != nil {
		return g.failure(ctx, err)
	}
	if decision.Reason == federate.ReasonUnavailable && g.failOpen {
		return Answer{}
	}
	answer := Answer{Header: g.header(decision), Decision: decision, Decided: true, permit: permit, failOpen: g.failOpen}
	switch {
	case decision.Allowed:
	case decision.Reason == federate.ReasonBlocked:
		answer.Code, answer.Message = connect.CodePermissionDenied, blockedMessage
	case decision.Reason == federate.ReasonUnavailable || decision.Reason == federate.ReasonFenced:
		answer.Code, answer.Message = connect.CodeUnavailable, "the rate limiter is unavailable"
	case decision.Reason == federate.ReasonCostTooLarge && decision.Limit == 0:
		answer.Code, answer.Message = connect.CodeResourceExhausted, "the rate limit is 0, so no request is allowed"
	case decision.Reason == federate.ReasonCostTooLarge:
		answer.Code, answer.Message = connect.CodeResourceExhausted, "the request costs more than the rate limit allows"
	case g.concurrent.Load():
		answer.Code, answer.Message = connect.CodeResourceExhausted, "too many requests at once"
	default:
		answer.Code, answer.Message = connect.CodeResourceExhausted, "rate limit exceeded"
	}
	return answer
}

func (g *Gate) failure(ctx context.Context, err error) Answer {
	switch {
	case errors.Is(err, federate.ErrNeedsPermit):
		// The server's limiter has no Acquire, which is not the caller's fault.
	case errors.Is(err, federate.ErrInvalid):
		return Answer{Code: connect.CodeInvalidArgument, Message: "cannot apply the rate limit: " + err.Error()}
	case errors.Is(err, context.Canceled):
		return Answer{Code: connect.CodeCanceled, Message: context.Canceled.Error()}
	case errors.Is(err, context.DeadlineExceeded):
		return Answer{Code: connect.CodeDeadlineExceeded, Message: context.DeadlineExceeded.Error()}
	}
	// The cause names internal addresses, so it is for the log and not the caller.
	g.errorLog.Do(func() { slog.ErrorContext(ctx, "the rate limiter failed", "policy", g.limiter.Name(), "error", err) })
	return Answer{Code: connect.CodeInternal, Message: "the rate limiter failed"}
}

// header follows the IETF draft "RateLimit header fields for HTTP": the current two
// fields, and the three of its early versions that many clients still read.
func (g *Gate) header(decision federate.Decision) http.Header {
	header := make(http.Header, 6)
	reset := seconds(time.Until(time.UnixMilli(decision.ResetAtMs)))
	hopeless := decision.Reason == federate.ReasonCostTooLarge || decision.Reason == federate.ReasonBlocked && decision.RetryAfter == 0
	if !decision.Allowed && !hopeless {
		reset = max(seconds(decision.RetryAfter), 1)
		header.Set("Retry-After", strconv.FormatInt(reset, 10))
	}
	// These decisions get no budget fields. In an outage the budget is not known, a blocked
	// key has none, and a shadow policy must not make callers slow down.
	switch decision.Reason {
	case federate.ReasonUnavailable, federate.ReasonFenced, federate.ReasonDegraded, federate.ReasonShadow, federate.ReasonBlocked:
		return header
	}
	const largestInteger = 999_999_999_999_999 // in a Structured Field
	limit, remaining := min(decision.Limit, largestInteger), min(decision.Remaining, largestInteger)
	header.Set("RateLimit-Limit", strconv.FormatInt(limit, 10))
	header.Set("RateLimit-Remaining", strconv.FormatInt(remaining, 10))
	if g.concurrent.Load() {
		// Permits come back when work ends, so there is no time to name.
		header.Set("RateLimit-Policy", fmt.Sprintf(`%s;q=%d;qu="concurrent-requests"`, g.label, limit))
		header.Set("RateLimit", fmt.Sprintf("%s;r=%d", g.label, remaining))
		return header
	}
	header.Set("RateLimit-Policy", fmt.Sprintf("%s;q=%d", g.label, limit))
	header.Set("RateLimit", fmt.Sprintf("%s;r=%d;t=%d", g.label, remaining, reset))
	header.Set("RateLimit-Reset", strconv.FormatInt(reset, 10))
	return header
}

// AddTo copies the rate limit fields to a response that an outer gate may have
// written to. The two list fields then name both policies, and the single-valued
// ones describe the policy that denied or has less left.
func (a Answer) AddTo(header http.Header) {
	outer, err := strconv.ParseInt(header.Get("RateLimit-Remaining"), 10, 64)
	tighter := err != nil || a.Code != 0 || a.Decision.Remaining < outer
	if tighter && a.Header["Ratelimit-Remaining"] != nil {
		// A concurrency limit has no reset, and must not be shown with the other policy's.
		delete(header, "Ratelimit-Reset")
	}
	for name, values := range a.Header {
		if name == "Ratelimit" || name == "Ratelimit-Policy" {
			header[name] = append(header[name], values...)
		} else if tighter {
			header[name] = values
		}
	}
}

// seconds rounds up, so that a caller who waits that long is not early.
func seconds(d time.Duration) int64 {
	if d <= 0 {
		return 0
	}
	return int64((d-1)/time.Second) + 1
}

// PeerKey is the key for a peer's "host:port". An IPv6 peer is keyed by its /64,
// since one subscriber can use any address in it.
func PeerKey(address string) string {
	peer, err := netip.ParseAddrPort(address)
	if err != nil {
		return cmp.Or(address, "unknown")
	}
	ip := peer.Addr().Unmap()
	if ip.Is4() {
		return ip.String()
	}
	return netip.PrefixFrom(ip, 64).Masked().String()
}
