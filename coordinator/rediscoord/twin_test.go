package rediscoord

import (
	"errors"
	"flag"
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/redis/go-redis/v9"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/internal/store/stockmem"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

var (
	twinSeed  = flag.Uint64("twin.seed", 1, "seeds the comparison of the Lua and Go ledgers")
	twinSteps = flag.Int("twin.steps", 100_000, "requests in the comparison of the Lua and Go ledgers")
)

// fakeTimeScript is the real script, with the test's clock and epochs.
var fakeTimeScript = redisstore.NewScript("coord", int(coordinator.NewestLevel),
	"server.nowMs = tonumber(call('GET', 'now')); drawID = function(seed) return seed end",
	redisledger.Lua(), redisledger.SeatsLua(), redisledger.StocksLua(), metaLua, leaseLua, callsLua)

// twins gives every call to both ledgers, and fails the test when they differ.
type twins struct {
	t      *testing.T
	client *redis.Client
	lua    *Coordinator
	meta   ledger.Meta
	books  ledger.Books
	stocks stockmem.Stocks

	nowMs       int64
	incarnation int
	// Epochs are numbered, so that both twins draw the same ones.
	draws uint64
}

func newTwins(t *testing.T, level coordinator.Level) *twins {
	t.Helper()
	w := &twins{t: t, nowMs: 8_000_000_000_000, client: redis.NewClient(&redis.Options{Addr: fleettest.New(t).Redis().Addr, ReadTimeout: patience})}
	t.Cleanup(func() { _ = w.client.Close() })
	store, err := redisstore.Wrap(w.client, redisstore.Settings{Timeout: patience}, fakeTimeScript)
	fleettest.Must(t, err)
	w.lua = &Coordinator{store: store}
	w.lua.partitions = []*partition{{Partition: store.Partitions()[0], whole: w.lua, random: w.random}}
	w.meta.Level = level
	w.lua.StartAt(level)
	w.advance(0)
	return w
}

func (w *twins) random() uint64 { return w.draws * 0x9E3779B97F4A7C15 }

func (w *twins) advance(ms int64) {
	w.nowMs += ms
	fleettest.Must(w.t, w.client.Set(w.t.Context(), "now", w.nowMs, 0).Err())
}

func (w *twins) restart() {
	w.incarnation++
	fleettest.Must(w.t, w.client.HSet(w.t.Context(), w.lua.partitions[0].Key("header"), "incarnation", "an earlier one").Err())
}

func (w *twins) reading() ledger.Reading {
	w.draws++
	return ledger.Reading{NowMs: w.nowMs, Incarnation: strconv.Itoa(w.incarnation), Fresh: coordinator.NewEpoch(0, w.random())}
}

func (w *twins) lease(batch coordinator.Batch) coordinator.Result {
	w.t.Helper()
	want, wantErr := ledger.Lease(&w.meta, &w.books, &batch, w.reading())
	w.books.Expire(w.meta.ClockMs)
	w.stocks.Expire(w.meta.ClockMs)
	got, err := w.lua.Lease(w.t.Context(), batch)
	if err != nil || wantErr != nil {
		if !errors.Is(err, coordinator.ErrClockJump) || wantErr == nil || err.Error() != wantErr.Error() {
			w.t.Fatalf("Lua's error is %v, and Go's %v", err, wantErr)
		}
		return want
	}
	if got.NowMs != want.NowMs || !slices.Equal(got.Epochs, want.Epochs) {
		w.t.Fatalf("Lua is at %d in %x, and Go at %d in %x", got.NowMs, got.Epochs, want.NowMs, want.Epochs)
	}
	for i, r := range batch.Requests {
		if got.Replies[i] != want.Replies[i] {
			w.t.Fatalf("for %+v\nLua replied %+v\n Go replied %+v", r, got.Replies[i], want.Replies[i])
		}
	}
	w.sameSeats(batch.Seats, got.Seats, want.Seats)
	want.Stocks = w.stocks.Lease(&w.meta, &batch)
	w.sameStocks(batch.Stocks, got.Stocks, want.Stocks)
	return want
}

func (w *twins) sameSeats(seats []coordinator.SeatRequest, got, want []coordinator.SeatReply) {
	w.t.Helper()
	same := func(a, b coordinator.Recalls) bool {
		return a.Epoch == b.Epoch && a.Length == b.Length && a.From == b.From && slices.Equal(a.Keys, b.Keys)
	}
	for i, s := range seats {
		if lua, twin := got[i], want[i]; lua.Outcome != twin.Outcome || lua.Share != twin.Share || lua.Seated != twin.Seated || lua.Seats != twin.Seats ||
			!slices.EqualFunc(lua.Lists, twin.Lists, same) {
			w.t.Fatalf("for %+v\nRedis replied %+v\n   Go replied %+v", s, lua, twin)
		}
	}
}

func (w *twins) fence(order coordinator.FenceOrder) {
	w.t.Helper()
	w.meta.Fence(order, w.reading())
	w.books.Expire(w.meta.ClockMs)
	w.stocks.Expire(w.meta.ClockMs)
	fleettest.Must(w.t, w.lua.Fence(w.t.Context(), order))
}

// compareStores checks that both hold the same bytes, and nothing else.
func (w *twins) compareStores() {
	w.t.Helper()
	w.lease(coordinator.Batch{})
	ctx, p := w.t.Context(), w.lua.partitions[0]
	want, got := map[string]map[string]string{}, map[string]map[string]string{}
	for id := range w.books.IDs() {
		records := map[string]string{}
		for key, record := range w.books.Records(id) {
			records[key] = string(record)
		}
		if id.Seats {
			want[redisledger.SeatsKey(p.Partition, id.Policy, id.Window)] = records
		} else {
			want[redisledger.BookKey(p.Partition, id.Policy, id.Window)] = records
		}
	}
	for _, key := range w.client.Keys(ctx, p.Key("*:*")).Val() {
		got[key] = w.stored(key)
	}
	w.addStocks(want)
	if info := w.client.Info(ctx, "keyspace").Val(); !strings.Contains(info, "expires=0,") {
		w.t.Fatalf("a key has a TTL: %s", info)
	}
	if !maps.EqualFunc(want, got, maps.Equal) {
		w.t.Fatalf("records differ (-Go +Lua):\n%s", cmp.Diff(want, got))
	}
	meta, err := p.meta(ctx)
	fleettest.Must(w.t, err)
	if m := &w.meta; meta.Level != m.Level || meta.LostAtMs != m.LostAtMs || !maps.Equal(meta.Orders, m.Orders) || !slices.Equal(meta.Regions, m.Regions) {
		w.t.Fatalf("Lua's header is %+v\n and Go's %+v", meta, w.meta)
	}
}

// chaos draws requests that are mostly those of honest holders.
type chaos struct {
	*rand.Rand
	*twins
	holders  []coordinator.HolderID
	accounts map[accountID]coordinator.Reply
	cursors  map[accountID][]coordinator.Cursor
	epochs   []coordinator.Epoch
	met      map[string]int
}

type accountID struct {
	book   ledger.BookID
	key    string
	holder coordinator.HolderID
}

var chaosPolicies = []struct {
	name            string
	windowMs, limit int64
}{
	{"small", 1000, 7},
	{"plain", 60_000, 1000},
	{"huge", 20_000, coordinator.MaxLimit},
	{"long\x00:{x}", 2 * hourMs, coordinator.MaxLimit - 11},
}

func (c *chaos) oneIn(n int) bool { return c.IntN(n) == 0 }

// amount is up to most, and as often tiny as large.
func (c *chaos) amount(most int64) int64 {
	if c.oneIn(3) {
		return 0
	}
	return c.Int64N(most>>[]int{0, 1, 3, 5, c.IntN(50)}[c.IntN(5)] + 2)
}

func (c *chaos) request() coordinator.Request {
	policy := chaosPolicies[c.IntN(len(chaosPolicies))]
	startMs := c.nowMs - c.nowMs%policy.windowMs + policy.windowMs*[]int64{0, 0, 0, 0, 0, 0, 0, 1, 2, -1}[c.IntN(10)]
	r := coordinator.Request{
		Policy: policy.name, Key: []string{"", "a", "b", "c\xff", "weighted", "advanced"}[c.IntN(6)],
		Window: coordinator.Window{StartMs: startMs, EndMs: startMs + policy.windowMs},
		Holder: c.holders[c.IntN(1+c.IntN(len(c.holders)))], OnlyIfCurrent: c.oneIn(10), Close: c.oneIn(25),
		Terms: coordinator.Terms{
			Limit: policy.limit, HorizonMs: 2000 + c.amount(30_000), PastHorizonMs: c.amount(30_000),
			MaxKeys: c.amount(12), ResumeOnLoss: !c.oneIn(4), SetAside: c.setAside(),
		},
	}
	if c.oneIn(20) {
		r.Terms.Limit = min(c.amount(policy.limit), coordinator.MaxLimit)
	}
	last := c.accounts[accountID{ledger.BookOf(&r), r.Key, r.Holder}]
	r.Have, r.Epoch = last.Granted, last.Epoch
	above := func(most int64) int64 { return min(r.Have+c.amount(most), coordinator.MaxTotal) }
	r.Least, r.Need, r.Want = above(policy.limit/16), above(policy.limit/8), above(policy.limit)
	r.Returned = max(r.Have-c.amount(r.Have), 0)
	if r.Key == "advanced" || c.oneIn(20) {
		r.Advance = above(policy.limit)
	}
	if r.Key == "weighted" || c.oneIn(50) {
		r.Weight = min(c.amount(coordinator.MaxWeight), coordinator.MaxWeight)
	}
	if c.oneIn(6) {
		r.Spent = above(policy.limit / 4)
		r.Adopts = r.Spent%3 == 0
	}
	if c.oneIn(2) && r.Key != "weighted" {
		// Modest requests, on keys that stay off the list for a while.
		r.Key, r.Terms.MaxKeys = strconv.Itoa(c.IntN(400)), 0
		r.Have, r.Returned, r.Least, r.Need, r.Want = 0, 0, 0, c.amount(policy.limit), c.amount(policy.limit/2)
	} else if r.Window.StartMs/policy.windowMs%3 != 0 {
		// A cap that is reached ends the list, so most windows have none.
		r.Terms.MaxKeys = 0
	}
	if c.oneIn(100) {
		r.Have, r.Epoch = coordinator.MaxTotal-c.amount(coordinator.MaxLimit), 0
		r.Need, r.Returned = coordinator.MaxTotal, r.Have-c.amount(r.Have-2)
	}
	return r
}

func (c *chaos) batch() coordinator.Batch {
	batch := coordinator.Batch{Region: []string{"", "east", "west\xff", strconv.Itoa(c.IntN(600))}[c.IntN(4)]}
	for range c.IntN(48) {
		batch.Requests = append(batch.Requests, c.request())
	}
	for range c.IntN(8) {
		batch.Seats = append(batch.Seats, c.seat())
	}
	if len(c.epochs) > 0 {
		batch.Seen = []coordinator.Epoch{0, c.epochs[c.IntN(len(c.epochs))], c.epochs[len(c.epochs)-1]}
	}
	if c.oneIn(200) {
		batch.Seen = append(batch.Seen, coordinator.NewEpoch(uint8(c.IntN(3)), c.Uint64()))
	}
	if c.oneIn(2) {
		batch.EstimateMs = c.nowMs - c.Int64N(200_000)
	}
	return batch
}

func (c *chaos) disturb() {
	switch {
	case c.oneIn(100):
		c.advance(c.Int64N(900_000))
	case c.oneIn(50):
		c.advance(-c.Int64N(3000))
	default:
		c.advance(c.amount(1000))
	}
	switch order := (coordinator.FenceOrder{Action: coordinator.FenceAction(1 + c.IntN(4))}); {
	case c.meta.Epoch != 0 && c.oneIn(200):
		c.restart()
	case c.oneIn(40):
		c.fence(coordinator.FenceOrder{Action: coordinator.LiftFence})
	case c.oneIn(39):
		if order.Action <= coordinator.LiftFence && !c.oneIn(4) {
			order.Policy = chaosPolicies[c.IntN(len(chaosPolicies))].name
		}
		c.fence(order)
	case c.oneIn(50):
		c.compareStores()
	}
}

func TestLuaAgreesWithGo(t *testing.T) {
	t.Logf("-twin.seed %d", *twinSeed)
	c := chaos{Rand: rand.New(rand.NewPCG(*twinSeed, 0)), twins: newTwins(t, coordinator.FirstLevel), accounts: map[accountID]coordinator.Reply{}}
	c.cursors, c.met = map[accountID][]coordinator.Cursor{}, map[string]int{}
	c.holders = []coordinator.HolderID{1, 1<<64 - 1, 1 << 32, 1<<53 + 1, 1 << 53}
	for range 8 {
		c.holders = append(c.holders, coordinator.HolderID(c.Uint64()|1))
	}
	met := c.met
	for steps := 0; steps < *twinSteps; {
		if steps > *twinSteps/10 && !c.meta.HasSeats() {
			c.raise()
		}
		c.disturb()
		batch := c.batch()
		result := c.lease(batch)
		if result.Epochs == nil {
			met["clock jump"]++
			continue
		}
		c.epochs = slices.Compact(append(c.epochs, result.Epochs...))
		c.noteSeats(&batch, &result)
		for i, reply := range result.Replies {
			r := &batch.Requests[i]
			steps++
			met[reply.Outcome.String()]++
			if reply.Outcome == coordinator.Served || reply.Outcome == coordinator.Retired {
				c.accounts[accountID{ledger.BookOf(r), r.Key, r.Holder}] = reply
			}
			for name, value := range map[string]int64{"grant": reply.Granted - r.Have, "advance": reply.AdvanceShare, "guarantee": reply.Guarantee} {
				if value > coordinator.MaxLimit/10 {
					met["huge "+name]++
				}
			}
		}
	}
	c.compareStores()
	t.Log(met)
	for _, name := range []string{
		"served", "window over", "too early", "fenced", "retired", "too many keys", "clock jump", "huge grant", "huge advance", "huge guarantee",
		"seat served", "seat fenced", "seat too early", "seat window over", "share", "no share", "joined a seat", "closed",
		"new epoch", "recalls read", "page read", "every key", "recalled", "awaited", "unanswered", "report cleared",
	} {
		if met[name] == 0 {
			t.Errorf("no step was of the kind %q", name)
		}
	}
}

// Random steps do not reach the bounds on holders and on remembered epochs.
func TestLuaAgreesWithGoAtTheBounds(t *testing.T) {
	w, random := newTwins(t, coordinator.NewestLevel), rand.New(rand.NewPCG(*twinSeed, 0))
	r := need("crowded", 0, 1)
	r.Window = coordinator.Window{StartMs: w.nowMs, EndMs: w.nowMs + hourMs}
	r.Terms.Limit, r.Advance = coordinator.MaxLimit, coordinator.MaxLimit/3000
	for range 42 {
		var batch coordinator.Batch
		for range 100 {
			r.Holder = coordinator.HolderID(random.Uint64() | 1)
			batch.Requests = append(batch.Requests, r)
		}
		w.lease(batch)
		w.advance(1)
	}
	if holders := w.books.Get(ledger.BookOf(&r), r.Key).Holders(); holders >= 4200 {
		t.Errorf("all %d holders were kept, so the bound was not reached", holders)
	}
	w.compareStores()

	first := w.meta.Epoch
	for range 4 {
		seen := make([]coordinator.Epoch, 200)
		for i := range seen {
			seen[i] = coordinator.NewEpoch(0, random.Uint64())
		}
		w.lease(coordinator.Batch{Seen: seen})
		w.lease(coordinator.Batch{Seen: []coordinator.Epoch{first, seen[0]}})
	}
	w.compareStores()
}
