package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/rpc/access"
	rpcserve "github.com/tranche/tranche/internal/rpc/serve"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/regional"
)

// The limits in policies.yaml.
const requestLimit, streamLimit, trialCap, dailyLimit = 20, 4, 1000, 500_000

// replica is a gateway and the load balancer that it calls.
type replica struct {
	gateway string
	agent   fleet.Client
}

// start runs two replicas, whose calls go to two agents in turn. The policies are the
// example's, with windows so long that the test stays in one.
func start(t *testing.T, model model) (replicas []replica) {
	policies, err := os.ReadFile("policies.yaml")
	fleettest.Must(t, err)
	lengthen := strings.NewReplacer("window: 1m", "window: 365d", "window: day", "window: 365d")
	quiet := slog.New(slog.DiscardHandler)
	coordinator := coordinatordtest.Start(t, lengthen.Replace(string(policies)), coordinatord.Config{Log: quiet})

	var agents []*url.URL
	escrow := regional.NewMemory()
	for range 2 {
		a, err := agent.New(agent.Config{
			Region: "us-east", Listen: rpcserve.Config{Address: "127.0.0.1:0"}, Guard: coordinatordtest.Guard(t, access.Config{}), Log: quiet,
			Coordinator: remote.Config{URLs: []string{coordinator.URL()}}, Escrow: escrow, Timeout: coordinatordtest.Patience,
		})
		fleettest.Must(t, err)
		coordinatordtest.Run(t, a.Run)
		fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error { return a.Ready() })
		address, err := url.Parse(a.URL())
		fleettest.Must(t, err)
		agents = append(agents, address)
	}
	var calls atomic.Int64
	var failed atomic.Bool
	proxy := &httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) { r.SetURL(agents[calls.Add(1)%2]) }}
	balancer := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		// The first settlement meets an agent that has died.
		if strings.HasSuffix(r.URL.Path, "/Settle") && !failed.Swap(true) {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		proxy.ServeHTTP(w, r)
	}))
	t.Cleanup(balancer.Close)

	for range 2 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		fleettest.Must(t, err)
		coordinatordtest.Run(t, func(ctx context.Context) error { return serve(ctx, listener, balancer.URL, model) })
		replicas = append(replicas, replica{"http://" + listener.Addr().String() + "/v1/complete", fleet.Client{URL: balancer.URL}})
	}
	return replicas
}

func (r replica) post(ctx context.Context, tenant, body string) (*http.Response, error) {
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, r.gateway, strings.NewReader(body))
	if err != nil {
		return nil, err
	}
	request.Header.Set("X-Tenant", tenant)
	request.Close = true
	return http.DefaultClient.Do(request)
}

// complete returns the status, the tokens received plus the prompt's two, and how the stream ended.
func (r replica) complete(t *testing.T, tenant string, maxTokens int) (status int, tokens int64, finish string) {
	response, err := r.post(t.Context(), tenant, fmt.Sprintf(`{"prompt":"two words","maxTokens":%d}`, maxTokens))
	if err != nil {
		t.Error(err)
		return 0, 0, ""
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return response.StatusCode, 0, ""
	}
	var last event
	tokens = 2
	for lines := bufio.NewScanner(response.Body); lines.Scan(); {
		if data, ok := strings.CutPrefix(lines.Text(), "data: "); ok {
			last = event{}
			if err := json.Unmarshal([]byte(data), &last); err != nil {
				t.Error(err)
			}
			tokens += countTokens(last.Text)
		}
	}
	if last.Tokens != tokens {
		t.Errorf("received %d tokens and was charged %d", tokens, last.Tokens)
	}
	return response.StatusCode, tokens, last.Finish
}

func TestRequestsRunOutFirstForShortAnswers(t *testing.T) {
	replicas := start(t, mockModel(0))
	for request := range requestLimit {
		if status, tokens, finish := replicas[request%2].complete(t, "acme/search", 5); status != http.StatusOK || tokens != 7 || finish != "stop" {
			t.Fatalf("request %d: status %d, %d tokens, finish %q", request, status, tokens, finish)
		}
	}
	for tenant, want := range map[string]int{"acme/batch": http.StatusTooManyRequests, "globex": http.StatusOK, "": http.StatusBadRequest} {
		if status, _, _ := replicas[0].complete(t, tenant, 5); status != want {
			t.Errorf("tenant %q: status %d, want %d", tenant, status, want)
		}
	}
}

