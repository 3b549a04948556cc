package drill

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/ideal"
)

// stockAgent answers as an agent does, from an ideal limiter, on a clock that is an hour behind ours.
type stockAgent struct {
	rule ideal.Rule
	// forgetsRenewals frees a permit at its first expiry, whatever its caller was told since.
	forgetsRenewals bool
	// fixedEnds answers with the ends of fixed windows.
	fixedEnds bool

	mu      sync.Mutex
	limiter *ideal.Limiter
	issued  int
	permits map[string]heldPermit
}

type heldPermit struct {
	cost    int64
	expires time.Time
}

// testTTL is short enough for most of a watch's permits to be renewed.
const testTTL = 150 * time.Millisecond

func newStockAgent(rule ideal.Rule) *stockAgent {
	return &stockAgent{rule: rule, limiter: ideal.NewLimiter(rule), permits: map[string]heldPermit{}}
}

func (a *stockAgent) RoundTrip(request *http.Request) (*http.Response, error) {
	var asked struct {
		fleet.Check
		Checks []fleet.Check
		Permit string
	}
	if err := json.NewDecoder(request.Body).Decode(&asked); err != nil {
		return nil, err
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	now := time.Now().Add(-time.Hour)
	reply := struct {
		fleet.Decision
		Decisions   []fleet.Decision
		Permit      string
		ExpiresInMs int64 `json:",string"`
	}{ExpiresInMs: testTTL.Milliseconds()}
	switch path.Base(request.URL.Path) {
	case "Check":
		if a.rule.Algorithm == coordinator.Concurrency && asked.Cost > 0 {
			return nil, errors.New("it needs a permit")
		}
		reply.Decision = a.decision(now, a.limiter.Allow(now, asked.Cost))
	case "Acquire":
		reply.Permit = a.acquire(now, asked.Checks[0].Cost)
		reply.Decisions = append(reply.Decisions, a.decision(now, reply.Permit != ""))
	case "Renew":
		if !a.forgetsRenewals {
			a.permits[asked.Permit] = heldPermit{a.permits[asked.Permit].cost, now.Add(testTTL)}
		}
	case "Release":
		delete(a.permits, asked.Permit)
	}
	recorder := httptest.NewRecorder()
	err := json.NewEncoder(recorder).Encode(reply)
	return recorder.Result(), err
}

func (a *stockAgent) decision(now time.Time, allowed bool) fleet.Decision {
	decision := fleet.Decision{Allowed: allowed, Limit: a.rule.Stock(), ResetAtMs: now.UnixMilli(), Reason: fleet.OverLimit}
	if a.fixedEnds {
		decision.ResetAtMs = now.Truncate(a.rule.Window).Add(a.rule.Window).UnixMilli()
	}
	if allowed {
		decision.Reason = fleet.OK
	}
	return decision
}

func (a *stockAgent) acquire(now time.Time, cost int64) (permit string) {
	held := cost
	for _, p := range a.permits {
		if p.expires.After(now) {
			held += p.cost
		}
	}
	if held <= a.rule.Limit {
		a.issued++
		permit = fmt.Sprint(a.issued)
		a.permits[permit] = heldPermit{cost, now.Add(testTTL)}
	}
	return permit
}

func watchStock(t *testing.T, w Watch, agents ...*stockAgent) (Result, error) {
	w.Policy, w.For, w.Timeout, w.Progress = "api", 5*time.Second, time.Second, io.Discard
	for i, agent := range agents {
		w.Agents = append(w.Agents, fleet.Client{URL: fmt.Sprintf("http://agent%d.invalid", i), HTTP: &http.Client{Transport: agent}})
	}
	return w.Run(t.Context())
}

func TestWatchTellsASharedStockFromSeparateOnes(t *testing.T) {
	for budget, test := range map[string]struct {
		watch Watch
		stock int64
	}{
		"50 at once, refilled at 600 per 1m0s": {Watch{Algorithm: coordinator.TokenBucket, Limit: 600, Window: time.Minute}, 50},
		"100000 in any 2s":                     {Watch{Algorithm: coordinator.SlidingWindow, Window: 2 * time.Second}, 100_000},
		"3 in any 24h0m0s":                     {Watch{Algorithm: coordinator.SlidingWindow, Window: 24 * time.Hour}, 3},
		"500 permits":                          {Watch{Algorithm: coordinator.Concurrency}, 500},
	} {
		synctest.Test(t, func(t *testing.T) {
			rule := ideal.Rule{Algorithm: test.watch.Algorithm, Limit: test.stock, Burst: test.stock, Window: test.watch.Window}
			if test.watch.Limit > 0 {
				rule.Limit = test.watch.Limit
			}
			shared := newStockAgent(rule)
			got, err := watchStock(t, test.watch, shared, shared)
			if text := got.Timeline(); err != nil || !got.Passed || got.Offered <= got.Admitted || got.Budget() != budget || strings.Contains(text, "!") {
				t.Errorf("%s, shared: %v\n%s", budget, err, text)
			}
			if len(shared.permits) > 0 {
				t.Errorf("%d permits were never released", len(shared.permits))
			}
			var page strings.Builder
			if err := (Report{Scenarios: []Result{got}}).WriteHTML(&page); err != nil || !strings.Contains(page.String(), "most in use") {
				t.Errorf("%s: %v in the page:\n%s", budget, err, &page)
			}
			got, err = watchStock(t, test.watch, newStockAgent(rule), newStockAgent(rule))
			if text := got.Timeline(); err != nil || got.Verdict() != "OVERSHOOT" || !strings.Contains(text, "!") {
				t.Errorf("%s, separate: %v\n%s", budget, err, text)
			}
		})
	}
}

func TestWatchCatchesAPermitThatWasFreedBeforeItsExpiry(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent := newStockAgent(ideal.Rule{Algorithm: coordinator.Concurrency, Limit: 5})
		agent.forgetsRenewals = true
		if got, err := watchStock(t, Watch{Algorithm: coordinator.Concurrency}, agent); err != nil || got.Overshoot == 0 {
			t.Errorf("%v\n%s", err, got.Timeline())
		}
	})
}

