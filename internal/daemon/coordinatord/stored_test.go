package coordinatord_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/daemon/coordinatord"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/rpc/wire"
	"github.com/tranche/tranche/internal/store/shelf"
	"github.com/tranche/tranche/internal/testkit/coordinatordtest"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func policyClient(s *coordinatordtest.Server) tranchev1connect.PolicyServiceClient {
	return tranchev1connect.NewPolicyServiceClient(http.DefaultClient, s.URL())
}

func policyFiles(text string) *tranchev1.PolicyFiles {
	return &tranchev1.PolicyFiles{Policies: &tranchev1.PolicyFile{Name: "p.yaml", Content: []byte(text)}}
}

func applyLimit(t *testing.T, s *coordinatordtest.Server, limit int) {
	t.Helper()
	files := policyFiles(fmt.Sprintf("policies: [{name: api, limit: %d, window: 3650d}]", limit))
	_, err := policyClient(s).Apply(t.Context(), &tranchev1.ApplyRequest{Files: files})
	fleettest.Must(t, err)
}

// shutShelves is a store that leases, and whose shelves cannot be read until they are opened.
type shutShelves struct {
	*memcoord.Coordinator
	shelf.Keeper
}

func shut(store *memcoord.Coordinator, open *atomic.Bool) shutShelves {
	return shutShelves{store, shelf.Keep(func() shelf.Store { return shutShelf{shelf.Of(store), open} })}
}

type shutShelf struct {
	shelf.Store
	open *atomic.Bool
}

func (s shutShelf) Get(ctx context.Context, name string, keys []string) (shelf.Stamp, [][]byte, error) {
	if !s.open.Load() {
		return 0, nil, errors.New("shut")
	}
	return s.Store.Get(ctx, name, keys)
}

func TestARestartedCoordinatorServesNoPoliciesUntilItHasReadTheStore(t *testing.T) {
	t.Parallel()
	store, dir := memcoord.New(), t.TempDir()
	other := coordinatordtest.Start(t, coordinatordtest.Stored, coordinatord.Config{Open: coordinatordtest.On(store)})
	s := coordinatordtest.Start(t, coordinatordtest.Stored, coordinatord.Config{Open: coordinatordtest.On(store), DataDir: dir})
	applyLimit(t, s, 50)
	expect(t, s, requests{need("api", "a", 99)}, "served 50")
	s.Stop()
	applyLimit(t, other, 5)

	var open atomic.Bool
	s = coordinatordtest.Launch(t, coordinatordtest.Stored, coordinatord.Config{Open: coordinatordtest.On(shut(store, &open)), DataDir: dir})
	agents := tranchev1connect.NewCoordinatorServiceClient(http.DefaultClient, s.URL())
	_, getErr := agents.GetPolicies(t.Context(), &tranchev1.GetPoliciesRequest{})
	_, watchErr := agents.WatchPolicies(t.Context(), &tranchev1.WatchPoliciesRequest{Digest: "other"})
	_, explainErr := tranchev1connect.NewAdminServiceClient(http.DefaultClient, s.URL()).Explain(t.Context(), &tranchev1.ExplainRequest{Policy: "api", Key: "a"})
	for _, err := range []error{getErr, watchErr, explainErr} {
		if connect.CodeOf(err) != connect.CodeUnavailable {
			t.Errorf("before the store was read, a call gave %v", err)
		}
	}
	if result, err := s.Lease(t.Context(), coordinator.Batch{Region: "east", Requests: requests{need("api", "b", 99)}}); err == nil || s.Ready() == nil {
		t.Errorf("before the store was read, a lease gave %+v, and readiness %v", result, s.Ready())
	}

	open.Store(true)
	fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error { return s.Ready() })
	expect(t, s, requests{need("api", "b", 99)}, "served 5")
}

func TestAPlanCanBeUsedOnAnyCoordinatorAsSoonAsItIsApplied(t *testing.T) {
	t.Parallel()
	config := coordinatord.Config{Open: coordinatordtest.On(memcoord.New())}
	first, second := coordinatordtest.Start(t, coordinatordtest.Stored, config), coordinatordtest.Start(t, coordinatordtest.Stored, config)
	for i := range 10 {
		files := policyFiles(fmt.Sprintf("policies: [{name: api, limit: 1, window: 1m, plans: {p%d: 5}}]", i))
		_, err := policyClient(first).Apply(t.Context(), &tranchev1.ApplyRequest{Files: files})
		fleettest.Must(t, err)
		_, err = tranchev1connect.NewKeyServiceClient(http.DefaultClient, second.URL()).
			SetKey(t.Context(), &tranchev1.SetKeyRequest{Key: "acme", Plan: new(fmt.Sprint("p", i))})
		fleettest.Must(t, err)
	}
}

