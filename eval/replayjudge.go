package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/drill/fleet"
)

// A replayRow is what one policy did in one deployment.
type replayRow struct {
	setup     replaySetup
	policy    replayPolicy
	allowance string
	counts    replayCounts
	replayVerdict
}

func (r replayRow) String() string {
	return fmt.Sprintf("%s, allowance %s: %d of %d decisions waited, %d calls were slow, %d requests, overshoot %d, wrongly denied %v",
		r.policy.label, r.allowance, r.counts.waited, r.counts.decisions, r.slow, r.counts.requests, r.overshoot, r.wrongReasons)
}

// A replayVerdict is what the callers saw. Only overshoot covers the warm-up.
type replayVerdict struct {
	all, inCut, unseenInCut service
	// slow counts the calls that took long enough to have left their region.
	slow         int
	overshoot    int64
	wrongReasons map[fleet.Reason]int
}

type service struct{ calls, wronglyDenied int }

func (s *service) add(wronglyDenied bool) {
	if s.calls++; wronglyDenied {
		s.wronglyDenied++
	}
}

// judgeReplay takes the answer to each call of a log. With no cut, its times are zero.
func judgeReplay(calls []calllog.Call, answers []fleet.Call, budget fleet.Budget, cutFrom, cutTo time.Time) replayVerdict {
	byKey := map[string][]fleet.Call{}
	type keyWindow struct {
		key    string
		window int64
	}
	admitted := map[keyWindow]int64{}
	for i, answer := range answers {
		byKey[calls[i].Key] = append(byKey[calls[i].Key], answer)
		// A call across a boundary is counted in the window that its reply names.
		if answer.Reasons[fleet.OK] > 0 {
			admitted[keyWindow{calls[i].Key, budget.Index(time.UnixMilli(answer.Last.ResetAtMs - 1))}] += answer.Cost
		}
	}
	verdict := replayVerdict{wrongReasons: map[fleet.Reason]int{}}
	for _, own := range byKey {
		verdict.overshoot += fleet.Judge(fleet.Trace{Began: own[0].Began, Ended: own[0].Ended, Calls: own}, budget).Overshoot
	}
	for i, answer := range answers {
		if calls[i].AtMs < replayWarmUp.Milliseconds() {
			continue
		}
		key := calls[i].Key
		hadRoom := func(at time.Time) bool {
			if budget.Algorithm == coordinator.FixedWindow {
				return admitted[keyWindow{key, budget.Index(at)}]+answer.Cost <= budget.Limit
			}
			extra := fleet.Call{Began: at, Ended: at, Cost: answer.Cost, Reasons: map[fleet.Reason]int{fleet.OK: 1}}
			return fleet.Judge(fleet.Trace{Calls: append(slices.Clip(byKey[key]), extra)}, budget).Overshoot == 0
		}
		wrong := answer.Reasons[fleet.OK] == 0 && hadRoom(answer.Began) && hadRoom(answer.Ended)
		verdict.all.add(wrong)
		if wrong {
			for reason := range answer.Reasons {
				verdict.wrongReasons[reason]++
			}
		}
		if answer.Ended.Sub(answer.Began) >= replayRoundTrip/2 {
			verdict.slow++
		}
		if answer.Began.After(cutFrom) && answer.Began.Before(cutTo) {
			verdict.inCut.add(wrong)
			if byKey[key][0].Began.After(cutFrom) {
				verdict.unseenInCut.add(wrong)
			}
		}
	}
	return verdict
}
