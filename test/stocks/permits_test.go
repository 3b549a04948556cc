package stocks

import (
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/tranche/tranche/federate"
	"github.com/tranche/tranche/internal/ideal"
)

// work holds a permit for a time, renewing it, and returns how long it was held. A caller
// that dies neither renews nor releases.
func (w *world) work(a *agent, key string, cost int64, lasts time.Duration, dies bool) (time.Duration, federate.Decision) {
	call := ideal.Call{Began: time.Now(), Cost: cost}
	permit, decision, err := a.Acquire(w.t.Context(), key, cost)
	if err != nil && !errors.Is(err, federate.ErrClosed) {
		w.t.Error(err)
	}
	if !decision.Allowed {
		return 0, decision
	}
	call.Ended, call.HeldUntil = time.Now(), call.Began.Add(permit.ExpiresIn)
	for end := call.Ended.Add(lasts); !dies; {
		time.Sleep(min(time.Until(end), w.config.TTL/3))
		now := time.Now()
		if !now.Before(end) && now.Before(call.HeldUntil) {
			call.HeldUntil = now
			_ = a.Release(permit.ID)
			break
		}
		renewed, err := a.Renew(permit.ID)
		if err != nil || !now.Before(call.HeldUntil) {
			break
		}
		call.HeldUntil = now.Add(renewed.ExpiresIn)
	}
	w.record(a, key, call)
	return call.HeldUntil.Sub(call.Ended), decision
}

func TestSixtyCallersKeepNearlyAllPermitsInUse(t *testing.T) {
	for name, regions := range map[string]int{"even": 3, "one region": 1} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const lasts = time.Minute
				w, end := newWorld(t, 1, permits(20, 3*time.Second)), time.Now().Add(lasts)
				var worked atomic.Int64
				for caller := range 60 {
					w.running.Go(func() {
						for time.Now().Before(end) {
							held, decision := w.work(w.agents[caller%regions], "key", 1, min(200*time.Millisecond+w.upTo(4800*time.Millisecond), time.Until(end)), false)
							worked.Add(int64(held))
							time.Sleep(decision.RetryAfter + w.upTo(10*time.Millisecond))
						}
					})
				}
				w.running.Wait()
				w.judge()
				mean := float64(worked.Load()) / float64(lasts)
				if t.Logf("%.2f in progress on average", mean); mean < 18 {
					t.Error("want at least 18")
				}
			})
		})
	}
}

func TestTheDeadHoldPermitsForUnderTwoTTLs(t *testing.T) {
	for _, ttl := range []time.Duration{time.Second, 30 * time.Second} {
		for _, agentDies := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				w := newWorld(t, 1, permits(5, ttl))
				for range 5 {
					if _, decision := w.work(w.agents[0], "key", 1, 0, true); !decision.Allowed {
						t.Fatalf("a permit within the limit got %+v", decision)
					}
				}
				w.agents[0].link.cut.Store(agentDies)
				died := time.Now()
				if _, decision := w.work(w.agents[1], "key", 1, 0, false); decision.Reason != federate.ReasonOverLimit {
					t.Fatalf("a sixth permit got %+v", decision)
				}
				time.Sleep(time.Until(died.Add(2*ttl - roundTrip)))
				if _, decision := w.work(w.agents[1], "key", 5, 0, false); !decision.Allowed {
					t.Errorf("ttl %v, agent dies %v: all five permits got %+v", ttl, agentDies, decision)
				}
				w.judge()
			})
		}
	}
}
