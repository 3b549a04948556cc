package raftcoord

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/raft"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/coordinator/coordtest"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/testkit/committest"
)

// seatsFixture is what writeSeatsFixture wrote when level 2 was new. Never rewrite it.
const seatsFixture = "testdata/v2"

// writeSeatsFixture leaves seats in a backup and a snapshot, and after it in the log
// both as a restore's pages and as batches.
func writeSeatsFixture(t *testing.T, dir string) {
	node := open(t, Config{Dir: filepath.Join(dir, "raft")})
	committest.WriteSeats(t, node)
	backup := backUp(t, node, true)
	must(t, os.WriteFile(filepath.Join(dir, "backup"), backup, 0o600))
	must(t, node.raft.Snapshot().Error())
	must(t, node.Restore(t.Context(), bytes.NewReader(backup)))
	must(t, node.Fence(t.Context(), coordinator.FenceOrder{Action: coordinator.LiftFence}))
	committest.WriteSeats(t, node)
	report := need("reported", 1, 0)
	report.Terms.SetAside, report.Spent = coordinator.WholeLimit/2, 7
	wantGranted(t, node, report, 7)
	must(t, node.Close())
}

func TestANewerRosterIsRefusedByName(t *testing.T) {
	page := appendInts(appendText(appendText(nil, ""), "seated"), 0, 1)
	wantNewer(t, applyAlone(newMachine(&growth{}), encodeLoad(appendText(appendText(page, ledger.RosterKey), "\x09"))), "seat roster version 9")
}

func TestStoredSeatsOpenAndRestore(t *testing.T) {
	stored, fresh := t.TempDir(), t.TempDir()
	must(t, os.CopyFS(stored, os.DirFS(seatsFixture)))
	writeSeatsFixture(t, fresh)
	for _, dir := range []string{stored, fresh} {
		node := open(t, Config{Dir: filepath.Join(dir, "raft")})
		if usage, err := node.Inspect(t.Context(), "api", "reported", longWindow); usage.Out != 7 {
			t.Errorf("the logged report left %+v, error %v", usage, err)
		}
		committest.CheckSeats(t, node)
		backup, err := os.ReadFile(filepath.Join(dir, "backup"))
		must(t, err)
		must(t, node.Restore(t.Context(), bytes.NewReader(backup)))
		committest.CheckSeats(t, node)
	}
}

func TestUpgradeAlone(t *testing.T) { coordtest.RunUpgrade(t, open(t, Config{Dir: t.TempDir()})) }

func TestAnOldDirectoryKeepsItsFormatsUntilUpgraded(t *testing.T) {
	config := copyFixture(t)
	node := open(t, config)
	first := node.raft.LastIndex() + 1
	committest.WriteSeats(t, node)
	for index := first; index <= node.raft.LastIndex(); index++ {
		var entry raft.Log
		must(t, node.storage.GetLog(index, &entry))
		in := scanner{rest: string(entry.Data[1:])}
		if in.reading(); entry.Data[0] != 1 || in.int() != leaseCommand {
			t.Fatalf("entry %d is %q", index, entry.Data)
		}
	}
	old := backUp(t, node, true)
	if old[len(snapshotMagic)] != 1 {
		t.Fatalf("the backup has version %d", old[len(snapshotMagic)])
	}
	newer, err := os.ReadFile(filepath.Join(seatsFixture, "backup"))
	must(t, err)
	wantError(t, node.Restore(t.Context(), bytes.NewReader(newer)), "tranche upgrade")

	_, err = node.Upgrade(t.Context())
	must(t, err)
	must(t, node.Restore(t.Context(), bytes.NewReader(old)))
	must(t, node.Close())
	if level := open(t, config).Level(); level != coordinator.NewestLevel {
		t.Errorf("after an old backup and a restart the level is %d", level)
	}
}

func TestABatchEncodedBeforeTheUpgradeIsNotApplied(t *testing.T) {
	node := open(t, Config{Dir: t.TempDir()})
	wantGranted(t, node, need("key", 1, 1), 1)
	stale := encodeLease(&coordinator.Batch{Requests: []coordinator.Request{need("key", 2, limit)}}, coordinator.FirstLevel)
	if _, err := node.commit(t.Context(), stale); !errors.Is(err, errLevelRose) {
		t.Errorf("got %v, want errLevelRose", err)
	}
	wantGranted(t, node, need("key", 1, limit), limit)
}

func TestAClusterTakesEveryMemberIntoAccount(t *testing.T) {
	t.Parallel()
	c := planCluster(t, three...)
	c.start(three...)
	c.nodes["c"].StartAt(coordinator.FirstLevel)
	c.awaitVoters(three...)
	c.stop("c")
	wantGranted(t, c.nodes["b"], need("key", 1, 1), 1)
	_, err := c.nodes["b"].Upgrade(t.Context())
	if wantError(t, err, "node c does not answer"); !errors.Is(err, coordinator.ErrOlderRelease) {
		t.Errorf("%v is not ErrOlderRelease", err)
	}
	c.start("c")
	follower := c.nodes[others(three, c.awaitVoters(three...))[0]]
	eventually(t, func(ctx context.Context) error {
		_, err := follower.Upgrade(ctx)
		return err
	})
	committest.WriteSeats(t, follower)
	c.transfer("c", "c")
	committest.CheckSeats(t, c.nodes["c"])
}
