// Package httplimit puts a Tranche limit in front of a net/http handler.
package httplimit

import (
	"context"
	"net/http"
	"net/netip"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/internal/gate"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/answer"
)

// Config says how requests are charged. The zero value charges each 1 to its peer's address.
type Config struct {
	// Key names whom to charge. An empty key, or one over 1,024 bytes, gets 400.
	// Nil means the client's IP address, or its /64 for IPv6. Behind a proxy that is
	// the proxy's address, unless it is in TrustedProxies.
	Key func(*http.Request) string
	// Cost prices a request. Nil means 1.
	Cost func(*http.Request) int64
	// Skip exempts a request from the limit.
	Skip func(*http.Request) bool
	// Denied writes the response to a denied request, whose headers are already
	// set. Nil answers in plain text: 429, 403 for a blocked key, or 503 if the
	// limiter is unavailable or fenced.
	Denied func(http.ResponseWriter, *http.Request, federate.Decision)
	// FailOpen serves requests while the limiter is unavailable, whatever the
	// policy's on_outage. Nothing counts or bounds those requests. It also lets a
	// handler run on after its permit is lost, unless the key was blocked.
	FailOpen bool
	// Also lists more limits, which are charged with the first: all of them, or none. The
	// limiters must all come from one [client.Client], or all be a *federate.Limiter.
	// Any other mix panics when the middleware is made.
	Also []Limit
	// TrustedProxies are the peers whose X-Forwarded-For is believed when Key is nil. The
	// client's address is then the last hop that is not one of them.
	TrustedProxies []netip.Prefix
}

// Limit is one more policy to charge. A nil Key or Cost means the same as for the first policy.
type Limit struct {
	Limiter client.Checker
	Key     func(*http.Request) string
	Cost    func(*http.Request) int64
}

// Middleware limits a handler. Responses carry the RateLimit and RateLimit-Policy
// fields and the older RateLimit-Limit, -Remaining and -Reset. Denials add
// Retry-After. An error such as an unknown policy is logged and answered with 500.
//
// Under a concurrency policy a request holds a permit until the handler returns or
// panics. If that is lost, the request's context is cancelled with [client.ErrPermitLost].
func Middleware(limiter client.Checker, config Config) func(http.Handler) http.Handler {
	if config.Key == nil {
		config.Key = func(r *http.Request) string {
			return address.Proxies(config.TrustedProxies).ClientKey(r.RemoteAddr, r.Header.Values("X-Forwarded-For"))
		}
	}
	var limits []gate.Limit[*http.Request]
	for _, limit := range append([]Limit{{limiter, config.Key, config.Cost}}, config.Also...) {
		limits = append(limits, gate.Limit[*http.Request]{Limiter: limit.Limiter, Key: withContext(limit.Key), Cost: withContext(limit.Cost)})
	}
	entrance := gate.New(limits, config.FailOpen)
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if config.Skip != nil && config.Skip(r) {
				next.ServeHTTP(w, r)
				return
			}
			result := entrance.Admit(r.Context(), r)
			defer result.Release()
			result.AddTo(w.Header())
			switch {
			case result.Holds():
				next.ServeHTTP(w, r.WithContext(result.Context(r.Context())))
			case result.Code == 0:
				next.ServeHTTP(w, r)
			case result.Decided && config.Denied != nil:
				config.Denied(w, r, result.Decision)
			default:
				http.Error(w, result.Message, answer.Status(result.Code))
			}
		})
	}
}

func withContext[T any](read func(*http.Request) T) func(context.Context, *http.Request) T {
	if read == nil {
		return nil
	}
	return func(_ context.Context, r *http.Request) T { return read(r) }
}