// endless never finishes an answer by itself.
func endless(ctx context.Context, prompt string, _ int64) iter.Seq[[]string] {
	return func(yield func([]string) bool) {
		for ctx.Err() == nil && yield(strings.Fields(strings.Repeat(prompt+" ", 7))) {
		}
	}
}

func TestATrialsTeamsRunIntoItsCapMidStream(t *testing.T) {
	replicas := start(t, endless)
	var total atomic.Int64
	var streams sync.WaitGroup
	for i := range streamLimit {
		streams.Go(func() {
			status, tokens, finish := replicas[i%2].complete(t, fmt.Sprint("trial:ada/team", i), 1e6)
			if total.Add(tokens); finish != "budget" && status != http.StatusTooManyRequests {
				t.Errorf("status %d, finish %q", status, finish)
			}
		})
	}
	streams.Wait()
	if total.Load() > trialCap || total.Load() < trialCap/4 {
		t.Errorf("%d tokens were delivered under a cap of %d", total.Load(), trialCap)
	}
}

func TestTheDailyBudgetCutsAStreamToo(t *testing.T) {
	r := start(t, endless)[0]
	decision, err := r.agent.Check(t.Context(), fleet.Check{Policy: dailyPolicy, Key: "acme", Cost: dailyLimit - 100})
	if err != nil || !decision.Allowed {
		t.Fatal(decision, err)
	}
	var tokens int64
	var finish string
	// The agent that made the check may hold the rest for a moment.
	fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error {
		if _, tokens, finish = r.complete(t, "acme/search", 1e6); tokens == 0 {
			return errors.New("the request was refused")
		}
		return nil
	})
	if tokens > 100 || finish != "budget" {
		t.Errorf("with 100 left for the day, %d tokens came and the finish was %q", tokens, finish)
	}
}

func TestOpenStreamsAreLimitedOverBothReplicas(t *testing.T) {
	replicas := start(t, func(ctx context.Context, _ string, _ int64) iter.Seq[[]string] {
		return func(yield func([]string) bool) {
			if yield([]string{"word"}) {
				<-ctx.Done()
			}
		}
	})
	var hangUps []func() error
	tryOpen := func(context.Context) error {
		response, err := replicas[len(hangUps)%2].post(t.Context(), "acme", `{"prompt":"two words"}`)
		if err != nil {
			return err
		}
		if response.StatusCode != http.StatusOK {
			return errors.Join(errors.New(response.Status), response.Body.Close())
		}
		hangUps = append(hangUps, response.Body.Close)
		return nil
	}
	for range streamLimit {
		fleettest.Eventually(t, coordinatordtest.Patience, tryOpen)
	}
	if err := tryOpen(t.Context()); err == nil || !strings.Contains(err.Error(), "429") {
		t.Errorf("one stream too many gave %v", err)
	}
	fleettest.Must(t, hangUps[0]())
	fleettest.Eventually(t, coordinatordtest.Patience, tryOpen)
}

func TestACallerWhoHangsUpIsRefundedTheRest(t *testing.T) {
	const lessons = 4
	var calls atomic.Int64
	r := start(t, func(ctx context.Context, _ string, _ int64) iter.Seq[[]string] {
		return func(yield func([]string) bool) {
			// The first answers teach the agents to reserve 300.
			if calls.Add(1) <= lessons {
				yield(strings.Fields(strings.Repeat("word ", 300)))
			} else if yield([]string{"word"}) {
				<-ctx.Done()
			}
		}
	})[0]
	for range lessons {
		r.complete(t, "teacher", 300)
	}
	response, err := r.post(t.Context(), "trial:ada", `{"prompt":"two words"}`)
	fleettest.Must(t, err)
	spendRest := func(ctx context.Context) error {
		decision, err := r.agent.Check(ctx, fleet.Check{Policy: tokensPolicy, Key: "trial:ada", Cost: trialCap - 3})
		if err == nil && !decision.Allowed {
			err = fmt.Errorf("denied: %+v", decision)
		}
		return err
	}
	if spendRest(t.Context()) == nil {
		t.Error("the open stream holds no reservation")
	}
	fleettest.Must(t, response.Body.Close())
	fleettest.Eventually(t, coordinatordtest.Patience, spendRest)
}
