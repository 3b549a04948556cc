package rediscoord

import (
	"math/rand/v2"
	"reflect"
	"strconv"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func (w *twins) sameStocks(requests []coordinator.StockRequest, got, want []coordinator.StockReply) {
	w.t.Helper()
	if len(got) != len(want) {
		w.t.Fatalf("Lua gave %d stock replies, and Go %d", len(got), len(want))
	}
	for i := range want {
		if !reflect.DeepEqual(got[i], want[i]) {
			w.t.Fatalf("for %+v\nLua replied %+v\n Go replied %+v", requests[i], got[i], want[i])
		}
	}
}

// stored reads a hash, or the sorted set of a stock's idle times.
func (w *twins) stored(key string) map[string]string {
	if !strings.HasPrefix(key, w.lua.partitions[0].Key("idle:")) {
		return w.client.HGetAll(w.t.Context(), key).Val()
	}
	times := map[string]string{}
	for _, member := range w.client.ZRangeWithScores(w.t.Context(), key, 0, -1).Val() {
		times[member.Member.(string)] = strconv.FormatInt(int64(member.Score), 10)
	}
	return times
}

// addStocks adds what Redis should hold of Go's stocks.
func (w *twins) addStocks(want map[string]map[string]string) {
	for id, all := range w.stocks.All() {
		records, times := map[string]string{}, map[string]string{}
		for key, record := range all {
			records[key], times[key] = string(record), strconv.FormatInt(record.IdleAtMs(), 10)
		}
		key := redisledger.StockKey(w.lua.partitions[0].Partition, id)
		want[key], want[strings.Replace(key, ":stock:", ":idle:", 1)] = records, times
	}
}

var chaosStocks = []struct {
	coordinator.StockID
	limit, refillUs, setAside int64
}{
	{coordinator.StockID{Policy: "small", Algorithm: coordinator.TokenBucket, WindowMs: 1000}, 7, 333_334, 0},
	{coordinator.StockID{Policy: "plain", Algorithm: coordinator.TokenBucket, WindowMs: 60_000}, 1000, 5_000_000, half},
	{coordinator.StockID{Policy: "huge", Algorithm: coordinator.TokenBucket, WindowMs: 20_000}, coordinator.MaxLimit, 19_999_999, half},
	{coordinator.StockID{Policy: "long\x00:{x}", Algorithm: coordinator.TokenBucket, WindowMs: hourMs}, coordinator.MaxLimit - 11, 1 << 50, tenth},
	{coordinator.StockID{Policy: "small", Algorithm: coordinator.SlidingWindow, WindowMs: 1}, 1, 1000, 0},
	{coordinator.StockID{Policy: "plain", Algorithm: coordinator.SlidingWindow, WindowMs: 7000}, 1000, 7_000_000, half},
	{coordinator.StockID{Policy: "huge", Algorithm: coordinator.SlidingWindow, WindowMs: 20_000}, coordinator.MaxLimit - 1, 20_000_000, tenth},
	{coordinator.StockID{Policy: "plain", Algorithm: coordinator.Concurrency}, 20, 0, 0},
	{coordinator.StockID{Policy: "huge", Algorithm: coordinator.Concurrency}, coordinator.MaxLimit, 0, 0},
}

type partID struct {
	stock  coordinator.StockID
	key    string
	holder coordinator.HolderID
}

type exchange struct {
	request coordinator.StockRequest
	reply   coordinator.StockReply
}

// stockChaos draws stock requests that mostly follow from the holder's last reply.
type stockChaos struct {
	chaos
	last map[partID]exchange
}

func (c *stockChaos) upTo(most int64) int64 { return min(c.amount(most), most) }

func (c *stockChaos) debts(most, windowMs int64) (debts []coordinator.Debt) {
	for c.oneIn(3) {
		debts = append(debts, coordinator.Debt{
			Amount: max(c.upTo(most), 1), Progress: []float64{0, c.Float64(), 1e-18, 1 - 1e-16}[c.IntN(4)],
			BackAtMs: c.nowMs - windowMs/4 + c.Int64N(2*windowMs+1),
		})
	}
	return debts
}

func (c *stockChaos) stockRequest() coordinator.StockRequest {
	stock := chaosStocks[c.IntN(len(chaosStocks))]
	r := coordinator.StockRequest{
		Stock: stock.StockID, Key: []string{"", "", "a", "a", "c\xff", strconv.Itoa(c.IntN(30))}[c.IntN(6)],
		Holder: c.holders[c.IntN(1+c.IntN(len(c.holders)))], RefillUs: stock.refillUs,
		Terms: coordinator.Terms{Limit: stock.limit, HorizonMs: 2000, MaxKeys: c.amount(12), ResumeOnLoss: c.oneIn(100), SetAside: stock.setAside},
	}
	switch c.IntN(100) {
	case 0, 1:
		r.Terms.Limit = c.upTo(stock.limit)
	case 2, 3:
		r.RefillUs = c.upTo(stock.refillUs)
	case 4, 5:
		r.Terms.HorizonMs, r.Terms.PastHorizonMs = c.amount(9000), c.amount(9000)
	case 6:
		r.Terms.SetAside = c.setAside()
	}
	last := c.last[partID{r.Stock, r.Key, r.Holder}]
	if r.Key == "" {
		r.Seat = coordinator.StockSeat{
			ID: c.holders[c.IntN(4)], Share: []int64{0, tenth, tenth, tenth, 1 + c.Int64N(half)}[c.IntN(5)], Close: c.oneIn(30),
			Seated: last.reply.Seat.Share > 0, Read: last.reply.Seat.Length,
		}
		r.Seat.Settled = r.Seat.Read - c.upTo(r.Seat.Read)
		return r
	}
	if last.request.Holder != 0 && c.oneIn(8) {
		last.request.Step = max(last.request.Step-c.Int64N(2), 0)
		return last.request
	}
	r.Step, r.Hold = last.request.Step+1, last.reply.Kept+last.reply.Granted
	if c.oneIn(3) {
		r.Hold = c.upTo([]int64{r.Hold, r.Hold, stock.limit}[c.IntN(3)])
	}
	r.Spare, r.Want, r.Demand = c.upTo(r.Hold), c.upTo(stock.limit), c.upTo(coordinator.MaxWeight)
	for c.oneIn(2) {
		r.Calls = append(r.Calls, coordinator.Calls{Cost: max(c.upTo(stock.limit/2), 1), Count: max(c.upTo([]int64{3, coordinator.MaxLimit}[c.IntN(2)]), 1)})
	}
	r.Debts, r.Refunds = c.debts(stock.limit, stock.WindowMs), c.debts(stock.limit, stock.WindowMs)
	r.RefundByMs = c.nowMs - 200 + c.Int64N(2400)
	return r
}

func (c *stockChaos) note(r *coordinator.StockRequest, reply *coordinator.StockReply) {
	id := partID{r.Stock, r.Key, r.Holder}
	last := c.last[id]
	c.last[id] = exchange{*r, *reply}
	c.met[reply.Outcome.String()]++
	for name, happened := range map[string]bool{
		"huge charge": reply.Charged > coordinator.MaxLimit/10, "huge part": reply.Granted > coordinator.MaxLimit/10,
		"repeat": r.Step == last.request.Step && reply.Charged > 0, "kept": reply.Kept > 0, "asked back": reply.Most < reply.Kept,
		"expired": reply.Outcome == coordinator.Served && r.Hold > 0 && reply.Kept == 0, "rivals": reply.Rivals > 1,
		"progress": len(reply.Debts) == 1 && reply.Debts[0].Progress > 0, "slots": len(reply.Debts) > 3,
		"recalled": r.Key != "" && reply.Outcome == coordinator.Served && reply.PauseMs > 0, "recalls read": len(reply.Seat.Recalls) > 1,
		"share": reply.Seat.Share > 0, "no share": reply.Seat.Seats > 0 && reply.Seat.Share == 0,
		"seat paused": reply.Seat.Share > 0 && reply.PauseMs > 0, "closed": r.Seat.Close && reply.Outcome == coordinator.Served,
	} {
		if happened {
			c.met[name]++
		}
	}
}

func TestLuaAgreesWithGoOnStocks(t *testing.T) {
	t.Logf("-twin.seed %d", *twinSeed)
	c := stockChaos{last: map[partID]exchange{}}
	c.Rand, c.twins, c.met = rand.New(rand.NewPCG(*twinSeed, 0)), newTwins(t, coordinator.FirstLevel), map[string]int{}
	c.holders = []coordinator.HolderID{1, 1<<64 - 1, 1 << 32, 1<<53 + 1, 1 << 53}
	for steps, all := 0, *twinSteps/4; steps < all; {
		if steps > all/100 && !c.meta.HasSeats() {
			c.raise()
		}
		if c.oneIn(2) {
			c.disturb()
		}
		batch := coordinator.Batch{Region: []string{"", "east", "west"}[c.IntN(3)]}
		if c.oneIn(10) {
			batch = c.batch()
		}
		for range c.IntN(40) {
			batch.Stocks = append(batch.Stocks, c.stockRequest())
		}
		for i, reply := range c.lease(batch).Stocks {
			c.note(&batch.Stocks[i], &reply)
		}
		steps += len(batch.Stocks)
	}
	c.compareStores()
	t.Log(c.met)
	for _, name := range []string{
		"served", "fenced", "retired", "too many keys", "unavailable", "huge charge", "huge part", "repeat", "kept", "asked back", "expired",
		"rivals", "progress", "slots", "recalled", "recalls read", "share", "no share", "seat paused", "closed",
	} {
		if c.met[name] == 0 {
			t.Errorf("no step was of the kind %q", name)
		}
	}
}

// Random steps do not reach the bounds on recalls and on sitters.
func TestLuaAgreesWithGoAtAStocksBounds(t *testing.T) {
	const over = 1030
	w := newTwins(t, coordinator.NewestLevel)
	each := func(request func(i int) coordinator.StockRequest) (last coordinator.StockReply) {
		for first := 0; first < over; first += over / 2 {
			var batch coordinator.Batch
			for i := range over / 2 {
				batch.Stocks = append(batch.Stocks, request(first+i))
			}
			last = w.lease(batch).Stocks[over/2-1]
		}
		return last
	}
	poll := coordinator.Batch{Stocks: []coordinator.StockRequest{stockSeat(1)}}
	w.lease(poll)
	each(func(i int) coordinator.StockRequest {
		r := spend(strconv.Itoa(i), 1, limit)
		r.Terms.SetAside = half
		return r
	})
	if reply := w.lease(poll).Stocks[0]; len(reply.Seat.Recalls) >= over || reply.PauseMs == 0 {
		t.Errorf("a seat read %d recalls and pauses for %d ms, so none was dropped", len(reply.Seat.Recalls), reply.PauseMs)
	}
	last := each(func(i int) coordinator.StockRequest {
		r := stockSeat(coordinator.HolderID(2 + i))
		r.Seat.ID, r.Seat.Share = 2, half
		return r
	})
	if last.Outcome != coordinator.Retired {
		t.Errorf("the last of %d sitters was %v", over, last.Outcome)
	}
	w.compareStores()
}

func TestLuaAgreesWithGoOnStocksCrowdedByEmptyAccounts(t *testing.T) {
	w := newTwins(t, coordinator.NewestLevel)
	for i := range 50 {
		r := spend("key", coordinator.HolderID(1+i), 1)
		r.Terms.HorizonMs = hourMs
		w.lease(coordinator.Batch{Stocks: []coordinator.StockRequest{r}})
		w.advance(125)
	}
	w.compareStores()
}

func TestIdleStocksLeaveRedisInBoundedSteps(t *testing.T) {
	const keys = 2500
	w := newTwins(t, coordinator.NewestLevel)
	ctx, p := t.Context(), w.lua.partitions[0]
	lease := func(requests ...coordinator.StockRequest) []coordinator.StockReply {
		for i := range requests {
			requests[i].Terms.MaxKeys = keys
		}
		result, err := w.lua.Lease(ctx, coordinator.Batch{Stocks: requests})
		fleettest.Must(t, err)
		return result.Stocks
	}
	wantStored := func(want int64) {
		t.Helper()
		if stored := w.client.HLen(ctx, redisledger.StockKey(p.Partition, bucket)).Val(); stored != want {
			t.Fatalf("%d records are stored, want %d", stored, want)
		}
	}
	for first := 0; first < keys; first += 500 {
		var requests []coordinator.StockRequest
		for i := range 500 {
			requests = append(requests, spend(strconv.Itoa(first+i), 1, 1))
		}
		lease(requests...)
	}
	w.advance(hourMs/limit - 1)
	if outcome := lease(spend("new", 1, 1))[0].Outcome; outcome != coordinator.TooManyKeys {
		t.Errorf("a key above the cap was %v", outcome)
	}
	wantStored(keys + 1)

	w.advance(100)
	if outcome := lease(spend("new", 1, limit))[0].Outcome; outcome != coordinator.Served {
		t.Errorf("with every key idle, a new one was %v", outcome)
	}
	wantStored(keys + 2 - 1002)
	// The stored clock decides, and calls without stocks sweep too.
	w.advance(-hourMs)
	lease()
	wantStored(keys + 2 - 2002)
	lease()
	wantStored(2)

	w.advance(3 * hourMs)
	lease()
	if left := w.client.Keys(ctx, p.Key("*")).Val(); len(left) != 1 {
		t.Errorf("the keys %q are left, want only the header", left)
	}
}

func TestAFullServerRecoversWhenStocksAreIdle(t *testing.T) {
	w := newTwins(t, coordinator.NewestLevel)
	var batch coordinator.Batch
	for i := range 200 {
		batch.Stocks = append(batch.Stocks, spend(strconv.Itoa(i), 1, 1))
	}
	w.lease(batch)
	w.advance(hourMs/limit + 100)
	fleettest.Must(t, w.client.ConfigSet(t.Context(), "maxmemory", "1").Err())
	w.lease(coordinator.Batch{})
	fleettest.Must(t, w.client.ConfigSet(t.Context(), "maxmemory", "0").Err())
	w.compareStores()
}
