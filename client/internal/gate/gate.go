// Package gate turns a decision into an answer, the same way for HTTP, Connect and gRPC.
package gate

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/netip"
	"strconv"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/answer"
)

// Gate admits calls to one server.
type Gate struct {
	limiter  client.Checker
	failOpen bool
	errorLog rate.Sometimes
	// concurrent is set while the policy is known to be a concurrency limit.
	concurrent atomic.Bool
}

// New returns a gate. With failOpen it admits calls while the limiter is unavailable.
func New(limiter client.Checker, failOpen bool) *Gate {
	return &Gate{
		limiter:  limiter,
		failOpen: failOpen,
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
	parts := []answer.Part{{Policy: g.limiter.Name(), Concurrent: g.concurrent.Load(), Decision: decision}}
	result := Answer{Header: make(http.Header, 6), Decision: decision, Decided: true, permit: permit, failOpen: g.failOpen}
	result.Code, result.Message = parts[0].Refusal()
	answer.SetFields(result.Header, parts)
	return result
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
