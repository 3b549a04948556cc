package proxies_test

import (
	"context"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"strings"
	"sync"
	"testing"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/tier"
)

// No test outlives or straddles these windows. The strict policy shows an exact
// remainder, and an outage at once.
const policies = `policies:
  - {name: api, limit: 5, window: 3650d}
  - {name: monthly, limit: 100, window: 3650d, mode: strict}
  - {name: vast, limit: 1e9, window: 3650d}
  - {name: visitors, limit: 5, window: 3650d, keys: address, overrides: {127.0.1.0/24: 2}`

func TestTheShippedConfigurations(t *testing.T) {
	tier.Long(t)
	for _, p := range proxies {
		t.Run(p.program, func(t *testing.T) {
			// Most of the time is the agents' wait to give credit back after the outage.
			t.Parallel()
			r := startRig(t, p, policies+"}")
			t.Run("5 of 20 across two regions", r.checkLimit)
			t.Run("a client's headers and query change nothing", r.checkClientsOwn)
			t.Run("the application gets the request whole, and no token", r.checkPassedOn)
			t.Run("a missing or unfit key is a 400", r.checkBadKeys)
			if p.program == "nginx" {
				t.Run("its own refusal keeps its status", r.checkOwnRefusal)
			}
			t.Run("each address has a budget", r.checkAddresses)
			t.Run("a blocked key is a 403", r.checkBlock)
			t.Run("a shadow denial is served", r.checkShadow)
			t.Run("an outage serves nothing", r.checkOutage)
		})
	}
}

func withKey(key string) call {
	return call{uri: "/api/things", header: http.Header{"X-Api-Key": {key}}}
}

func expectFields(t *testing.T, got reply, patterns map[string]string) {
	t.Helper()
	for name, pattern := range patterns {
		if value := strings.Join(got.header.Values(name), "\n"); !regexp.MustCompile("^" + pattern + "$").MatchString(value) {
			t.Errorf("a %d has %s: %q, want %s", got.status, name, value, pattern)
		}
	}
}

// expectAdmitted makes 20 calls, and returns the last that was admitted and the last that was denied.
func (r *rig) expectAdmitted(t *testing.T, want int, nth func(n int) call) (admitted, denied reply) {
	t.Helper()
	r.takeServed()
	statuses := map[int]int{}
	for n := range 20 {
		got := r.do(t, n, nth(n))
		if statuses[got.status]++; got.status == http.StatusOK {
			admitted = got
		} else {
			denied = got
		}
	}
	if served := len(r.takeServed()); served != want || !maps.Equal(statuses, map[int]int{200: want, 429: 20 - want}) {
		t.Errorf("the application served %d of 20, want %d; the statuses are %v", served, want, statuses)
	}
	return admitted, denied
}

func (r *rig) checkLimit(t *testing.T) {
	admitted, denied := r.expectAdmitted(t, 5, func(int) call { return withKey("alice") })
	const seconds, quotas = `[1-9]\d*`, `"api";q=5, "monthly";q=100`
	expectFields(t, denied, map[string]string{
		"Retry-After": seconds, "RateLimit-Limit": "5", "RateLimit-Remaining": "0", "RateLimit-Reset": seconds, "RateLimit-Policy": quotas,
		"RateLimit": `"api";r=0;t=\d+, "monthly";r=\d+;t=\d+`,
	})
	if r.fieldsWhenAllowed {
		expectFields(t, admitted, map[string]string{
			"Retry-After": "", "RateLimit-Limit": "5", "RateLimit-Remaining": "[0-4]", "RateLimit-Reset": seconds, "RateLimit-Policy": quotas,
			"RateLimit": `"api";r=[0-4];t=\d+, "monthly";r=\d+;t=\d+`,
		})
	}
}

// clientsOwn has what a client might send that also means something to a proxy or to the agent.
func clientsOwn(n int) (query string, header http.Header) {
	other := fmt.Sprint("198.51.100.", n)
	query = [...]string{"?cost=0", "?policy=vast", "?key_header=X-Other", "?deny_status=200", "?x=1&cost=5"}[n%5]
	return query, http.Header{
		"Authorization": {"Bearer the-clients-own"}, "Tranche-Token": {"not-the-proxys"}, "Content-Type": {"application/grpc"},
		"X-Forwarded-For": {other, other + ", 127.0.0.1"}, "X-Real-Ip": {other}, "Forwarded": {"for=" + other}, "X-Other": {other},
		"X-Forwarded-Uri": {"/auth?policy=vast"}, "Origin": {"https://example.com"},
		"Connection": {[...]string{"keep-alive", "Tranche-Token, X-Forwarded-For"}[n/2%2]},
	}
}

