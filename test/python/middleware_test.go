package python

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/client/httplimit"
	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// route is one middleware's settings. The Python applications are built from the same ones.
type route struct {
	Agent    string   `json:"agent"`
	Policies []string `json:"policies"`
	// TenantPolicies are keyed by X-Tenant even if the others are ByAddress.
	TenantPolicies []string `json:"tenantPolicies"`
	ByAddress      bool     `json:"byAddress"`
	FailOpen       bool     `json:"failOpen"`
	// Inner is another middleware, which this one wraps.
	Inner *route `json:"inner"`
}

func connect(t *testing.T, agent string) *client.Client {
	c, err := client.New(client.Config{Agent: agent, Timeout: patience, Logger: quiet})
	fleettest.Must(t, err)
	t.Cleanup(func() { _ = c.Close() })
	return c
}

func serveGo(t *testing.T, routes map[string]route) string {
	mux := http.NewServeMux()
	for name, route := range routes {
		mux.Handle("/"+name+"/", route.handler(t))
	}
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return server.URL
}

func (r *route) handler(t *testing.T) http.Handler {
	if r == nil {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "served") })
	}
	c, tenant := connect(t, r.Agent), func(r *http.Request) string { return r.Header.Get("X-Tenant") }
	config := httplimit.Config{
		Cost: func(r *http.Request) int64 {
			cost, _ := strconv.ParseInt(cmp.Or(r.Header.Get("X-Cost"), "1"), 10, 64)
			return cost
		},
		Skip:           func(r *http.Request) bool { return strings.HasSuffix(r.URL.Path, "/free") },
		TrustedProxies: []netip.Prefix{netip.MustParsePrefix("127.0.0.1/32")},
		FailOpen:       r.FailOpen,
	}
	if !r.ByAddress {
		config.Key = tenant
	}
	for _, policy := range r.Policies[1:] {
		config.Also = append(config.Also, httplimit.Limit{Limiter: c.Policy(policy)})
	}
	for _, policy := range r.TenantPolicies {
		config.Also = append(config.Also, httplimit.Limit{Limiter: c.Policy(policy), Key: tenant})
	}
	return httplimit.Middleware(c.Policy(r.Policies[0]), config)(r.Inner.handler(t))
}

func (w *world) servePython(t *testing.T, routes map[string]route, module string, args ...string) string {
	settings, err := json.Marshal(routes)
	w.Must(err)
	port, err := w.Port()
	w.Must(err)
	args = slices.Concat([]string{"-m", module}, args, []string{"--host", "127.0.0.1", "--port", strconv.Itoa(port)})
	spec := w.inCheckout(module, []string{"ROUTES=" + string(settings)}, args...)
	spec.Ready = fleet.Listening(fleet.Loopback(port))
	_, err = w.Start(t.Context(), spec)
	w.Must(err)
	return "http://" + fleet.Loopback(port)
}

// reply is a response as text, with its countdowns apart, since the clock moves between servers.
type reply struct {
	status     int
	text       string
	countdowns []int
}

var countdown = regexp.MustCompile(`(;t=|Retry-After: |Ratelimit-Reset: )(\d+)`)

func get(t *testing.T, url string, header http.Header) reply {
	request, err := http.NewRequestWithContext(t.Context(), http.MethodGet, url, nil)
	fleettest.Must(t, err)
	request.Header, request.Close = header, header.Get("Upgrade") == ""
	response, err := http.DefaultClient.Do(request)
	fleettest.Must(t, err)
	defer response.Body.Close()
	var text strings.Builder
	fleettest.Must(t, response.Header.WriteSubset(&text, map[string]bool{"Date": true, "Server": true, "Connection": true}))
	if response.StatusCode != http.StatusSwitchingProtocols {
		_, err = io.Copy(&text, response.Body)
		fleettest.Must(t, err)
	}
	got := reply{status: response.StatusCode, text: countdown.ReplaceAllString(text.String(), "${1}N")}
	for _, match := range countdown.FindAllStringSubmatch(text.String(), -1) {
		seconds, _ := strconv.Atoi(match[2])
		got.countdowns = append(got.countdowns, seconds)
	}
	return got
}

func (r reply) matches(other reply, elapsed time.Duration) bool {
	near := func(a, b int) bool { return max(a-b, b-a) <= int(elapsed.Seconds())+1 }
	return r.status == other.status && r.text == other.text && slices.EqualFunc(r.countdowns, other.countdowns, near)
}

