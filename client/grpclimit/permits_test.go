package grpclimit_test

import (
	"context"
	"testing"
	"testing/synctest"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tranche/tranche/client/grpclimit"
	"github.com/tranche/tranche/client/internal/gate/gatetest"
)

// idleStream has no transport, so that a test can run on fake time.
type idleStream struct{ grpc.ServerStream }

func (idleStream) Context() context.Context { return context.Background() }
func (idleStream) SendMsg(any) error        { return nil }
func (idleStream) RecvMsg(any) error        { return nil }

func TestHandlersHoldAPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := gatetest.Concurrent(t, 1)
		unary, stream := grpclimit.UnaryServerInterceptor(limiter, grpclimit.Config{}), grpclimit.StreamServerInterceptor(limiter, grpclimit.Config{})
		for name, call := range map[string]func(func(context.Context) error) error{
			"unary": func(work func(context.Context) error) error {
				_, err := unary(t.Context(), nil, &grpc.UnaryServerInfo{}, func(ctx context.Context, _ any) (any, error) { return nil, work(ctx) })
				return err
			},
			"stream": func(work func(context.Context) error) error {
				return stream(nil, idleStream{}, &grpc.StreamServerInfo{}, func(_ any, s grpc.ServerStream) error {
					err := work(s.Context())
					if lost := s.Context().Err() != nil; (s.SendMsg(nil) != nil) != lost || (s.RecvMsg(nil) != nil) != lost {
						t.Errorf("the permit is lost: %v, but the stream does not agree", lost)
					}
					return err
				})
			},
		} {
			nested := call(func(context.Context) error { return call(func(context.Context) error { return nil }) })
			gatetest.ExpectPanic(t, func() { _ = call(func(context.Context) error { panic("a bug") }) })
			lost := call(func(ctx context.Context) error {
				limiter.Down.Store(true)
				defer limiter.Down.Store(false)
				<-ctx.Done()
				return ctx.Err()
			})
			if status.Code(nested) != codes.ResourceExhausted || status.Code(lost) != codes.Unavailable {
				t.Errorf("%s: a second call got %v, and a lost permit %v", name, nested, lost)
			}
			limiter.ExpectOpen(t, 0)
		}
	})
}
