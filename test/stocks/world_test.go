package stocks

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/ideal"
	"github.com/tranche/tranche/regional"
)

const roundTrip = 100 * time.Millisecond

// world is a store, some agents a round trip away, and a record of what they admitted.
type world struct {
	t      *testing.T
	config federate.Config
	store  atomic.Pointer[memcoord.Coordinator]
	agents []*agent
	// smallCosts keeps random calls far below the whole stock.
	smallCosts bool
	// tamper, if set, changes each request on its way to the store. missed reports a broken property.
	tamper atomic.Pointer[func(*coordinator.StockRequest)]
	missed func(format string, args ...any)
	// troubles are in order of time.
	troubles []trouble
	// running counts the callers and the late messages.
	running sync.WaitGroup

	mu       sync.Mutex
	random   *rand.Rand
	admitted map[string][]admission
	// byKey has the refunds that named no call, until assignRefunds gives them one.
	byKey []keyRefund
	// debts has refunds too, as negative amounts.
	debts   map[account][]coordinator.Debt
	audited map[step]bool
}

type agent struct {
	*federate.Limiter
	link   *link
	escrow regional.RegionalEscrow
	// refuser is in the same group. It denies every call, after a trip.
	refuser *federate.Limiter
	// far is made when it is first needed. The world's lock guards it.
	far *federate.Limiter
}

// admission is a call, and the agent that admitted it.
type admission struct {
	ideal.Call
	by *agent
}

// newWorld must be called in a synctest bubble. Each of escrows is an agent's, or nil.
func newWorld(t *testing.T, seed uint64, config federate.Config, escrows ...regional.RegionalEscrow) *world {
	w := &world{t: t, missed: t.Errorf, config: config, random: rand.New(rand.NewPCG(seed, 1)), admitted: map[string][]admission{}}
	w.debts, w.audited = map[account][]coordinator.Debt{}, map[step]bool{}
	w.store.Store(memcoord.New())
	if escrows == nil {
		escrows = make([]regional.RegionalEscrow, 3)
	}
	for _, escrow := range escrows {
		w.agents = append(w.agents, w.start(escrow))
	}
	time.Sleep(2 * roundTrip)
	return w
}

func (w *world) start(escrow regional.RegionalEscrow) *agent {
	config, l := w.config, &link{world: w, escrow: escrow}
	config.Escrow, config.Region = escrow, fmt.Sprint("region-", len(w.agents))
	limiter, err := federate.New(l, config)
	if err != nil {
		w.t.Fatal(err)
	}
	w.t.Cleanup(func() {
		_ = limiter.Close()
		w.running.Wait()
	})
	// Set would wait on a lock while the agent closes, and that stops fake time. So it is called now.
	refuser, err := limiter.Group().Set(federate.Config{Name: "refuser", Window: time.Hour, Mode: federate.Strict})
	if err != nil {
		w.t.Fatal(err)
	}
	return &agent{Limiter: limiter, refuser: refuser, link: l, escrow: escrow}
}

func (w *world) float() float64 {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.random.Float64()
}

func (w *world) upTo(most time.Duration) time.Duration {
	return time.Duration(w.float() * float64(most))
}

func (w *world) rule() ideal.Rule {
	c := &w.config
	return ideal.Rule{Algorithm: coordinator.Algorithm(c.Algorithm), Limit: c.Limit, Burst: cmp.Or(c.Burst, c.Limit), Window: c.Window}
}

// refill is how long an empty stock takes to be whole.
func (w *world) refill() time.Duration {
	if w.config.Algorithm == federate.Concurrency {
		return w.config.TTL
	}
	return time.Duration(float64(w.config.Window) * float64(w.rule().Stock()) / float64(w.config.Limit))
}

func (w *world) record(a *agent, key string, call ideal.Call) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if call.Cost > 0 {
		w.admitted[key] = append(w.admitted[key], admission{call, a})
	}
}

func (w *world) check(a *agent, key string, cost int64) federate.Decision {
	began := time.Now()
	decision, err := a.Check(w.t.Context(), key, cost)
	if err != nil && !errors.Is(err, federate.ErrClosed) {
		w.t.Error(err)
	}
	if decision.Remaining < 0 || decision.Remaining > decision.Limit {
		w.t.Errorf("remaining is outside the limit: %+v", decision)
	}
	if decision.Allowed {
		w.record(a, key, ideal.Call{Began: began, Ended: time.Now(), Cost: cost})
	}
	return decision
}

