// Package connectlimit puts a Tranche limit in front of Connect handlers.
package connectlimit

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"net/netip"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/internal/gate"
	"github.com/tranche/tranche/internal/address"
)

// Call describes an RPC that is about to be handled.
type Call struct {
	Spec   connect.Spec
	Peer   connect.Peer
	Header http.Header
}

// Config says how RPCs are charged. The zero value charges each 1 to its peer's address.
type Config struct {
	// Key names whom to charge. An empty key, or one over 1,024 bytes, gets
	// invalid_argument. Nil means the client's IP address, or its /64 for IPv6.
	Key func(context.Context, Call) string
	// Cost prices an RPC. Nil means 1.
	Cost func(context.Context, Call) int64
	// Skip exempts an RPC from the limit.
	Skip func(context.Context, Call) bool
	// FailOpen serves RPCs while the limiter is unavailable, whatever the policy's
	// on_outage. Nothing counts or bounds those RPCs. It also lets a handler run on after
	// its permit is lost, unless the key was blocked.
	FailOpen bool
	// Also lists more limits, which are charged with the first: all of them, or none. The
	// limiters must all come from one [client.Client], or all be a *federate.Limiter.
	// Any other mix panics when the interceptor is made.
	Also []Limit
	// TrustedProxies are the peers whose X-Forwarded-For is believed when Key is nil. The
	// client's address is then the last hop that is not one of them.
	TrustedProxies []netip.Prefix
}

// Limit is one more policy to charge. A nil Key or Cost means the same as for the first policy.
type Limit struct {
	Limiter client.Checker
	Key     func(context.Context, Call) string
	Cost    func(context.Context, Call) int64
}

// NewInterceptor returns an interceptor for handlers; it leaves clients alone. A
// stream is charged once, as it opens. A denial is resource_exhausted, permission_denied
// for a blocked key, or unavailable if the limiter is unavailable or fenced. Responses and
// denials carry the same fields as those of package httplimit.
//
// Under a concurrency policy an RPC holds a permit until the handler returns or panics.
// If that is lost, the handler's context is cancelled with [client.ErrPermitLost], its
// stream sends and receives no more, and its error becomes unavailable.
func NewInterceptor(limiter client.Checker, config Config) connect.Interceptor {
	if config.Key == nil {
		config.Key = func(_ context.Context, call Call) string {
			return address.Proxies(config.TrustedProxies).ClientKey(call.Peer.Addr, call.Header.Values("X-Forwarded-For"))
		}
	}
	limits := []gate.Limit[Call]{{Limiter: limiter, Key: config.Key, Cost: config.Cost}}
	for _, limit := range config.Also {
		limits = append(limits, gate.Limit[Call](limit))
	}
	return &interceptor{config: config, gate: gate.New(limits, config.FailOpen)}
}

type interceptor struct {
	config Config
	gate   *gate.Gate[Call]
}

func (i *interceptor) admit(ctx context.Context, call Call) (gate.Answer, error) {
	if call.Spec.IsClient || i.config.Skip != nil && i.config.Skip(ctx, call) {
		return gate.Answer{}, nil
	}
	answer := i.gate.Admit(ctx, call)
	if answer.Code == 0 {
		return answer, nil
	}
	denial := connect.NewError(answer.Code, errors.New(answer.Message))
	answer.AddTo(denial.Meta())
	return answer, denial
}

func (i *interceptor) WrapUnary(next connect.UnaryFunc) connect.UnaryFunc {
	return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
		answer, err := i.admit(ctx, Call{request.Spec(), request.Peer(), request.Header()})
		if err != nil {
			return nil, err
		}
		defer answer.Release()
		ctx = answer.Context(ctx)
		response, err := next(ctx, request)
		if err == nil {
			answer.AddTo(response.Header())
		} else if answer.Holds() {
			err = cmp.Or(loss(ctx), err)
		}
		return response, err
	}
}

func (i *interceptor) WrapStreamingHandler(next connect.StreamingHandlerFunc) connect.StreamingHandlerFunc {
	return func(ctx context.Context, stream connect.StreamingHandlerConn) error {
		answer, err := i.admit(ctx, Call{stream.Spec(), stream.Peer(), stream.RequestHeader()})
		if err != nil {
			return err
		}
		defer answer.Release()
		answer.AddTo(stream.ResponseHeader())
		if !answer.Holds() {
			return next(ctx, stream)
		}
		ctx = answer.Context(ctx)
		if err := next(ctx, heldStream{stream, ctx}); err != nil {
			return cmp.Or(loss(ctx), err)
		}
		return nil
	}
}

// heldStream stops when its permit is lost, even if the handler ignores its context.
type heldStream struct {
	connect.StreamingHandlerConn
	ctx context.Context
}

func (s heldStream) Send(message any) error {
	if err := loss(s.ctx); err != nil {
		return err
	}
	return s.StreamingHandlerConn.Send(message)
}

func (s heldStream) Receive(message any) error {
	if err := loss(s.ctx); err != nil {
		return err
	}
	return cmp.Or(s.StreamingHandlerConn.Receive(message), loss(s.ctx))
}

func loss(ctx context.Context) error {
	if code, message := gate.Loss(ctx); code != 0 {
		return connect.NewError(code, errors.New(message))
	}
	return nil
}

func (i *interceptor) WrapStreamingClient(next connect.StreamingClientFunc) connect.StreamingClientFunc {
	return next
}
