package httplimit_test

import (
	"context"
	"errors"
	"net/http"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/httplimit"
	"github.com/tranche/tranche/client/internal/gate/gatetest"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
)

const peer = "192.0.2.1:1"

func TestAPermitIsHeldUntilTheHandlerReturnsOrPanics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := gatetest.Concurrent(t, 1)
		limit := httplimit.Middleware(limiter, httplimit.Config{})
		expect(t, limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			time.Sleep(3 * gatetest.TTL)
			expect(t, limit(served), peer, "/", 429, fields{"Retry-After": "1", "RateLimit": `"streams";r=0`})
		})), peer, "/", 200, fields{
			"RateLimit-Policy": `"streams";q=1;qu="concurrent-requests"`, "RateLimit": `"streams";r=0`, "RateLimit-Reset": "", "Retry-After": "",
		})
		gatetest.ExpectPanic(t, func() {
			expect(t, limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { panic("a bug") })), peer, "/", 0, nil)
		})
		expect(t, limit(served), peer, "/", 202, nil)
		limiter.ExpectOpen(t, 0)
	})
}

func TestALostPermitCancelsTheRequest(t *testing.T) {
	for _, c := range []struct {
		failOpen, blocked bool
		want              error
	}{{false, false, client.ErrPermitLost}, {true, false, nil}, {true, true, client.ErrBlocked}} {
		synctest.Test(t, func(t *testing.T) {
			limiter := gatetest.Concurrent(t, 1)
			expect(t, httplimit.Middleware(limiter, httplimit.Config{FailOpen: c.failOpen})(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
				limiter.Down.Store(!c.blocked)
				limiter.Blocked.Store(c.blocked)
				if time.Sleep(gatetest.TTL); !errors.Is(context.Cause(r.Context()), c.want) {
					t.Errorf("%+v: the cause is %v", c, context.Cause(r.Context()))
				}
			})), peer, "/", 200, nil)
		})
	}
}

func TestTheMiddlewareFollowsAChangeOfAlgorithm(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := gatetest.Concurrent(t, 1)
		handler := httplimit.Middleware(limiter, httplimit.Config{})(served)
		for _, step := range []struct {
			config           federate.Config
			policy           string
			checks, acquires int64
		}{
			{federate.Config{Limit: 100, Window: time.Hour}, `"streams";q=100`, 3, 0},
			{federate.Config{Limit: 1, Algorithm: federate.Concurrency}, `"streams";q=1;qu="concurrent-requests"`, 1, 3},
			{federate.Config{Limit: 100, Window: time.Hour, Algorithm: federate.Sliding}, `"streams";q=100`, 2, 1},
		} {
			step.config.Name = "streams"
			if _, err := limiter.Group().Set(step.config); err != nil {
				t.Fatal(err)
			}
			for range 3 {
				expect(t, handler, peer, "/", 202, fields{"RateLimit-Policy": step.policy})
			}
			if checks, acquires := limiter.Checks.Swap(0), limiter.Acquires.Swap(0); checks != step.checks || acquires != step.acquires {
				t.Errorf("%s: %d checks and %d acquires", step.policy, checks, acquires)
			}
		}
	})
}

func TestACheckerThatCannotAcquireIsTheServersFault(t *testing.T) {
	checker := struct{ client.Checker }{gatetest.Concurrent(t, 1)}
	expect(t, httplimit.Middleware(checker, httplimit.Config{})(served), peer, "/", 500, nil)
}

func TestTheFieldsOfABucketAndASlidingWindow(t *testing.T) {
	for _, c := range []struct {
		config federate.Config
		full   string
	}{
		{federate.Config{Algorithm: federate.Bucket, Limit: 10, Burst: 2, Window: 93 * time.Second}, "19"},
		{federate.Config{Algorithm: federate.Sliding, Limit: 2, Window: 9500 * time.Millisecond}, "10"},
	} {
		synctest.Test(t, func(t *testing.T) {
			c.config.Name, c.config.Mode = "api", federate.Strict
			handler := httplimit.Middleware(gatetest.Open(t, memcoord.New(), c.config), httplimit.Config{})(served)
			expect(t, handler, peer, "/", 202, fields{"RateLimit-Policy": `"api";q=2`, "RateLimit": `"api";r=1;t=10`})
			expect(t, handler, peer, "/", 202, fields{"RateLimit-Remaining": "0", "RateLimit-Reset": c.full})
			expect(t, handler, peer, "/", 429, fields{"Retry-After": "10", "RateLimit": `"api";r=0;t=10`})
			time.Sleep(10 * time.Second)
			expect(t, handler, peer, "/", 202, nil)
		})
	}
}

// rolledBack is an agent that refuses one Check for want of a permit, and is then of release 1.
type rolledBack struct{ checks, acquires int }

func (*rolledBack) Name() string { return "api" }

func (r *rolledBack) Check(context.Context, string, int64) (federate.Decision, error) {
	if r.checks++; r.checks == 1 {
		return federate.Decision{}, federate.ErrNeedsPermit
	}
	return federate.Decision{Allowed: true}, nil
}

func (r *rolledBack) Acquire(context.Context, string, int64) (*client.Permit, federate.Decision, error) {
	r.acquires++
	return nil, federate.Decision{}, connect.NewError(connect.CodeUnimplemented, errors.New("404 Not Found"))
}

func TestTheMiddlewareGoesBackToCheckWhenTheAgentHasNoAcquire(t *testing.T) {
	agent := &rolledBack{}
	handler := httplimit.Middleware(agent, httplimit.Config{})(served)
	for range 3 {
		expect(t, handler, peer, "/", 202, nil)
	}
	if agent.acquires != 1 {
		t.Errorf("Acquire was called %d times", agent.acquires)
	}
}
