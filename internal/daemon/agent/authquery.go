package agent

import (
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/rpc/access"
)

const maxAuthPolicies = 16

// authQuery is what a proxy's configuration asks of /auth. A zero field was not given.
type authQuery struct {
	policies     [maxAuthPolicies]string
	policyCount  int
	keyHeader    string
	cost, status int64
}

// parse is strict, because a misspelt parameter would otherwise limit the wrong thing
// without a sign. Unlike [url.ParseQuery] it does not allocate.
func (q *authQuery) parse(rawQuery string) error {
	for pair := range strings.SplitSeq(rawQuery, "&") {
		if pair == "" {
			continue
		}
		name, escaped, _ := strings.Cut(pair, "=")
		value, err := url.QueryUnescape(escaped)
		if err != nil {
			return fmt.Errorf("the parameter %.64q: %w", name, err)
		}
		if err := q.set(name, value); err != nil {
			return err
		}
	}
	if q.policyCount == 0 {
		return errors.New("the parameter policy is missing")
	}
	return nil
}

func (q *authQuery) set(name, value string) error {
	switch name {
	case "policy":
		return q.addPolicy(value)
	case "key_header":
		return q.setKeyHeader(value)
	case "cost":
		// A cost of 0 would admit every call.
		return setNumber(&q.cost, name, value, 1, policy.MaxLimit)
	case "deny_status":
		return setNumber(&q.status, name, value, http.StatusBadRequest, 599)
	}
	return fmt.Errorf("the parameter %.64q is unknown; /auth takes policy, key_header, cost and deny_status", name)
}

func (q *authQuery) addPolicy(name string) error {
	switch {
	case name == "":
		return errors.New("the parameter policy is empty")
	case slices.Contains(q.policies[:q.policyCount], name):
		return fmt.Errorf("the parameter policy names %.128q twice", name)
	case q.policyCount == maxAuthPolicies:
		return fmt.Errorf("the parameter policy is given more than %d times", maxAuthPolicies)
	}
	q.policies[q.policyCount] = name
	q.policyCount++
	return nil
}

func (q *authQuery) setKeyHeader(name string) error {
	switch {
	case q.keyHeader != "":
		return errors.New("the parameter key_header is repeated")
	case !httpguts.ValidHeaderFieldName(name):
		return fmt.Errorf("the parameter key_header is %.64q, which is not a header's name", name)
	case strings.EqualFold(name, access.TokenHeader):
		return fmt.Errorf("the parameter key_header cannot be %s, which holds the proxy's credential", access.TokenHeader)
	}
	q.keyHeader = name
	return nil
}

func setNumber(field *int64, name, value string, least, most int64) error {
	if *field != 0 {
		return fmt.Errorf("the parameter %s is repeated", name)
	}
	number, err := strconv.ParseInt(value, 10, 64)
	if err != nil || number < least || number > most {
		return fmt.Errorf("the parameter %s is a whole number from %d to %d, not %.64q", name, least, most, value)
	}
	*field = number
	return nil
}
