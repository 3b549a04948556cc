package history

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"reflect"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/memcoord"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/store/shelf"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// slowShelves take 5 ms for a Put, and lose the answer to every loseEvery-th.
type slowShelves struct {
	shelf.Store
	puts      atomic.Int64
	loseEvery int64
}

func (s *slowShelves) Put(ctx context.Context, name string, last, next shelf.Stamp, items []shelf.Item) error {
	time.Sleep(5 * time.Millisecond)
	err := s.Store.Put(ctx, name, last, next, items)
	if count := s.puts.Add(1); s.loseEvery > 0 && count%s.loseEvery == 0 {
		return errors.New("the answer was lost")
	}
	return err
}

func historyOn(store shelf.Store, set *policy.Set) *History {
	return New(Config{
		Shelves: func() (shelf.Store, error) { return store, nil }, NowMs: func() int64 { return time.Now().UnixMilli() },
		Policies: func() *policy.Set { return set }, Log: slog.New(slog.DiscardHandler),
		KeyChanges: func(account.Cursor) account.Page { return account.Page{} },
		Rule: func(name string) *Rule {
			for i := range set.Policies {
				if p := &set.Policies[i]; p.Name == name {
					return &Rule{Policy: p, Terms: func(key string, atMs int64) account.Terms { return account.NewRule(p).Terms(key, nil, atMs) }}
				}
			}
			return nil
		},
	})
}

func oneEach(reporter uint64, number int64, name string, window coordinator.Window, keys ...string) *tranchev1.ReportUsageRequest {
	b := &tranchev1.UsageBatch{Policy: name, WindowStartMs: window.StartMs, WindowEndMs: window.EndMs}
	for _, key := range keys {
		b.Keys, b.Used, b.Doubled, b.Held = append(b.Keys, []byte(key)), append(b.Used, 1), append(b.Doubled, 0), append(b.Held, 1)
	}
	return &tranchev1.ReportUsageRequest{Reporter: reporter, Number: number, Batches: []*tranchev1.UsageBatch{b}}
}

func expectUsed(t *testing.T, h *History, window coordinator.Window, want int64, keys ...string) {
	t.Helper()
	for _, key := range keys {
		if used, err := h.Used(t.Context(), "api", key, window); used != want || err != nil {
			t.Fatalf("%.20q has used %d, want %d: %v", key, used, want, err)
		}
	}
}

func TestABatchOfManyPutsIsAddedOnceThroughLostAnswersAndRepeats(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, window := &slowShelves{Store: shelf.Of(memcoord.New()), loseEvery: 3}, coordinator.Window{EndMs: 1}
		coordinators := []*History{historyOn(store, &policy.Set{}), historyOn(store, &policy.Set{})}
		keys := make([]string, 2500)
		for i := range keys {
			keys[i] = fmt.Sprint(i, strings.Repeat("k", i%1000))
		}
		var senders sync.WaitGroup
		for i := range 6 {
			senders.Go(func() {
				for _, number := range []int64{1, 2, 1} {
					for coordinators[i%2].Report(t.Context(), oneEach(uint64(1+i/2), number, "api", window, keys...)) != nil {
						time.Sleep(time.Millisecond)
					}
				}
			})
		}
		senders.Wait()
		expectUsed(t, coordinators[0], window, 6, keys...)
	})
}

func TestManyAgentsReportsShareTheirPuts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, window := &slowShelves{Store: shelf.Of(memcoord.New())}, coordinator.Window{EndMs: 1}
		h := historyOn(store, &policy.Set{})
		var senders sync.WaitGroup
		for reporter := range uint64(100) {
			senders.Go(func() {
				if err := h.Report(t.Context(), oneEach(reporter+1, 1, "api", window, "acme")); err != nil {
					t.Error(err)
				}
			})
		}
		senders.Wait()
		if expectUsed(t, h, window, 100, "acme"); store.puts.Load() > 2 {
			t.Errorf("100 reports took %d Puts", store.puts.Load())
		}
	})
}

