package raftcoord

import (
	"bytes"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/testkit/committest"
)

// stocksFixture is what writeStocksFixture wrote when stocks were new. Never rewrite it.
const stocksFixture = "testdata/v2-stocks"

// writeStocksFixture leaves stocks in a backup and a snapshot, and one more step in the log after it.
func writeStocksFixture(t *testing.T, dir string) {
	node := open(t, Config{Dir: filepath.Join(dir, "raft")})
	committest.WriteStocks(t, node)
	must(t, os.WriteFile(filepath.Join(dir, "backup"), backUp(t, node, true), 0o600))
	must(t, node.raft.Snapshot().Error())
	committest.Steps(t, node, committest.Step(coordinator.TokenBucket, "logged", 1, 7))
	must(t, node.Close())
}

func TestStoredStocksOpenAndRestore(t *testing.T) {
	stored, fresh := t.TempDir(), t.TempDir()
	must(t, os.CopyFS(stored, os.DirFS(stocksFixture)))
	writeStocksFixture(t, fresh)
	for _, dir := range []string{stored, fresh} {
		node := open(t, Config{Dir: filepath.Join(dir, "raft")})
		wantRepeat := func(want int64) {
			t.Helper()
			if reply := committest.Steps(t, node, committest.Step(coordinator.TokenBucket, "logged", 1, 1))[0]; reply.Charged != want {
				t.Errorf("a repeat of the logged step got %+v, want %d charged", reply, want)
			}
		}
		committest.CheckStocks(t, node)
		wantRepeat(7)

		backup, err := os.ReadFile(filepath.Join(dir, "backup"))
		must(t, err)
		must(t, node.Restore(t.Context(), bytes.NewReader(backup)))
		if reply := committest.Steps(t, node, committest.Permit("key", 60_000))[0]; reply.Outcome != coordinator.Fenced {
			t.Errorf("after a restore a step got %+v", reply)
		}
		committest.CheckStocks(t, node)
		wantRepeat(1)
	}
}

func TestANewerStockRecordIsRefusedByName(t *testing.T) {
	page := appendStockID([]byte(stockPageMark), committest.Permit("key", 1).Stock)
	wantNewer(t, applyAlone(newMachine(&growth{}), encodeLoad(appendText(appendText(page, "key"), "\x09"))), "stock record version 9")
}

func TestTheFirstLevelLogsNoStock(t *testing.T) {
	batch := coordinator.Batch{Stocks: []coordinator.StockRequest{committest.Permit("key", 1)}}
	if got, want := encodeLease(&batch, coordinator.FirstLevel), encodeLease(&coordinator.Batch{}, coordinator.FirstLevel); !bytes.Equal(got, want) {
		t.Errorf("the command is %q, want %q", got, want)
	}
}

// A batch that did not fit would be split for ever.
func TestTheLargestStocksFitAnEntry(t *testing.T) {
	const most = coordinator.MaxLimit
	r := coordinator.StockRequest{
		Stock: coordinator.StockID{Policy: strings.Repeat("p", 16), Algorithm: coordinator.TokenBucket, WindowMs: 1 << 38}, Holder: 1 << 63, Step: most,
		Hold: most, Spare: most, Want: most, Demand: coordinator.MaxWeight, RefundByMs: most, RefillUs: most,
		Debts: slices.Repeat([]coordinator.Debt{{Amount: most, Progress: 0.5, BackAtMs: most}}, 10),
		Seat:  coordinator.StockSeat{ID: 1 << 63, Share: coordinator.WholeLimit, Read: most, Settled: most, Limits: 1 << 63, Changes: 1 << 63},
		Terms: coordinator.Terms{Limit: most, HorizonMs: 1 << 45, PastHorizonMs: 1 << 45, MaxKeys: most, SetAside: coordinator.WholeLimit},
	}
	batch := coordinator.Batch{Stocks: slices.Repeat([]coordinator.StockRequest{r}, coordinator.MaxBatchRequests)}
	must(t, batch.Validate())
	if size := len(encodeLease(&batch, coordinator.NewestLevel)); size > maxCommandBytes {
		t.Errorf("the command has %d bytes", size)
	}
}

func TestReplicasSweepTheSameStocks(t *testing.T) {
	t.Parallel()
	c := startCluster(t, three...)
	follower := others(three, c.awaitVoters(three...))[0]
	send := func(prefix string) {
		requests := make([]coordinator.StockRequest, 500)
		for i := range requests {
			requests[i] = committest.Permit(prefix+strconv.Itoa(i), 1+int64(i%2)<<40)
			requests[i].Terms.MaxKeys = 800
		}
		committest.Steps(t, c.nodes[follower], requests...)
	}
	send("a")
	must(t, c.nodes[follower].raft.Snapshot().Error())
	c.stop(follower)
	c.start(follower)
	send("b")
	send("c")
	eventually(t, func(context.Context) error {
		var states []string
		for _, node := range c.nodes {
			copied, err := node.machine.copy()
			must(t, err)
			states = append(states, string(bytes.Join(slices.Collect(func(yield func([]byte) bool) {
				copied.stockPages(func(page []byte) bool { return yield(bytes.Clone(page)) })
			}), nil)))
		}
		if states[0] == "" || len(slices.Compact(states)) > 1 {
			return errors.New("the nodes hold different stocks")
		}
		return nil
	})
}
