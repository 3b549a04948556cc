package envoy_test

import (
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	commonv3 "github.com/envoyproxy/go-control-plane/envoy/extensions/common/ratelimit/v3"
	typev3 "github.com/envoyproxy/go-control-plane/envoy/type/v3"

	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/envoy"
	"github.com/tranche/tranche/internal/policy"
)

// A bucket of this rule gains a credit every 6 s.
var tenAMinute = []string{"{key: user, rate_limit: {unit: minute, requests_per_unit: 10}}"}

const routedBucket = `policies:
  - {name: tokens, algorithm: bucket, limit: 600, window: 1h, burst: 50, plans: {pro: 1200}}
  - {name: daily, limit: 70, window: day}
envoy:
  - {domain: d, routes: [{descriptor: [tenant], policies: [tokens]}, {descriptor: [both], policies: [tokens, daily]}]}
`

func inStockWorlds(t *testing.T, defaults string, test func(w *world, bucket bool)) {
	for _, algorithm := range []string{"bucket", "sliding"} {
		t.Run(algorithm, func(t *testing.T) {
			inWorlds(t, "algorithm: "+algorithm+", "+defaults, tenAMinute, func(w *world) { test(w, algorithm == "bucket") })
		})
	}
}

// admitted counts the requests that are allowed, of so many in a row.
func (s *service) admitted(requests int, d *descriptor) (allowed int) {
	for range requests {
		if s.allows(d) {
			allowed++
		}
	}
	return allowed
}

func (s *service) resetOf(d *descriptor) time.Duration {
	return s.ask(d).GetStatuses()[0].GetDurationUntilReset().AsDuration()
}

func TestABoundaryLetsNoSecondLimitThrough(t *testing.T) {
	inStockWorlds(t, "", func(w *world, _ bool) {
		east, west := w.start(nil), w.start(nil)
		time.Sleep(time.Until(time.Now().Truncate(time.Minute).Add(59 * time.Second)))
		before := east.admitted(15, of("user=ada"))
		time.Sleep(1500 * time.Millisecond)
		if after := east.admitted(15, of("user=ada")) + west.admitted(15, of("user=ada")); before != 10 || after != 0 {
			w.Errorf("%d were admitted before the minute's end, and %d after", before, after)
		}
	})
}

func TestDeniedHitsTakeNothingAndAreToldWhenTheyFit(t *testing.T) {
	inStockWorlds(t, "", func(w *world, bucket bool) {
		s := w.start(nil)
		s.expect("OK: OK 3/10", hits(7, "user=ada"))
		for range 5 {
			s.expect("OVER_LIMIT: OVER_LIMIT 0/10", hits(5, "user=ada"))
			s.expect("OVER_LIMIT: OVER_LIMIT 0/10", hits(11, "user=ada"))
		}
		s.expect("OK: OK 0/10", hits(3, "user=ada"))
		s.expect("OVER_LIMIT: OVER_LIMIT 0/10", hits(0, "user=ada"))
		wait, want := s.resetOf(hits(5, "user=ada")), time.Minute
		if bucket {
			want = 30 * time.Second
		}
		if (wait - want).Abs() > 3*time.Second {
			w.Errorf("the denial says to wait %v, want about %v", wait, want)
		}
		time.Sleep(wait)
		if !s.allows(hits(0, "user=ada")) || !s.allows(hits(5, "user=ada")) {
			w.Errorf("the hits are still denied after %v", wait)
		}
	})
}

func TestHitsThatNeverFitAreToldToWaitAWindow(t *testing.T) {
	closed := "{key: banned, rate_limit: {unit: minute, requests_per_unit: 0}}"
	for _, algorithm := range []string{"bucket", "sliding"} {
		t.Run(algorithm, func(t *testing.T) {
			inWorlds(t, "algorithm: "+algorithm, []string{tenAMinute[0], closed}, func(w *world) {
				s := w.start(nil)
				for _, d := range []*descriptor{hits(11, "user=ada"), of("banned=ada"), hits(0, "banned=ada")} {
					if wait := s.resetOf(d); wait != time.Minute {
						w.Errorf("%v is told to wait %v", d, wait)
					}
				}
			})
		})
	}
}

func TestARefundReopensAStock(t *testing.T) {
	inStockWorlds(t, "", func(w *world, _ bool) {
		s := w.start(nil)
		s.expect("OK: OK 0/10", hits(10, "user=ada"))
		s.ask(refund(4, "user=ada"))
		time.Sleep(time.Second)
		if got := s.admitted(10, of("user=ada")); got != 4 {
			w.Errorf("%d were admitted after a refund of 4", got)
		}
	})
}

func TestAShadowStockDeniesNothing(t *testing.T) {
	inStockWorlds(t, "shadow: true", func(w *world, _ bool) {
		s := w.start(nil)
		if got := s.admitted(15, of("user=ada")); got != 15 {
			w.Errorf("%d of 15 were admitted", got)
		}
		s.expect("OK: OK 0/10", markedLate(50, "user=ada"))
		s.expect("OK: OK 0/10", hits(0, "user=ada"))
	})
}

