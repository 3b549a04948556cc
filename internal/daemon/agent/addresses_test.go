package agent_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const addressPolicies = `policies:
  - name: ip
    limit: 100
    window: 3650d
    mode: strict
    keys: address
    overrides: {10.0.0.0/8: 200, "::ffff:10.20.0.0/118": 300, 10.20.1.9: 400, "2001:DB8::/32": 500, "::/0": 600}
  - {name: text, limit: 100, window: 3650d, mode: strict}
  - {name: open, algorithm: concurrency, limit: 1, ttl: 1h, keys: address}
  - {name: burst, algorithm: bucket, limit: 1, window: 30d, keys: address, overrides: {10.20.0.0/22: 2}}
  - {name: shared, limit: 100, window: 3650d, keys: address, fair: {}}
envoy:
  - {domain: edge, routes: [{descriptor: [remote_address], policies: [ip, text]}]}
`

// expectAt posts JSON to any daemon's URL, and matches the answer as expect does.
func expectAt(t *testing.T, url, body, pattern string) {
	t.Helper()
	response, err := http.Post(url, "application/json", strings.NewReader(body))
	fleettest.Must(t, err)
	defer response.Body.Close()
	answer, err := io.ReadAll(response.Body)
	fleettest.Must(t, err)
	if !regexp.MustCompile("(?s)" + pattern).Match(answer) {
		t.Errorf("%s %s\n got %.700s\nwant %s", url, body, answer, pattern)
	}
}

func envoyRequest(key string) string {
	return `{"domain":"edge","descriptors":[{"entries":[{"key":"remote_address","value":"` + key + `"}]}]}`
}

func TestEveryCallReadsAnAddressAsOneKey(t *testing.T) {
	c, _ := startWith(t, addressPolicies, access.Config{})
	check := func(policy, key string) string { return fmt.Sprintf(`{"policy":%q,"key":%q,"cost":1}`, policy, key) }
	c.expect("Check", check("ip", "192.0.2.7:1"), `"remaining":"99"`)
	c.expect("CheckAll", checks(1, check("ip", "::ffff:192.0.2.7")), `"remaining":"98"`)
	c.expect("CheckBatch", checks(1, check("ip", "64:ff9b::192.0.2.7")), `"remaining":"97"`)
	c.expect("Acquire", checks(1, check("ip", "[::FFFF:c000:207]:2")), `"remaining":"96"`)
	c.expect("Debit", check("ip", "192.0.2.7:3"), `"remaining":"95"`)
	// The budget in also is the reservation's own, so it pays once. The check pays too.
	c.expect("Reserve", `{"policy":"ip","key":"192.0.2.7:4","cost":1,"also":[{"policy":"ip","key":"192.0.2.7:5"}],"checks":[`+check("ip", "192.0.2.7:6")+`]}`, `"allowed":true`)
	c.expectAuth("GET policy=ip&key_header=Client", `204 \["ip";r=92;`, "Client: 192.0.2.7:7")
	expectAt(t, c.URL()+"/json", envoyRequest("192.0.2.7:8"), `"OK"`)
	c.expect("Check", check("ip", "192.0.2.7"), `"remaining":"90"`)
	// The route's other policy kept the text as it came.
	c.expect("Check", check("text", "192.0.2.7:8"), `"remaining":"98"`)

	c.expect("Acquire", checks(1, check("open", "2001:db8::1")), `^{"allowed":true`)
	c.expect("Acquire", checks(1, check("open", "[2001:DB8::2%eth0]:80")), `^{"allowed":false`)
	for i, allowed := range []string{"true", "true", "false"} {
		c.expect("Check", check("burst", fmt.Sprint("10.20.1.7:", i)), `"allowed":`+allowed)
	}

	const cause = `are addresses, and \\?"alice\\?" is not an IP address`
	for _, policy := range []string{"ip", "burst", "shared"} {
		for _, method := range []string{"Check", "Debit", "Reserve"} {
			c.expect(method, check(policy, "alice"), "invalid_argument.*"+cause)
		}
		for _, method := range []string{"CheckAll", "CheckBatch", "Acquire", "Reserve"} {
			own := map[string]string{"Reserve": `"policy":"text","key":"k",`}[method]
			c.expect(method, `{`+own+`"checks":[`+check("text", "k")+`,`+check(policy, "alice")+`]}`, "invalid_argument.*"+cause)
		}
	}
	c.expectAuth("GET policy=ip&key_header=Client", "400 .*"+cause, "Client: alice")
	expectAt(t, c.URL()+"/json", envoyRequest("alice"), cause)
	c.expect("Check", check("text", "k"), `"remaining":"99"`)
}

