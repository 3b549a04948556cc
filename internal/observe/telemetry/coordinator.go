package telemetry

import (
	"context"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tranche/tranche/coordinator"
	v1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/observe/cluster"
	"github.com/tranche/tranche/internal/policy"
)

// A scrape does without the store's status after this long, so that an outage
// does not take the metrics down too.
const statusTimeout = 2 * time.Second

var (
	coordinatorReady = gauge("coordinator_ready", "1 while this coordinator can grant.")
	policyFenced     = gauge("coordinator_fenced", "1 while the policy is fenced. Absent while the store is unreachable.", "policy")
	regionSilence    = gauge("coordinator_region_silence_seconds", "Time since the region last reached the store.", "region")
	storeClockLead   = gauge("coordinator_store_clock_lead_seconds", "How far the store's clock is ahead of this machine's, beyond what the round trip explains.")
	storeWarnings    = gauge("coordinator_store_warnings", "Warnings about the store's settings or state. Absent while the store is unreachable.")
	policiesInfo     = gauge("coordinator_policies_info", "Always 1; the label is the digest of the policies in force.", "digest")
	policiesRefused  = gauge("coordinator_policies_refused", "1 while the policy files are refused and older policies stay in force.")
	policyLimit      = gauge("policy_limit", "The policy's limit in one window, or of permits at once, before overrides.", "policy")
	policyWindow     = gauge("policy_window_seconds", "The length of the policy's shortest window. Absent for a concurrency limit.", "policy")
	policyAlgorithm  = gauge("policy_algorithm_info", "Always 1; the label is the policy's algorithm.", "policy", "algorithm")
	policyBurst      = gauge("policy_burst", "The most that a bucket admits at once, before overrides.", "policy")
	policyTTL        = gauge("policy_ttl_seconds", "How long a concurrency limit's permit lasts unless it is renewed.", "policy")

	raftLeader   = gauge("raft_leader", "1 on the node that leads.")
	raftVoter    = gauge("raft_voter", "1 on a node that is a voting member.")
	raftVoters   = gauge("raft_cluster_voters", "Voting members that the node knows of, running or not.")
	raftTerm     = gauge("raft_term", "The node's term, which rises with each election.")
	raftApplied  = gauge("raft_applied_index", "The last log entry that the node has applied.")
	raftSnapshot = gauge("raft_snapshot_index", "The last log entry in the node's snapshot.")
)

// CoordinatorSource is what a coordinator's metrics are read from, at each scrape.
type CoordinatorSource struct {
	Admin tranchev1connect.AdminServiceHandler
	// Policies returns the policies in force.
	Policies func() *policy.Set
	// Refused reports whether the files as they stand were refused.
	Refused func() bool
	// StoreStatus has the store's own warnings, which Admin mixes with those of the policies.
	StoreStatus func(context.Context) (*coordinator.Status, error)
	Ready       func() error
	Cluster     cluster.View
}

// Store measures a coordinator's calls to its back end.
type Store struct {
	telemetry *Telemetry
	trips     tripTimer
	requests  *prometheus.CounterVec
	seats     *prometheus.CounterVec
}

// Coordinator adds a coordinator's metrics.
func (t *Telemetry) Coordinator(source CoordinatorSource) *Store {
	t.registry.MustRegister(scraper(source.collect))
	return t.newStore()
}

func (t *Telemetry) newStore() *Store {
	s := &Store{
		telemetry: t,
		trips:     newTripTimer(t.registry, "coordinator_store_duration_seconds", "Time taken by a batch of leases at the back end."),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Namespace: namespace, Name: "coordinator_lease_requests_total", Help: "Lease requests that the back end answered.",
		}, []string{"policy", "outcome"}),
		seats: prometheus.NewCounterVec(prometheus.CounterOpts{
			Namespace: namespace, Name: "coordinator_seat_requests_total", Help: "Requests to take, update or close a seat that the back end answered.",
		}, []string{"policy", "outcome"}),
	}
	t.registry.MustRegister(s.requests, s.seats)
	return s
}

