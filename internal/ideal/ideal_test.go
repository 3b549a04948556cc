package ideal_test

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/ideal"
)

func at(ms int) time.Time { return time.UnixMilli(1_800_000_000_000 + int64(ms)) }

func instant(ms int, cost int64) ideal.Call {
	return ideal.Call{Began: at(ms), Ended: at(ms), Cost: cost}
}

func anyRule(t *rapid.T) ideal.Rule {
	return ideal.Rule{
		Algorithm: coordinator.Algorithm(rapid.IntRange(1, 3).Draw(t, "algorithm")),
		Limit:     rapid.Int64Range(0, 12).Draw(t, "limit"),
		Burst:     rapid.Int64Range(0, 12).Draw(t, "burst"),
		Window:    time.Duration(rapid.IntRange(1, 15).Draw(t, "window")) * time.Millisecond,
	}
}

// naiveExcess reads the bound of one span straight from its statement.
func naiveExcess(rule ideal.Rule, calls []ideal.Call, from, to time.Time) int64 {
	excess := -rule.Stock()
	for _, call := range calls {
		if rule.Algorithm == coordinator.Concurrency {
			if !call.Ended.After(to) && call.HeldUntil.After(to) {
				excess += call.Cost
			}
			continue
		}
		inside := !call.Began.Before(from) && !call.Ended.After(to)
		if inside {
			excess += call.Cost
		}
		for _, refund := range call.Refunds {
			counts := inside
			if rule.Algorithm == coordinator.TokenBucket {
				counts = !refund.Ended.Before(from)
			}
			if counts && !refund.Began.After(to) {
				excess -= refund.Amount
			}
		}
	}
	switch length := to.Sub(from); {
	case rule.Algorithm == coordinator.TokenBucket:
		excess -= rule.Limit * int64(length) / int64(rule.Window)
	case rule.Algorithm == coordinator.SlidingWindow && length >= rule.Window:
		return 0
	}
	return excess
}

func TestJudgeAgreesWithANaiveOneOverEverySpan(t *testing.T) {
	anyCall := rapid.Custom(func(t *rapid.T) ideal.Call {
		ms := 0
		later := func(most int) time.Time { ms += rapid.IntRange(0, most).Draw(t, "ms"); return at(ms) }
		call := ideal.Call{Began: later(25), Ended: later(4), Cost: rapid.Int64Range(0, 8).Draw(t, "cost"), HeldUntil: later(6)}
		if amount := rapid.Int64Range(-8, call.Cost).Draw(t, "refund"); amount > 0 {
			call.Refunds = []ideal.Refund{{Began: call.HeldUntil, Ended: later(3), Amount: amount}}
		}
		return call
	})
	rapid.Check(t, func(t *rapid.T) {
		calls := rapid.SliceOfN(anyCall, 0, 25).Draw(t, "calls")
		for range 5 {
			rule, want := anyRule(t), int64(0)
			for to := range 40 {
				for from := range to + 1 {
					want = max(want, naiveExcess(rule, calls, at(from), at(to)))
				}
			}
			got := rule.Judge(calls)
			if got.Overshoot() != want || want > 0 && naiveExcess(rule, calls, got.From, got.To) != want {
				t.Fatalf("%+v: want an overshoot of %d: %v", rule, want, got)
			}
		}
	})
}

func TestTheLimiterDeniesExactlyWhatWouldOvershoot(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		rule, ms := anyRule(t), 0
		limiter := ideal.NewLimiter(rule)
		var admitted []ideal.Call
		for range 40 {
			ms += rapid.IntRange(0, 4).Draw(t, "gap")
			call := instant(ms, rapid.Int64Range(1, 5).Draw(t, "cost"))
			call.HeldUntil = at(ms + rapid.IntRange(1, 20).Draw(t, "held"))
			var allowed bool
			if rule.Algorithm == coordinator.Concurrency {
				allowed = limiter.Acquire(call.Began, call.HeldUntil, call.Cost)
			} else {
				allowed = limiter.Allow(call.Began, call.Cost)
			}
			with := append(slices.Clip(admitted), call)
			if verdict := rule.Judge(with); allowed != (verdict.Overshoot() == 0) {
				t.Fatalf("allowed is %t, and with the call: %v", allowed, verdict)
			} else if allowed {
				admitted = with
			}
		}
	})
}

