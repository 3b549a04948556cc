package fleet

import (
	"context"
	"fmt"
	"time"
)

// leastRenewalGap keeps a caller whose renewals fail from spinning.
const leastRenewalGap = 20 * time.Millisecond

// Work is what a caller does once it has a permit.
type Work struct {
	// For is how long it holds the permit, renewing as it goes.
	For time.Duration
	// Dies says that it then neither renews nor releases.
	Dies bool
	// ClockAhead is the most by which the coordinator's clock, which dates expiries, is ahead of this machine's.
	ClockAhead time.Duration
}

type permitID struct {
	Permit string `json:"permit"`
}

type expiry struct {
	ExpiresAtMs int64 `json:"expiresAtMs,string"`
}

type acquired struct {
	decisionList
	permitID
	expiry
}

func (w Work) local(e expiry) time.Time { return time.UnixMilli(e.ExpiresAtMs).Add(-w.ClockAhead) }

// Hold asks an agent for a permit, does the work, and records it for the judge. Work stops
// when ctx ends or the permit expires. The time-out is for each request.
func (t Target) Hold(ctx context.Context, check Check, work Work, timeout time.Duration) Call {
	began := time.Now()
	agent, isAgent := t.Limiter.(Client)
	if !isAgent {
		return t.answered(began, check, 1, nil, fmt.Errorf("a %T has no permits", t.Limiter))
	}
	asking, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	reply, err := Post[acquired](asking, agent, "LimiterService/Acquire", checkList{[]Check{check}})
	call := t.answered(began, check, 1, reply.Decisions, err)
	if call.Err != nil || reply.Permit == "" {
		return call
	}
	if call.HeldUntil = work.do(ctx, agent, reply); work.Dies {
		return call
	}
	if now := time.Now(); now.Before(call.HeldUntil) {
		call.HeldUntil = now
	}
	releasing, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
	defer cancel()
	_, _ = Post[struct{}](releasing, agent, "LimiterService/Release", reply.permitID) // Failing that, it expires.
	return call
}

// do returns the last expiry that the caller was told while it still had the permit.
func (w Work) do(ctx context.Context, agent Client, reply acquired) time.Time {
	ctx, cancel := context.WithTimeout(ctx, w.For)
	defer cancel()
	expires := w.local(reply.expiry)
	for Sleep(ctx, max(time.Until(expires)/3, leastRenewalGap)) == nil && time.Now().Before(expires) {
		renewing, cancel := context.WithDeadline(ctx, expires)
		renewed, err := Post[expiry](renewing, agent, "LimiterService/Renew", reply.permitID)
		cancel()
		if err == nil && w.local(renewed).After(expires) {
			expires = w.local(renewed)
		}
	}
	return expires
}