func TestTheLongestRangeGivesAnAddressItsLimit(t *testing.T) {
	c, server := startWith(t, addressPolicies, access.Config{})
	for key, limit := range map[string]int{
		"192.0.2.7": 100, "10.20.4.0": 200, "10.20.1.7": 300, "[::ffff:10.20.3.255]:1": 300, "10.20.1.9": 400, "2001:db8:5::1": 500, "2001:db9::1": 600,
	} {
		// The whole limit is granted, so the coordinator agrees.
		c.expect("Check", fmt.Sprintf(`{"policy":"ip","key":%q,"cost":%d}`, key, limit), fmt.Sprintf(`"allowed":true,"limit":"%d","remaining":"0"`, limit))
	}
	server.SetPolicies(strings.Replace(addressPolicies, `"::ffff:10.20.0.0/118": 300`, `10.20.0.0/22: 301`, 1))
	c.await(`{"policy":"ip","key":"10.20.1.7:80","cost":0}`, `"limit":"301","remaining":"1"`)
}

func TestAReloadCanTurnKeysIntoAddresses(t *testing.T) {
	const policies = "policies: [{name: ip, limit: 1000, window: 3650d, overrides: {10.20.0.0/22: 2}, keys: %s}]"
	c, server := startWith(t, fmt.Sprintf(policies, "text"), access.Config{})
	c.expect("Check", `{"policy":"ip","key":"10.20.1.7"}`, `"allowed":true,"limit":"1000"`)
	c.expect("Check", `{"policy":"ip","key":"alice"}`, `"allowed":true`)
	server.SetPolicies(fmt.Sprintf(policies, "address"))
	c.await(`{"policy":"ip","key":"alice"}`, `invalid_argument`)
	c.await(`{"policy":"ip","key":"10.20.1.7","cost":0}`, `"limit":"2"`)
	c.expect("Check", `{"policy":"ip","key":"10.20.1.8","cost":3}`, `"allowed":false,"limit":"2"`)
}

// A seat is given only if the agent and the coordinator arrive at one digest of the limits.
func TestAddressesGetAllowances(t *testing.T) {
	c, server := startWith(t, `policies:
  - {name: fixed, limit: 1e6, window: 3650d, keys: address, overrides: {10.0.0.0/8: 1e5}}
  - {name: bucket, algorithm: bucket, limit: 1e6, window: 1h, keys: address, overrides: {10.0.0.0/8: 1e5}}`, access.Config{})
	for _, policy := range []string{"fixed", "bucket"} {
		calls := 0
		fleettest.Eventually(t, coordinatordtest.Patience, func(ctx context.Context) error {
			calls++
			c.expect("Check", fmt.Sprintf(`{"policy":%q,"key":"[2001:db8:%x::1]"}`, policy, calls), `"allowed":true`)
			explained, err := fleet.Post[struct{ Seats string }](ctx, fleet.Client{URL: server.URL()}, "AdminService/Explain",
				map[string]string{"policy": policy, "key": "192.0.2.7"})
			if err == nil && (explained.Seats == "" || explained.Seats == "0") {
				err = fmt.Errorf("the policy %s has no seat", policy)
			}
			return err
		})
	}
}

func TestOperatorsCallsReadAddressesToo(t *testing.T) {
	c, server := startWith(t, addressPolicies, access.Config{})
	expect := func(method, body, pattern string) {
		t.Helper()
		expectAt(t, server.URL()+"/tranche.v1."+method, body, pattern)
	}
	const key = `"key":"2001:db8::/64"`
	expect("KeyService/LimitKey", `{"policy":"ip","key":"2001:DB8::1","limit":10}`, key)
	expect("KeyService/GrantKey", `{"policy":"ip","key":"[2001:db8::2]:80","amount":5}`, key)
	c.await(`{"policy":"ip","key":"2001:db8::3","cost":0}`, `"limit":"15"`)
	expect("KeyService/ResetKey", `{"policy":"ip","key":"2001:db8::4"}`, key)
	c.expect("Check", `{"policy":"ip","key":"2001:db8::5"}`, `"allowed":true`)
	expect("AdminService/Explain", `{"policy":"ip","key":"2001:db8::6"}`, key+`.*"granted":"1"`)
	expect("AdminService/Explain", `{"policy":"ip","key":"10.20.1.7"}`, `"override":"10.20.0.0/22"`)
	expect("UsageService/Usage", `{"policy":"ip","key":"2001:db8::7"}`, key)
	expect("KeyService/BlockKey", `{"key":"2001:db8::8"}`, key)
	c.await(`{"policy":"ip","key":"2001:db8::9"}`, `REASON_BLOCKED`)
	expect("KeyService/GetKey", `{"key":"2001:db8::a"}`, key+`.*"blocked":true`)
	expect("KeyService/Audit", `{"key":"2001:db8::b"}`, key)
	expect("KeyService/ClearKey", `{"key":"2001:db8::c"}`, key+`.*"changed":true`)

	for _, method := range []string{"AdminService/Explain", "UsageService/Usage", "KeyService/ResetKey"} {
		expect(method, `{"policy":"ip","key":"alice"}`, `invalid_argument.*is not an IP address`)
	}
}

