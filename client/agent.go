package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/rpc/dial"
	"github.com/tranche/tranche/overload"
)

const (
	// A limiter is on every request's path, so shedding must stop within seconds of the agent's recovery.
	throttleWindow = 2 * time.Second
	throttleProbes = 20

	maxResponseBytes = 4 << 20
)

var errShed = fmt.Errorf("%w: the agent is overloaded, so the call was not sent", ErrUnavailable)

type priorityKey struct{}

// WithPriority sets the priority of calls made with the returned context. While
// the agent is overloaded, the client sheds lower priorities first.
func WithPriority(ctx context.Context, priority overload.Priority) context.Context {
	return context.WithValue(ctx, priorityKey{}, priority)
}

// agent decides by calling a regionagent. It never repeats a call that spends: one that
// was not answered may still have been charged.
type agent struct {
	url      string
	http     *http.Client
	rpc      tranchev1connect.LimiterServiceClient
	timeout  time.Duration
	throttle *overload.Throttle
	outages  *outageLog
	closed   atomic.Bool
}

func newAgent(config Config) (*agent, error) {
	if config.Region != "" || config.Escrow != nil || config.MaxHeldKeys != 0 {
		return nil, errors.New("the Region, Escrow and MaxHeldKeys settings need Coordinators; an agent has its own")
	}
	url, err := dial.BaseURL(config.Agent)
	if err != nil {
		return nil, fmt.Errorf("agent: %w", err)
	}
	config.Throttle.Window = cmp.Or(config.Throttle.Window, throttleWindow)
	config.Throttle.Probes = cmp.Or(config.Throttle.Probes, throttleProbes)
	throttle, err := overload.NewThrottle(config.Throttle)
	if err != nil {
		return nil, err
	}
	httpClient := dial.Client(dial.Credentials{TLS: config.TLS, Token: config.Token})
	rpc := tranchev1connect.NewLimiterServiceClient(httpClient, url,
		connect.WithReadMaxBytes(maxResponseBytes),
		connect.WithAcceptCompression("gzip", nil, nil),
		connect.WithInterceptors(config.Interceptors...),
	)
	return &agent{url: url, http: httpClient, rpc: rpc, timeout: config.Timeout, throttle: throttle, outages: newOutageLog(config.Logger)}, nil
}

func (a *agent) close() error {
	a.closed.Store(true)
	a.http.CloseIdleConnections()
	return nil
}

// method is one of the agent's RPCs.
type method[Request, Response any] func(context.Context, *Request) (*Response, error)

// call sends a request unless the throttle sheds it.
func call[Request, Response any](ctx context.Context, a *agent, rpc method[Request, Response], request *Request, notFound error) (*Response, error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	if !a.throttle.Allow(priorityOf(ctx)) {
		return nil, errShed
	}
	return send(ctx, a, rpc, request, notFound)
}

// send makes one RPC. A not_found answer is returned as notFound.
func send[Request, Response any](ctx context.Context, a *agent, rpc method[Request, Response], request *Request, notFound error) (*Response, error) {
	bounded, cancel := context.WithTimeout(ctx, a.timeout)
	defer cancel()
	response, err := rpc(bounded, request)
	if err == nil {
		a.throttle.Record(priorityOf(ctx), true)
		return response, nil
	}
	// The agent is told the caller's deadline, and may report its expiry just before ctx
	// does. That is not counted as overload, or one caller with short deadlines could get
	// everyone's calls shed.
	if connect.CodeOf(err) == connect.CodeDeadlineExceeded && sameDeadline(ctx, bounded) {
		return nil, context.DeadlineExceeded
	}
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	return nil, a.failed(err, priorityOf(ctx), notFound)
}

func sameDeadline(a, b context.Context) bool {
	first, _ := a.Deadline()
	second, _ := b.Deadline()
	return first.Equal(second)
}

// failed translates an RPC's error, and records with the throttle whether the agent handled the call.
func (a *agent) failed(err error, priority overload.Priority, notFound error) error {
	if verdict := verdictOf(err, notFound); verdict != nil {
		a.throttle.Record(priority, true)
		return refusal{verdict: verdict, cause: err}
	}
	if misconfigured(err) {
		return fmt.Errorf("agent %s: %w", a.url, err)
	}
	// A refused connection means that the agent is down, not overloaded. Counting it would
	// keep calls shed after the agent is back.
	if !errors.Is(err, syscall.ECONNREFUSED) {
		a.throttle.Record(priority, false)
	}
	err = fmt.Errorf("%w: agent %s: %w", ErrUnavailable, a.url, err)
	a.outages.note("denying calls: the Tranche agent does not answer", err)
	return err
}

// verdictOf returns nil unless the agent considered the call and refused it.
func verdictOf(err, notFound error) error {
	says := func(known error) bool { return strings.Contains(err.Error(), known.Error()) }
	switch code := connect.CodeOf(err); {
	case code == connect.CodeResourceExhausted && says(federate.ErrTooManyReservations):
		return federate.ErrTooManyReservations
	case code == connect.CodeResourceExhausted && says(federate.ErrTooManyPermits):
		return federate.ErrTooManyPermits
	case code == connect.CodeInvalidArgument && says(federate.ErrNeedsPermit):
		return errors.Join(federate.ErrInvalid, federate.ErrNeedsPermit)
	case code == connect.CodeInvalidArgument:
		return federate.ErrInvalid
	case code == connect.CodeNotFound:
		return notFound
	}
	return nil
}

// refusal is the agent's own wording of an error that callers test with errors.Is.
type refusal struct{ verdict, cause error }

// Error leaves out the RPC's code, which the agent's message repeats.
func (r refusal) Error() string {
	return strings.TrimPrefix(r.cause.Error(), connect.CodeOf(r.cause).String()+": ")
}

func (r refusal) Unwrap() []error { return []error{r.verdict, r.cause} }

func priorityOf(ctx context.Context) overload.Priority {
	priority, _ := ctx.Value(priorityKey{}).(overload.Priority)
	return priority
}
