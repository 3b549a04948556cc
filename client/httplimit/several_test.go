package httplimit_test

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/httplimit"
	"github.com/tranche/tranche/client/internal/gate/gatetest"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/address"
)

func TestARefusedCallCostsTheOtherLimitNothing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		time.Sleep(500 * time.Millisecond)
		day, second := gatetest.Limiter(t, "day", 1000, 24*time.Hour), gatetest.Limiter(t, "second", 60, time.Second)
		handler := httplimit.Middleware(day, httplimit.Config{Key: byUser, Also: []httplimit.Limit{{Limiter: second}}})(served)
		for i := range 60 {
			expect(t, handler, "", "/?user=ann", 202, fields{"RateLimit": fmt.Sprintf(`"day";r=%d;t=86400, "second";r=%d;t=1`, 999-i, 59-i)})
		}
		for range 41 {
			expect(t, handler, "", "/?user=ann", 429, fields{
				"RateLimit-Policy": `"day";q=1000, "second";q=60`, "RateLimit": `"day";r=940;t=86400, "second";r=0;t=1`,
				"RateLimit-Limit": "60", "RateLimit-Remaining": "0", "RateLimit-Reset": "1", "Retry-After": "1",
			})
		}
		time.Sleep(time.Second)
		expect(t, handler, "", "/?user=ann", 202, fields{"RateLimit": `"day";r=939;t=86399, "second";r=59;t=1`})
	})
}

func TestEachLimitMayHaveItsOwnKeyAndCost(t *testing.T) {
	handler := httplimit.Middleware(gatetest.Limiter(t, "address", 2, gatetest.Year), httplimit.Config{
		Also: []httplimit.Limit{{Limiter: gatetest.Limiter(t, "user", 10, gatetest.Year), Key: byUser, Cost: func(*http.Request) int64 { return 6 }}},
	})(served)
	expect(t, handler, "192.0.2.1:1", "/?user=ann", 202, fields{"RateLimit-Limit": "2", "RateLimit-Remaining": "1"})
	expect(t, handler, "192.0.2.2:1", "/?user=ann", 429, fields{"RateLimit-Limit": "10", "RateLimit-Remaining": "4"})
	expect(t, handler, "192.0.2.1:1", "/", 400, nil)
	expect(t, handler, "192.0.2.1:1", "/?user=bob", 202, fields{"RateLimit-Remaining": "0"})
	expect(t, handler, "192.0.2.1:1", "/?user=cyd", 429, fields{"RateLimit-Limit": "2"})
	expect(t, handler, "192.0.2.2:1", "/?user=cyd", 202, fields{"RateLimit-Remaining": "1"})
}

func TestAPermitAmongSeveralLimitsIsRenewedAndReleased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		day, streams := gatetest.Limiter(t, "day", 10, 24*time.Hour), gatetest.Concurrent(t, 1)
		limit := httplimit.Middleware(day, httplimit.Config{Also: []httplimit.Limit{{Limiter: streams.Limiter}}})
		slow := limit(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			time.Sleep(3 * gatetest.TTL)
			if body := expect(t, limit(served), "", "/", 429, nil); body != "too many requests at once\n" || r.Context().Err() != nil {
				t.Errorf("a second call got %q, and the first's context %v", body, r.Context().Err())
			}
			served(w, r)
		}))
		expect(t, slow, "", "/", 202, fields{"RateLimit-Policy": `"day";q=10, "streams";q=1;qu="concurrent-requests"`})
		streams.ExpectOpen(t, 0)
		if left, err := day.Check(t.Context(), "unknown", 0); err != nil || left.Remaining != 9 {
			t.Errorf("the day has %+v, %v; want 9 left", left, err)
		}
	})
}

func TestFailingOpenStillObeysALimitThatAnswers(t *testing.T) {
	none := gatetest.Open(t, memcoord.New(), federate.Config{Name: "none", Limit: 1, Window: gatetest.Year})
	config := httplimit.Config{FailOpen: true, Also: []httplimit.Limit{{Limiter: none, Cost: func(r *http.Request) int64 { return int64(len(r.URL.Path)) }}}}
	handler := httplimit.Middleware(gatetest.Unavailable(t), config)(served)
	expect(t, handler, "", "/", 202, nil)
	expect(t, handler, "", "/dear", 429, nil)
}

func TestLimitersThatCannotBeChargedTogetherAreRefusedAtOnce(t *testing.T) {
	remote := func() client.Checker {
		c, err := client.New(client.Config{Agent: "http://127.0.0.1:7411"}) // Nothing is sent.
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = c.Close() })
		return c.Policy("api")
	}
	local := gatetest.Limiter(t, "api", 1, gatetest.Year)
	for want, pair := range map[string][2]client.Checker{
		"different clients":    {remote(), remote()},
		"and a *federate":      {local, remote()},
		"not gatetest.Blocked": {local, gatetest.Blocked(0)},
		"not <nil>":            {local, nil},
	} {
		t.Run(want, func(t *testing.T) {
			defer func() {
				if got := fmt.Sprint(recover()); !strings.Contains(got, want) {
					t.Errorf("the panic was %q", got)
				}
			}()
			httplimit.Middleware(pair[0], httplimit.Config{Also: []httplimit.Limit{{Limiter: pair[1]}}})
		})
	}
}

func TestEveryWayOfWritingAnAddressIsOneKey(t *testing.T) {
	var cases struct {
		Spellings map[string][]string
		Trusted   []string
		Clients   []struct {
			Peer, Key    string
			ForwardedFor []string
		}
	}
	text, err := os.ReadFile("../../internal/address/testdata/cases.json")
	if err == nil {
		err = json.Unmarshal(text, &cases)
	}
	if err != nil || len(cases.Clients) == 0 {
		t.Fatal("no cases: ", err)
	}
	trusted, err := address.ParseProxies(cases.Trusted)
	if err != nil {
		t.Fatal(err)
	}
	charged := func(key, peer string, forwardedFor ...string) {
		limiter, request := gatetest.Limiter(t, "api", 5, gatetest.Year), httptest.NewRequest(http.MethodGet, "/", nil)
		request.RemoteAddr, request.Header["X-Forwarded-For"] = peer, forwardedFor
		httplimit.Middleware(limiter, httplimit.Config{TrustedProxies: trusted})(served).ServeHTTP(httptest.NewRecorder(), request)
		if left, err := limiter.Check(t.Context(), key, 0); err != nil || left.Remaining != 4 {
			t.Errorf("a call from %q for %q was not charged to %q: %+v, %v", peer, forwardedFor, key, left, err)
		}
	}
	for key, spellings := range cases.Spellings {
		for _, spelling := range spellings {
			if !strings.Contains(spelling, "/") { // A peer is never a range.
				charged(key, spelling)
				charged(key, "10.0.0.1:1", spelling)
			}
		}
	}
	for _, c := range cases.Clients {
		charged(c.Key, c.Peer, c.ForwardedFor...)
	}
}
