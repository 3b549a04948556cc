package coordinatord

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"connectrpc.com/connect"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/engine/kindguard"
	"github.com/tranche/tranche/internal/observe/version"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/rpc/wire"
)

// adminService implements AdminService.
type adminService struct{ *Server }

// storeStatus returns the store and its status, or an error fit for an RPC.
func (s *Server) storeStatus(ctx context.Context) (coordinator.Backend, *coordinator.Status, error) {
	store, err := s.backend()
	if err != nil {
		if trouble := s.health.ready(); trouble != nil && !errors.Is(trouble, err) {
			err = fmt.Errorf("%w: %s", err, trouble.Error())
		}
		return nil, nil, wire.EncodeError(err)
	}
	status, err := store.Status(ctx)
	if err != nil {
		return nil, nil, wire.EncodeError(err)
	}
	return store, &status, nil
}

// find returns a policy's rule, or an error fit for an RPC.
func (r *rules) find(name string) (*rule, error) {
	if rule := r.byName[name]; rule != nil && rule.caps == nil {
		return rule, nil
	}
	switch {
	case r.unread:
		return nil, wire.EncodeError(errUnread)
	case r.set.Unapplied:
		return nil, wire.NothingApplied(name)
	}
	return nil, wire.UnknownPolicy(name)
}

func (s adminService) Status(ctx context.Context, request *tranchev1.StatusRequest) (*tranchev1.StatusResponse, error) {
	patience := callTimeout
	if deadline, ok := ctx.Deadline(); ok && request.AllowPartial {
		// A store that hangs must leave time to say so.
		patience = min(patience, time.Until(deadline)*3/4)
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	_, status, err := s.storeStatus(ctx)
	rules := s.rules.Load()
	response := &tranchev1.StatusResponse{PolicyDigest: rules.set.Digest, Version: version.String(), NewestLevel: int32(coordinator.NewestLevel)}
	response.PolicySource, response.PolicyRevision = s.policySource(), int32(rules.revision)
	switch {
	case err == nil:
		response.Backend, response.Leader, response.NowMs = status.Backend, status.Leader, status.NowMs
		response.Level = int32(status.Level)
		response.Fences = s.fences(rules, status)
	case request.AllowPartial:
		response.StoreError, status = wire.Text(err.Error()), &coordinator.Status{}
	default:
		return nil, err
	}
	for _, epoch := range status.Epochs {
		response.Epochs = append(response.Epochs, fmt.Sprintf("%016x", uint64(epoch)))
	}
	for _, rule := range rules.listed() {
		response.Policies = append(response.Policies, rule.Name)
	}
	for _, region := range slices.Sorted(maps.Keys(status.Contacts)) {
		response.Regions = append(response.Regions, &tranchev1.RegionContact{Region: region, LastContactMs: status.Contacts[region]})
	}
	for _, warning := range s.warnings(status) {
		response.Warnings = append(response.Warnings, wire.Text(warning))
	}
	if trouble := s.ready(); trouble != nil {
		response.Warnings = append(response.Warnings, wire.Text("not ready: "+trouble.Error()))
	}
	if refusal := s.policyError.Load(); refusal != nil {
		response.PolicyError = wire.Text((*refusal).Error())
	}
	return response, nil
}

func (s adminService) Fence(ctx context.Context, request *tranchev1.FenceRequest) (*tranchev1.FenceResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if request.Action < tranchev1.FenceAction_FENCE_ACTION_SET || request.Action > tranchev1.FenceAction_FENCE_ACTION_RESET_CLOCK {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New("give an action, such as FENCE_ACTION_SET or FENCE_ACTION_LIFT"))
	}
	if err := wire.CheckReason(request.Reason); err != nil {
		return nil, err
	}
	rules := s.rules.Load()
	if request.Policy != "" {
		if _, err := rules.find(request.Policy); err != nil {
			return nil, err
		}
	}
	store, err := s.backend()
	if err == nil {
		err = store.Fence(ctx, coordinator.FenceOrder{Action: coordinator.FenceAction(request.Action), Policy: request.Policy})
	}
	if err != nil {
		return nil, wire.EncodeError(err)
	}
	s.log.Warn("fence order applied", "action", request.Action.String(), "policy", request.Policy)
	s.audit(ctx, "fence", describeFenceOrder(request), request.Reason)
	_, status, err := s.storeStatus(ctx)
	if err != nil {
		return nil, err
	}
	return &tranchev1.FenceResponse{Fences: s.fences(rules, status)}, nil
}

func describeFenceOrder(request *tranchev1.FenceRequest) string {
	policies := cmp.Or(request.Policy, "every policy")
	switch request.Action {
	case tranchev1.FenceAction_FENCE_ACTION_SET:
		return "fenced " + policies
	case tranchev1.FenceAction_FENCE_ACTION_LIFT:
		return "lifted the fence on " + policies
	case tranchev1.FenceAction_FENCE_ACTION_RESET_CLOCK:
		return "adopted the store's clock, and fenced every policy"
	}
	return "declared that the store has lost writes"
}

func (s *Server) fences(r *rules, status *coordinator.Status) []*tranchev1.Fence {
	var fences []*tranchev1.Fence
	for _, rule := range r.listed() {
		if fence := s.fence(rule, status); fence != nil {
			fences = append(fences, fence)
		}
	}
	return fences
}

// changedKind reports whether the present window was used under the other kind of budget.
func (s *Server) changedKind(r *rule, nowMs int64) bool {
	kind := kindguard.Plain
	if r.Kind() == policy.KindFair {
		kind = kindguard.Fair
	}
	return !r.HasStock() && s.kinds.Fences(r.Name, r.Window.At(nowMs), kind)
}

// fence returns nil if the policy grants. A change of kind has no cause of its own
// in the RPC, so a warning explains it.
func (s *Server) fence(r *rule, status *coordinator.Status) *tranchev1.Fence {
	if s.changedKind(r, status.NowMs) {
		return &tranchev1.Fence{Policy: r.Name, Algorithm: r.Algorithm.String(), UntilMs: r.Window.At(status.NowMs).EndMs}
	}
	terms := r.terms(status.NowMs)
	beforeMs := status.FencedBeforeMs(r.Name, terms)
	if beforeMs == 0 || r.FenceEndMs(beforeMs) <= status.NowMs {
		return nil
	}
	fence := &tranchev1.Fence{
		Policy: r.Name, Algorithm: r.Algorithm.String(), UntilMs: r.FenceEndMs(beforeMs), Cause: tranchev1.FenceCause_FENCE_CAUSE_STATE_LOSS,
	}
	if terms.ResumeOnLoss = true; status.FencedBeforeMs(r.Name, terms) == beforeMs {
		fence.Cause = tranchev1.FenceCause_FENCE_CAUSE_OPERATOR
	}
	return fence
}
