package fairsim

import (
	"math/rand/v2"
	"testing"

	"github.com/tranche/tranche/internal/calllog"
)

func TestLightTenantsAreServedAmongBurstyOnes(t *testing.T) {
	var fair, firstCome []Window
	forEachSeed(t, func(t *testing.T, seed uint64, _ *rand.Rand) {
		trace := GenerateTrace(seed, 20)
		result := sound(t, trace.Replay(Config{Seed: seed}))
		fair, firstCome = append(fair, result.Settled()...), append(firstCome, trace.FirstCome()[settledFrom:]...)
	})
	used, light := Summarize(fair).MedianUsed, LightServed(fair)
	t.Logf("the median window used %.4f, and light tenants got %.4f", used, light)
	if used < 0.98 || light < 0.97 {
		t.Error("want at least 0.98 and 0.97")
	}
	if light := LightServed(firstCome); light > 0.8 {
		t.Errorf("light tenants get %.3f with no fairness, so the traffic shows nothing", light)
	}
}

func TestScoringATrace(t *testing.T) {
	// The limit is 90. The ideal gives pro:a its 60 and b the other 30, but b comes first.
	trace := NewTrace([]calllog.Call{
		{AtMs: 0, Key: "b", Cost: 75}, {AtMs: 1, Key: "pro:a", Cost: 45}, {AtMs: 2, Key: "pro:a", Cost: 15}, {AtMs: minuteMs, Key: "b", Cost: 1000},
	}, 1)
	if windows := trace.FirstCome(); trace.Limit != 90 || windows[0].Used != 1 || LightServed(windows) != 0.25 {
		t.Errorf("limit %d, light tenants served %v: %+v", trace.Limit, LightServed(windows), windows)
	}
}