// Lease passes a batch to the store. Only policies in force are counted by name, so that
// callers cannot add labels.
func (s *Store) Lease(ctx context.Context, store coordinator.GlobalCoordinator, batch coordinator.Batch, inForce func(policy string) bool) (coordinator.Result, error) {
	policyLabel := func(name string) string {
		if inForce(name) {
			return name
		}
		return ""
	}
	began := time.Now()
	result, err := s.telemetry.lease(ctx, "store lease", store, batch)
	s.trips.observe(began, err)
	// Consecutive replies mostly share a policy and outcome, so each run of them takes one counter lookup.
	run := 0
	for i, reply := range result.Replies {
		name := batch.Requests[i].Policy
		if run++; i+1 == len(result.Replies) || batch.Requests[i+1].Policy != name || result.Replies[i+1].Outcome != reply.Outcome {
			s.requests.WithLabelValues(policyLabel(name), label(reply.Outcome.String())).Add(float64(run))
			run = 0
		}
	}
	for i := range result.Seats {
		s.seats.WithLabelValues(policyLabel(batch.Seats[i].Policy), label(result.Seats[i].Outcome.String())).Inc()
	}
	for i := range result.Stocks {
		counter := s.requests
		if batch.Stocks[i].Key == "" {
			counter = s.seats
		}
		counter.WithLabelValues(policyLabel(batch.Stocks[i].Stock.Policy), label(result.Stocks[i].Outcome.String())).Inc()
	}
	return result, err
}

func label(words string) string { return strings.ReplaceAll(words, " ", "_") }

// tripTimer is a histogram of calls, by whether they were answered.
type tripTimer struct{ ok, failed prometheus.Observer }

func newTripTimer(registry prometheus.Registerer, name, help string) tripTimer {
	trips := prometheus.NewHistogramVec(prometheus.HistogramOpts{Namespace: namespace, Name: name, Help: help, Buckets: latencyBuckets}, []string{"result"})
	registry.MustRegister(trips)
	return tripTimer{trips.WithLabelValues("ok"), trips.WithLabelValues("failed")}
}

func (t tripTimer) observe(began time.Time, err error) {
	if err != nil {
		t.failed.Observe(time.Since(began).Seconds())
	} else {
		t.ok.Observe(time.Since(began).Seconds())
	}
}

func (s CoordinatorSource) collect(to chan<- prometheus.Metric) {
	set := s.Policies()
	coordinatorReady.emit(to, oneIf(s.Ready() == nil))
	policiesInfo.emit(to, 1, set.Digest)
	policiesRefused.emit(to, oneIf(s.Refused()))
	for _, p := range set.Listed() {
		describePolicy(to, p)
	}
	if self, ok := s.Cluster.Self(); ok {
		raftLeader.emit(to, oneIf(self.Leader))
		raftVoter.emit(to, oneIf(self.Voter))
		raftVoters.emit(to, float64(self.Voters))
		raftTerm.emit(to, float64(self.Term))
		raftApplied.emit(to, float64(self.AppliedIndex))
		raftSnapshot.emit(to, float64(self.SnapshotIndex))
	}
	s.collectStatus(to)
}

func describePolicy(to chan<- prometheus.Metric, p *policy.Policy) {
	policyAlgorithm.emit(to, 1, p.Name, p.Algorithm.String())
	policyLimit.emit(to, float64(p.Limit), p.Name)
	if p.Algorithm == policy.Concurrency {
		policyTTL.emit(to, time.Duration(p.TTL).Seconds(), p.Name)
		return
	}
	policyWindow.emit(to, p.Window.Length().Seconds(), p.Name)
	if p.Algorithm == policy.Bucket {
		policyBurst.emit(to, float64(p.StockRule().Burst), p.Name)
	}
}

func (s CoordinatorSource) collectStatus(to chan<- prometheus.Metric) {
	ctx, cancel := context.WithTimeout(context.Background(), statusTimeout)
	defer cancel()
	sentMs := time.Now().UnixMilli()
	status, err := s.Admin.Status(ctx, &v1.StatusRequest{})
	if err != nil {
		return
	}
	nearestMs := min(max(status.GetNowMs(), sentMs), time.Now().UnixMilli())
	storeClockLead.emit(to, float64(status.GetNowMs()-nearestMs)/1000)
	fenced := map[string]bool{}
	for _, fence := range status.GetFences() {
		fenced[fence.GetPolicy()] = true
	}
	for _, name := range status.GetPolicies() {
		policyFenced.emit(to, oneIf(fenced[name]), name)
	}
	for _, region := range status.GetRegions() {
		regionSilence.emit(to, float64(status.GetNowMs()-region.GetLastContactMs())/1000, region.GetRegion())
	}
	if store, err := s.StoreStatus(ctx); err == nil {
		storeWarnings.emit(to, float64(len(store.Warnings)))
	}
}
