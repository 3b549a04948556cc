package sim_test

import (
	"flag"
	"testing"

	"github.com/tranche/tranche/internal/testkit/sim"
	"github.com/tranche/tranche/internal/testkit/tier"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed to simulate")
	seeds     = flag.Uint64("seeds", 300, "how many seeds to simulate")
)

func TestNoSeedOvershoots(t *testing.T) {
	var offered, admitted, onAllowance int64
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		report := sim.Run(seed, sim.NoBug)
		if report.Overshoot > 0 || report.Stuck != "" {
			t.Errorf("%+v\nreplay: go test ./internal/testkit/sim -run NoSeed -seed %d -seeds 1", report, seed)
		}
		offered, admitted, onAllowance = offered+report.Offered, admitted+report.Admitted, onAllowance+report.OnAllowance
	}
	t.Logf("seeds %d to %d: %d calls, %d admitted, %d of them from allowances", *firstSeed, *firstSeed+*seeds-1, offered, admitted, onAllowance)
	if *seeds >= 100 && (admitted < offered/5 || onAllowance < admitted/20) {
		t.Error("too few calls were admitted for the bound to mean anything")
	}
}

// In these runs a call near the limit takes more than four round trips, with no fault.
func TestACallThatNeedsSeveralTripsGetsAnAnswer(t *testing.T) {
	for _, seed := range []uint64{1309, 1544, 8181} {
		if report := sim.Run(seed, sim.NoBug); report.Stuck != "" {
			t.Errorf("seed %d: %s", seed, report.Stuck)
		}
	}
}

func TestASeedReplaysExactly(t *testing.T) {
	t.Run("windows", func(t *testing.T) { replay(t, 30, func(seed uint64) sim.Report { return sim.Run(seed, sim.NoBug) }) })
	t.Run("stocks", func(t *testing.T) {
		replay(t, 10, func(seed uint64) sim.Report { return sim.RunStock(seed, sim.NoStockBug) })
	})
}

func replay(t *testing.T, count int, run func(seed uint64) sim.Report) {
	digests := map[uint64]bool{}
	for seed := range uint64(count) {
		first, second := run(seed), run(seed)
		if first != second {
			t.Errorf("seed %d gave %+v and then %+v", seed, first, second)
		}
		digests[first.Digest] = true
	}
	if len(digests) != count {
		t.Errorf("%d seeds gave %d different runs", count, len(digests))
	}
}

func TestEveryPlantedBugIsCaught(t *testing.T) {
	tier.Long(t)
	for name, bug := range map[string]sim.Bug{
		"no fence": sim.NoFence, "short fence": sim.ShortFence, "no epochs": sim.NoEpochs,
		"reused holder id": sim.ReuseHolderID, "local clock": sim.TrustLocalClock, "no round trip": sim.IgnoreRoundTrip,
		"no loan deadline": sim.IgnoreLoanDeadline, "stale dating": sim.StaleDating, "returns as deltas": sim.ReturnsAsDeltas,
		"return before removing": sim.ReturnBeforeRemoving, "refund to any window": sim.RefundAnyWindow, "stale refill": sim.StaleRefill,
		"no set-aside": sim.NoSetAside, "large shares": sim.LargeShares, "new seat skips the list": sim.NewSeatSkipsList,
		"clear past the line": sim.ClearPastTheLine, "spend after recall": sim.SpendAfterRecall, "answer before report": sim.AnswerBeforeReport,
		"free a silent seat": sim.FreeSilentSeat, "forget tabs": sim.ForgetTabs, "seat in a fence": sim.SeatInFence,
		"stale limit": sim.StaleLimit, "ignore the counter's epoch": sim.IgnoreCounterEpoch,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			for seed := range uint64(3000) {
				if report := sim.Run(seed, bug); report.Overshoot > 0 {
					t.Logf("seed %d overshoots by %d", seed, report.Overshoot)
					return
				}
			}
			t.Error("no seed overshoots")
		})
	}
}
