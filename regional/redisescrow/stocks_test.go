package redisescrow

import (
	"errors"
	"math/rand/v2"
	"reflect"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/store/redisledger"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/redisfixture"
	"github.com/tranche/tranche/regional"
)

const dayMs = 86_400_000

// tenADay asks for all of a bucket's allowance.
func tenADay(key string) coordinator.StockRequest {
	return coordinator.StockRequest{
		Stock: coordinator.StockID{Policy: "api", Algorithm: coordinator.TokenBucket, WindowMs: dayMs}, Key: key,
		Calls: []coordinator.Calls{{Cost: 1, Count: 10}}, Terms: coordinator.Terms{Limit: 10}, RefillUs: 1000 * dayMs,
	}
}

func drawStock(t *testing.T, e *Escrow) regional.StockDraw {
	t.Helper()
	draws, err := e.DrawStocks(t.Context(), nowMs, []coordinator.StockRequest{tenADay("k")})
	fleettest.Must(t, err)
	return draws[0]
}

// fakeTimeScript is the real script, with the test's clock in place of Redis's.
var fakeTimeScript = redisstore.NewScript("escrow", format, "server.nowMs = tonumber(call('GET', 'now'))",
	redisledger.Lua(), redisledger.StocksLua(), balanceLua, recordsLua, callsLua)

func openWithClock(t *testing.T, server *fleet.Redis, query string) (e *Escrow, setClock func(ms int64)) {
	client := redis.NewClient(&redis.Options{Addr: server.Addr, ReadTimeout: patience})
	t.Cleanup(func() { _ = client.Close() })
	setClock = func(ms int64) { fleettest.Must(t, client.Set(t.Context(), "now", ms, 0).Err()) }
	setClock(0)
	store, err := redisstore.Open(server.URL()+"?"+query+slowMachine, fakeTimeScript)
	fleettest.Must(t, err)
	e, err = start(t.Context(), store)
	fleettest.Must(t, err)
	t.Cleanup(func() { _ = e.Close() })
	return e, setClock
}

func randomDraw(random *rand.Rand) coordinator.StockRequest {
	limit := []int64{0, 1, 10, 1000, coordinator.MaxLimit}[random.IntN(5)]
	r := coordinator.StockRequest{
		Stock: coordinator.StockID{Policy: strconv.FormatInt(limit, 10), Algorithm: coordinator.Algorithm(1 + random.IntN(2)), WindowMs: 3000},
		Key:   strconv.Itoa(random.IntN(5)), Holder: 7, Step: random.Int64N(3), Want: limit, RefillUs: 2_999_999,
		Terms: coordinator.Terms{Limit: limit, MaxKeys: random.Int64N(5), HorizonMs: 2000, SetAside: coordinator.WholeLimit / 2},
	}
	for range random.IntN(3) {
		r.Calls = append(r.Calls, coordinator.Calls{Cost: 1 + random.Int64N(limit/3+1), Count: 1 + random.Int64N(3)})
	}
	return r
}

// The memory escrow goes first, on fake time, and Redis is then given the same times.
func TestRedisAgreesWithMemoryOnStocks(t *testing.T) {
	type step struct {
		requests []coordinator.StockRequest
		want     []regional.StockDraw
	}
	steps := make([]step, 500)
	synctest.Test(t, func(t *testing.T) {
		memory, random := regional.NewMemory(), rand.New(rand.NewPCG(*twinSeed, 0))
		for i := range steps {
			time.Sleep(time.Duration(random.Int64N(1<<random.IntN(15))) * time.Millisecond)
			for range 1 + random.IntN(20) {
				steps[i].requests = append(steps[i].requests, randomDraw(random))
			}
			var err error
			steps[i].want, err = memory.DrawStocks(t.Context(), nowMs, steps[i].requests)
			fleettest.Must(t, err)
		}
	})
	e, setClock := openWithClock(t, fleettest.New(t).Redis(), "")
	met := map[string]bool{}
	for _, s := range steps {
		setClock(s.want[0].NowMs)
		got, err := e.DrawStocks(t.Context(), nowMs, s.requests)
		fleettest.Must(t, err)
		for i, want := range s.want {
			if !reflect.DeepEqual(got[i].StockReply, want.StockReply) || got[i].Epoch == 0 {
				t.Fatalf("for %+v\n Redis replied %+v\nmemory replied %+v", s.requests[i], got[i], want)
			}
			met[want.Outcome.String()+" "+strconv.FormatBool(want.Charged > 0)] = true
		}
	}
	if !met["served true"] || !met["served false"] || !met["too many keys false"] {
		t.Errorf("the draws were only %v", met)
	}
}

