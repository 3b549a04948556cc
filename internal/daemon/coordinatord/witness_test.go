package coordinatord

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/testkit/fleettest"
)

func witnessOf(t *testing.T, stored string) (*witness, error) {
	t.Helper()
	dir := t.TempDir()
	fleettest.Must(t, os.WriteFile(filepath.Join(dir, witnessFile), []byte(stored), 0o600))
	return openWitness(dir)
}

func TestTheFirstReleasesWitnessFileOpens(t *testing.T) {
	w, err := witnessOf(t, `{"version":1,"epochs":[69134737708181869],"horizons":{"api":{"ms":32000,"window":"1h"}},
		"pastHorizons":{"old":{"ms":9000,"untilMs":5000}}}`)
	fleettest.Must(t, err)
	past, err := w.useHorizons(&policy.Set{}, 1000)
	fleettest.Must(t, err)
	if w.epochs()[0] != 69134737708181869 || w.level() != coordinator.FirstLevel || past["api"] != (pastHorizon{32_000, 3_660_000}) || past["old"].Ms != 9000 {
		t.Errorf("epochs %v, past horizons %v", w.epochs(), past)
	}
	if past, err = w.useHorizons(&policy.Set{}, 3_660_000); err != nil || len(past) > 0 {
		t.Errorf("after their windows: %v, %v", past, err)
	}
}

func TestAWitnessFileOfLevel2Opens(t *testing.T) {
	w, err := witnessOf(t, `{"version":2,"epochs":[69134737708181869],"horizons":{"search":{"ms":32000,"window":"1m","recoveryMs":900000}},
		"capPhases":{"llm":{"fromMs":60000,"earlier":["trial:*"]}}}`)
	fleettest.Must(t, err)
	if phase := w.latest.Load().CapPhases["llm"]; w.level() != coordinator.SeatsLevel || phase.FromMs != 60_000 || !slices.Equal(phase.Earlier, []string{"trial:*"}) {
		t.Errorf("level %d, caps %+v", w.level(), phase)
	}
	if past, err := w.useHorizons(&policy.Set{}, 1000); err != nil || past["search"] != (pastHorizon{32_000, 1_053_000}) {
		t.Errorf("past horizons %v, %v", past, err)
	}
}

func TestAWitnessFileThatCannotBeReadIsRefused(t *testing.T) {
	if _, err := witnessOf(t, `{"version":3,"epochs":{}}`); !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "version 3") {
		t.Errorf("a later version: %v", err)
	}
	for _, stored := range []string{"", "{}", `{"version":1,"epochs":[`} {
		if _, err := witnessOf(t, stored); err == nil || !strings.Contains(err.Error(), "--fence-on-start") {
			t.Errorf("%q: %v", stored, err)
		}
	}
}

func TestALateResultDoesNotBringBackAnOldEpoch(t *testing.T) {
	w, err := openWitness("")
	fleettest.Must(t, err)
	old, other, fresh := coordinator.NewEpoch(1, 1<<20), coordinator.NewEpoch(2, 1<<20), coordinator.NewEpoch(1, 2<<20)
	for _, step := range []struct {
		shown, current []coordinator.Epoch
		recorded       bool
	}{
		{nil, []coordinator.Epoch{old, other}, true},
		{[]coordinator.Epoch{old, other}, []coordinator.Epoch{fresh}, true},
		{[]coordinator.Epoch{old, other}, []coordinator.Epoch{old, other}, false},
	} {
		if recorded, err := w.record(step.shown, step.current); err != nil || recorded != step.recorded {
			t.Errorf("%+v: recorded %v, %v", step, recorded, err)
		}
	}
	if !slices.Equal(w.epochs(), []coordinator.Epoch{fresh, other}) {
		t.Errorf("epochs %v", w.epochs())
	}
}

func TestAPastHorizonOutlastsTheWindowOfAKeyOnAnyCycle(t *testing.T) {
	zone, err := time.LoadLocation("America/New_York")
	if err != nil {
		t.Fatal(err)
	}
	for _, period := range []coordinator.Period{coordinator.Every(24 * time.Hour), coordinator.Week, coordinator.Month, coordinator.Quarter, coordinator.Year} {
		for at := time.Date(2028, 1, 1, 0, 0, 0, 0, zone); at.Year() == 2028; at = at.AddDate(0, 0, 1) {
			if own := period.In(zone).OnDay(at.Day()).At(at.UnixMilli()); own.EndMs > latestEndMs(period, at.UnixMilli()) {
				t.Fatalf("a %v from %v ends after its horizon is forgotten", period, at)
			}
		}
	}
}

func TestAShortenedLeaseIsRememberedUntilItsCreditIsBack(t *testing.T) {
	w, err := openWitness("")
	fleettest.Must(t, err)
	// This bucket takes ten windows to fill.
	p := policy.Policy{Name: "api", Limit: 1, Burst: 10, Window: coordinator.Every(time.Hour)}
	p.Algorithm, p.RideThrough = policy.Bucket, policy.Duration(time.Minute)
	_, err = w.useHorizons(&policy.Set{Policies: []policy.Policy{p}}, 1000)
	fleettest.Must(t, err)
	p.RideThrough = 0
	past, err := w.useHorizons(&policy.Set{Policies: []policy.Policy{p}}, 1000)
	if got := past["api"]; err != nil || got.Ms != 62_000 || got.UntilMs < 1000+62_000+10*3_600_000 {
		t.Errorf("the past horizon is %+v, %v", got, err)
	}
}
