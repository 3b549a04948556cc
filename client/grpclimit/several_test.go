package grpclimit_test

import (
	"context"
	"net/netip"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"

	"github.com/tranche/tranche/client/grpclimit"
	"github.com/tranche/tranche/client/internal/gate/gatetest"
)

func TestLimitsAnAddressBehindAProxyAndAUserTogether(t *testing.T) {
	unary, stream := serve(t, gatetest.Limiter(t, "address", 2, gatetest.Year), grpclimit.Config{
		TrustedProxies: []netip.Prefix{netip.MustParsePrefix("127.0.0.0/8")},
		Also: []grpclimit.Limit{{
			Limiter: gatetest.Limiter(t, "user", 1, gatetest.Year),
			Key:     func(ctx context.Context, _ string) string { return metadata.ValueFromIncomingContext(ctx, "user")[0] },
		}},
	})
	from := func(address string, call caller) caller {
		return func(ctx context.Context) (metadata.MD, error) {
			return call(metadata.AppendToOutgoingContext(ctx, "x-forwarded-for", address))
		}
	}
	expect(t, from("192.0.2.7", unary), "ann", codes.OK, "0")
	expect(t, from("192.0.2.7", stream), "ann", codes.ResourceExhausted, "0")
	expect(t, from("::ffff:192.0.2.7", stream), "bob", codes.OK, "0")
	expect(t, from("192.0.2.7:9", unary), "cyd", codes.ResourceExhausted, "0")
	expect(t, from("192.0.2.8", unary), "cyd", codes.OK, "0")
}