func TestStocksGoByRedissHighestClock(t *testing.T) {
	server := fleettest.New(t).Redis()
	e, setClock := openWithClock(t, server, "")
	for _, step := range []struct{ clockMs, charged int64 }{
		{nowMs, 10}, {nowMs + dayMs/2 + 10, 5}, {nowMs - 9*dayMs, 0}, {nowMs + dayMs/2 + 10, 0}, {nowMs + dayMs + 10, 5},
	} {
		setClock(step.clockMs)
		// A caller's clock ends windows, and must not end stocks.
		_, err := e.Epochs(t.Context(), coordinator.MaxTotal)
		fleettest.Must(t, err)
		if got := drawStock(t, e); got.Charged != step.charged {
			t.Errorf("at %d a draw got %+v, want %d", step.clockMs, got, step.charged)
		}
	}
	setClock(nowMs + 3*dayMs)
	_, err := e.Epochs(t.Context(), nowMs)
	fleettest.Must(t, err)
	if keys := do(t, server, "KEYS", "tranche:*"); keys != "tranche:escrow:{0}:header" {
		t.Errorf("keys %q are left", keys)
	}
	setClock(nowMs)
	if got := drawStock(t, e); got.NowMs != nowMs+3*dayMs {
		t.Errorf("the clock that deleted the stock was not kept: %+v", got)
	}
}

// Release 1 knows nothing of stocks, and drops what the index of books lists.
func TestANewEpochDropsStocks(t *testing.T) {
	server := fleettest.New(t).Redis()
	e := open(t, server.URL()+"?"+slowMachine)
	before := drawStock(t, e)
	listed := strings.Fields(do(t, server, "ZRANGE", "tranche:escrow:{0}:books", "0", "-1"))
	if all := do(t, server, "DBSIZE"); all != strconv.Itoa(len(listed)+2) || do(t, server, "HGET", "tranche:escrow:{0}:header", "format") != "1" {
		t.Errorf("of %s keys the index lists %q, or the header has left format 1", all, listed)
	}
	do(t, server, "HSET", "tranche:escrow:{0}:header", "incarnation", "an earlier one")
	epochs, err := e.Epochs(t.Context(), nowMs)
	fleettest.Must(t, err)
	if keys := do(t, server, "KEYS", "*"); keys != "tranche:escrow:{0}:header" {
		t.Errorf("keys %q are left", keys)
	}
	if after := drawStock(t, e); before.Charged != 10 || after.Charged != 10 || after.Epoch == before.Epoch || after.Epoch != epochs[0] {
		t.Errorf("%+v became %+v, want a new allowance in epoch %x", before, after, epochs[0])
	}
}

func TestStocksOnAClusterNameTheirPartitionsEpoch(t *testing.T) {
	cluster, err := fleettest.New(t).StartRedisCluster(t.Context(), fleet.RedisPlan{}, 1, patience)
	fleettest.Must(t, err)
	e := open(t, cluster.URL()+"&"+slowMachine)
	epochs, err := e.Epochs(t.Context(), nowMs)
	fleettest.Must(t, err)
	var requests []coordinator.StockRequest
	for i := range 40 {
		requests = append(requests, tenADay(strconv.Itoa(i%20)))
	}
	draws, err := e.DrawStocks(t.Context(), nowMs, requests)
	fleettest.Must(t, err)
	for i, got := range draws {
		if got.Charged != int64(10-i/20*10) || got.Epoch != epochs[e.store.PartitionOf("api", requests[i].Key)] {
			t.Errorf("draw %d got %+v", i, got)
		}
	}
}

func TestOpensStocksAndRefusesNewerOnes(t *testing.T) {
	server := fleettest.New(t).Redis("--appendonly", "yes", "--appendfsync", "always")
	redisfixture.Load(t, server.Addr, "testdata/format1-stocks.txt", func() {
		e, setClock := openWithClock(t, server, "durable=true&")
		setClock(nowMs)
		drawStock(t, e)
		do(t, server, "DEL", "now")
	})
	e, setClock := openWithClock(t, server, "durable=true&")
	setClock(nowMs + dayMs/4)
	if got := drawStock(t, e); got.Charged != 2 {
		t.Errorf("a quarter of a day after it was emptied, the stored bucket gave %+v", got)
	}

	do(t, server, "HSET", redisledger.StockKey(e.store.Partitions()[0], tenADay("k").Stock), "k", "\x02")
	_, err := e.DrawStocks(t.Context(), nowMs, []coordinator.StockRequest{tenADay("k")})
	if !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "stock record version 2") {
		t.Errorf("a newer record gave %v", err)
	}
	if _, err := e.DrawStocks(t.Context(), nowMs, []coordinator.StockRequest{tenADay("")}); !errors.Is(err, coordinator.ErrInvalid) {
		t.Errorf("an empty key gave %v", err)
	}
}