func TestJudgeCatchesLimitersThatOvershoot(t *testing.T) {
	bucket := ideal.Rule{Algorithm: coordinator.TokenBucket, Limit: 10, Burst: 10, Window: time.Second}
	sliding := ideal.Rule{Algorithm: coordinator.SlidingWindow, Limit: 10, Window: time.Second}
	permits := ideal.Rule{Algorithm: coordinator.Concurrency, Limit: 10}
	// Each limiter is asked at 990 ms and at 1,000 ms until it denies.
	drain := func(allow func(ms int) bool) (calls []ideal.Call) {
		for _, ms := range []int{990, 1000} {
			for allow(ms) {
				call := instant(ms, 1)
				call.HeldUntil = at(ms + 500)
				calls = append(calls, call)
			}
		}
		return calls
	}

	spent := map[int]int{}
	fixedWindow := drain(func(ms int) bool { spent[ms/1000]++; return spent[ms/1000] <= 10 })

	// A holder leases 4 at the start, and the ledger refills as though they had been spent.
	ledger, leased := ideal.NewLimiter(bucket), 4
	ledger.Allow(at(0), int64(leased))
	refillsWhileOut := drain(func(ms int) bool { leased--; return leased >= 0 || ledger.Allow(at(ms), 1) })

	// The ledger takes permits back when a lease ends, and their callers were told a later expiry.
	leases := ideal.NewLimiter(permits)
	pastItsLease := drain(func(ms int) bool { return leases.Acquire(at(ms), at(ms+10), 1) })

	for name, test := range map[string]struct {
		verdict ideal.Verdict
		want    int64
	}{
		"a fixed window as a bucket":    {bucket.Judge(fixedWindow), 10},
		"a fixed window as sliding":     {sliding.Judge(fixedWindow), 10},
		"a refill while credit is out":  {bucket.Judge(refillsWhileOut), 4},
		"a permit kept past its lease":  {permits.Judge(pastItsLease), 10},
		"a nanosecond before a refill":  {bucket.Judge([]ideal.Call{instant(0, 10), {Began: at(99), Ended: at(100).Add(-1), Cost: 1}}), 1},
		"a nanosecond inside a window":  {sliding.Judge([]ideal.Call{instant(0, 10), {Began: at(99), Ended: at(1000).Add(-1), Cost: 1}}), 1},
		"spending ahead of the refund":  {sliding.Judge([]ideal.Call{refunded(instant(0, 10), 20), instant(10, 3)}), 3},
		"a refund to a full bucket":     {bucket.Judge([]ideal.Call{refunded(instant(0, 10), 1500), instant(1600, 12)}), 2},
		"a refund of an expired charge": {sliding.Judge([]ideal.Call{refunded(instant(0, 10), 1500), instant(1400, 10), instant(1600, 5)}), 5},
	} {
		if test.verdict.Overshoot() != test.want {
			t.Errorf("%s: want an overshoot of %d: %v", name, test.want, test.verdict)
		}
	}
}

func refunded(call ideal.Call, ms int) ideal.Call {
	call.Refunds = []ideal.Refund{{Began: at(ms), Ended: at(ms), Amount: call.Cost}}
	return call
}

func TestTheLargestRateIsExact(t *testing.T) {
	const most, yearMs = coordinator.MaxLimit, 365 * 24 * 3600 * 1000
	rule := ideal.Rule{Algorithm: coordinator.TokenBucket, Limit: most, Burst: most, Window: 2 * time.Millisecond}
	calls := []ideal.Call{instant(0, most), instant(yearMs, most), instant(yearMs+1, most/2+1)}
	if verdict := rule.Judge(calls); verdict.Overshoot() != 1 {
		t.Errorf("want an overshoot of 1: %v", verdict)
	}
	limiter := ideal.NewLimiter(rule)
	for i, call := range calls {
		if allowed := limiter.Allow(call.Began, call.Cost); allowed != (i < 2) {
			t.Errorf("call %d: allowed is %t", i, allowed)
		}
	}
}
