package client_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/internal/gate/gatetest"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/dial"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func acquire(t *testing.T, limiter client.Checker, want federate.Reason) *client.Permit {
	t.Helper()
	permit, decision, err := client.Acquire(t.Context(), limiter, "acme", 1)
	if err != nil || decision.Reason != want || decision.Allowed != (permit != nil) {
		t.Fatalf("Acquire = %v, %+v, %v; want %v", permit, decision, err, want)
	}
	return permit
}

func TestAPermitRenewsItselfThroughBriefFailures(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := gatetest.Concurrent(t, 1)
		permit := acquire(t, limiter, federate.ReasonOK)
		ctx := permit.Context(t.Context())
		for range 20 {
			time.Sleep(gatetest.TTL * 7 / 5)
			limiter.Down.Store(true)
			time.Sleep(gatetest.TTL / 2)
			limiter.Down.Store(false)
		}
		expectError(t, "while held", context.Cause(ctx), nil)
		acquire(t, limiter, federate.ReasonOverLimit).Release()

		time.Sleep(gatetest.TTL)
		limiter.Down.Store(true)
		permit.Release()
		expectError(t, "once released", context.Cause(ctx), context.Canceled)
		limiter.Down.Store(false)
		time.Sleep(gatetest.TTL / 4)
		limiter.ExpectOpen(t, 0)
	})
}

func TestALostPermitCancelsItsWorkBeforeItExpires(t *testing.T) {
	for cause, lose := range map[error]func(*gatetest.Flaky, *client.Permit){
		client.ErrUnavailable:     func(f *gatetest.Flaky, _ *client.Permit) { f.Down.Store(true) },
		client.ErrBlocked:         func(f *gatetest.Flaky, _ *client.Permit) { f.Blocked.Store(true) },
		federate.ErrClosed:        func(f *gatetest.Flaky, _ *client.Permit) { _ = f.Close() },
		federate.ErrUnknownPermit: func(f *gatetest.Flaky, p *client.Permit) { _ = f.Release(p.ID()) },
	} {
		synctest.Test(t, func(t *testing.T) {
			limiter, sent := gatetest.Concurrent(t, 1), time.Now()
			limiter.Delay = 2 * time.Second
			permit := acquire(t, limiter, federate.ReasonOK)
			ctx := permit.Context(t.Context())
			lose(limiter, permit)
			if <-ctx.Done(); time.Since(sent) >= gatetest.TTL {
				t.Errorf("%v: the work ran for %v", cause, time.Since(sent))
			}
			for _, err := range []error{context.Cause(ctx), permit.Err(), context.Cause(permit.Context(t.Context()))} {
				expectError(t, "the loss", err, client.ErrPermitLost)
				expectError(t, "its cause", err, cause)
			}
		})
	}
}

func TestAPermitThatArrivesTooLateIsADenial(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := gatetest.Concurrent(t, 1)
		limiter.Delay = gatetest.TTL - time.Millisecond
		acquire(t, limiter, federate.ReasonUnavailable)
		synctest.Wait()
		limiter.ExpectOpen(t, 0)
	})
}

func TestWaitAcquireServesEveryCallerWithinTheLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := gatetest.Concurrent(t, 3)
		var working atomic.Int64
		var callers sync.WaitGroup
		for range 12 {
			callers.Go(func() {
				permit, _, err := client.WaitAcquire(t.Context(), limiter, "acme", 1)
				if err != nil || working.Add(1) > 3 {
					t.Errorf("%d at work, error %v", working.Load(), err)
				}
				time.Sleep(2 * gatetest.TTL)
				working.Add(-1)
				permit.Release()
			})
		}
		callers.Wait()
		limiter.ExpectOpen(t, 0)
		expectError(t, "above the limit", lastOf(client.WaitAcquire(t.Context(), limiter, "acme", 4)), client.ErrCostTooLarge)
	})
}

func TestWaitPacesABucketAndASlidingWindow(t *testing.T) {
	for ideal, config := range map[time.Duration]federate.Config{
		2500 * time.Millisecond: {Algorithm: federate.Bucket, Limit: 10, Burst: 5, Window: time.Second},
		20 * time.Second:        {Algorithm: federate.Sliding, Limit: 10, Window: 10 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			limiter, start := gatetest.Open(t, memcoord.New(), config), time.Now()
			for range 30 {
				fleettest.Must(t, errorOf(client.Wait(t.Context(), limiter, "acme", 1)))
			}
			if took := time.Since(start); took < ideal || took > ideal*11/10 {
				t.Errorf("30 calls took %v, and an ideal limiter takes %v", took, ideal)
			}
		})
	}
}

