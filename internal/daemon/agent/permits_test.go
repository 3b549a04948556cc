package agent_test

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/tranche/tranche/internal/testkit/fleettest"
)

const oneStream = `{"policy":"streams","key":"k"}`

func TestPermitCalls(t *testing.T) {
	c, server := start(t)
	var held struct{ Permit string }
	answer := c.expect("Acquire", checks(1, oneStream), `^{"allowed":true,.*"permit":"[^"]{30,}","expiresAtMs":"\d{13}","expiresInMs":"\d{7}"}$`)
	fleettest.Must(t, json.Unmarshal([]byte(answer), &held))
	permit := fmt.Sprintf(`{"permit":%q}`, held.Permit)
	c.expect("Acquire", checks(1, oneStream), `^{"allowed":false,.*REASON_OVER_LIMIT.*"permit":""`)
	c.expect("Renew", permit, `^{"expiresAtMs":"\d{13}","expiresInMs":"\d{7}","reason":"REASON_OK"}$`)
	launch(t, server.URL()).expect("Release", permit, `not_found.*did not issue`)
	c.expect("Release", permit, `^{}$`)
	c.expect("Release", permit, `^{}$`)
	c.expect("Renew", permit, `not_found`)

	c.expect("Check", oneStream, `invalid_argument.*streams.*Acquire`)
	c.expect("Acquire", `{}`, `invalid_argument.*1 to 1000 checks`)
	c.expect("Renew", `{}`, `invalid_argument.*permit is missing`)
	c.expect("Release", `{}`, `invalid_argument.*permit is missing`)
	c.expect("Acquire", checks(1, `{"policy":"api","key":"k"}`), `^{"allowed":true,.*"remaining":"99".*"permit":""`)
}

func TestADebitSaysHowItsPermitStands(t *testing.T) {
	c, _ := start(t)
	var held struct{ Reservation, Permit string }
	answer := c.expect("Reserve", `{"policy":"api","key":"k","cost":50,"checks":[`+oneStream+`]}`, `"allowed":true.*"expiresInMs":"\d{7}"`)
	fleettest.Must(t, json.Unmarshal([]byte(answer), &held))
	debit := fmt.Sprintf(`{"reservation":%q,"cost":5}`, held.Reservation)
	c.expect("Debit", debit, `^{"granted":"5".*"expiresInMs":"\d{7}","permitLost":false}$`)
	c.expect("Release", fmt.Sprintf(`{"permit":%q}`, held.Permit), `^{}$`)
	c.expect("Debit", debit, `^{"granted":"5".*"expiresInMs":"0","permitLost":true}$`)
}
