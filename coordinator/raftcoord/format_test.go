package raftcoord

import (
	"bytes"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/hashicorp/raft"
	"pgregory.net/rapid"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
)

// The fixture is a directory and a backup as the first release wrote them. Never
// rewrite it: a new format gets a new fixture, by writeFixture.
const fixture = "testdata/v1"

// writeFixture leaves one grant in the snapshot, and one command of every kind
// in the log after it.
func writeFixture(t *testing.T, dir string) {
	node := open(t, Config{Dir: filepath.Join(dir, "raft")})
	wantGranted(t, node, need("key", 1, 40), 40)
	backup := backUp(t, node, true)
	must(t, os.WriteFile(filepath.Join(dir, "backup"), backup, 0o600))
	must(t, node.raft.Snapshot().Error())
	must(t, node.Restore(t.Context(), bytes.NewReader(backup)))
	must(t, node.Fence(t.Context(), coordinator.FenceOrder{Action: coordinator.LiftFence}))
	second := need("key", 2, 25)
	wantGranted(t, node, second, 25)
	second.Have, second.Returned = 25, 5
	wantGranted(t, node, second, 25)
	must(t, node.Fence(t.Context(), coordinator.FenceOrder{Action: coordinator.SetFence, Policy: "other"}))
	must(t, node.Close())
}

func copyFixture(t *testing.T) Config {
	dir := t.TempDir()
	must(t, os.CopyFS(dir, os.DirFS(filepath.Join(fixture, "raft"))))
	return Config{Dir: dir}
}

func TestStoredDirectoriesOpen(t *testing.T) {
	fresh := t.TempDir()
	writeFixture(t, fresh)
	for _, config := range []Config{copyFixture(t), {Dir: filepath.Join(fresh, "raft")}} {
		node := open(t, config)
		usage, err := node.Inspect(t.Context(), "api", "key", longWindow)
		if err != nil || usage.Out != 60 || usage.Holders != 2 || !maps.Equal(usage.Regions, map[string]int64{"east": 60}) {
			t.Errorf("the stored usage is %+v, error %v", usage, err)
		}
		if status, _ := node.Status(t.Context()); status.Orders["other"] == 0 || node.Self().SnapshotIndex == 0 {
			t.Errorf("%+v lacks the stored fence, or %+v the snapshot", status, node.Self())
		}
		wantGranted(t, node, need("key", 3, limit), 40)
	}
}

func TestTheStoredBackupRestores(t *testing.T) {
	backup, err := os.ReadFile(filepath.Join(fixture, "backup"))
	must(t, err)
	node := open(t, Config{Dir: t.TempDir()})
	must(t, node.Restore(t.Context(), bytes.NewReader(backup)))
	if usage, err := node.Inspect(t.Context(), "api", "key", longWindow); usage.Out != 40 {
		t.Errorf("the restored usage is %+v, error %v", usage, err)
	}
	backup[len(snapshotMagic)] = snapshotVersion + 1
	wantNewer(t, node.Restore(t.Context(), bytes.NewReader(backup)), "snapshot version 3")
}

func wantNewer(t *testing.T, err error, text string) {
	t.Helper()
	if wantError(t, err, text); !errors.Is(err, coordinator.ErrNewerFormat) {
		t.Fatalf("%v is not ErrNewerFormat", err)
	}
}

// openAltered opens a copy of the fixture after alter has changed it.
func openAltered(t *testing.T, alter func(s *storage, last uint64) error) error {
	config := copyFixture(t)
	s, err := openStorage(config.Dir, "", newLogger(nil).forRaft())
	must(t, err)
	last, err := s.LastIndex()
	must(t, errors.Join(err, alter(s, last), s.Close()))
	node, err := Open(config)
	if err == nil {
		must(t, node.Close())
	}
	return err
}

func TestNewerDirectoriesAreRefusedByName(t *testing.T) {
	wantNewer(t, openAltered(t, func(s *storage, _ uint64) error {
		return s.Set([]byte(identityKey), []byte{identityVersion + 1})
	}), "data directory version 2")
	wantNewer(t, openAltered(t, func(s *storage, last uint64) error {
		return s.StoreLog(&raft.Log{Index: last + 1, Term: 2, Data: []byte{entryVersion + 1}})
	}), "log entry version 3")
	wantNewer(t, openAltered(t, func(s *storage, last uint64) error {
		_, transport := raft.NewInmemTransport("")
		sink, err := s.snapshots.Create(raft.SnapshotVersionMax, last, 2, raft.Configuration{}, 1, transport)
		must(t, err)
		_, err = sink.Write(append([]byte(snapshotMagic), snapshotVersion+1))
		return errors.Join(err, sink.Close())
	}), "snapshot version 3")
}

func TestPartlyLostDirectoriesAreRefused(t *testing.T) {
	wantError(t, openAltered(t, func(s *storage, last uint64) error { return s.DeleteRange(1, last-1) }), "neither the log nor a snapshot")
	wantError(t, openAltered(t, func(s *storage, last uint64) error {
		return s.StoreLog(&raft.Log{Index: last + 1, Term: 2, Data: []byte{entryVersion, 1, 1, 99}})
	}), "entry is damaged")
	config := copyFixture(t)
	must(t, os.Remove(filepath.Join(config.Dir, logFile)))
	_, err := Open(config)
	wantError(t, err, "has lost raft.db")
}

func TestANodeStopsAtAnEntryFromANewerLeader(t *testing.T) {
	t.Parallel()
	c := startCluster(t, three...)
	c.nodes["a"].machine.Apply(&raft.Log{Data: []byte{entryVersion + 1}})
	_, err := c.nodes["a"].Lease(t.Context(), coordinator.Batch{})
	wantNewer(t, err, "log entry version 3")
	wantGranted(t, c.nodes["b"], need("key", 1, 1), 1)
}

// Every field is drawn by reflection, so one that the format forgets fails here.
func TestBatchesSurviveTheLog(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		want := rapid.Make[coordinator.Batch]().Draw(t, "batch")
		in := scanner{rest: string(encodeLease(&want, coordinator.NewestLevel))}
		var got coordinator.Batch
		kind := in.int()
		in.lease(&got)
		in.seats(&got)
		wantKind := int64(seatsLeaseCommand)
		if len(want.Stocks) > 0 {
			wantKind = stocksLeaseCommand
			in.stocks(&got)
		}
		// coordinatord judges Changes before it leases, and no ledger reads it.
		unlogged := cmpopts.IgnoreFields(coordinator.SeatRequest{}, "Changes")
		if diff := cmp.Diff(want, got, cmpopts.EquateEmpty(), unlogged); diff != "" || kind != wantKind || in.more() || in.damaged {
			t.Fatalf("read command %d, leaving %+v:\n%s", kind, in, diff)
		}
	})
}

func FuzzReadState(f *testing.F) {
	backup, err := os.ReadFile(filepath.Join(fixture, "backup"))
	must(f, err)
	f.Add(backup)
	f.Fuzz(func(t *testing.T, data []byte) {
		_ = (&state{books: &ledger.Books{}}).loadPage(string(data)) // Reaches past the checksums.
		if _, size, err := readState(bytes.NewReader(data)); err == nil && size > int64(len(data)) {
			t.Errorf("read %d bytes out of %d", size, len(data))
		}
	})
}
