package client_test

import (
	"context"
	"errors"
	"testing"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/client"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func alsoUnderAPI(key string, cost int64) client.Estimate {
	return client.Estimate{Key: key, Cost: cost, Also: []client.Budget{{Policy: "api", Key: key}}}
}

func TestAReservationCoversSeveralBudgets(t *testing.T) {
	withClient(t, func(t *testing.T, c *client.Client) {
		tokens := c.Policy("tokens")
		reservation, err := tokens.Reserve(t.Context(), alsoUnderAPI("k", 2))
		fleettest.Must(t, err)
		if granted, decision, err := tokens.DebitReservation(t.Context(), reservation.ID, 50); err != nil || granted != 10 || decision.Allowed {
			t.Errorf("granted %d, %+v, %v; want the 10 of the tighter budget", granted, decision, err)
		}
		expectLeft(t, tokens, "k", 90)

		unknown := client.Estimate{Key: "k", Also: []client.Budget{{Policy: "nope", Key: "k"}}}
		expectError(t, "an unknown policy", errorOf(tokens.Reserve(t.Context(), unknown)), client.ErrUnknownPolicy)
		permits := client.Estimate{Key: "k", Also: []client.Budget{{Policy: "streams", Key: "k"}}}
		expectError(t, "a concurrency limit", errorOf(tokens.Reserve(t.Context(), permits)), federate.ErrNeedsPermit)
	})
}

func TestAnAgentThatIgnoresAlsoIsFoundOut(t *testing.T) {
	coord := coordinatordtest.Start(t, policies, coordinatord.Config{})
	asRelease1 := connect.UnaryInterceptorFunc(func(next connect.UnaryFunc) connect.UnaryFunc {
		return func(ctx context.Context, request connect.AnyRequest) (connect.AnyResponse, error) {
			if reserve, ok := request.Any().(*tranchev1.ReserveRequest); ok {
				reserve.Also = nil
			}
			return next(ctx, request)
		}
	})
	config := client.Config{Agent: startAgent(t, coord.URL(), access.Config{}), Timeout: patience, Interceptors: []connect.Interceptor{asRelease1}}
	tokens := open(t, config).Policy("tokens")
	expectError(t, "Reserve", errorOf(tokens.Reserve(t.Context(), alsoUnderAPI("k", 5))), errors.ErrUnsupported)
	expectLeft(t, tokens, "k", 100)
}

func TestANewCapWaitsForTheNextWindowAlsoAfterRestarts(t *testing.T) {
	const before = "policies: [{name: llm, limit: 1000, window: 365d, fair: {caps: {old: 10}}}]"
	const after = "policies: [{name: llm, limit: 1000, window: 365d, fair: {caps: {old: 20, new: 10}}}, {name: marker, limit: 1, window: 1m}]"
	expectCaps := func(coord *coordinatordtest.Server) {
		c := open(t, client.Config{Coordinators: []string{coord.URL()}, Region: "eu", Timeout: patience})
		fleettest.Eventually(t, patience, func(ctx context.Context) error { return errorOf(c.Policy("marker").Check(ctx, "k", 0)) })
		expect(t, c.Policy("llm"), "new", 50, federate.ReasonOK)
		expect(t, c.Policy("llm"), "old", 21, federate.ReasonCostTooLarge)
		expectError(t, "the hidden policy", errorOf(c.Policy("caps:llm").Check(t.Context(), "old", 1)), client.ErrUnknownPolicy)
		fleettest.Must(t, c.Close())
	}
	config := coordinatord.Config{DataDir: t.TempDir(), Open: coordinatordtest.On(memcoord.New())}
	coord := coordinatordtest.Start(t, before, config)
	coord.SetPolicies(after)
	expectCaps(coord)
	coord.Stop()
	expectCaps(coordinatordtest.Start(t, after, config))
}
