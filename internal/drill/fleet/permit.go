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
}

type permitID struct {
	Permit string `json:"permit"`
}

type expiry struct {
	ExpiresInMs int64  `json:"expiresInMs,string"`
	Reason      Reason `json:"reason"`
}

type acquired struct {
	decisionList
	permitID
	expiry
}

func (e expiry) after(sent time.Time) time.Time {
	return sent.Add(time.Duration(e.ExpiresInMs) * time.Millisecond)
}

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
	if call.HeldUntil = work.do(ctx, agent, reply.permitID, reply.after(began)); work.Dies {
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

// do returns the last expiry that the caller was told while it still had the permit, and the
// limit still counted it.
func (w Work) do(ctx context.Context, agent Client, permit permitID, expires time.Time) time.Time {
	ctx, cancel := context.WithTimeout(ctx, w.For)
	defer cancel()
	for Sleep(ctx, max(time.Until(expires)/3, leastRenewalGap)) == nil && time.Now().Before(expires) {
		renewing, cancel := context.WithDeadline(ctx, expires)
		sent := time.Now()
		renewed, err := Post[expiry](renewing, agent, "LimiterService/Renew", permit)
		cancel()
		if counted := renewed.Reason != Shadow && renewed.Reason != Degraded; err == nil && counted && renewed.after(sent).After(expires) {
			expires = renewed.after(sent)
		}
	}
	return expires
}
