package agent_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/serve"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// No test outlives or straddles these windows.
const sample = `policies:
  - {name: api, limit: 100, window: 3650d, mode: strict}
  - {name: vast, limit: 1e15, window: 3650d}
  - {name: none, limit: 0, window: 3650d}
  - {name: streams, algorithm: concurrency, limit: 1, ttl: 1h}
`

// caller speaks JSON, as curl does.
type caller struct {
	*agent.Agent
	t *testing.T
}

func launch(t *testing.T, coordinatorURL string) caller {
	t.Helper()
	a, err := agent.New(agent.Config{
		Region: "east", Listen: serve.Config{Address: "127.0.0.1:0"}, Guard: coordinatordtest.Guard(t, access.Config{}),
		Coordinator: remote.Config{URLs: []string{coordinatorURL}}, Timeout: coordinatordtest.Patience,
		Log: slog.New(slog.NewTextHandler(t.Output(), nil)),
	})
	fleettest.Must(t, err)
	coordinatordtest.Run(t, a.Run)
	return caller{a, t}
}

func start(t *testing.T) (caller, *coordinatordtest.Server) {
	t.Helper()
	server := coordinatordtest.Start(t, sample, coordinatord.Config{})
	c := launch(t, server.URL())
	fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error { return c.Ready() })
	return c, server
}

