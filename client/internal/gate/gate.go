// Package gate charges a call to its limits and answers it, the same way for HTTP, Connect and gRPC.
package gate

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/time/rate"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/answer"
)

// Limit is one policy, and how a call is charged to it.
type Limit[Call any] struct {
	Limiter client.Checker
	Key     func(context.Context, Call) string
	Cost    func(context.Context, Call) int64
}

// Gate admits calls to one server.
type Gate[Call any] struct {
	limits   []Limit[Call]
	policies policies
	failOpen bool
	errorLog rate.Sometimes
	// concurrent is set while one of the policies is known to be a concurrency limit.
	concurrent atomic.Bool
}

// New returns a gate that charges all of the limits or none. The first needs a Key, and costs 1
// unless it has a Cost. The others default to its key and cost. With failOpen the gate admits
// calls while the limiter is unavailable. New panics if the limiters cannot be charged together.
func New[Call any](limits []Limit[Call], failOpen bool) *Gate[Call] {
	limiters := make([]client.Checker, len(limits))
	for i := range limits {
		limiters[i] = limits[i].Limiter
	}
	policies, err := together(limiters)
	if err != nil {
		panic("tranche: Config.Also: " + err.Error())
	}
	return &Gate[Call]{limits: limits, policies: policies, failOpen: failOpen, errorLog: rate.Sometimes{Interval: 10 * time.Second}}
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
func (g *Gate[Call]) Admit(ctx context.Context, call Call) Answer {
	checks := g.checks(ctx, call)
	permit, decisions, err := g.decide(ctx, checks)
	if err != nil {
		return g.failure(ctx, err)
	}
	parts := make([]answer.Part, len(checks))
	for i, decision := range decisions {
		parts[i] = answer.Part{Policy: checks[i].Policy, Decision: decision}
	}
	deciding := answer.Deciding(parts)
	if deciding.Decision.Reason == federate.ReasonUnavailable && g.failOpen {
		return Answer{}
	}
	result := Answer{Header: make(http.Header, 6), Decision: deciding.Decision, Decided: true, permit: permit, failOpen: g.failOpen}
	result.Code, result.Message = deciding.Refusal()
	answer.SetFields(result.Header, parts)
	return result
}

func (g *Gate[Call]) checks(ctx context.Context, call Call) []client.Check {
	checks, defaults := make([]client.Check, len(g.limits)), client.Check{Cost: 1}
	for i, limit := range g.limits {
		check := client.Check{Policy: limit.Limiter.Name(), Key: defaults.Key, Cost: defaults.Cost}
		if limit.Key != nil {
			check.Key = limit.Key(ctx, call)
		}
		if limit.Cost != nil {
			check.Cost = limit.Cost(ctx, call)
		}
		checks[i] = check
		defaults = checks[0]
	}
	return checks
}

func (g *Gate[Call]) failure(ctx context.Context, err error) Answer {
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
	g.errorLog.Do(func() {
		slog.ErrorContext(ctx, "the rate limiter failed", "policy", g.limits[0].Limiter.Name(), "error", err)
	})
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
