package agent_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
	"github.com/tranche/tranche/internal/testkit/accesstest"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const authPolicies = sample + `
  - {name: three, limit: 3, window: 3650d, mode: strict}
  - {name: trial, limit: 0, window: 3650d, shadow: true}
  - {name: shared, limit: 2, window: 3650d, fair: {}}
`

// startWith starts a coordinator, and an agent that trusts the given proxies.
func startWith(t *testing.T, policies string, guard access.Config, proxies ...string) (caller, *coordinatordtest.Server) {
	t.Helper()
	server := coordinatordtest.Start(t, policies, coordinatord.Config{})
	trusted, err := address.ParseProxies(proxies)
	fleettest.Must(t, err)
	a, err := agent.New(agent.Config{
		Region: "east", Listen: serve.Config{Address: "127.0.0.1:0"}, Guard: coordinatordtest.Guard(t, guard), TrustedProxies: trusted,
		Coordinator: remote.Config{URLs: []string{server.URL()}}, Timeout: coordinatordtest.Patience,
		Log: slog.New(slog.NewTextHandler(t.Output(), nil)),
	})
	fleettest.Must(t, err)
	coordinatordtest.Run(t, a.Run)
	fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error { return a.Ready() })
	return caller{a, t}, server
}

// auth takes a method and a query, and headers as "Name: value". It returns "status [RateLimit] body".
func (c caller) auth(line, body string, headers ...string) string {
	c.t.Helper()
	method, query, _ := strings.Cut(line, " ")
	request, err := http.NewRequestWithContext(c.t.Context(), method, c.URL()+"/auth?"+query, strings.NewReader(body))
	fleettest.Must(c.t, err)
	for _, header := range headers {
		name, value, _ := strings.Cut(header, ": ")
		request.Header.Add(name, value)
	}
	response, err := http.DefaultClient.Do(request)
	fleettest.Must(c.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	fleettest.Must(c.t, err)
	return fmt.Sprintf("%d [%s] %s", response.StatusCode, response.Header.Get("RateLimit"), text)
}

func (c caller) expectAuth(line, pattern string, headers ...string) {
	c.t.Helper()
	if got := c.auth(line, "", headers...); !regexp.MustCompile("^" + pattern).MatchString(got) {
		c.t.Errorf("%.100s %.100q\n got %s\nwant %s", line, headers, got, pattern)
	}
}

func TestAuthChargesEveryPolicyOrNone(t *testing.T) {
	c, _ := startWith(t, authPolicies, access.Config{})
	const both, key = " policy=api&policy=three&key_header=x-api-key", "X-Api-Key: k"
	for i, method := range []string{"GET", "POST", "PURGE"} {
		c.expectAuth(method+both, fmt.Sprintf(`204 \["api";r=%d;t=\d+, "three";r=%d;t=\d+\] $`, 99-i, 2-i), key)
	}
	c.expectAuth("GET"+both, `429 \["api";r=97;t=\d+, "three";r=0;t=\d+\] rate limit exceeded`, key)
	c.expectAuth("GET"+both+"&deny_status=403", `403 \["api".*rate limit exceeded`, key)
	c.await(`{"policy":"api","key":"k","cost":0}`, `"remaining":"97"`)
	c.expectAuth("GET policy=api&cost=90&key_header=X-Api-Key", `204 \["api";r=7;`, key)
	c.expectAuth("GET policy=api&cost=101&key_header=X-Api-Key", `429 .*costs more than`, key)
}

func TestAuthUnderOtherKindsOfPolicy(t *testing.T) {
	c, _ := startWith(t, authPolicies, access.Config{})
	c.expectAuth("GET policy=trial", `204 \[\]`)
	c.expectAuth("GET policy=trial&policy=three", `204 \["three";r=2;t=\d+\]`)
	c.expectAuth("GET policy=three&policy=streams", `400 .*concurrency policy does not work with /auth`)
	c.expectAuth("GET policy=three&policy=absent&deny_status=403", `404 .*no policy is named "absent"`)
	c.expectAuth("GET policy=three", `204 \["three";r=1;`)
	c.expectAuth("GET policy=shared", `204 \["shared"`)
	c.expectAuth("GET policy=shared&cost=2", `429 \["shared"`)
}

func TestAuthNamesWhatIsWrongAndChargesNothing(t *testing.T) {
	c, _ := startWith(t, authPolicies, access.Config{})
	var many string
	for i := range 16 {
		many += fmt.Sprint("&policy=p", i)
	}
	for rest, want := range map[string]string{
		"&polcy=api":                         `"polcy" is unknown`,
		"&policy=api":                        `policy names "api" twice`,
		"&policy=":                           `policy is empty`,
		many:                                 `more than 16 times`,
		"&cost=1&cost=1":                     `cost is repeated`,
		"&cost=0":                            `cost is a whole number from 1 to`,
		"&cost=1;policy=vast":                `cost is a whole number`,
		"&cost=%zz":                          `"cost": invalid URL escape`,
		"&deny_status=204":                   `deny_status is a whole number from 400 to 599, not "204"`,
		"&deny_status=403&deny_status=403":   `deny_status is repeated`,
		"&key_header=A&key_header=B":         `key_header is repeated`,
		"&key_header=":                       `not a header's name`,
		"&key_header=tranche-token":          `cannot be Tranche-Token`,
		"&key_header=Absent&deny_status=403": `header Absent is missing`,
		"&key_header=Empty":                  `header Empty is missing or empty`,
		"&key_header=Twice":                  `header Twice is repeated`,
		"&key_header=Long":                   `header Long must be at most 1024 bytes`,
		"&key_header=Binary":                 `header Binary must be .* UTF-8`,
	} {
		c.expectAuth("GET policy=api"+rest, `400 \[\] .*`+want, "Empty: ", "Twice: a", "Twice: a", "Long: "+strings.Repeat("k", 1025), "Binary: \xff")
	}
	c.expectAuth("GET ", `400 .*policy is missing`)
	c.expectAuth("GET policy=api", `204 \["api";r=99;`)
}

func TestAuthTakesOnlyTheProxysCredential(t *testing.T) {
	const check, read = "a-token-that-may-check", "a-token-that-may-read"
	c, _ := startWith(t, authPolicies, access.Config{TokensFile: accesstest.File(t, "check "+check+"\nread "+read+"\n")})
	// A refusal in gRPC's form would have the status 200.
	const grpc = "Content-Type: application/grpc"
	c.expectAuth("POST policy=api", `401 .*Tranche-Token`, grpc, "Authorization: Bearer "+check)
	c.expectAuth("POST policy=api", `401 .*not known`, grpc, "Tranche-Token: another")
	c.expectAuth("POST policy=api", `403 .*needs the check role`, grpc, "Tranche-Token: "+read)
	if got := c.auth("POST policy=api", "cost=50", "Tranche-Token: "+check, "Authorization: Bearer another",
		"Content-Type: application/x-www-form-urlencoded"); !strings.HasPrefix(got, `204 ["api";r=99;`) {
		t.Errorf("with a client's own credential and body, got %s", got)
	}
}

func TestAuthBelievesOnlyTrustedProxies(t *testing.T) {
	hops := []string{"192.0.2.7", "10.9.9.9, [::ffff:192.0.2.7]:80", "64:ff9b::c000:207, 10.0.0.1"}
	for key, proxies := range map[string][]string{"192.0.2.7": {"127.0.0.1", "10.0.0.0/8"}, "127.0.0.1": nil} {
		c, _ := startWith(t, authPolicies, access.Config{}, proxies...)
		for _, hop := range hops {
			c.expectAuth("GET policy=api", "204", "X-Forwarded-For: 198.51.100.1", "X-Forwarded-For: "+hop)
		}
		c.expect("Check", `{"policy":"api","key":"`+key+`","cost":0}`, `"remaining":"97"`)
	}
}

func TestAuthIsUnavailableBeforeTheFirstPolicies(t *testing.T) {
	_, server := start(t)
	server.Stop()
	launch(t, server.URL()).expectAuth("GET policy=api&deny_status=403", `503 \[\] the agent has yet to get its policies`)
}
