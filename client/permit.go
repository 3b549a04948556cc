package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/tranche/tranche/federate"
)

const (
	// A permit counts as lost this part of its ttl before it expires. That covers the drift
	// of clocks and a late timer, and gives the work a moment to stop.
	marginParts = 20
	// A permit is renewed, and a failed call repeated, after this part of the time left.
	renewalParts = 3
	// shortestRenewal bounds the tries as that time runs out.
	shortestRenewal = 50 * time.Millisecond
)

// ErrPermitLost marks a permit that could not be renewed, so its work should stop. It comes
// with the cause, such as [ErrUnavailable], [ErrBlocked] or [federate.ErrUnknownPermit].
var ErrPermitLost = errors.New("the permit was lost")

var errReleased = fmt.Errorf("the permit was released: %w", context.Canceled)

func lost(cause error) error { return fmt.Errorf("%w: %w", ErrPermitLost, cause) }

// issuer is where a permit came from.
type issuer interface {
	renew(ctx context.Context, id string) (federate.Permit, error)
	release(ctx context.Context, id string) error
}

// Permit lets work run under a concurrency limit. It renews itself, through brief failures,
// until it is released or lost. It is safe for concurrent use.
type Permit struct {
	id     string
	issuer issuer
	// values has those of the call that got it, for interceptors.
	values   context.Context
	released sync.Once

	mu sync.Mutex
	// expiresAt is counted from when a request left, so the issuer's expiry is later.
	expiresAt time.Time
	margin    time.Duration
	// trouble is why the last renewal fell short, and cause why the permit ended.
	trouble, cause  error
	renewal, expiry *time.Timer
	listeners       []func(cause error)
}

func newPermit(ctx context.Context, from issuer, issued federate.Permit, sent time.Time) *Permit {
	p := &Permit{id: issued.ID, issuer: from, values: context.WithoutCancel(ctx)}
	if p.id != "" {
		p.extend(issued, sent)
	}
	return p
}

// ID is the permit's name in the API. It is empty if the call held nothing, as it had no
// cost under a concurrency policy. Such a permit is never lost.
func (p *Permit) ID() string { return p.id }

// Context returns a child of parent for the work to run in. It is cancelled when the permit
// is released, or when it is lost, which is before anyone else can have its place.
// [context.Cause] then gives [Permit.Err].
func (p *Permit) Context(parent context.Context) context.Context {
	ctx, cancel := context.WithCancelCause(parent)
	p.onEnd(cancel)
	return ctx
}

// Err is nil while the permit is held. It then wraps [ErrPermitLost], or [context.Canceled]
// after a release. It reads the clock, so it is right at once in a process that was paused.
func (p *Permit) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.expireIfDue()
	return p.cause
}

// Release frees the permit, and should follow the end of its work even if it was lost. It
// waits for one call to the agent, and repeats a failed one in the background. It does
// nothing the second time, or to a nil permit.
func (p *Permit) Release() {
	if p == nil {
		return
	}
	if p.end(errReleased); p.id != "" {
		p.released.Do(p.giveBack)
	}
}

func (p *Permit) giveBack() {
	if err := p.issuer.release(p.values, p.id); !errors.Is(err, ErrUnavailable) {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if time.Until(p.expiresAt) > shortestRenewal {
		time.AfterFunc(min(p.pause(), longestPause), p.giveBack)
	}
}

// keep starts the renewals.
func (p *Permit) keep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.id != "" && p.cause == nil {
		p.expiry = time.AfterFunc(time.Until(p.expiresAt), func() { _ = p.Err() })
		p.renewal = time.AfterFunc(p.pause(), p.renew)
	}
}

func (p *Permit) renew() {
	p.mu.Lock()
	ctx, cancel := context.WithDeadline(p.values, p.expiresAt)
	p.mu.Unlock()
	defer cancel()
	sent := time.Now()
	renewed, err := p.issuer.renew(ctx, p.id)

	p.mu.Lock()
	defer p.mu.Unlock()
	switch p.expireIfDue(); {
	case p.cause != nil:
		return
	case errors.Is(err, federate.ErrUnknownPermit):
		p.endLocked(lost(err))
		return
	case err != nil:
		p.trouble = err
	default:
		p.extend(renewed, sent)
		p.expiry.Reset(time.Until(p.expiresAt))
	}
	p.renewal.Reset(p.pause())
}

func (p *Permit) extend(answer federate.Permit, sent time.Time) {
	p.margin = max(p.margin, answer.ExpiresIn/marginParts)
	if until := sent.Add(answer.ExpiresIn - p.margin); until.After(p.expiresAt) {
		p.expiresAt = until
	}
	if p.trouble = ErrUnavailable; answer.Reason == federate.ReasonBlocked {
		p.trouble = ErrBlocked
	}
}

func (p *Permit) pause() time.Duration {
	return max(time.Until(p.expiresAt)/renewalParts, shortestRenewal)
}

func (p *Permit) expireIfDue() {
	if p.id != "" && p.cause == nil && !time.Now().Before(p.expiresAt) {
		p.endLocked(lost(p.trouble))
	}
}

// onEnd calls listener once, with the permit locked, when it ends or if it has.
func (p *Permit) onEnd(listener func(cause error)) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.expireIfDue(); p.cause != nil {
		listener(p.cause)
		return
	}
	p.listeners = append(p.listeners, listener)
}

// end stops the renewals, but leaves the permit with its issuer.
func (p *Permit) end(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.endLocked(cause)
}

func (p *Permit) endLocked(cause error) {
	if p.cause != nil {
		return
	}
	if p.cause = cause; p.renewal != nil {
		p.renewal.Stop()
		p.expiry.Stop()
	}
	for _, listener := range p.listeners {
		listener(cause)
	}
	p.listeners = nil
}
