package connectlimit_test

import (
	"context"
	"maps"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"testing"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/client/connectlimit"
	"github.com/tranche/tranche/client/internal/gate/gatetest"
)

func TestLimitsAnAddressBehindAProxyAndAUserTogether(t *testing.T) {
	interceptor := connectlimit.NewInterceptor(gatetest.Limiter(t, "address", 2, gatetest.Year), connectlimit.Config{
		TrustedProxies: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")},
		Also: []connectlimit.Limit{{
			Limiter: gatetest.Limiter(t, "user", 1, gatetest.Year),
			Key:     func(_ context.Context, call connectlimit.Call) string { return call.Header.Get("User") },
		}},
	})
	server := httptest.NewServer(connect.NewUnaryHandlerSimple("/test.Echo/Unary",
		func(context.Context, *empty) (*empty, error) { return &empty{}, nil }, connect.WithInterceptors(interceptor)))
	defer server.Close()
	echo := connect.NewClient[empty, empty](server.Client(), server.URL+"/test.Echo/Unary")
	for _, call := range []struct {
		address, user string
		allowed       bool
	}{
		{"192.0.2.7", "ann", true}, {"192.0.2.7", "ann", false}, {"::ffff:192.0.2.7", "bob", true},
		{"192.0.2.7:9", "cyd", false}, {"192.0.2.8", "cyd", true},
	} {
		request := connect.NewRequest(&empty{})
		maps.Copy(request.Header(), http.Header{"X-Forwarded-For": {call.address}, "User": {call.user}})
		if _, err := echo.CallUnary(t.Context(), request); (err == nil) != call.allowed || err != nil && connect.CodeOf(err) != connect.CodeResourceExhausted {
			t.Errorf("%+v: error %v", call, err)
		}
	}
}