const planForAddresses = `policies:
  - {name: ip, limit: 100, window: 3650d, plans: {pro: 200, max: 300}, keys: address}
`

func TestACallThatNamesNoPolicyReachesTheKeyOfEach(t *testing.T) {
	c, server := startWith(t, planForAddresses+"  - {name: text, limit: 100, window: 3650d, plans: {pro: 200, max: 300}}", access.Config{})
	call := func(method, body, pattern string) {
		t.Helper()
		expectAt(t, server.URL()+"/tranche.v1.KeyService/"+method, body, pattern)
	}
	both := []string{"ip", "text"}
	for key, policies := range map[string][]string{"2001:DB8::7": both, "192.0.2.7:80": both, "192.0.2.8": both, "10.0.0.0/8": {"text"}} {
		// A limit under one policy must not draw later calls away from the other.
		call("LimitKey", fmt.Sprintf(`{"policy":"text","key":%q,"limit":100}`, key), `"changed":true`)
		for _, step := range []struct{ method, body, want string }{
			{"BlockKey", `{"key":%q}`, "REASON_BLOCKED"},
			{"ClearKey", `{"key":%q}`, `"limit":"100"`},
			{"SetKey", `{"key":%q,"plan":"pro"}`, `"limit":"200"`},
			{"BlockKey", `{"key":%q}`, "REASON_BLOCKED"},
			{"UnblockKey", `{"key":%q}`, `"limit":"200"`},
			{"ImportKeys", `{"rows":[{"key":%q,"plan":"max"}]}`, `"limit":"300"`},
		} {
			call(step.method, fmt.Sprintf(step.body, key), `"changed":(true|"[12]")`)
			for _, policy := range policies {
				c.await(fmt.Sprintf(`{"policy":%q,"key":%q,"cost":0}`, policy, key), step.want)
			}
		}
	}
	// An export can be imported again and changes nothing, though it may come in several calls.
	call("SetKey", `{"key":"2001:db8::8","plan":"pro"}`, `"key":"2001:db8::/64","plan":"pro"`)
	call("GetKey", `{"key":"2001:DB8::7"}`, `"key":"2001:DB8::7","plan":"max"`)
	const spellings = `{"key":"2001:DB8::7","plan":"max"},{"key":"2001:db8::8","plan":"pro"}`
	call("ImportKeys", `{"rows":[{"key":"2001:db8::/64","plan":"pro"},`+spellings+`]}`, `"changed":"0"`)
	call("ImportKeys", `{"rows":[`+spellings+`]}`, `"changed":"0"`)
}

func TestWithOnlyAddressKeysNoOtherSpellingIsStored(t *testing.T) {
	_, server := startWith(t, planForAddresses, access.Config{})
	url := server.URL() + "/tranche.v1.KeyService/"
	expectAt(t, url+"ImportKeys", `{"rows":[{"key":"2001:db8::1","plan":"pro"},{"key":"2001:db8::2","plan":"max"}]}`, `line 2: .*another line also has`)
	expectAt(t, url+"ImportKeys", `{"rows":[{"key":"2001:db8::1","plan":"pro"}]}`, `"changed":"1"`)
	expectAt(t, url+"ExportKeys", `{}`, `"key":"2001:db8::/64"`)
	for _, key := range []string{"10.0.0.0/8", "10.1.2.3/8", "2001:db8::/32"} {
		expectAt(t, url+"BlockKey", `{"key":"`+key+`"}`, `invalid_argument.*is a range.*overrides`)
	}
}
