package federate_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/protocol/booking"
	"github.com/tranche/tranche/internal/protocol/keyterms"
	"github.com/tranche/tranche/regional"
)

var errCut = errors.New("the line is cut")

// region is three agents on one escrow, which a test can replace.
type region struct {
	world
	store  atomic.Pointer[regional.Memory]
	agents []*sharer
	// down makes the escrow refuse every call.
	down atomic.Bool

	mu    sync.Mutex
	usage map[booking.Budget]int64
}

// sharer is an agent, and its lines to the coordinator and the escrow.
type sharer struct {
	*federate.Group
	region *region
	// cutOff cuts the line to the coordinator, and dead both lines.
	cutOff, dead atomic.Bool
	// losesReply, if set, is asked after each write to a reservation.
	losesReply atomic.Pointer[func() bool]
}

func (w world) region(policies ...federate.Config) *region {
	r := &region{world: w, usage: map[booking.Budget]int64{}}
	r.store.Store(regional.NewMemory())
	for range 3 {
		a := &sharer{region: r}
		a.Group = valueOf(federate.NewGroup(coordinatorLine{w.store.Load(), a}, federate.GroupConfig{Region: "here", Escrow: escrowLine{a}}))
		for _, config := range policies {
			keyterms.ControlOf(&config).Recorder = usageOf{r, config.Name}
			valueOf(a.Set(config))
		}
		w.Cleanup(func() { _ = a.Close() })
		r.agents = append(r.agents, a)
	}
	time.Sleep(5 * time.Second)
	return r
}

func valueOf[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

type usageOf struct {
	region *region
	policy string
}

func (u usageOf) Record(key string, _ coordinator.Window, cost int64) {
	u.region.mu.Lock()
	defer u.region.mu.Unlock()
	u.region.usage[booking.Budget{Policy: u.policy, Key: key}] += cost
}
func (usageOf) Hold(string, coordinator.Window, int64)          {}
func (usageOf) RecordDoubled(string, coordinator.Window, int64) {}

func (r *region) used(policy, key string) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.usage[booking.Budget{Policy: policy, Key: key}]
}

// charged is what a daily ledger has out, and free what the escrow's balance has of that.
func (r *region) charged(policy, key string) (out, free int64) {
	nowMs := time.Now().UnixMilli()
	look := coordinator.Request{Policy: policy, Key: key, Window: coordinator.Every(24 * time.Hour).At(nowMs), Holder: 1}
	usage := valueOf(r.world.store.Load().Inspect(r.Context(), policy, key, look.Window))
	return usage.Out, valueOf(r.store.Load().Lease(r.Context(), nowMs, []coordinator.Request{look}))[0].Balance.Free
}

// owed is what a stock counts as spent or leased, and leased is the second part of that.
func (r *region) owed(policy, key string, algorithm coordinator.Algorithm, limit int64, window time.Duration) (out, leased int64) {
	reply := valueOf(r.world.store.Load().Lease(r.Context(), coordinator.Batch{Stocks: []coordinator.StockRequest{{
		Stock: coordinator.StockID{Policy: policy, Algorithm: algorithm, WindowMs: window.Milliseconds()}, Key: key, Holder: 1, Step: 1,
		Terms: coordinator.Terms{Limit: limit, HorizonMs: coordinator.BaseHorizonMs}, RefillUs: window.Microseconds(),
	}}})).Stocks[0]
	for _, debt := range reply.Debts {
		out += debt.Amount
	}
	return out + reply.Elsewhere, reply.Elsewhere
}

func (r *region) booking(id string) booking.Booking {
	_, name := booking.ParseID(id)
	return valueOf(booking.Decode(valueOf(r.store.Load().Swap(r.Context(), time.Now().UnixMilli(), []regional.Swap{{RecordID: name}}))[0].Data))
}

type backend interface {
	coordinator.GlobalCoordinator
	coordinator.Board
	coordinator.Seating
}

type coordinatorLine struct {
	backend
	of *sharer
}

func (l coordinatorLine) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	if l.of.dead.Load() || l.of.cutOff.Load() {
		return coordinator.Result{}, errCut
	}
	return l.of.region.Lease(ctx, batch)
}

func (l coordinatorLine) Exchange(ctx context.Context, exchange coordinator.Exchange) (coordinator.Notices, error) {
	if l.of.dead.Load() {
		return coordinator.Notices{}, errCut
	}
	return l.backend.Exchange(ctx, exchange)
}

type escrowLine struct{ of *sharer }

func viaLine[T any](l escrowLine, call func(*regional.Memory) (T, error)) (answer T, err error) {
	if l.of.dead.Load() || l.of.region.down.Load() {
		return answer, errCut
	}
	time.Sleep(100 * time.Microsecond)
	return call(l.of.region.store.Load())
}

func (l escrowLine) Lease(ctx context.Context, nowMs int64, requests []coordinator.Request) ([]regional.Grant, error) {
	return viaLine(l, func(m *regional.Memory) ([]regional.Grant, error) { return m.Lease(ctx, nowMs, requests) })
}

func (l escrowLine) Refill(ctx context.Context, nowMs int64, refills []regional.Refill) error {
	// One that is on its way when the agent dies still arrives, so that a test can count what it held.
	return l.of.region.store.Load().Refill(ctx, nowMs, refills)
}

func (l escrowLine) Release(ctx context.Context, nowMs int64, ids []regional.BalanceID) ([]regional.Balance, error) {
	return viaLine(l, func(m *regional.Memory) ([]regional.Balance, error) { return m.Release(ctx, nowMs, ids) })
}

func (l escrowLine) Overdraw(ctx context.Context, nowMs int64, o regional.Overdraft) (regional.Overdrawn, error) {
	return viaLine(l, func(m *regional.Memory) (regional.Overdrawn, error) { return m.Overdraw(ctx, nowMs, o) })
}

func (l escrowLine) Swap(ctx context.Context, nowMs int64, swaps []regional.Swap) ([]regional.Record, error) {
	records, err := viaLine(l, func(m *regional.Memory) ([]regional.Record, error) { return m.Swap(ctx, nowMs, swaps) })
	if loses := l.of.losesReply.Load(); err == nil && loses != nil && swaps[0].Data != "" && (*loses)() {
		return nil, errCut
	}
	return records, err
}
