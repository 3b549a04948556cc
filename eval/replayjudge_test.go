package main

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/drill/fleet"
)

func TestReplayJudgesEachKeyAndWindow(t *testing.T) {
	const startMs, windowMs = 1_800_000_000_000, 10_000
	var calls []calllog.Call
	var answers []fleet.Call
	for _, c := range []struct {
		atMs, tookMs int64
		key          string
		reason       fleet.Reason
	}{
		{100, 100, "over", fleet.OK}, // In the warm-up, where only overshoot counts.
		{200, 1, "early", fleet.Unavailable},
		{3000, 49, "over", fleet.OK},
		{3000, 50, "full", fleet.OK},
		{4000, 1, "full", fleet.OverLimit},
		{9990, 20, "full", fleet.OverLimit},   // It may have been decided in the full window.
		{12_000, 1, "full", fleet.OverLimit},  // Wrong: this window has room.
		{13_000, 1, "new", fleet.Unavailable}, // Wrong, on an unseen key.
		{14_000, 1, "newer", fleet.OK},
		{16_000, 1, "late", fleet.OK},
	} {
		calls = append(calls, calllog.Call{AtMs: c.atMs, Key: c.key, Cost: 1})
		answers = append(answers, fleet.Call{
			Began: time.UnixMilli(startMs + c.atMs), Ended: time.UnixMilli(startMs + c.atMs + c.tookMs), Cost: 1,
			Reasons: map[fleet.Reason]int{c.reason: 1}, Last: fleet.Decision{ResetAtMs: startMs + (c.atMs/windowMs+1)*windowMs},
		})
	}
	got := judgeReplay(calls, answers, fleet.Budget{Limit: 1, Window: windowMs * time.Millisecond}, time.UnixMilli(startMs+11_000), time.UnixMilli(startMs+15_000))
	if got.overshoot != 1 || got.slow != 1 || got.all != (service{8, 2}) || got.inCut != (service{3, 2}) || got.unseenInCut != (service{2, 1}) {
		t.Errorf("%+v", got)
	}
	// The denial at 12 s is now right, as the call at 3 s is under a window before it.
	sliding := judgeReplay(calls, answers, slidingOf(1, windowMs*time.Millisecond).Budget, time.Time{}, time.Time{})
	if sliding.overshoot != 1 || sliding.all != (service{8, 1}) {
		t.Errorf("in a sliding window: %+v", sliding)
	}
	// The docs have no place for the tables, so writing them would be a second error.
	err := publishReplay(&lab.Lab{Out: io.Discard, Docs: t.TempDir()}, "replay", []replayRow{{replayVerdict: got}})
	if err == nil || !strings.Contains(err.Error(), "exceeded by 1") || strings.Contains(err.Error(), "no page") {
		t.Errorf("overshoot gave %v", err)
	}
}
