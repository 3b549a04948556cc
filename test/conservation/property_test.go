package conservation

import (
	"flag"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed to run")
	seeds     = flag.Uint64("seeds", 200, "how many seeds to run")
	shrink    = flag.Bool("shrink", false, "switch off every feature that a failure does not need")
	allEvents = flag.Bool("events", false, "print every event of a failed ledger")

	forced, banned features
)

func init() {
	flag.Var(&forced, "with", "features to switch on in every seed, with commas between")
	flag.Var(&banned, "without", "features to switch off in every seed, with commas between")
}

// These seeds once made an agent ask again and again with no pause.
func TestNoAgentSpins(t *testing.T) {
	for _, seed := range []uint64{328, 2315} {
		fs := featuresOf(seed).without(seatFeatures...)
		if result := play(t, newScript(seed, fs)); len(result.violations) > 0 {
			t.Error(report(seed, fs, result))
		}
	}
}

// In the first seed an agent stops just as its escrow returns. In the second, on_outage admits a stand-in's debit.
func TestReservationsOutlastAnEscrowsOutage(t *testing.T) {
	forced := features{escrows, reservations, escrowOutages}
	for _, seed := range []uint64{4378, 4486} {
		fs := append(featuresOf(seed).without(forced...), forced...)
		if result := play(t, newScript(seed, fs)); len(result.violations) > 0 {
			t.Error(report(seed, fs, result))
		}
	}
}

func TestCreditIsConserved(t *testing.T) {
	var ran, idle, tabs, recalls, answers atomic.Int64
	for seed := *firstSeed; seed < *firstSeed+*seeds; seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			t.Parallel()
			fs := append(featuresOf(seed).without(forced...), forced...).without(banned...)
			result := play(t, newScript(seed, fs))
			if ran.Add(1); result.admitted == 0 {
				idle.Add(1)
			}
			tabs.Add(result.seats.tabs)
			recalls.Add(result.seats.recalls)
			answers.Add(result.seats.answers)
			if len(result.violations) == 0 {
				return
			}
			if *shrink {
				fs, result = shrunk(t, seed, fs, result)
			}
			t.Error(report(seed, fs, result))
		})
	}
	t.Cleanup(func() {
		if ran.Load() >= 100 && idle.Load() > ran.Load()/10 {
			t.Errorf("%d of %d seeds admitted nothing, which proves nothing", idle.Load(), ran.Load())
		}
		use := fmt.Sprintf("in %d seeds allowances paid for calls on %d tabs, %d keys were recalled, and seats answered %d times",
			ran.Load(), tabs.Load(), recalls.Load(), answers.Load())
		if t.Log(use); ran.Load() >= 100 && len(forced)+len(banned) == 0 && min(tabs.Load()/5, recalls.Load()/3, answers.Load()/3) < ran.Load() {
			t.Error("seats were used too little to prove anything")
		}
	})
}

// shrunk drops features one at a time for as long as the seed still fails.
func shrunk(t *testing.T, seed uint64, fs features, result outcome) (features, outcome) {
	for before := len(fs) + 1; len(fs) < before; {
		before = len(fs)
		for _, f := range fs {
			if next := play(t, newScript(seed, fs.without(f))); len(next.violations) > 0 {
				fs, result = fs.without(f), next
			}
		}
	}
	return fs, result
}

func report(seed uint64, fs features, result outcome) string {
	const mostShown = 4
	var text strings.Builder
	fmt.Fprintf(&text, "seed %d, with features [%v]\n", seed, fs)
	for _, v := range result.violations[:min(len(result.violations), mostShown)] {
		fmt.Fprintf(&text, "%v: %s\n", v.ledger, v.text)
	}
	fmt.Fprintln(&text, result.trace.about(result.violations[0].ledger, *allEvents))
	fmt.Fprintf(&text, "replay: go test ./test/conservation -run Conserved -seed %d -seeds 1", seed)
	if added := fs.without(featuresOf(seed)...); len(added) > 0 {
		fmt.Fprintf(&text, " -with %v", added)
	}
	if dropped := featuresOf(seed).without(fs...); len(dropped) > 0 {
		fmt.Fprintf(&text, " -without %v", dropped)
	}
	return text.String()
}
