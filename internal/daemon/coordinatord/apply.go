package coordinatord

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"connectrpc.com/connect"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/daemon/registry"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/policydiff"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/policy/yamlfile"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/rpc/wire"
)

const (
	defaultRevisions, mostRevisions = 20, 100
	maxFileNameBytes                = 4096
)

// policyService implements PolicyService.
type policyService struct {
	*Server
	// parsing lets one call at a time parse files, which takes many times their size in memory.
	parsing chan struct{}
}

func newPolicyService(s *Server) policyService { return policyService{s, make(chan struct{}, 1)} }

func (s policyService) Apply(ctx context.Context, request *tranchev1.ApplyRequest) (*tranchev1.ApplyResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := wire.CheckReason(request.Reason); err != nil {
		return nil, err
	}
	set, err := s.parse(ctx, request.Files)
	if err != nil {
		return nil, err
	}
	if request.Seed {
		err = s.refuseSources(ctx, func(file fileSource) bool { return file.Digest != set.Digest },
			"and what is in force there differs from these policies; --seed stores only what every such coordinator already has")
	} else {
		err = s.refuseAnyFile(ctx)
	}
	if err != nil {
		return nil, err
	}
	return s.revise(ctx, "apply", request.Reason, func(int) (*policy.Set, string, error) { return set, "", nil })
}

func (s policyService) Rollback(ctx context.Context, request *tranchev1.RollbackRequest) (*tranchev1.RollbackResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if err := wire.CheckReason(request.Reason); err != nil {
		return nil, err
	}
	if err := s.refuseAnyFile(ctx); err != nil {
		return nil, err
	}
	var restored int
	done, err := s.revise(ctx, "rollback", request.Reason, func(latest int) (*policy.Set, string, error) {
		switch restored = cmp.Or(int(request.Revision), latest-1); {
		case latest == 0:
			return nil, "", connect.NewError(connect.CodeFailedPrecondition, errors.New("no policies are stored yet; run `tranche apply FILE`"))
		case restored == 0:
			return nil, "", connect.NewError(connect.CodeFailedPrecondition, errors.New("revision 1 is the only one, so there is none to go back to"))
		case restored < 0 || restored > latest:
			return nil, "", connect.NewError(connect.CodeNotFound, fmt.Errorf("there is no revision %d; the latest is %d", restored, latest))
		}
		set, err := s.revisionSet(restored)
		return set, fmt.Sprintf(", back to %d", restored), err
	})
	if err != nil {
		return nil, err
	}
	return &tranchev1.RollbackResponse{Revision: done.Revision, Changed: done.Changed, Diff: done.Diff, Restored: int32(restored)}, nil
}

// revise stores the set that choose returns as the next revision, unless it equals the
// latest. The note follows the revision's number in the audit trail.
func (s policyService) revise(ctx context.Context, action, reason string,
	choose func(latest int) (set *policy.Set, note string, err error),
) (*tranchev1.ApplyResponse, error) {
	var done *tranchev1.ApplyResponse
	err := s.registry.Submit(ctx, func(nowMs int64) (*registry.Record, error) {
		latest := s.registry.Revisions()
		to, note, err := choose(latest)
		if err != nil {
			return nil, err
		}
		from, err := s.revisionSet(latest)
		if err != nil {
			return nil, err
		}
		changes := policydiff.Changes(from, to)
		done = &tranchev1.ApplyResponse{Revision: int32(latest), Diff: s.describeDiff(from, to, changes, nowMs)}
		if from.Digest == to.Digest {
			return nil, nil
		}
		done.Revision, done.Changed = done.Revision+1, true
		record := &registry.Record{Action: action, Caller: access.CallerOf(ctx), Reason: reason}
		record.Detail = fmt.Sprintf("revision %d%s: %s", done.Revision, note, policydiff.Summary(changes))
		record.Policies, err = json.Marshal(to.Succeeding(from, nowMs))
		return record, err
	})
	if err != nil {
		return nil, rpcError(err)
	}
	if s.stored != nil && s.loadPolicies(ctx) == nil {
		_ = s.adoptLatest() // The revision is stored all the same, and Status reports the failure.
	}
	return done, nil
}

func (s policyService) refuseAnyFile(ctx context.Context) error {
	return s.refuseSources(ctx, func(fileSource) bool { return true },
		"which stored policies would not change; edit the file, or to stop using files run `tranche apply --seed` and restart without --policies and --envoy-config")
}

// refuseSources fails if objects is true of a coordinator that takes its policies from a file.
func (s policyService) refuseSources(ctx context.Context, objects func(fileSource) bool, advice string) error {
	files, err := s.sources.find(ctx, objects)
	if len(files) > 0 {
		return connect.NewError(connect.CodeFailedPrecondition, errors.New(wire.Text(nameSources(files)+", "+advice)))
	}
	return rpcError(err)
}

// parse checks files as the coordinator would its own, and reads their zones on this machine.
func (s policyService) parse(ctx context.Context, message *tranchev1.PolicyFiles) (*policy.Set, error) {
	if message.GetPolicies() == nil && len(message.GetEnvoy()) == 0 {
		return nil, invalid("files needs a policy file, Envoy rules or both")
	}
	decode := func(file *tranchev1.PolicyFile) yamlfile.File {
		name := cmp.Or(file.GetName(), "(no name)")
		return yamlfile.File{Name: wire.Text(name[:min(len(name), maxFileNameBytes)]), Data: file.GetContent()}
	}
	files := policyfile.Files{MergeDomains: message.MergeDomains}
	if message.Policies != nil {
		files.Policies = new(decode(message.Policies))
	}
	for _, file := range message.Envoy {
		files.Envoy = append(files.Envoy, decode(file))
	}
	select {
	case s.parsing <- struct{}{}:
		defer func() { <-s.parsing }()
	case <-ctx.Done():
		return nil, wire.EncodeError(ctx.Err())
	}
	set, err := files.Parse()
	if err != nil {
		return nil, connect.NewError(connect.CodeInvalidArgument, errors.New(wire.Text(err.Error())))
	}
	return set, nil
}

func (s policyService) Revisions(ctx context.Context, request *tranchev1.RevisionsRequest) (*tranchev1.RevisionsResponse, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if request.Count < 0 || request.Count > mostRevisions || request.Before < 0 {
		return nil, invalid("count must be from 1 to %d, and before must not be negative", mostRevisions)
	}
	if err := s.registry.Sync(ctx); err != nil {
		return nil, rpcError(err)
	}
	revision, count := s.registry.Revisions(), cmp.Or(int(request.Count), defaultRevisions)
	if request.Before > 0 {
		revision = min(revision, int(request.Before)-1)
	}
	response := &tranchev1.RevisionsResponse{}
	for ; revision > 0 && len(response.Revisions) < count; revision-- {
		record, err := s.registry.Revision(revision)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return nil, rpcError(err)
		}
		if record != nil {
			response.Revisions = append(response.Revisions, &tranchev1.PolicyRevision{
				Revision: int32(revision), AtMs: record.AtMs, Action: record.Action, Caller: record.Caller,
				Reason: record.Reason, Detail: record.Detail, Digest: headOf(record.Policies).Digest,
			})
		}
	}
	return response, nil
}