// drain makes calls in a row until one is denied, and returns how many were admitted and the denial.
func (w *world) drain(a *agent, key string) (admitted int64, denial federate.Decision) {
	for {
		if denial = w.check(a, key, 1); !denial.Allowed {
			return admitted, denial
		}
		if admitted++; admitted > 20*w.rule().Stock() {
			w.t.Errorf("%d calls in a row were admitted", admitted)
			return admitted, denial
		}
	}
}

// seat has every agent take its seat.
func (w *world) seat() {
	for i, a := range w.agents {
		w.check(a, fmt.Sprint("first call of ", i), 0)
	}
	time.Sleep(time.Second)
}

func (w *world) spent(key string) (cost int64) {
	for _, call := range w.admitted[key] {
		cost += call.net()
	}
	return cost
}

func (w *world) judge() {
	w.t.Helper()
	w.assignRefunds()
	for key, admissions := range w.admitted {
		var calls []ideal.Call
		for _, call := range admissions {
			calls = append(calls, w.withLateRefunds(call))
		}
		if verdict := w.rule().Judge(calls); verdict.Overshoot() > 0 {
			w.missed("key %q: %v", key, verdict)
		}
	}
}

// loseStore replaces the store with an empty one, and shows it the old epoch, as a coordinator
// does from its data directory. Otherwise a new agent that came first would find no fence.
func (w *world) loseStore() {
	before, err := w.store.Load().Lease(w.t.Context(), coordinator.Batch{})
	empty := memcoord.New()
	if err == nil {
		_, err = empty.Lease(w.t.Context(), coordinator.Batch{Seen: before.Epochs})
	}
	if err != nil {
		w.t.Error(err)
	}
	w.store.Store(empty)
}

var errLost = errors.New("the message was lost")

// link is an agent's line to the store.
type link struct {
	world  *world
	escrow regional.RegionalEscrow
	cut    atomic.Bool
	// lossy drops, delays and repeats some messages.
	lossy    atomic.Bool
	requests atomic.Int64
}

func (l *link) Lease(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	w := l.world
	l.requests.Add(int64(len(batch.Stocks)))
	if tamper := w.tamper.Load(); tamper != nil {
		batch.Stocks = slices.Clone(batch.Stocks)
		for i := range batch.Stocks {
			(*tamper)(&batch.Stocks[i])
		}
	}
	if l.lossy.Load() && w.float() < 0.1 {
		w.running.Go(func() {
			time.Sleep(w.upTo(5 * time.Second))
			_, _ = l.deliver(context.Background(), batch)
		})
	}
	if err := l.cross(ctx); err != nil {
		return coordinator.Result{}, err
	}
	result, err := l.deliver(ctx, batch)
	if err != nil {
		if errors.Is(err, coordinator.ErrInvalid) {
			w.t.Error(err)
		}
		return result, err
	}
	return result, l.cross(ctx)
}

func (l *link) deliver(ctx context.Context, batch coordinator.Batch) (coordinator.Result, error) {
	result, err := l.world.store.Load().Lease(ctx, batch)
	for i := range result.Stocks {
		l.world.audit(l, &batch.Stocks[i], &result.Stocks[i])
	}
	return result, err
}

func (l *link) cross(ctx context.Context) error {
	w, lossy := l.world, l.lossy.Load()
	delay := roundTrip/2 + w.upTo(time.Millisecond)
	if lossy && w.float() < 0.1 {
		delay += w.upTo(time.Second)
	}
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(delay):
	}
	if l.cut.Load() || lossy && w.float() < 0.1 {
		return errLost
	}
	return nil
}

func bucket(perSecond, burst int64) federate.Config {
	return federate.Config{Algorithm: federate.Bucket, Limit: perSecond, Window: time.Second, Burst: burst}
}

func sliding(limit int64, window time.Duration) federate.Config {
	return federate.Config{Algorithm: federate.Sliding, Limit: limit, Window: window}
}

func permits(limit int64, ttl time.Duration) federate.Config {
	return federate.Config{Algorithm: federate.Concurrency, Limit: limit, TTL: ttl}
}

func describe(c federate.Config) string {
	return fmt.Sprintf("%v %d per %v burst %d", coordinator.Algorithm(c.Algorithm), c.Limit, c.Window+c.TTL, c.Burst)
}

// regions returns the escrows of six agents in three regions.
func regions() (escrows []regional.RegionalEscrow) {
	for range 3 {
		escrow := regional.NewMemory()
		escrows = append(escrows, escrow, escrow)
	}
	return escrows
}