func TestWindowsAreDroppedOnlyOnceTheyAreOld(t *testing.T) {
	hourly := policy.Policy{Name: "api", Window: coordinator.Every(time.Hour), History: new(5)}
	for name, after := range map[string][]policy.Policy{
		"unchanged": {hourly}, "removed": nil, "with another window": {{Name: "api", Window: coordinator.Every(time.Second)}},
		"with another algorithm": {{Name: "api", Window: hourly.Window, Settings: policy.Settings{Algorithm: policy.Bucket}}},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				store, set, window := shelf.Of(memcoord.New()), &policy.Set{Policies: []policy.Policy{hourly}}, hourly.Window.At(time.Now().UnixMilli())
				h, request := historyOn(store, set), oneEach(1, 1, "api", window, "acme")
				request.Goodbye = true
				fleettest.Must(t, h.Report(t.Context(), request))
				set.Policies = after
				go h.Run(t.Context())
				time.Sleep(6 * time.Hour)
				expectUsed(t, h, window, 1, "acme")
				time.Sleep(time.Hour)
				names, err := store.List(t.Context(), shelvesPrefix)
				fleettest.Must(t, err)
				r, err := h.readRoster(t.Context(), store)
				fleettest.Must(t, err)
				if len(names)+len(r.reporters) != 0 {
					t.Errorf("left behind: %q, %v", names, r.reporters)
				}
			})
		})
	}
}

func TestARaisedHistoryOutlivesItsPolicy(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hourly := policy.Policy{Name: "api", Window: coordinator.Every(time.Hour), History: new(1)}
		store, set, window := shelf.Of(memcoord.New()), &policy.Set{Policies: []policy.Policy{hourly}}, hourly.Window.At(time.Now().UnixMilli())
		h, noted := historyOn(store, set), map[string]int64{}
		fleettest.Must(t, h.Report(t.Context(), oneEach(1, 1, "api", window, "acme")))
		fleettest.Must(t, h.sweep(t.Context(), noted))
		set.Policies[0].History = new(12)
		time.Sleep(6 * time.Hour)
		fleettest.Must(t, h.sweep(t.Context(), noted))
		set.Policies = nil
		fleettest.Must(t, h.sweep(t.Context(), noted))
		expectUsed(t, h, window, 1, "acme")
	})
}

func TestAStoreWhoseClockLeapsErasesNothing(t *testing.T) {
	monthly := policy.Policy{Name: "api", Window: coordinator.Month}
	h, window := historyOn(shelf.Of(memcoord.New()), &policy.Set{Policies: []policy.Policy{monthly}}), monthly.Window.At(time.Now().UnixMilli())
	fleettest.Must(t, h.Report(t.Context(), oneEach(1, 1, "api", window, "acme")))
	h.config.NowMs = func() int64 { return time.Now().AddDate(1, 0, 0).UnixMilli() }
	fleettest.Must(t, h.sweep(t.Context(), map[string]int64{}))
	expectUsed(t, h, window, 1, "acme")
}

func TestAWindowRemembersAChangeThatNoUseFollowed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		monthly := policy.Policy{Name: "api", Limit: 10, Window: coordinator.Month, Plans: map[string]int64{"pro": 500}}
		store := &slowShelves{Store: shelf.Of(memcoord.New()), loseEvery: 4}
		h := historyOn(store, &policy.Set{Policies: []policy.Policy{monthly}})
		var changed []account.Row
		byCycle := map[account.Cycle][]string{}
		for i := range 1500 {
			row := account.Row{Key: fmt.Sprint(i, strings.Repeat("k", 1000))}
			row.Plan, row.Day = "pro", i%2*15
			changed, byCycle[row.Cycle] = append(changed, row), append(byCycle[row.Cycle], row.Key)
		}
		windowOn := func(c account.Cycle) coordinator.Window { return c.Period(monthly.Window).At(time.Now().UnixMilli()) }
		for cycle, keys := range byCycle {
			for h.Report(t.Context(), oneEach(1, 1, "api", windowOn(cycle), keys[1:]...)) != nil {
				time.Sleep(time.Millisecond)
			}
		}

		settings := map[string]*account.Settings{}
		for i := range changed {
			settings[changed[i].Key] = &changed[i].Settings
		}
		h.config.Rule = func(string) *Rule {
			return &Rule{Policy: &monthly, Terms: func(key string, atMs int64) account.Terms {
				return account.NewRule(&monthly).Terms(key, settings[key], atMs)
			}}
		}
		h.config.KeyChanges = func(c account.Cursor) account.Page {
			end := min(c.Row+1200, int64(len(changed)))
			return account.Page{Rows: changed[c.Row:end], Next: account.Cursor{Row: end}, More: end < int64(len(changed))}
		}
		go h.Run(t.Context())
		time.Sleep(10 * time.Second)
		for cycle, keys := range byCycle {
			for i, key := range keys {
				_, values, err := store.Get(t.Context(), shelfName("api", windowOn(cycle)), []string{keyItem(key)})
				fleettest.Must(t, err)
				if r, _ := decodeRow(values[0]); i == 0 && values[0] != nil || i > 0 && (r.limit != 500 || r.used != 1) {
					t.Fatalf("key %d on day %d has the row %+v", i, cycle.Day, r)
				}
			}
		}
	})
}

