// Package committest checks what the drivers of package commit have in common,
// beyond the conformance suite, on real servers.
package committest

import (
	"context"
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/coordtest"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/store/commit"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

// Store is one empty store, and ways to reach behind its coordinators' backs.
type Store struct {
	// Open returns one more coordinator, which closes with the test.
	Open func() coordinator.Backend
	// Entries and Notes count what is stored, expired or not.
	Entries, Notes func() int
	// Erase deletes all that the coordinators stored.
	Erase func()
	// SetVersions replaces the first byte of every entry in which that is 1.
	SetVersions func(version byte)
}

// Run runs each check on a store of its own.
func Run(t *testing.T, newStore func(t *testing.T) Store) {
	for _, check := range []struct {
		name string
		run  func(*testing.T, Store)
	}{
		{"coordinators share one limit", shareOneLimit},
		{"the longest names fit", fitLongestNames},
		{"large records fit", fitLargeRecords},
		{"past windows are deleted", deletePastWindows},
		{"idle stocks are deleted", deleteIdleStocks},
		{"expired notes are deleted", deleteExpiredNotes},
		{"an erased store fences", fenceWhenErased},
		{"newer records are refused by name", refuseNewerRecords},
		{"an upgrade brings seats", func(t *testing.T, store Store) { coordtest.RunUpgrade(t, store.Open()) }},
	} {
		t.Run(check.name, func(t *testing.T) { check.run(t, newStore(t)) })
	}
}

func leaseUntilAnswered(ctx context.Context, coord coordinator.GlobalCoordinator, requests ...coordinator.Request) (replies []coordinator.Reply, err error) {
	ctx, cancel := context.WithTimeout(ctx, Patience)
	defer cancel()
	err = fleet.Poll(ctx, func(ctx context.Context) (err error) {
		replies, err = Try(ctx, coord, requests...)
		return err
	})
	return replies, err
}

// Every holder races for single credits, from the store's very first write on.
func shareOneLimit(t *testing.T, store Store) {
	var granted atomic.Int64
	var holders errgroup.Group
	coords := []coordinator.Backend{store.Open(), store.Open(), store.Open()}
	for holder := range 6 {
		holders.Go(func() error {
			for total := int64(0); ; total++ {
				replies, err := leaseUntilAnswered(t.Context(), coords[holder%len(coords)], Need("key", coordinator.HolderID(holder+1), total+1))
				if err != nil || replies[0].Granted <= total || total > Limit {
					return err
				}
				granted.Add(1)
			}
		})
	}
	if err := holders.Wait(); err != nil || granted.Load() != Limit {
		t.Errorf("granted %d in all, want %d; error %v", granted.Load(), Limit, err)
	}
}

// Each request has a book of its own, and together the batches pass any size limit.
func fitLongestNames(t *testing.T, store Store) {
	coord := store.Open()
	var callers errgroup.Group
	for caller, size := range []int{128, 128, coordinator.MaxKeyBytes, coordinator.MaxKeyBytes} {
		requests := make([]coordinator.Request, coordinator.MaxBatchBytes/(2*size))
		for i := range requests {
			requests[i] = Need(incompressible(size), 1, int64(i%Limit)+1)
			requests[i].Policy = incompressible(size)
		}
		callers.Go(func() error {
			replies, err := leaseUntilAnswered(t.Context(), coord, requests...)
			for i, reply := range replies {
				if reply.Granted != requests[i].Need || len(replies) != len(requests) {
					return fmt.Errorf("caller %d, reply %d of %d: %+v", caller, i, len(replies), reply)
				}
			}
			return err
		})
	}
	fleettest.Must(t, callers.Wait())
}

func incompressible(size int) string {
	text := make([]byte, size)
	rand.Read(text)
	return string(text)
}

// The last batch rewrites nearly 2 MB of records.
func fitLargeRecords(t *testing.T, store Store) {
	const keys, holders = 400, Limit - 1
	coord := store.Open()
	var requests []coordinator.Request
	for key := range keys {
		for holder := range coordinator.HolderID(holders) {
			requests = append(requests, Need(strconv.Itoa(key), holder+1, 1))
		}
	}
	for batch := range slices.Chunk(requests, coordinator.MaxBatchRequests) {
		Send(t, coord, batch...)
	}
	requests = requests[:keys]
	for key := range requests {
		requests[key] = Need(strconv.Itoa(key), holders+1, Limit)
	}
	replies := Send(t, coord, requests...)
	for key := range keys {
		if reply := replies[key]; reply.Granted != 1 || reply.Free != 0 {
			t.Fatalf("key %d: got %+v, want its last credit", key, reply)
		}
	}
}

func deletePastWindows(t *testing.T, store Store) {
	coord := store.Open()
	Granted(t, coord, Need("key", 1, Limit), Limit)
	// More than one deletion's worth, each batch in a window that is about to end.
	for stored := 0; stored <= commit.MaxEntries; {
		requests := make([]coordinator.Request, coordinator.MaxBatchRequests)
		endMs := time.Now().Add(2 * time.Second).UnixMilli()
		for i := range requests {
			requests[i] = Need(strconv.Itoa(stored+i), 1, 1)
			requests[i].Window.EndMs = endMs
		}
		if Send(t, coord, requests...)[0].Outcome == coordinator.Served {
			stored += len(requests)
		}
	}
	fleettest.Eventually(t, Patience, func(context.Context) error {
		Send(t, coord)
		if left := store.Entries(); left != 2 {
			return fmt.Errorf("%d entries are left, want the open window's record and count", left)
		}
		return nil
	})
	Granted(t, coord, Need("key", 2, 1), 0)
}

func deleteExpiredNotes(t *testing.T, store Store) {
	coord := store.Open()
	exchange := func(lifetimeMs int64, post ...coordinator.Note) map[string]string {
		topic := strings.Repeat("t", 2*coordinator.MaxKeyBytes)
		return read(t, coord, coordinator.Exchange{Topic: topic, Post: post, LifetimeMs: lifetimeMs})
	}
	exchange(1, coordinator.Note{Name: incompressible(coordinator.MaxKeyBytes)})
	exchange(coordinator.MaxNoteLifetimeMs, coordinator.Note{Name: "twice", Body: []byte("first")}, coordinator.Note{Name: "twice", Body: []byte("last")})
	fleettest.Eventually(t, Patience, func(context.Context) error {
		if got, left := exchange(0), store.Notes(); left != 1 || !maps.Equal(got, map[string]string{"twice": "last"}) {
			return fmt.Errorf("%d notes are stored, and these are read: %q", left, got)
		}
		return nil
	})
}

func read(t *testing.T, board coordinator.Board, exchange coordinator.Exchange) map[string]string {
	t.Helper()
	bodies := map[string]string{}
	exchange.Read = true
	fleettest.Eventually(t, Patience, func(ctx context.Context) error {
		notices, err := board.Exchange(ctx, exchange)
		for _, note := range notices.Notes {
			bodies[note.Name] = string(note.Body)
		}
		return err
	})
	return bodies
}

func fenceWhenErased(t *testing.T, store Store) {
	coord := store.Open()
	Granted(t, coord, Need("key", 1, Limit), Limit)
	store.Erase()
	Fenced(t, coord)
	Fenced(t, store.Open())
}