func TestEveryCoordinatorDatesAnAppliedCapAlike(t *testing.T) {
	t.Parallel()
	config := coordinatord.Config{Open: coordinatordtest.On(memcoord.New())}
	first := coordinatordtest.Start(t, coordinatordtest.Stored, config)
	for _, fair := range []string{"{}", "{caps: {acme: 5}}"} {
		files := policyFiles("policies: [{name: llm, limit: 100, window: 3650d, fair: " + fair + "}]")
		_, err := policyClient(first).Apply(t.Context(), &tranchev1.ApplyRequest{Files: files})
		fleettest.Must(t, err)
	}
	for _, s := range []*coordinatordtest.Server{first, coordinatordtest.Start(t, coordinatordtest.Stored, config)} {
		p := &s.Policies().Policies[0]
		if got, want := p.Fair.CapPhase.FromMs, p.Window.At(time.Now().UnixMilli()).EndMs; got != want {
			t.Errorf("the cap counts from %d, want %d", got, want)
		}
	}
}

func TestANewerRevisionIsRefusedByName(t *testing.T) {
	t.Parallel()
	store := memcoord.New()
	later, err := registry.Open(registry.Config{Shelves: func() (shelf.Store, error) { return shelf.Of(store), nil }, NowMs: time.Now().UnixMilli})
	fleettest.Must(t, err)
	fleettest.Must(t, later.Submit(t.Context(), func(int64) (*registry.Record, error) {
		return &registry.Record{Action: "apply", Policies: []byte(`{"version": 99, "policies": "in another form"}`)}, nil
	}))
	s := coordinatordtest.Launch(t, coordinatordtest.Stored, coordinatord.Config{Open: coordinatordtest.On(store)})
	_, err = lease(t, s, need("api", "k", 1))
	if !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "version 99") || s.Ready() == nil {
		t.Errorf("a lease gave %v, and readiness %v", err, s.Ready())
	}
}

func TestApplyAsksForTheUpgradeAtLevel1(t *testing.T) {
	t.Parallel()
	store := memcoord.New()
	store.StartAt(coordinator.FirstLevel)
	s := coordinatordtest.Launch(t, coordinatordtest.Stored, coordinatord.Config{Open: coordinatordtest.On(store)})
	awaitUnready(t, s, "feature level 1 holds no policies; start this coordinator with --policies")
	_, err := policyClient(s).Apply(t.Context(), &tranchev1.ApplyRequest{Files: policyFiles(sample)})
	if connect.CodeOf(err) != connect.CodeFailedPrecondition || !strings.Contains(err.Error(), "tranche upgrade") {
		t.Errorf("got %v", err)
	}
}

func awaitUnready(t *testing.T, s *coordinatordtest.Server, cause string) {
	t.Helper()
	fleettest.Eventually(t, coordinatordtest.Patience, func(context.Context) error {
		if readiness := fmt.Sprint(s.Ready()); !strings.Contains(readiness, cause) {
			return errors.New("the readiness is " + readiness)
		}
		return nil
	})
}

func TestACoordinatorWithNothingStoredTakesNoPoliciesAway(t *testing.T) {
	t.Parallel()
	config := coordinatord.Config{Open: coordinatordtest.On(memcoord.New())}
	mistaken := coordinatordtest.Start(t, coordinatordtest.Stored, config)
	agents := tranchev1connect.NewCoordinatorServiceClient(http.DefaultClient, mistaken.URL())
	expectUnavailable := func(errs ...error) {
		t.Helper()
		for i, err := range errs {
			if connect.CodeOf(err) != connect.CodeUnavailable || !strings.Contains(err.Error(), "with --policies") {
				t.Errorf("call %d gave %v", i, err)
			}
		}
	}
	_, watchErr := agents.WatchPolicies(t.Context(), &tranchev1.WatchPoliciesRequest{Digest: "of a file"})
	_, leaseErr := agents.Lease(t.Context(), wire.EncodeBatch(&coordinator.Batch{Region: "east", Requests: requests{need("api", "a", 1)}}))
	_, usageErr := tranchev1connect.NewUsageServiceClient(http.DefaultClient, mistaken.URL()).ReportUsage(t.Context(), &tranchev1.ReportUsageRequest{})
	expectUnavailable(watchErr, leaseErr, usageErr)

	// Beside a coordinator with a file, it also turns away probes and new agents.
	coordinatordtest.Start(t, sample, config)
	awaitUnready(t, mistaken, "takes its policies from a file")
	_, probeErr := agents.Lease(t.Context(), &tranchev1.LeaseRequest{})
	_, getErr := agents.GetPolicies(t.Context(), &tranchev1.GetPoliciesRequest{})
	expectUnavailable(probeErr, getErr)

	_, err := policyClient(mistaken).Apply(t.Context(), &tranchev1.ApplyRequest{Files: policyFiles(sample), Seed: true})
	fleettest.Must(t, err)
	fleettest.Must(t, mistaken.Ready())
	expect(t, mistaken, requests{need("api", "a", 99)}, "served 10")
}