func TestACoordinatorsOwnOutageKillsNoReporter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		store, heartbeat := shelf.Of(memcoord.New()), &tranchev1.ReportUsageRequest{Reporter: 1, Number: 1, Heartbeat: true}
		fleettest.Must(t, historyOn(store, &policy.Set{}).Report(t.Context(), heartbeat))
		time.Sleep(time.Minute)
		restarted := historyOn(store, &policy.Set{})
		time.AfterFunc(time.Second, func() { _ = restarted.Report(t.Context(), heartbeat) })
		if r, err := restarted.settledRoster(t.Context(), store); err != nil || len(r.reporters) != 1 || len(r.deadRegions(coordinator.Window{})) > 0 {
			t.Errorf("the roster is %v: %v", r, err)
		}
	})
}

func TestAReporterThatJoinsDuringAReadLives(t *testing.T) {
	r := &roster{nowMs: 60_000}
	_, joined := r.silenceMs(hold{1, 5}, row{changedMs: 60_001})
	_, forgotten := r.silenceMs(hold{1, 5}, row{changedMs: 1})
	if !joined || forgotten {
		t.Errorf("a new reporter lives: %t; a forgotten one: %t", joined, forgotten)
	}
}

// Never change these bytes: stores hold them.
func TestFormat1KeepsOpening(t *testing.T) {
	stored := func(text string) []byte {
		value, err := hex.DecodeString(text)
		fleettest.Must(t, err)
		return value
	}
	r, rowErr := decodeRow(stored("0116" + "02" + "c801" + "06" + "d00f" + "0e" + "0a"))
	h, headerErr := decodeHeader(stored("01060402"))
	p, progressErr := decodeProgress(stored("011204"))
	who, presenceErr := decodePresence(stored("01d00f026575"))
	fleettest.Must(t, errors.Join(rowErr, headerErr, progressErr, presenceErr))
	if !reflect.DeepEqual(r, row{11, 1, 100, 3, 1000, []hold{{7, 5}}}) || h != (header{3, 2, true}) || p != (progress{9, 2}) || who != (presence{1000, true, "eu"}) {
		t.Errorf("read %v, %v, %v and %v", r, h, p, who)
	}
	if name := shelfName("abc", coordinator.Window{StartMs: 1, EndMs: 2}); name != "usage/ba7816bf8f01cfea414140de/1-2" {
		t.Errorf("the shelf is named %q", name)
	}
	if names := fmt.Sprintf("%s %s %q %s", headerItem, keyItem("a"), reporterItem(7), rosterShelf); names != `h ka "r\x00\x00\x00\x00\x00\x00\x00\a" usage-reporters` {
		t.Errorf("the items and the roster are named %s", names)
	}
	if _, err := decodeRow([]byte{2}); !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "usage record version 2") {
		t.Errorf("a newer row: %v", err)
	}
	if _, err := decodeRow(stored("011602c80106d00f0e")); !errors.Is(err, errDamaged) {
		t.Errorf("a short row: %v", err)
	}
}