func TestWatchRefusesToGuessABound(t *testing.T) {
	for want, w := range map[string]Watch{
		"give its --algorithm":        {},
		"give its policy's --limit":   {Algorithm: coordinator.TokenBucket, Window: time.Second},
		"needs its policy's --window": {Algorithm: coordinator.SlidingWindow},
		"--limit is only for":         {Algorithm: coordinator.SlidingWindow, Window: time.Second, Limit: 5},
		"--window is only for":        {Algorithm: coordinator.Concurrency, Window: time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			agent := newStockAgent(ideal.Rule{Algorithm: coordinator.TokenBucket, Limit: 5, Burst: 5, Window: time.Second})
			if _, err := watchStock(t, w, agent); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("want %q, got %v", want, err)
			}
		})
	}
}

func TestWatchRefusesTheWrongAlgorithm(t *testing.T) {
	for _, test := range []struct {
		watch Watch
		fixed bool
		want  string
	}{
		{Watch{Algorithm: coordinator.Concurrency}, false, "issues no permits"},
		{Watch{Algorithm: coordinator.Concurrency}, true, "issues no permits"},
		{Watch{Algorithm: coordinator.SlidingWindow, Window: time.Second}, true, "has fixed windows"},
		{Watch{Algorithm: coordinator.TokenBucket, Limit: 5, Window: time.Second}, true, "has fixed windows"},
	} {
		synctest.Test(t, func(t *testing.T) {
			agent := newStockAgent(ideal.Rule{Algorithm: coordinator.TokenBucket, Limit: 5, Burst: 5, Window: time.Second})
			agent.fixedEnds = test.fixed
			if _, err := watchStock(t, test.watch, agent); err == nil || !strings.Contains(err.Error(), test.want) {
				t.Errorf("%+v: got %v", test, err)
			}
		})
	}
}
