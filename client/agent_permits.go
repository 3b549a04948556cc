package client

import (
	"context"
	"time"

	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

// acquire lets its RPC outlive ctx. Cancelling it could lose the id of a permit that was
// already issued, which would then stay held for its whole ttl.
func (a *agent) acquire(ctx context.Context, checks []Check) (federate.Admission, error) {
	if err := ctx.Err(); err != nil {
		return federate.Admission{}, err
	}
	type answer struct {
		admission federate.Admission
		err       error
	}
	answered, request := make(chan answer), &tranchev1.AcquireRequest{Checks: encodeChecks(checks)}
	go func() {
		detached := context.WithoutCancel(ctx)
		admission, err := a.sendAcquire(detached, request)
		select {
		case answered <- answer{admission, err}:
		case <-ctx.Done():
			if admission.Permit.ID != "" {
				_ = a.release(detached, admission.Permit.ID) // Failing that, it expires.
			}
		}
	}()
	select {
	case got := <-answered:
		return got.admission, got.err
	case <-ctx.Done():
		return federate.Admission{}, ctx.Err()
	}
}

func (a *agent) sendAcquire(ctx context.Context, request *tranchev1.AcquireRequest) (federate.Admission, error) {
	response, err := call(ctx, a, a.rpc.Acquire, request, ErrUnknownPolicy)
	if err != nil {
		return federate.Admission{}, err
	}
	decisions, err := decodeDecisions(response.Decisions, len(request.Checks))
	if err != nil {
		return federate.Admission{}, err
	}
	return federate.Admission{Allowed: response.Allowed, Decisions: decisions, Permit: decodePermit(response.Permit, response)}, nil
}

// renew is never shed, as the work is under way. Nor is release, which frees capacity.
func (a *agent) renew(ctx context.Context, id string) (federate.Permit, error) {
	if a.closed.Load() {
		return federate.Permit{}, federate.ErrClosed
	}
	response, err := send(ctx, a, a.rpc.Renew, &tranchev1.RenewRequest{Permit: id}, federate.ErrUnknownPermit)
	if err != nil {
		return federate.Permit{}, err
	}
	permit := decodePermit(id, response)
	permit.Reason = reasons[response.Reason]
	return permit, nil
}

func (a *agent) release(ctx context.Context, id string) error {
	_, err := send(ctx, a, a.rpc.Release, &tranchev1.ReleaseRequest{Permit: id}, federate.ErrUnknownPermit)
	if a.closed.Load() {
		// Work may end after Close, and gets one try.
		a.http.CloseIdleConnections()
		return nil
	}
	return err
}

// expiry is what every reply about a permit has.
type expiry interface {
	GetExpiresAtMs() int64
	GetExpiresInMs() int64
}

func decodePermit(id string, reply expiry) federate.Permit {
	return federate.Permit{ID: id, ExpiresAtMs: reply.GetExpiresAtMs(), ExpiresIn: time.Duration(reply.GetExpiresInMs()) * time.Millisecond}
}
