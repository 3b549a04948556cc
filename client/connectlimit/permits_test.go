package connectlimit_test

import (
	"context"
	"net/http"
	"testing"
	"testing/synctest"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/client/connectlimit"
	"github.com/tranche/tranche/client/internal/gate/gatetest"
)

// idleStream has no transport, so that a test can run on fake time.
type idleStream struct{ connect.StreamingHandlerConn }

func (idleStream) Spec() connect.Spec          { return connect.Spec{} }
func (idleStream) Peer() connect.Peer          { return connect.Peer{} }
func (idleStream) RequestHeader() http.Header  { return http.Header{} }
func (idleStream) ResponseHeader() http.Header { return http.Header{} }
func (idleStream) Send(any) error              { return nil }
func (idleStream) Receive(any) error           { return nil }

func TestHandlersHoldAPermit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		limiter := gatetest.Concurrent(t, 1)
		interceptor := connectlimit.NewInterceptor(limiter, connectlimit.Config{})
		for name, call := range map[string]func(func(context.Context) error) error{
			"unary": func(work func(context.Context) error) error {
				_, err := interceptor.WrapUnary(func(ctx context.Context, _ connect.AnyRequest) (connect.AnyResponse, error) {
					return connect.NewResponse(&empty{}), work(ctx)
				})(t.Context(), connect.NewRequest(&empty{}))
				return err
			},
			"stream": func(work func(context.Context) error) error {
				return interceptor.WrapStreamingHandler(func(ctx context.Context, s connect.StreamingHandlerConn) error {
					err := work(ctx)
					if lost := ctx.Err() != nil; (s.Send(nil) != nil) != lost || (s.Receive(nil) != nil) != lost {
						t.Errorf("the permit is lost: %v, but the stream does not agree", lost)
					}
					return err
				})(t.Context(), idleStream{})
			},
		} {
			nested := call(func(context.Context) error { return call(func(context.Context) error { return nil }) })
			gatetest.ExpectPanic(t, func() { _ = call(func(context.Context) error { panic("a bug") }) })
			blocked := call(func(ctx context.Context) error {
				limiter.Blocked.Store(true)
				defer limiter.Blocked.Store(false)
				<-ctx.Done()
				return ctx.Err()
			})
			if connect.CodeOf(nested) != connect.CodeResourceExhausted || connect.CodeOf(blocked) != connect.CodePermissionDenied {
				t.Errorf("%s: a second call got %v, and a blocked key %v", name, nested, blocked)
			}
			limiter.ExpectOpen(t, 0)
		}
	})
}
