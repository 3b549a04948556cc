// Package grpclimit puts a Tranche limit in front of a grpc-go server.
package grpclimit

import (
	"cmp"
	"context"
	"net/netip"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/internal/gate"
	"github.com/tranche/tranche/internal/address"
)

// Config says how RPCs are charged. Its functions are given the method's full name,
// such as "/pkg.Service/Method". The zero value charges each RPC 1 to its peer's address.
type Config struct {
	// Key names whom to charge. An empty key, or one over 1,024 bytes, gets
	// InvalidArgument. Nil means the client's IP address, or its /64 for IPv6.
	Key func(ctx context.Context, method string) string
	// Cost prices an RPC. Nil means 1.
	Cost func(ctx context.Context, method string) int64
	// Skip exempts an RPC from the limit.
	Skip func(ctx context.Context, method string) bool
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
	Key     func(ctx context.Context, method string) string
	Cost    func(ctx context.Context, method string) int64
}

// UnaryServerInterceptor limits unary RPCs. A denial is ResourceExhausted, or
// Unavailable if the limiter is unavailable or fenced, with a RetryInfo detail. A
// blocked key gets PermissionDenied, with RetryInfo only if the block has an end. The
// fields of package httplimit are sent as header metadata, or with a denial as trailers.
//
// Under a concurrency policy an RPC holds a permit until the handler returns or panics.
// If that is lost, the handler's context is cancelled with [client.ErrPermitLost], and
// its error becomes Unavailable.
func UnaryServerInterceptor(limiter client.Checker, config Config) grpc.UnaryServerInterceptor {
	admit := newAdmitter(limiter, config)
	return func(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
		answer, err := admit(ctx, info.FullMethod)
		if err != nil {
			return nil, err
		}
		defer answer.Release()
		ctx = answer.Context(ctx)
		response, err := handler(ctx, request)
		if err != nil && answer.Holds() {
			err = cmp.Or(loss(ctx), err)
		}
		return response, err
	}
}

// StreamServerInterceptor limits streams as [UnaryServerInterceptor] does unary
// RPCs. A stream is charged once, as it opens. If it loses a permit, it sends and receives no more.
func StreamServerInterceptor(limiter client.Checker, config Config) grpc.StreamServerInterceptor {
	admit := newAdmitter(limiter, config)
	return func(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
		answer, err := admit(stream.Context(), info.FullMethod)
		if err != nil {
			return err
		}
		if !answer.Holds() {
			return handler(server, stream)
		}
		defer answer.Release()
		ctx := answer.Context(stream.Context())
		if err := handler(server, heldStream{stream, ctx}); err != nil {
			return cmp.Or(loss(ctx), err)
		}
		return nil
	}
}

// heldStream stops when its permit is lost, even if the handler ignores its context.
type heldStream struct {
	grpc.ServerStream
	ctx context.Context
}

func (s heldStream) Context() context.Context { return s.ctx }

func (s heldStream) SendMsg(message any) error {
	if err := loss(s.ctx); err != nil {
		return err
	}
	return s.ServerStream.SendMsg(message)
}

func (s heldStream) RecvMsg(message any) error {
	if err := loss(s.ctx); err != nil {
		return err
	}
	return cmp.Or(s.ServerStream.RecvMsg(message), loss(s.ctx))
}

func loss(ctx context.Context) error {
	code, message := gate.Loss(ctx)
	return status.Error(codes.Code(code), message) // nil for code 0
}

func newAdmitter(limiter client.Checker, config Config) func(ctx context.Context, method string) (gate.Answer, error) {
	if config.Key == nil {
		config.Key = func(ctx context.Context, _ string) string { return clientKey(ctx, config.TrustedProxies) }
	}
	limits := []gate.Limit[string]{{Limiter: limiter, Key: config.Key, Cost: config.Cost}}
	for _, limit := range config.Also {
		limits = append(limits, gate.Limit[string](limit))
	}
	entrance := gate.New(limits, config.FailOpen)
	return func(ctx context.Context, method string) (gate.Answer, error) {
		if config.Skip != nil && config.Skip(ctx, method) {
			return gate.Answer{}, nil
		}
		answer := entrance.Admit(ctx, method)
		fields := metadata.MD{}
		for name, values := range answer.Header {
			fields.Set(name, values...)
		}
		// The fields are advice: failing to attach them must not fail the RPC.
		if answer.Code == 0 {
			_ = grpc.SetHeader(ctx, fields)
			return answer, nil
		}
		// A denial uses trailers, because a gRPC client never retries an RPC once it has received headers.
		_ = grpc.SetTrailer(ctx, fields)
		return answer, denial(answer)
	}
}

func denial(answer gate.Answer) error {
	denied := status.New(codes.Code(answer.Code), answer.Message)
	if answer.Header.Get("Retry-After") != "" {
		if detailed, err := denied.WithDetails(&errdetails.RetryInfo{RetryDelay: durationpb.New(answer.Decision.RetryAfter)}); err == nil {
			return detailed.Err()
		}
	}
	return denied.Err()
}

func clientKey(ctx context.Context, proxies address.Proxies) string {
	var from string
	if caller, ok := peer.FromContext(ctx); ok && caller.Addr != nil {
		from = caller.Addr.String()
	}
	return proxies.ClientKey(from, metadata.ValueFromIncomingContext(ctx, "x-forwarded-for"))
}