func (c caller) post(method, body string) string {
	c.t.Helper()
	response, err := http.Post(c.URL()+"/tranche.v1.LimiterService/"+method, "application/json", strings.NewReader(body))
	fleettest.Must(c.t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	fleettest.Must(c.t, err)
	return string(answer)
}

// expect matches the answer against a regular expression.
func (c caller) expect(method, body, pattern string) string {
	c.t.Helper()
	answer := c.post(method, body)
	if !regexp.MustCompile(pattern).MatchString(answer) {
		c.t.Errorf("%s %.100s\n got %.400s\nwant %s", method, body, answer, pattern)
	}
	return answer
}

func (c caller) await(body, part string) {
	c.t.Helper()
	fleettest.Eventually(c.t, coordinatordtest.Patience, func(context.Context) error {
		if answer := c.post("Check", body); !strings.Contains(answer, part) {
			return fmt.Errorf("%s lacks %s", answer, part)
		}
		return nil
	})
}

func checks(count int, check string) string {
	return `{"checks":[` + strings.TrimSuffix(strings.Repeat(check+",", count), ",") + `]}`
}

func TestDecisionsInJSON(t *testing.T) {
	c, _ := start(t)
	c.expect("Check", `{"policy":"api","key":"k"}`,
		`^{"allowed":true,"limit":"100","remaining":"99","resetAtMs":"\d{13}","retryAfterMs":"0","reason":"REASON_OK"}$`)
	c.expect("Check", `{"policy":"api","key":"k","cost":0}`, `"allowed":true.*"remaining":"99"`)
	c.expect("Check", `{"policy":"api","key":"k","cost":"100"}`, `^{"allowed":false.*"remaining":"99".*"retryAfterMs":"[1-9]\d*","reason":"REASON_OVER_LIMIT"`)
	c.expect("Check", `{"policy":"api","key":"k","cost":101}`, `"allowed":false.*REASON_COST_TOO_LARGE`)
	c.expect("CheckAll", `{"checks":[{"policy":"api","key":"k"},{"policy":"none","key":"k"}]}`, `^{"allowed":false,"decisions":\[`)
	c.expect("CheckBatch", `{"checks":[{"policy":"none","key":"k"},{"policy":"api","key":"k","cost":99}]}`, `"allowed":false.*"allowed":true`)
	c.expect("CheckBatch", `{}`, `^{"decisions":\[\]}$`)
}

func TestTokenCalls(t *testing.T) {
	c, _ := start(t)
	var reserved struct{ Reservation string }
	answer := c.expect("Reserve", `{"policy":"api","key":"k","cost":50,"checks":[{"policy":"api","key":"calls"}]}`, `"allowed":true.*"cost":"50"`)
	fleettest.Must(t, json.Unmarshal([]byte(answer), &reserved))
	with := func(cost int) string { return fmt.Sprintf(`{"reservation":%q,"cost":%d}`, reserved.Reservation, cost) }
	c.expect("Debit", with(20), `^{"granted":"20","decision":{"allowed":true`)
	c.expect("Settle", with(30), `^{"refunded":"20","charged":"0","shortfall":"0"}$`)
	c.await(`{"policy":"api","key":"k","cost":0}`, `"remaining":"70"`)
	c.expect("Debit", `{"policy":"api","key":"calls","cost":100}`, `^{"granted":"99","decision":{"allowed":false`)
	c.expect("Reserve", `{"policy":"api","key":"calls","cost":1}`, `"allowed":false.*"reservation":""`)
	c.expect("Settle", `{"reservation":"forged","cost":0}`, `not_found`)
}

func TestInputPastALimitIsRefusedByNameAndSpendsNothing(t *testing.T) {
	c, _ := start(t)
	const good, invalid = `{"policy":"api","key":"k"}`, `"invalid_argument".*`
	longKey := `{"policy":"api","key":"` + strings.Repeat("é", 512) + `x"}`
	for check, want := range map[string]string{
		`{"policy":"api"}`:                                   invalid + "1 to 1024 bytes",
		longKey:                                              invalid + "1 to 1024 bytes",
		`{"policy":"api","key":"\ud800"}`:                    invalid,
		"{\"policy\":\"api\",\"key\":\"\xff\"}":              invalid + "UTF-8",
		`{"policy":"api","key":"k","cost":-1}`:               invalid + `0 to 10\^15`,
		`{"policy":"api","key":"k","cost":1000000000000001}`: invalid + `0 to 10\^15`,
		`{"policy":"api","key":"k","cost":1e30}`:             invalid + "cost",
		`{"policy":"api","key":"k","cost":1.5}`:              invalid + "cost",
		`{"policy":"api","key":"k","cots":5}`:                invalid + "unknown field.*cots",
		`{"key":"k"}`:                                        invalid + "policy",
		`{"policy":"nope","key":"k"}`:                        `"not_found".*nope`,
	} {
		for _, method := range []string{"Check", "Debit", "Reserve"} {
			c.expect(method, check, want)
		}
		c.expect("CheckAll", `{"checks":[`+good+`,`+check+`]}`, want)
		c.expect("CheckBatch", `{"checks":[`+good+`,`+check+`]}`, want)
		c.expect("Reserve", `{"policy":"api","key":"k","checks":[`+check+`]}`, want)
	}
	for _, method := range []string{"CheckAll", "CheckBatch"} {
		c.expect(method, checks(1001, good), invalid+"limit is 1000")
	}
	c.expect("Reserve", `{"policy":"api","key":"k",`+checks(1001, good)[1:], invalid+"limit is 1000")
	c.expect("Reserve", `{"policy":"api","key":"k","predictedCost":-1}`, invalid+`0 to 10\^15`)
	c.expect("CheckAll", `{}`, invalid+"1 to 1000")
	c.expect("Settle", `{"reservation":"r"}`, invalid+"cost is missing")
	c.expect("Debit", `{"reservation":"r","policy":"api"}`, invalid+"not both")
	c.expect("Check", good+strings.Repeat(" ", serve.MaxBodyBytes), "limit of 4 MiB")
	c.expect("Check", good, `"allowed":true.*"remaining":"99"`)
}

func TestInputAtEachLimitIsServed(t *testing.T) {
	c, _ := start(t)
	check := `{"policy":"vast","key":"k","cost":1e15}`
	c.expect("Check", check+strings.Repeat(" ", serve.MaxBodyBytes-len(check)), `"allowed":true.*"remaining":"0"`)
	var longKeys []string
	for i := range 1000 {
		longKeys = append(longKeys, fmt.Sprintf(`{"policy":"api","key":"\u0000\"%01022d"}`, i))
	}
	answer := c.post("CheckBatch", `{"checks":[`+strings.Join(longKeys, ",")+`]}`)
	if admitted := strings.Count(answer, `"remaining":"99"`); admitted != 1000 {
		t.Errorf("%d of 1000 keys of 1024 bytes were admitted: %.300s", admitted, answer)
	}
}

func TestPoliciesComeAndGo(t *testing.T) {
	c, server := start(t)
	server.SetPolicies("policies: [{name: new, limit: 7, window: 3650d}]")
	c.await(`{"policy":"new","key":"k","cost":0}`, `"limit":"7"`)
	c.await(`{"policy":"api","key":"k","cost":0}`, "not_found")
}

func TestAnAgentWaitsForItsPoliciesAndThenStaysReady(t *testing.T) {
	f, server := fleettest.New(t), coordinatordtest.Start(t, sample, coordinatord.Config{})
	link := f.Link(server.Addr)
	link.Refuse()
	c := launch(t, "http://"+link.Addr)
	c.expect("Check", `{"policy":"api","key":"k"}`, `"unavailable".*policies`)
	if c.Ready() == nil {
		t.Error("ready with no policies")
	}
	f.Must(link.Heal())
	c.await(`{"policy":"api","key":"k"}`, `"allowed":true`)
	link.Refuse()
	c.await(`{"policy":"api","key":"other"}`, "REASON_UNAVAILABLE")
	f.Must(c.Ready())
	f.Must(link.Heal())
}
