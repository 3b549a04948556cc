package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/policy"
)

// fenceCommand asks before it fences every policy, if attended says that someone can answer.
func fenceCommand(attended func(*cobra.Command) bool) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "fence [POLICY]",
		Short: "Stop grants in the open windows, or let them resume",
		Long: `Stop grants in the open windows of one policy, or of all. Agents still spend what they hold.
A bucket, a sliding window or a concurrency limit is fenced until its leases have run out.
A bucket then fills from empty, and a sliding window waits one window more.
At a terminal it asks before it fences every policy, unless given --yes or --json.

Lifting a fence that followed state loss lets the store grant again what it forgot: up to one more limit.`,
		Args: cli.Args(0, 1),
	}
	coordinator := coordinatorTarget(cmd)
	lift := cmd.Flags().Bool("lift", false, "end the fence")
	resetClock := cmd.Flags().Bool("reset-clock", false, "adopt the store's present clock, after a wrong reading, and fence every policy")
	yes := cmd.Flags().BoolP("yes", "y", false, "fence every policy without asking")
	reason := reasonFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		request := &tranchev1.FenceRequest{Action: tranchev1.FenceAction_FENCE_ACTION_SET, Reason: *reason}
		if len(args) > 0 {
			request.Policy = args[0]
		}
		switch {
		case len(args) > 0 && args[0] == "":
			return errors.New("the policy is empty; leave it out to mean every policy")
		case *lift && *resetClock:
			return errors.New("give --lift or --reset-clock, not both")
		case *lift:
			request.Action = tranchev1.FenceAction_FENCE_ACTION_LIFT
		case *resetClock:
			request.Action = tranchev1.FenceAction_FENCE_ACTION_RESET_CLOCK
		}
		fencesAll := *resetClock || !*lift && len(args) == 0
		if fencesAll && !*yes && !coordinator.json && attended(cmd) {
			if err := confirmFence(cmd, coordinator); err != nil {
				return err
			}
		}
		response, err := askAdmin(cmd.Context(), coordinator, tranchev1connect.AdminServiceClient.Fence, request)
		if err != nil {
			return err
		}
		if coordinator.json {
			return cli.PrintMessage(cmd.OutOrStdout(), response)
		}
		r := newReport(cmd.OutOrStdout())
		r.list("fences", describeFences(response.Fences)...)
		return r.flush()
	}
	return cmd
}

// confirmFence lists the policies, longest fence first, and asks. The list needs no
// store, which may be refusing calls for its clock, so the times are this machine's.
func confirmFence(cmd *cobra.Command, coordinator *target) error {
	served, err := ask(cmd.Context(), coordinator, func(ctx context.Context, client *http.Client, url string) (*tranchev1.GetPoliciesResponse, error) {
		return tranchev1connect.NewCoordinatorServiceClient(client, url).GetPolicies(ctx, &tranchev1.GetPoliciesRequest{})
	})
	if err != nil {
		return err
	}
	set, err := policy.Decode(served.Document)
	if err != nil {
		return fmt.Errorf("%w; to fence them unseen, give --yes", err)
	}
	nowMs := time.Now().UnixMilli()
	policies := set.Listed()
	slices.SortStableFunc(policies, func(a, b *policy.Policy) int { return cmp.Compare(fenceEndMs(b, nowMs), fenceEndMs(a, nowMs)) })
	r := newReport(cmd.OutOrStdout())
	r.row("This stops grants for every policy, until the time shown or until you run tranche fence --lift:")
	for _, p := range policies[:min(len(policies), mostNamed)] {
		endMs := fenceEndMs(p, nowMs)
		r.row("  "+p.Name, fmt.Sprintf("until %s, in %s%s", clockTime(endMs), span(endMs-nowMs), afterFence(p.Algorithm)))
	}
	if more := len(policies) - mostNamed; more > 0 {
		r.row(fmt.Sprintf("  and %d more", more))
	}
	if err := r.flush(); err != nil {
		return err
	}
	if !confirm(cmd, "Fence them all?") {
		fmt.Fprintln(cmd.OutOrStdout(), "Nothing was fenced.")
		return cli.ErrNo
	}
	return nil
}

func describeFences(fences []*tranchev1.Fence) []string {
	var lines []string
	for _, fence := range fences {
		lines = append(lines, fence.Policy+", "+describeFence(fence))
	}
	return orNone(lines)
}

func describeFence(fence *tranchev1.Fence) string {
	cause := words(fence.Cause, "FENCE_CAUSE_")
	if fence.Cause == tranchev1.FenceCause_FENCE_CAUSE_UNSPECIFIED {
		cause = "see the warnings in tranche status"
	}
	return fmt.Sprintf("fenced until %s (%s)%s", clockTime(fence.UntilMs), cause, afterFence(policy.Algorithm(fence.Algorithm)))
}

func afterFence(algorithm policy.Algorithm) string {
	if algorithm == policy.Bucket {
		return "; its buckets then fill from empty"
	}
	return ""
}

// fenceEndMs is when a fence that is set now would end.
func fenceEndMs(p *policy.Policy, nowMs int64) int64 {
	if !p.HasStock() {
		return p.Window.At(nowMs).EndMs
	}
	rule, ordered := p.StockRule(), coordinator.Status{Orders: map[string]int64{p.Name: nowMs}}
	return p.FenceEndMs(ordered.FencedBeforeMs(p.Name, coordinator.Terms{HorizonMs: rule.LeaseMs()}))
}
