package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"unicode/utf8"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/answer"
	"github.com/tranche/tranche/internal/policy"
)

// serveAuth answers a proxy, which passes its client's request on after any 2xx status.
func (a *Agent) serveAuth(w http.ResponseWriter, r *http.Request) {
	var query authQuery
	if err := query.parse(r.URL.RawQuery); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	key, err := a.authKey(r, query.keyHeader)
	if err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	var room [maxAuthPolicies]answer.Part
	parts := room[:query.policyCount]
	for i := range parts {
		parts[i].Policy = query.policies[i]
	}
	if err := a.decideParts(r.Context(), parts, key, cmp.Or(query.cost, 1)); err != nil {
		failAuth(w, err)
		return
	}
	answer.SetFields(w.Header(), parts)
	switch code, message := answer.Deciding(parts).Refusal(); {
	case code == 0:
		w.WriteHeader(http.StatusNoContent)
	case code == connect.CodeResourceExhausted && query.status != 0:
		http.Error(w, message, int(query.status))
	default:
		http.Error(w, message, answer.Status(code))
	}
}

// authKey returns the value of the named header, or without a name the client's address.
func (a *Agent) authKey(r *http.Request, header string) (string, error) {
	if header == "" {
		forwardedFor := r.Header["X-Forwarded-For"]
		if len(forwardedFor) > 0 && len(a.config.TrustedProxies) == 0 {
			a.untrustedProxy.Do(func() {
				a.log.Warn("/auth ignores X-Forwarded-For without --trusted-proxies, so all of a proxy's clients share one key", "proxy", r.RemoteAddr)
			})
		}
		return a.config.TrustedProxies.ClientKey(r.RemoteAddr, forwardedFor), nil
	}
	switch values := r.Header.Values(header); {
	case len(values) > 1:
		// The application might serve one of them while the other was charged.
		return "", fmt.Errorf("the header %s is repeated", header)
	case len(values) == 0 || values[0] == "":
		return "", fmt.Errorf("the header %s is missing or empty", header)
	case len(values[0]) > policy.MaxKeyBytes || !utf8.ValidString(values[0]):
		return "", fmt.Errorf("the header %s must be at most %d bytes of UTF-8", header, policy.MaxKeyBytes)
	default:
		return values[0], nil
	}
}

// decideParts charges every part's policy or none, and fills in the decisions.
func (a *Agent) decideParts(ctx context.Context, parts []answer.Part, key string, cost int64) error {
	if len(parts) == 1 {
		limiter, err := a.limiter(parts[0].Policy)
		if err == nil {
			parts[0].Decision, err = limiter.Check(ctx, key, cost)
		}
		return err
	}
	checks := make([]federate.Check, len(parts))
	for i := range parts {
		limiter, err := a.limiter(parts[i].Policy)
		if err != nil {
			return err
		}
		checks[i] = federate.Check{Limiter: limiter, Key: key, Cost: cost}
	}
	_, decisions, err := federate.CheckAll(ctx, checks)
	for i := range decisions {
		parts[i].Decision = decisions[i]
	}
	return err
}

func failAuth(w http.ResponseWriter, err error) {
	if errors.Is(err, federate.ErrNeedsPermit) {
		err = invalid("a concurrency policy does not work with /auth: a proxy never says that a request has ended, so nothing would release its permit")
	}
	failure, coded := errors.AsType[*connect.Error](refusal(err))
	if !coded {
		// The call's context has ended.
		failure = connect.NewError(connect.CodeUnavailable, err)
	}
	http.Error(w, failure.Message(), answer.Status(failure.Code()))
}