func TestLateHitsArePaidAsABucketFills(t *testing.T) {
	inWorlds(t, "algorithm: bucket", tenAMinute, func(w *world) {
		east, west := w.start(nil), w.start(nil)
		east.expect("OVER_LIMIT: OVER_LIMIT 0/10", markedLate(15, "user=ada"))
		// Five credits pay the debt, and the sixth is free.
		if wait := east.resetOf(hits(0, "user=ada")); (wait - 36*time.Second).Abs() > time.Second {
			w.Errorf("the denial says to wait %v, want 36s", wait)
		}
		for range 34 {
			time.Sleep(time.Second)
			east.expect("OVER_LIMIT: OVER_LIMIT 0/10", hits(0, "user=ada"))
		}
		time.Sleep(16 * time.Second)
		if got := west.admitted(10, of("user=ada")); got != 3 {
			w.Errorf("%d were admitted, of 8 credits gained and 5 owed", got)
		}
	})
}

func TestALateDebtOnAStockEndsAfterAWindow(t *testing.T) {
	inStockWorlds(t, "", func(w *world, _ bool) {
		s := w.start(nil)
		s.ask(markedLate(1e9, "user=ada"))
		time.Sleep(55 * time.Second)
		s.expect("OVER_LIMIT: OVER_LIMIT 0/10", of("user=ada"))
		time.Sleep(15 * time.Second)
		if !s.allows(of("user=ada")) {
			w.Error("the key is still closed")
		}
	})
}

func TestLateHitsInAnOutageArePaidFromAStockAfterIt(t *testing.T) {
	inStockWorlds(t, "", func(w *world, _ bool) {
		s := w.start(nil)
		w.blackHole.Store(true)
		s.ask(markedLate(6, "user=ada"))
		w.blackHole.Store(false)
		time.Sleep(4 * time.Second)
		if got := w.start(nil).admitted(10, of("user=ada")); got != 4 {
			w.Errorf("%d were admitted after 6 late hits", got)
		}
	})
}

func TestAChangeOfAlgorithmDropsADebt(t *testing.T) {
	inWorlds(t, "algorithm: bucket", tenAMinute, func(w *world) {
		s := w.start(nil)
		s.ask(markedLate(500, "user=ada"))
		next := *w.set
		next.Policies = slices.Clone(next.Policies)
		next.Policies[0].Algorithm, w.set = policy.Sliding, &next
		s.reload()
		time.Sleep(time.Second)
		if got := s.admitted(15, of("user=ada")); got != 10 {
			w.Errorf("%d were admitted from the new budget", got)
		}
	})
}

func TestADeniedRequestLeavesARoutesOtherPolicyAlone(t *testing.T) {
	inWorld(t, routedBucket, tenAMinute, func(w *world) {
		s := w.start(nil)
		s.expect("OK: OK 0/600", hits(50, "both=acme"))
		s.expect("OVER_LIMIT: OVER_LIMIT 0/600", hits(20, "both=acme"))
		time.Sleep(10 * time.Minute)
		s.expect("OK: OK 0/70", hits(20, "both=acme"))
		s.expect("OVER_LIMIT: OVER_LIMIT 0/70", hits(20, "both=acme"))
		time.Sleep(3 * time.Second)
		if got := s.admitted(50, of("tenant=acme")); got != 30 {
			w.Errorf("the bucket had %d left, want 30", got)
		}
	})
}

func TestAStatusGivesTheKeysRateAndNotItsBurst(t *testing.T) {
	inWorld(t, routedBucket, tenAMinute, func(w *world) {
		s := w.start(nil)
		s.Service = envoy.New(s.group, envoy.Options{ResponseHeaders: true}, quiet)
		s.reload()
		w.change("big", account.Settings{Profile: account.Profile{Plan: "pro"}})
		w.change("bad", account.Settings{Blocked: true})
		time.Sleep(2 * time.Second)
		var headers []string
		for _, header := range s.ask(hits(40, "tenant=acme")).GetResponseHeadersToAdd() {
			headers = append(headers, header.GetValue())
		}
		// The 40 come back in 240 s, or a little later while part of the rate is kept for seats.
		if got := strings.Join(headers, " "); !regexp.MustCompile(`^600 10 2[4-9]\d$`).MatchString(got) {
			w.Errorf("the limit, remainder and reset are %s, want 600, 10 and 240 to 299", got)
		}
		s.expect("OK: OK 10/1200", hits(90, "tenant=big"))
		s.expect("OVER_LIMIT: OVER_LIMIT 0/0", of("tenant=bad"))
	})
}

func TestLimitsInRequestsDoNotRefillEachOther(t *testing.T) {
	given := func(limit uint32) *descriptor {
		d := of("user=ada")
		d.Limit = &commonv3.RateLimitDescriptor_RateLimitOverride{RequestsPerUnit: limit, Unit: typev3.RateLimitUnit_DAY}
		return d
	}
	for algorithm, want := range map[string]int{"bucket": 6, "sliding": 5} {
		t.Run(algorithm, func(t *testing.T) {
			policies := "envoy: [{domain: d, defaults: {mode: strict, algorithm: " + algorithm + "}}]"
			r := startAgent(t, startCoordinator(t, policies, folder(t, tenAMinute...)), agent.Config{})
			r.expect("OK: OK 4/5", given(5))
			allowed := 1
			for range 10 {
				for _, limit := range []uint32{1, 5} {
					if strings.HasPrefix(summary(r.overGRPC(request(given(limit)))), "OK") {
						allowed++
					}
				}
			}
			if allowed != want {
				t.Errorf("%d were allowed, want %d", allowed, want)
			}
		})
	}
}
