package client_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/httplimit"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
)

func get(handler http.Handler) *httptest.ResponseRecorder {
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, httptest.NewRequest(http.MethodGet, "/", nil))
	return response
}

// The day is a sliding window, so that midnight cannot refill it.
func TestSixtyServedAndFortyOneRefusedCostTheDaySixty(t *testing.T) {
	coord := coordinatordtest.Start(t, `
policies:
  - {name: day, algorithm: sliding, limit: 1000, window: 1d}
  - {name: second, limit: 20, window: 1s}
`, coordinatord.Config{})
	c := open(t, client.Config{Agent: startAgent(t, coord.URL(), access.Config{}), Timeout: patience})
	// A slow machine may never reach 20 a second, so the last calls cost more than that.
	secondsCost := int64(1)
	handler := httplimit.Middleware(c.Policy("day"), httplimit.Config{
		Key:  func(*http.Request) string { return "acme" },
		Also: []httplimit.Limit{{Limiter: c.Policy("second"), Cost: func(*http.Request) int64 { return secondsCost }}},
	})(http.NotFoundHandler())

	served, refused := 0, 0
	for served < 60 || refused < 41 {
		if served == 60 {
			secondsCost = 21
		}
		switch response := get(handler); response.Code {
		case http.StatusNotFound:
			served++
		case http.StatusTooManyRequests:
			if refused++; refused >= 41 {
				time.Sleep(50 * time.Millisecond)
			}
		default:
			t.Fatalf("status %d: %s", response.Code, response.Body)
		}
	}
	expectLeft(t, c.Policy("day"), "acme", 940)
}

func TestMiddlewareHoldsAPermitAmongSeveralLimits(t *testing.T) {
	withClient(t, func(t *testing.T, c *client.Client) {
		limit := httplimit.Middleware(c.Policy("api"), httplimit.Config{Also: []httplimit.Limit{{Limiter: c.Policy("streams")}}})
		inner := limit(http.NotFoundHandler())
		outer := get(limit(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
			if second := get(inner); second.Code != http.StatusTooManyRequests || second.Body.String() != "too many requests at once\n" {
				t.Errorf("a second call got %d: %s", second.Code, second.Body)
			}
		})))
		if got := outer.Header().Get("RateLimit-Policy"); got != `"api";q=10, "streams";q=1;qu="concurrent-requests"` {
			t.Errorf("RateLimit-Policy is %q", got)
		}
		if after := get(inner); after.Code != http.StatusNotFound {
			t.Errorf("a later call got %d: %s", after.Code, after.Body)
		}
		expectLeft(t, c.Policy("api"), "192.0.2.1", 8)
	})
}
