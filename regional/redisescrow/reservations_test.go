package redisescrow

import (
	"errors"
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/testkit/fleettest"
	"github.com/tranche/tranche/internal/testkit/redisfixture"
	"github.com/tranche/tranche/regional"
)

const recordEndMs = nowMs + 600_000

func swap(t *testing.T, keeper regional.ReservationKeeper, s regional.Swap) regional.Record {
	t.Helper()
	records, err := keeper.Swap(t.Context(), nowMs, []regional.Swap{s})
	fleettest.Must(t, err)
	return records[0]
}

// settling is the write that follows a record's first, and refunds 90 to the key.
func settling(key string, epoch coordinator.Epoch) regional.Swap {
	return regional.Swap{
		RecordID: regional.RecordID{Epoch: epoch, EndMs: recordEndMs, Name: key}, Revision: 1, Data: "settled",
		Refund: 90, Policy: "api", Key: key, Window: window,
	}
}

func opening(key string) regional.Swap {
	return regional.Swap{RecordID: regional.RecordID{EndMs: recordEndMs, Name: key}, Data: "open", Policy: "api", Key: key}
}

func balanceOf(t *testing.T, e regional.RegionalEscrow, atMs int64, key string, window coordinator.Window) regional.Balance {
	t.Helper()
	grants, err := e.Lease(t.Context(), atMs, []coordinator.Request{entry("api", key, window)})
	fleettest.Must(t, err)
	return grants[0].Balance
}

func TestRedisAgreesWithMemoryOnReservations(t *testing.T) {
	e, memory, random := open(t, fleettest.New(t).Redis().URL()+"?"+slowMachine), regional.NewMemory(), rand.New(rand.NewPCG(*twinSeed, 0))
	epochs := [2]coordinator.Epoch{swap(t, e, opening("k")).Epoch, swap(t, memory, opening("k")).Epoch}
	var written, refused, refunded int
	for atMs := int64(nowMs); atMs < nowMs+40_000; atMs += random.Int64N(200) {
		current := coordinator.Window{StartMs: atMs / 4000 * 4000, EndMs: atMs/4000*4000 + 4000}
		var batches [2][]regional.Swap
		for range 1 + random.IntN(8) {
			s := regional.Swap{
				RecordID: regional.RecordID{EndMs: current.StartMs + 4000*random.Int64N(3), Name: strconv.Itoa(random.IntN(6))},
				Revision: random.Int64N(4), Data: strings.Repeat("\x00\xff", random.IntN(4)), Policy: "api", Key: "k", Window: current,
				Refund: []int64{0, 7, coordinator.MaxLimit}[random.IntN(3)],
			}
			if random.IntN(4) == 0 {
				s.Window = coordinator.Window{StartMs: current.StartMs - 4000, EndMs: current.StartMs}
			}
			choice := random.IntN(5)
			for i, epoch := range epochs {
				s.Epoch = []coordinator.Epoch{0, 0, epoch, epoch, epoch + 1}[choice]
				batches[i] = append(batches[i], s)
			}
		}
		got, err := e.Swap(t.Context(), atMs, batches[0])
		fleettest.Must(t, err)
		want, err := memory.Swap(t.Context(), atMs, batches[1])
		fleettest.Must(t, err)
		for i, s := range batches[0] {
			if got[i].Revision != want[i].Revision || got[i].Data != want[i].Data || got[i].Epoch != epochs[0] {
				t.Fatalf("for %+v\n Redis replied %+v\nmemory replied %+v", s, got[i], want[i])
			}
			if got[i].Revision == s.Revision+1 && got[i].Data == s.Data {
				written++
			} else {
				refused++
			}
		}
		a, b := balanceOf(t, e, atMs, "k", current), balanceOf(t, memory, atMs, "k", current)
		if a.Holder = b.Holder; a != b {
			t.Fatalf("Redis has the balance %+v, and memory %+v", a, b)
		} else if a.Free > 0 {
			refunded++
		}
	}
	if min(written, refused, refunded) < 50 {
		t.Errorf("only %d writes, %d refusals and %d balances with a refund", written, refused, refunded)
	}
}

