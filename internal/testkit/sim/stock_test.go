package sim_test

import (
	"flag"
	"testing"

	"github.com/tranche/tranche/internal/testkit/sim"
	"github.com/tranche/tranche/internal/testkit/tier"
)

var stockSeeds = flag.Uint64("stock-seeds", 0, "how many seeds to simulate with stocks; by default as many as the tier has")

func TestStocksKeepTheirBound(t *testing.T) {
	count := *stockSeeds
	if count == 0 {
		count = tier.Pick[uint64](250, 1000)
	}
	var offered, admitted, onAllowance int64
	for seed := *firstSeed; seed < *firstSeed+count; seed++ {
		report := runStock(t, seed)
		offered, admitted, onAllowance = offered+report.Offered, admitted+report.Admitted, onAllowance+report.OnAllowance
	}
	t.Logf("seeds %d to %d: %d calls, %d admitted, %d of them beside an allowance", *firstSeed, *firstSeed+count-1, offered, admitted, onAllowance)
	if count >= 100 && (admitted < offered/8 || onAllowance < admitted/50) {
		t.Error("too few calls were admitted for the bound to mean anything")
	}
}

func runStock(t *testing.T, seed uint64) sim.Report {
	t.Helper()
	report := sim.RunStock(seed, sim.NoStockBug)
	if report.Overshoot > 0 || report.Stuck != "" {
		t.Errorf("seed %d: %+v\nreplay: go test ./internal/testkit/sim -run StocksKeep -seed %d -stock-seeds 1", seed, report, seed)
	}
	return report
}

func TestEveryPlantedStockBugIsCaught(t *testing.T) {
	// Each search starts at a seed that once caught the bug, which saves time until the engine changes.
	for _, c := range []struct {
		name string
		bug  sim.StockBug
		from uint64
	}{
		{"part past its lease", sim.PartPastLease, 26},
		{"part without its debt", sim.PartWithoutDebt, 11},
		{"repeat applied twice", sim.RepeatAppliedTwice, 47},
		{"charge for later calls", sim.ChargeForLaterCalls, 2},
		{"short fence", sim.ShortStockFence, 26},
		{"bucket restarts full", sim.BucketRestartsFull, 10},
		{"permit past its lease", sim.PermitPastLease, 170},
		{"forget longer leases", sim.ForgetLongerLeases, 788},
		{"ignore a recall", sim.IgnoreRecall, 6},
		{"ignore a key's pause", sim.IgnoreKeyPause, 26},
		{"ignore a seat's pause", sim.IgnoreSeatPause, 53},
		{"settle early", sim.SettleEarly, 122},
		{"outlive the escrow's epoch", sim.OutliveEscrowEpoch, 451},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			for seed := c.from; seed < c.from+5000; seed++ {
				if report := sim.RunStock(seed, c.bug); report.Overshoot > 0 {
					t.Logf("%s: seed %d: %s", c.name, seed, report.Worst)
					return
				}
			}
			t.Error("no seed overshoots")
		})
	}
}