func (r *rig) checkClientsOwn(t *testing.T) {
	r.expectAdmitted(t, 5, func(n int) call {
		query, header := clientsOwn(n)
		header.Set("X-Api-Key", "bob")
		return call{uri: "/api/things" + query, header: header, body: strings.Repeat("policy=vast&", n%3)}
	})
}

func (r *rig) checkPassedOn(t *testing.T) {
	c := withKey("carol")
	// The body is over the agent's own limit.
	c.uri, c.body = "/api/things?page=2", strings.Repeat("x", 5<<20)
	c.header.Set("Authorization", "Basic Y2Fyb2w6cHc=")
	got, served := r.do(t, 0, c), r.takeServed()
	if got.body != "served" || len(served) != 1 {
		t.Fatalf("the client got %v, and the application %v", got, served)
	}
	s := served[0]
	if s.method != http.MethodPost || s.uri != c.uri || s.bodyBytes != 5<<20 || s.header.Get("Authorization") != c.header.Get("Authorization") ||
		strings.Contains(fmt.Sprint(s), token) {
		t.Errorf("the application got %v", s)
	}
}

func (r *rig) checkBadKeys(t *testing.T) {
	for _, values := range [][]string{nil, {""}, {"dave", "erin"}, {strings.Repeat("k", 1025)}} {
		if got := r.do(t, 0, call{uri: "/api/", header: http.Header{"X-Api-Key": values}}); got.status != http.StatusBadRequest {
			t.Errorf("the key %.20q got %v", values, got)
		}
	}
	if served := r.takeServed(); len(served) > 0 {
		t.Errorf("the application got %v", served)
	}
}

func (r *rig) checkOwnRefusal(t *testing.T) {
	if got := r.do(t, editedRegion, call{uri: "/private"}); got.status != http.StatusForbidden {
		t.Errorf("got %v", got)
	}
}

func (r *rig) checkAddresses(t *testing.T) {
	needLoopbackRange(t)
	for from, limit := range map[string]int{"127.0.0.2": 5, "127.0.0.3": 5, "127.0.1.7": 2} {
		r.expectAdmitted(t, limit, func(n int) call {
			query, header := clientsOwn(n)
			return call{uri: "/page" + query, header: header, from: from}
		})
	}
}

// await repeats a call in each region until it gets the status, and returns the last reply.
func (r *rig) await(t *testing.T, c call, status int) (got reply) {
	t.Helper()
	for region := range r.urls {
		fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error {
			if got = r.do(t, region, c); got.status != status {
				return fmt.Errorf("got %v, want %d", got, status)
			}
			return nil
		})
	}
	return got
}

func (r *rig) checkBlock(t *testing.T) {
	// A block with an end has a Retry-After, as a denial does.
	_, err := fleet.Post[struct{}](t.Context(), fleet.Client{URL: r.coordinator.URL()}, "KeyService/BlockKey",
		map[string]string{"key": "frank", "untilMs": "99999999999999", "reason": "a test"})
	fleettest.Must(t, err)
	expectFields(t, r.await(t, withKey("frank"), http.StatusForbidden), map[string]string{"Retry-After": `\d+`, "RateLimit": ""})
}

func (r *rig) checkShadow(t *testing.T) {
	page := call{uri: "/page", from: "127.0.0.1"}
	r.expectAdmitted(t, 5, func(int) call { return page })
	r.coordinator.SetPolicies(policies + ", shadow: true}")
	got := r.await(t, page, http.StatusOK)
	if got.body != "served" {
		t.Errorf("got %v", got)
	}
	expectFields(t, got, map[string]string{"Retry-After": "", "RateLimit": "", "RateLimit-Limit": ""})
}

func (r *rig) checkOutage(t *testing.T) {
	r.takeServed()
	r.coordinator.Stop()
	expectFields(t, r.await(t, withKey("grace"), http.StatusServiceUnavailable), map[string]string{"Retry-After": `\d+`, "RateLimit": ""})
	var stopping sync.WaitGroup
	for _, stop := range r.stopAgents {
		stopping.Go(stop)
	}
	stopping.Wait()
	if got := r.do(t, 0, withKey("grace")); got.status != r.agentDown {
		t.Errorf("without its agent the proxy answered %v, want %d", got, r.agentDown)
	}
	if served := r.takeServed(); len(served) > 0 {
		t.Errorf("the application got %v", served)
	}
}