func TestAReservationDiesWithItsEpoch(t *testing.T) {
	server := fleettest.New(t).Redis()
	e := open(t, server.URL()+"?"+slowMachine)
	epoch := swap(t, e, opening("k")).Epoch
	// Release 1 drops only what the index lists.
	if listed := do(t, server, "ZRANGE", "tranche:escrow:{0}:books", "0", "-1"); !strings.Contains(listed, "reservations:") {
		t.Errorf("the index lists only %q", listed)
	}
	do(t, server, "SAVE")
	swap(t, e, settling("k", epoch))
	fleettest.Must(t, server.Restart(t.Context()))
	draw(t, e, 1, 0, 0)
	for _, named := range []coordinator.Epoch{epoch, 0} {
		if got := swap(t, e, settling("k", named)); got.Revision != 0 || got.Epoch == epoch || draw(t, e, 1, 0, 0).Balance.Free != 0 {
			t.Errorf("a snapshot from before the settlement let it be made again: %+v", got)
		}
	}
}

func TestAClusterFindsAReservationByItsEpoch(t *testing.T) {
	cluster, err := fleettest.New(t).StartRedisCluster(t.Context(), fleet.RedisPlan{}, 1, patience)
	fleettest.Must(t, err)
	e, epochs := open(t, cluster.URL()+"&"+slowMachine), map[coordinator.Epoch]bool{}
	for i := range 20 {
		key := strconv.Itoa(i)
		s := settling(key, swap(t, e, opening(key)).Epoch)
		swap(t, e, s)
		swap(t, e, s)
		if got := swap(t, e, regional.Swap{RecordID: s.RecordID}); got.Data != "settled" || balanceOf(t, e, nowMs, key, window).Free != 90 {
			t.Errorf("key %s has %+v, and the balance %+v", key, got, balanceOf(t, e, nowMs, key, window))
		}
		epochs[s.Epoch] = true
	}
	if len(epochs) < 4 {
		t.Errorf("the records are in only %d partitions", len(epochs))
	}
}

func TestOpensReservationsAndRefusesNewerOnes(t *testing.T) {
	server := fleettest.New(t).Redis("--appendonly", "yes", "--appendfsync", "always")
	url := server.URL() + "?durable=true&" + slowMachine
	redisfixture.Load(t, server.Addr, "testdata/format1-reservations.txt", func() { swap(t, open(t, url), opening("k")) })
	e, read := open(t, url), regional.Swap{RecordID: opening("k").RecordID}
	if got := swap(t, e, read); got.Revision != 1 || got.Data != "open" {
		t.Errorf("the stored record is %+v", got)
	}
	do(t, server, "HSET", "tranche:escrow:{0}:reservations:"+strconv.Itoa(recordEndMs), "k", "\x02")
	if _, err := e.Swap(t.Context(), nowMs, []regional.Swap{read}); !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "reservation version 2") {
		t.Errorf("a newer record gave %v", err)
	}
}

func TestReservationsAreBounded(t *testing.T) {
	server := fleettest.New(t).Redis()
	for _, keeper := range []regional.ReservationKeeper{open(t, server.URL()+"?"+slowMachine), regional.NewMemory()} {
		large, lasting := opening("k"), opening("k")
		large.Data, lasting.EndMs = strings.Repeat("x", regional.MaxRecordBytes+1), nowMs+dayMs
		for _, bad := range []regional.Swap{large, lasting, opening("")} {
			if _, err := keeper.Swap(t.Context(), nowMs, []regional.Swap{bad}); !errors.Is(err, coordinator.ErrInvalid) {
				t.Errorf("%T answered a bad entry with %v", keeper, err)
			}
		}
		batch := make([]regional.Swap, 1000)
		for first := 0; first < regional.MaxRecordsPerEnd; first += len(batch) {
			for i := range batch {
				batch[i] = opening(strconv.Itoa(first + i))
			}
			_, err := keeper.Swap(t.Context(), nowMs, batch)
			fleettest.Must(t, err)
		}
		if extra, old := swap(t, keeper, opening("k")), swap(t, keeper, settling("7", 0)); extra.Revision != 0 || old.Revision != 2 {
			t.Errorf("when full, %T answered a new record with %+v and an old one with %+v", keeper, extra, old)
		}
		_, err := keeper.Swap(t.Context(), recordEndMs+10_000, []regional.Swap{opening("k")})
		fleettest.Must(t, err)
		if got := swap(t, keeper, settling("8", 0)); got.Revision != 0 {
			t.Errorf("%T kept %+v past its end", keeper, got)
		}
	}
}
