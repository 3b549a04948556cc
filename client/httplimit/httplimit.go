// Package httplimit puts a Tranche limit in front of a net/http handler.
package httplimit

import (
	"net/http"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/internal/gate"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/answer"
)

// Config says how requests are charged. The zero value charges each 1 to its peer's address.
type Config struct {
	// Key names whom to charge. An empty key, or one over 1,024 bytes, gets 400.
	// Nil means the peer's IP address, or its /64 for IPv6. Behind a proxy that is
	// the proxy's address: no header is trusted unless Key reads it.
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
}

// Middleware limits a handler. Responses carry the RateLimit and RateLimit-Policy
// fields and the older RateLimit-Limit, -Remaining and -Reset. Denials add
// Retry-After. An error such as an unknown policy is logged and answered with 500.
//
// Under a concurrency policy a request holds a permit until the handler returns or
// panics. If that is lost, the request's context is cancelled with [client.ErrPermitLost].
func Middleware(limiter client.Checker, config Config) func(http.Handler) http.Handler {
	if config.Key == nil {
		config.Key = func(r *http.Request) string { return gate.PeerKey(r.RemoteAddr) }
	}
	if config.Cost == nil {
		config.Cost = func(*http.Request) int64 { return 1 }
	}
	entrance := gate.New(limiter, config.FailOpen)
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if config.Skip != nil && config.Skip(r) {
				next.ServeHTTP(w, r)
				return
			}
			result := entrance.Admit(r.Context(), config.Key(r), config.Cost(r))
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