func TestStoredPoliciesOutliveAnEmptiedStore(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	s := coordinatordtest.Start(t, coordinatordtest.Stored, coordinatord.Config{DataDir: dir})
	applyLimit(t, s, 50)
	s.Stop()
	s = coordinatordtest.Start(t, coordinatordtest.Stored, coordinatord.Config{DataDir: dir})
	if p, found := s.Policies().Find("api"); !found || p.Limit != 50 {
		t.Errorf("the policies are %+v", s.Policies())
	}
}

func TestTheCoordinatorChecksWhatItIsSent(t *testing.T) {
	t.Parallel()
	s := coordinatordtest.Start(t, coordinatordtest.Stored, coordinatord.Config{})
	for want, request := range map[string]*tranchev1.ApplyRequest{
		"files needs":                   {},
		"p.yaml:1: the file has no pol": {Files: policyFiles("")},
		"p.yaml:2: no time zone":        {Files: policyFiles("policies:\n- {name: a, limit: 1, window: day, time_zone: Mars/Olympus}")},
		"(no name):2:":                  {Files: &tranchev1.PolicyFiles{Envoy: []*tranchev1.PolicyFile{{Content: []byte("domain: [")}}}},
		"a reason has at most":          {Files: policyFiles(sample), Reason: strings.Repeat("r", 1<<16)},
	} {
		if _, err := policyClient(s).Apply(t.Context(), request); connect.CodeOf(err) != connect.CodeInvalidArgument || !strings.Contains(err.Error(), want) {
			t.Errorf("want %q, got %v", want, err)
		}
	}
	if list, err := policyClient(s).Revisions(t.Context(), &tranchev1.RevisionsRequest{}); err != nil || len(list.Revisions) > 0 {
		t.Errorf("the revisions are %v, %v", list, err)
	}
}

func TestDiffFindsTheKeysPastALowerLimit(t *testing.T) {
	t.Parallel()
	s := coordinatordtest.Start(t, sample, coordinatord.Config{})
	asked := requests{need("api", "acme", 40), need("api", "under", 4), need("api", "furthest", 10), need("lax", "k", 10), need("llm", "", 60)}
	for i := range 1500 {
		asked = append(asked, need("api", fmt.Sprint("k", i), 5))
	}
	for _, part := range []requests{asked[:800], asked[800:]} {
		_, err := lease(t, s, part...)
		fleettest.Must(t, err)
	}
	lower := strings.NewReplacer("api, limit: 10", "api, limit: 4", "limit: 70", "limit: 58").Replace(sample)
	found, err := policyClient(s).Diff(t.Context(), &tranchev1.DiffRequest{Files: policyFiles(lower)})
	fleettest.Must(t, err)
	if found.PastLimitCount != 1502 || len(found.PastLimit) != 100 || found.Incomplete != "" {
		t.Fatalf("found %d, listed %d, incomplete %q", found.PastLimitCount, len(found.PastLimit), found.Incomplete)
	}
	for i, want := range []string{`api "furthest" 10/4`, `llm "" 60/58`, `api "k0" 5/4`} {
		if k := found.PastLimit[i]; fmt.Sprintf("%s %q %d/%d", k.Policy, k.Key, k.Taken, k.Limit) != want {
			t.Errorf("entry %d is %v, want %s", i, k, want)
		}
	}
}

func TestDiffSaysWhenItCannotSearch(t *testing.T) {
	t.Parallel()
	onlyLedgers := struct{ coordinator.Backend }{memcoord.New()}
	s := coordinatordtest.Start(t, sample, coordinatord.Config{Open: coordinatordtest.On(onlyLedgers)})
	found, err := policyClient(s).Diff(t.Context(), &tranchev1.DiffRequest{Files: policyFiles(strings.Replace(sample, "10", "9", 1))})
	if err != nil || len(found.Diff.Changes) != 1 || !strings.Contains(found.Incomplete, `stopped in the policy "api"`) {
		t.Errorf("%v, %v", found, err)
	}
}