func TestPermitsBesideRateLimitsAndReservations(t *testing.T) {
	withClient(t, func(t *testing.T, c *client.Client) {
		streams, tokens, ctx := c.Policy("streams"), c.Policy("tokens"), t.Context()
		err := errorOf(streams.Check(ctx, "acme", 1))
		expectError(t, "Check", err, federate.ErrNeedsPermit)
		expectError(t, "Check", err, federate.ErrInvalid)
		expectError(t, "no checks", lastOf(c.Acquire(ctx, nil)), federate.ErrInvalid)
		expectError(t, "no policy", lastOf(c.Policy("none").Acquire(ctx, "acme", 1)), client.ErrUnknownPolicy)

		checks := []client.Check{{Policy: "api", Key: "acme", Cost: 4}, {Policy: "streams", Key: "acme", Cost: 1}}
		permit, _, err := c.Acquire(ctx, checks)
		fleettest.Must(t, err)
		if second, decisions, err := c.Acquire(ctx, checks); second != nil || err != nil || !decisions[0].Allowed || decisions[1].Allowed {
			t.Errorf("a second Acquire = %v, %+v, %v", second, decisions, err)
		}
		permit.Release()
		if plain := acquire(t, c.Policy("api"), federate.ReasonOK); plain.ID() != "" || plain.Err() != nil {
			t.Errorf("a fixed window gave the permit %q, with %v", plain.ID(), plain.Err())
		}

		reservation, err := tokens.Reserve(ctx, client.Estimate{Key: "acme", Cost: 10, With: checks[1:]})
		fleettest.Must(t, err)
		work := tokens.ReservationPermit(reservation).Context(ctx)
		acquire(t, streams, federate.ReasonOverLimit)
		expectError(t, "before Settle", context.Cause(work), nil)
		fleettest.Must(t, errorOf(tokens.Settle(ctx, reservation.ID, 3)))
		expectError(t, "after Settle", context.Cause(work), context.Canceled)
		expectError(t, "asked after Settle", tokens.ReservationPermit(reservation).Err(), client.ErrPermitLost)
		acquire(t, streams, federate.ReasonOK).Release()
	})
}

// afterCall runs when the agent has answered the method, before the client sees that.
func afterCall(method string, then func()) []connect.Interceptor {
	return []connect.Interceptor{connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
			response, err := next(ctx, request)
			if strings.HasSuffix(request.Spec().Procedure, "/"+method) {
				then()
			}
			return response, err
		}
	})}
}

func TestAPermitIssuedToACallerThatHasGoneIsReleased(t *testing.T) {
	url := startAgent(t, coordinatordtest.Start(t, policies, coordinatord.Config{}).URL(), access.Config{})
	ctx, cancel := context.WithCancel(t.Context())
	gone := make(chan struct{})
	streams := open(t, client.Config{Agent: url, Timeout: patience, Interceptors: afterCall("Acquire", func() { cancel(); <-gone })}).Policy("streams")
	expectError(t, "Acquire", lastOf(streams.Acquire(ctx, "acme", 1)), context.Canceled)
	close(gone)
	fleettest.Eventually(t, patience, func(ctx context.Context) error {
		permit, decision, err := streams.Acquire(ctx, "acme", 1)
		if permit.Release(); !decision.Allowed {
			return fmt.Errorf("%+v, error %w", decision, err)
		}
		return nil
	})
}

func TestAReservationLearnsFromTheAgentThatItsPermitIsGone(t *testing.T) {
	t.Parallel()
	url := startAgent(t, coordinatordtest.Start(t, policies, coordinatord.Config{}).URL(), access.Config{})
	tokens := open(t, client.Config{Agent: url, Timeout: patience}).Policy("tokens")
	reservation, err := tokens.Reserve(t.Context(), client.Estimate{Key: "acme", With: []client.Check{{Policy: "brief", Key: "acme", Cost: 1}}})
	fleettest.Must(t, err)
	work := tokens.ReservationPermit(reservation).Context(t.Context())
	rpc := tranchev1connect.NewLimiterServiceClient(dial.Client(dial.Credentials{}), url)
	fleettest.Must(t, errorOf(rpc.Release(t.Context(), &tranchev1.ReleaseRequest{Permit: reservation.Permit.ID})))
	<-work.Done()
	expectError(t, "the cause", context.Cause(work), federate.ErrUnknownPermit)
}
