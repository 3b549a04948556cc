package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/federate"
)

// The policies in policies.yaml.
const (
	tokensPolicy   = "llm-tokens"
	dailyPolicy    = "llm-daily-tokens"
	requestsPolicy = "llm-requests"
	streamsPolicy  = "llm-streams"
)

const maxBodyBytes, defaultMaxTokens = 1 << 20, 512

type completionRequest struct {
	Prompt    string `json:"prompt"`
	MaxTokens int64  `json:"maxTokens"`
}

// event is one server-sent event: some text, or the end of the stream.
type event struct {
	Text string `json:"text,omitempty"`
	// Finish is "stop", "budget" if the tenant has no tokens left, or "error".
	Finish string `json:"finish,omitempty"`
	// Tokens is the total charged, prompt included.
	Tokens int64 `json:"tokens,omitempty"`
}

type gateway struct {
	tokens *client.Limiter
	model  model
}

func (g *gateway) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	request := completionRequest{MaxTokens: defaultMaxTokens}
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, maxBodyBytes)).Decode(&request)
	promptTokens := countTokens(request.Prompt)
	if err != nil || promptTokens == 0 || request.MaxTokens < 1 {
		http.Error(w, `the body must look like {"prompt":"some words","maxTokens":200}`, http.StatusBadRequest)
		return
	}
	// A real gateway would take the tenant from the caller's credentials.
	tenant := r.Header.Get("X-Tenant")
	organisation, _, _ := strings.Cut(tenant, "/")

	// One call admits the request under every limit or none. The prompt's cost is known, so it
	// is charged outright; the answer's is the learned estimate, held under both token budgets.
	reservation, err := g.tokens.Reserve(r.Context(), client.Estimate{
		Key:  tenant,
		Also: []client.Budget{{Policy: dailyPolicy, Key: organisation}},
		With: []client.Check{
			{Policy: tokensPolicy, Key: tenant, Cost: promptTokens},
			{Policy: dailyPolicy, Key: organisation, Cost: promptTokens},
			{Policy: requestsPolicy, Key: organisation, Cost: 1},
			{Policy: streamsPolicy, Key: organisation, Cost: 1},
		},
	})
	if err != nil || !reservation.Decision.Allowed {
		refuse(w, reservation.Decision, err)
		return
	}

	w.Header().Set("Content-Type", "text/event-stream")
	// A stream that loses its permit no longer counts among the open ones, so it must end.
	ctx := g.tokens.ReservationPermit(reservation).Context(r.Context())
	produced, finish := g.stream(ctx, w, request, reservation.ID)

	// Settle even if the caller has gone, or the unused part would stay spent.
	if err := g.settle(context.WithoutCancel(r.Context()), reservation.ID, produced); err != nil {
		slog.Warn("could not settle", "error", err)
	}
	send(w, event{Finish: finish, Tokens: promptTokens + produced})
}

// settle repeats a call that an agent did not answer, as only the first to arrive counts.
func (g *gateway) settle(ctx context.Context, reservation string, cost int64) error {
	const tries, pause = 5, 200 * time.Millisecond
	for try := 1; ; try++ {
		_, err := g.tokens.Settle(ctx, reservation, cost)
		if try == tries || !errors.Is(err, client.ErrUnavailable) {
			return err
		}
		time.Sleep(pause)
	}
}

// stream pays for each chunk before it passes it on, which is what keeps any
// number of streams and gateways within the budget.
func (g *gateway) stream(ctx context.Context, w http.ResponseWriter, request completionRequest, reservation string) (produced int64, finish string) {
	for chunk := range g.model(ctx, request.Prompt, request.MaxTokens) {
		granted, decision, err := g.tokens.DebitReservation(ctx, reservation, int64(len(chunk)))
		if err != nil {
			return produced, "error"
		}
		if granted > 0 {
			produced += granted
			send(w, event{Text: strings.Join(chunk[:granted], " ") + " "})
		}
		if decision.Reason == federate.ReasonUnavailable {
			return produced, "error"
		}
		if !decision.Allowed {
			return produced, "budget"
		}
	}
	if ctx.Err() != nil {
		return produced, "error"
	}
	return produced, "stop"
}

// send ignores a failed write: the request's context ends with the connection.
func send(w http.ResponseWriter, e event) {
	data, _ := json.Marshal(e)
	_, _ = fmt.Fprintf(w, "data: %s\n\n", data)
	_ = http.NewResponseController(w).Flush()
}

func refuse(w http.ResponseWriter, decision federate.Decision, err error) {
	switch {
	case errors.Is(err, federate.ErrInvalid):
		http.Error(w, "X-Tenant: "+err.Error(), http.StatusBadRequest)
	case err != nil:
		slog.Error("could not reserve", "error", err)
		http.Error(w, "the rate limiter failed", http.StatusInternalServerError)
	case decision.Reason == federate.ReasonUnavailable:
		http.Error(w, "the rate limiter is unavailable", http.StatusServiceUnavailable)
	case decision.Reason == federate.ReasonCostTooLarge:
		http.Error(w, "the prompt is above the tenant's whole limit", http.StatusRequestEntityTooLarge)
	default:
		w.Header().Set("Retry-After", strconv.Itoa(int(math.Ceil(decision.RetryAfter.Seconds()))))
		http.Error(w, "rate limit exceeded", http.StatusTooManyRequests)
	}
}