// prepare blocks two of a server's tenants, takes the permit of a third, and spends all of a fourth's limit.
func (w *world) prepare(t *testing.T, c *client.Client, server int) {
	keys, ctx := tranchev1connect.NewKeyServiceClient(http.DefaultClient, w.coord.URL()), t.Context()
	for name, until := range map[string]int64{"banned": 0, "benched": time.Now().Truncate(time.Second).Add(time.Hour).UnixMilli()} {
		key := fmt.Sprint(name, server)
		_, err := keys.BlockKey(ctx, &tranchev1.BlockKeyRequest{Key: key, UntilMs: until})
		w.Must(err)
		fleettest.Eventually(t, patience, func(ctx context.Context) error {
			if look, err := c.Policy("api").Check(ctx, key, 0); look.Reason != federate.ReasonBlocked {
				return fmt.Errorf("a look: %+v, error %w", look, err)
			}
			return nil
		})
	}
	permit, _, err := c.Policy("streams").Acquire(ctx, fmt.Sprint("busy", server), 1)
	w.Must(err)
	t.Cleanup(permit.Release)
	_, err = c.Policy("api").Check(ctx, fmt.Sprint("租户é", server), 3)
	w.Must(err)
}

func TestFastAPIAndFlaskAnswerAsTheGoMiddlewareDoes(t *testing.T) {
	w := newWorld(t, testPolicies)
	dead := w.Link(strings.TrimPrefix(w.agent, "http://"))
	dead.Refuse()
	locked := w.startAgent(t, access.Config{TokensFile: accesstest.File(t, "check "+token+"\n")})
	routes := map[string]route{
		"one":     {Agent: w.agent, Policies: []string{"api"}},
		"several": {Agent: w.agent, Policies: []string{"tokens", "trial", "api"}},
		"address": {Agent: w.agent, Policies: []string{"api"}, TenantPolicies: []string{"daily"}, ByAddress: true},
		"streams": {Agent: w.agent, Policies: []string{"tokens", "streams"}},
		"huge":    {Agent: w.agent, Policies: []string{"huge"}},
		"none":    {Agent: w.agent, Policies: []string{"none"}},
		"shadow":  {Agent: w.agent, Policies: []string{"trial"}},
		"unknown": {Agent: w.agent, Policies: []string{"api", "nope"}},
		"locked":  {Agent: locked, Policies: []string{"api"}, FailOpen: true},
		"outage":  {Agent: "http://" + dead.Addr, Policies: []string{"api"}},
		"open":    {Agent: "http://" + dead.Addr, Policies: []string{"api"}, FailOpen: true},
		"peers":   {Agent: w.agent, Policies: []string{"peers"}},
	}
	for _, pair := range [][2]string{{"one", "huge"}, {"huge", "one"}, {"streams", "one"}, {"one", "streams"}, {"one", "outage"}, {"shadow", "one"}} {
		outer, inner := routes[pair[0]], routes[pair[1]]
		outer.Inner = &inner
		routes[pair[0]+"-around-"+pair[1]] = outer
	}
	servers := []string{
		serveGo(t, routes),
		w.servePython(t, routes, "uvicorn", "--factory", "apps:make_fastapi", "--lifespan", "on", "--no-proxy-headers"),
		w.servePython(t, routes, "flask", "--app", "apps:make_flask", "run"),
	}
	c, prepared := connect(t, w.agent), time.Now()
	for server := range servers {
		w.prepare(t, c, server)
	}

	// Each server has keys of its own: # stands for its number.
	for _, call := range []struct {
		path, tenant, cost, forwardedFor string
		status                           int
		shows                            string
	}{
		{path: "/one/page", tenant: "ann#", cost: "3", status: 200, shows: `Ratelimit: "api";r=0;t=N`},
		{path: "/one/page", tenant: "ann#", status: 429, shows: "Retry-After: N"},
		{path: "/one/free", tenant: "ann#", status: 200, shows: "served"},
		{path: "/one/page", tenant: "bob#", cost: "4", status: 429, shows: "costs more"},
		{path: "/one/page", tenant: "bob#", cost: "-1", status: 400, shows: "outside 0 to"},
		{path: "/one/page", tenant: "banned#", status: 403, shows: "blocked"},
		{path: "/one/page", tenant: "benched#", status: 403, shows: "Retry-After: N"},
		{path: "/one/page", tenant: "租户é#", status: 429, shows: "exceeded"},
		{path: "/one/page", status: 400, shows: "not 0"},
		{path: "/one/page", tenant: "\xff\xe7\xa7#", status: 400, shows: "not UTF-8"},
		{path: "/one/page", tenant: strings.Repeat("é", 513), status: 400, shows: "not 1026"},
		{path: "/several/page", tenant: "cyd#", cost: "2", status: 200, shows: `"tokens";r=98;t=N, "api";r=1;t=N`},
		{path: "/several/page", tenant: "cyd#", cost: "2", status: 429, shows: `"tokens";r=98;t=N, "api";r=1;t=N`},
		{path: "/several/page", tenant: "banned#", status: 403, shows: "blocked"},
		{path: "/address/page", tenant: "dee#", forwardedFor: "198.51.100.1, 192.0.2.#", status: 200, shows: `"api";r=2;t=N, "daily";r=59`},
		{path: "/address/page", tenant: "eve#", forwardedFor: "[::ffff:192.0.2.#]:80", status: 200, shows: `"api";r=1;t=N, "daily";r=59`},
		{path: "/streams/page", tenant: "fay#", status: 200, shows: `"streams";q=1;qu="concurrent-requests"`},
		{path: "/streams/page", tenant: "busy#", status: 429, shows: "too many requests at once"},
		{path: "/huge/page", tenant: "ann#", status: 200, shows: "q=999999999999999"},
		{path: "/none/page", tenant: "ann#", status: 429, shows: "limit is 0"},
		{path: "/shadow/page", tenant: "ann#", status: 200, shows: "served"},
		{path: "/unknown/page", tenant: "gus#", status: 500, shows: "failed"},
		{path: "/locked/page", tenant: "gus#", status: 500, shows: "failed"},
		{path: "/outage/page", tenant: "gus#", status: 503, shows: "Retry-After: N"},
		{path: "/open/page", tenant: "gus#", status: 200, shows: "served"},
		{path: "/peers/page", tenant: "gus", status: 400, shows: "limit: invalid argument: the keys"},
		{path: "/one-around-huge/page", tenant: "hal#", status: 200, shows: "Ratelimit-Limit: 3\r"},
		{path: "/huge-around-one/page", tenant: "ida#", status: 200, shows: "Ratelimit-Limit: 3\r"},
		{path: "/streams-around-one/page", tenant: "jon#", status: 200, shows: "Ratelimit-Limit: 1\r"},
		{path: "/one-around-streams/page", tenant: "kit#", status: 200, shows: "Ratelimit-Limit: 1\r"},
		{path: "/one-around-streams/page", tenant: "busy#", cost: "3", status: 429, shows: "Ratelimit-Limit: 1\r"},
		{path: "/one-around-outage/page", tenant: "lee#", status: 503, shows: "Ratelimit-Limit: 3\r"},
		{path: "/shadow-around-one/page", tenant: "max#", status: 200, shows: "Ratelimit-Limit: 3\r"},
	} {
		var want reply
		for server, url := range servers {
			header := http.Header{}
			for name, value := range map[string]string{"X-Tenant": call.tenant, "X-Cost": call.cost, "X-Forwarded-For": call.forwardedFor} {
				if value != "" {
					header.Set(name, strings.ReplaceAll(value, "#", strconv.Itoa(server)))
				}
			}
			got := get(t, url+call.path, header)
			if server == 0 {
				want = got
			}
			if got.status != call.status || !strings.Contains(got.text, call.shows) || !got.matches(want, time.Since(prepared)) {
				t.Errorf("%+v\nserver %d: %+v\nGo: %+v", call, server, got, want)
			}
		}
	}

	for server := range servers {
		ctx, cancel := context.WithTimeout(t.Context(), patience)
		permit, _, err := c.Policy("streams").WaitAcquire(ctx, fmt.Sprint("fay", server), 1)
		if err != nil {
			t.Errorf("server %d kept its permit: %v", server, err)
		}
		permit.Release()
		cancel()
	}
	for _, status := range []int{http.StatusSwitchingProtocols, http.StatusTooManyRequests} {
		got := get(t, servers[1]+"/one/socket", http.Header{
			"X-Tenant": {"socket"}, "X-Cost": {"2"}, "Connection": {"Upgrade"}, "Upgrade": {"websocket"},
			"Sec-Websocket-Version": {"13"}, "Sec-Websocket-Key": {"dGhlIHNhbXBsZSBub25jZQ=="},
		})
		if got.status != status || !strings.Contains(got.text, "Ratelimit-Remaining: 1") {
			t.Errorf("a WebSocket handshake got %+v, want status %d", got, status)
		}
	}
}
