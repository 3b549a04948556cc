package client_test

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/overload"
)

// behindLink reroutes the configuration through a link that the test can break.
func behindLink(t *testing.T, config *client.Config) *fleet.Link {
	address := &config.Agent
	if config.Agent == "" {
		address = &config.Coordinators[0]
	}
	link := fleettest.New(t).Link(strings.TrimPrefix(*address, "http://"))
	*address = "http://" + link.Addr
	return link
}

func TestAnOutageIsADenialAndWaitOutlastsIt(t *testing.T) {
	for name, cut := range map[string]func(*fleet.Link){"refused": (*fleet.Link).Refuse, "silent": (*fleet.Link).BlackHole} {
		t.Run(name, func(t *testing.T) {
			bothWays(t, access.Config{}, func(t *testing.T, config client.Config, _ *coordinatordtest.Server) {
				link := behindLink(t, &config)
				cut(link)
				config.Timeout = 300 * time.Millisecond
				c := open(t, config)
				api, checks := c.Policy("api"), []client.Check{{Policy: "api", Key: "acme", Cost: 1}}
				expect(t, api, "acme", 1, federate.ReasonUnavailable)
				if allowed, decisions, err := c.CheckAll(t.Context(), checks); err != nil || allowed || decisions[0].Reason != federate.ReasonUnavailable {
					t.Errorf("CheckAll = %v, %+v, %v", allowed, decisions, err)
				}
				if r, err := api.Reserve(t.Context(), client.Estimate{Key: "acme"}); err != nil || r.ID != "" || r.Decision.Reason != federate.ReasonUnavailable {
					t.Errorf("Reserve = %+v, %v", r, err)
				}
				if permit, decisions, err := c.Acquire(t.Context(), checks); err != nil || permit != nil || decisions[0].Reason != federate.ReasonUnavailable {
					t.Errorf("Acquire = %v, %+v, %v", permit, decisions, err)
				}

				fleettest.Must(t, link.Heal())
				ctx, cancel := context.WithTimeout(t.Context(), patience)
				defer cancel()
				if decision, err := api.Wait(ctx, "other", 1); err != nil || !decision.Allowed {
					t.Errorf("Wait = %+v, %v", decision, err)
				}
			})
		})
	}
}

func TestLeasingInProcessLogsAnOutage(t *testing.T) {
	log, err := os.Create(filepath.Join(t.TempDir(), "log"))
	fleettest.Must(t, err)
	t.Cleanup(func() { _ = log.Close() })
	coord := coordinatordtest.Start(t, policies, coordinatord.Config{})
	config := client.Config{Coordinators: []string{coord.URL()}, Region: "eu", Timeout: patience, Logger: slog.New(slog.NewTextHandler(log, nil))}
	link := behindLink(t, &config)
	api := open(t, config).Policy("api")
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	fleettest.Must(t, errorOf(api.Wait(ctx, "acme", 1)))

	link.Refuse()
	fleettest.Eventually(t, patience, func(ctx context.Context) error {
		if _, err := api.Check(ctx, "acme", 1); err != nil {
			return err
		}
		text, err := os.ReadFile(log.Name())
		if err == nil && !strings.Contains(string(text), "the coordinator is unreachable") {
			err = fmt.Errorf("the log has only %q", text)
		}
		return err
	})
}

// overloadable is a real agent behind a proxy that can answer 503 in its place.
type overloadable struct {
	url        string
	overloaded atomic.Bool
	stalled    atomic.Bool
	calls      atomic.Int64
}

func startOverloadable(t *testing.T) *overloadable {
	coord := coordinatordtest.Start(t, policies, coordinatord.Config{})
	target, err := url.Parse(startAgent(t, coord.URL(), access.Config{}))
	fleettest.Must(t, err)
	o, proxy := &overloadable{}, httputil.NewSingleHostReverseProxy(target)
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		o.calls.Add(1)
		switch {
		case o.stalled.Load():
			<-t.Context().Done()
		case o.overloaded.Load():
			w.WriteHeader(http.StatusServiceUnavailable)
		default:
			proxy.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	o.url = server.URL
	return o
}

func TestShedsLowPrioritiesFirstAndNeverASettle(t *testing.T) {
	agent := startOverloadable(t)
	var log strings.Builder
	tokens := open(t, client.Config{
		Agent: agent.url, Timeout: patience, Throttle: overload.ThrottleConfig{Window: time.Hour}, Logger: slog.New(slog.NewTextHandler(&log, nil)),
	}).Policy("tokens")
	reservation, err := tokens.Reserve(t.Context(), client.Estimate{Key: "acme", Cost: 80})
	fleettest.Must(t, err)

	agent.overloaded.Store(true)
	for range 2000 {
		expect(t, tokens, "acme", 1, federate.ReasonUnavailable)
	}
	// About 22 × (1 + ln(2000/22)), which is 120, get through.
	if calls := agent.calls.Load(); calls < 20 || calls > 400 {
		t.Errorf("the agent got %d of 2000 calls", calls)
	}
	expectError(t, "Settle", errorOf(tokens.Settle(t.Context(), reservation.ID, 30)), client.ErrUnavailable)
	if lines := strings.Count(log.String(), "\n"); lines < 1 || lines > 10 || !strings.Contains(log.String(), "503") {
		t.Errorf("the log should name the cause, and seldom:\n%s", &log)
	}

	agent.overloaded.Store(false)
	for priority, want := range map[overload.Priority]bool{overload.PriorityLow: false, overload.PriorityHigh: true} {
		if decision, err := tokens.Check(client.WithPriority(t.Context(), priority), "acme", 1); err != nil || decision.Allowed != want {
			t.Errorf("priority %d: %+v, %v", priority, decision, err)
		}
	}
	if settled, err := tokens.Settle(client.WithPriority(t.Context(), overload.PriorityLow), reservation.ID, 30); err != nil || settled.Refunded != 50 {
		t.Errorf("Settle = %+v, %v", settled, err)
	}
}

func TestStopsSheddingWhenTheAgentRecovers(t *testing.T) {
	agent := startOverloadable(t)
	leased := open(t, client.Config{Agent: agent.url, Timeout: patience}).Policy("leased")
	agent.overloaded.Store(true)
	for range 1000 {
		expect(t, leased, "acme", 1, federate.ReasonUnavailable)
	}
	agent.overloaded.Store(false)
	fleettest.Eventually(t, patience, func(ctx context.Context) error {
		for call := range 50 {
			if decision, err := leased.Check(ctx, "acme", 1); err != nil || !decision.Allowed {
				return fmt.Errorf("call %d: %+v, %w", call, decision, err)
			}
		}
		return nil
	})
}

func TestDenialsAndImpatientCallersCauseNoShedding(t *testing.T) {
	agent := startOverloadable(t)
	c := open(t, client.Config{Agent: agent.url, Timeout: patience, Throttle: overload.ThrottleConfig{Window: time.Hour, Probes: 1}})
	agent.stalled.Store(true)
	for range 30 {
		ctx, cancel := context.WithTimeout(t.Context(), 2*time.Millisecond)
		expectError(t, "impatient", errorOf(c.Policy("api").Check(ctx, "other", 0)), context.DeadlineExceeded)
		cancel()
	}
	agent.stalled.Store(false)
	for range 30 {
		expect(t, c.Policy("api"), "acme", 11, federate.ReasonCostTooLarge)
		expectError(t, "unknown", errorOf(c.Policy("nope").Check(t.Context(), "acme", 1)), client.ErrUnknownPolicy)
	}
}
