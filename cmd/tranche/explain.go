package main

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strconv"
	"time"

	"github.com/spf13/cobra"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/gen/tranche/v1/tranchev1connect"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/daemon/cli"
)

func explainCommand() *cobra.Command {
	cmd := &cobra.Command{Use: "explain POLICY KEY", Short: "Show where a key's limit has gone, and its denials", Args: policyAndKey}
	coordinator := coordinatorTarget(cmd)
	since := cmd.Flags().String("since", "1h", "list denials from this time: "+timeForms)
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		now := time.Now()
		sinceMs, err := parseTime("since", *since, now, ago)
		if err != nil {
			return err
		}
		spanMs := now.UnixMilli() - sinceMs
		if spanMs <= 0 {
			return fmt.Errorf("--since: %s is not in the past", clockTime(sinceMs))
		}
		request := &tranchev1.ExplainRequest{Policy: args[0], Key: args[1], DenialsSpanMs: spanMs}
		e, err := askAdmin(cmd.Context(), coordinator, tranchev1connect.AdminServiceClient.Explain, request)
		if err != nil {
			return err
		}
		if coordinator.json {
			return cli.PrintMessage(cmd.OutOrStdout(), e)
		}
		return printExplanation(cmd.OutOrStdout(), e)
	}
	return cmd
}

func printExplanation(w io.Writer, e *tranchev1.ExplainResponse) error {
	r := newReport(w)
	mode := e.Mode
	if e.Stock != nil {
		mode = e.Terms.GetAlgorithm() + ", " + mode
	}
	if e.Shadow {
		mode += ", shadow: denials are counted and allowed"
	}
	r.row("policy", fmt.Sprintf("%s (%s)", e.Policy, mode))
	r.row("key", e.Key)
	printTerms(r, e)
	if e.Stock != nil {
		printStock(r, e)
	} else {
		printWindow(r, e)
	}
	if e.Recalled || e.SetAside > 0 {
		r.row("set aside", describeSetAside(e))
	}
	if e.Tenant != nil {
		printTenant(r, e)
	}
	switch cause := whyDenied(e); {
	case isBlocked(e):
		r.row("throttled", "yes, the key is blocked")
	case blockedNode(e) != nil:
		r.row("throttled", "yes, "+strconv.Quote(blockedNode(e).Name)+" is blocked")
	case e.Shadow && cause != "":
		r.row("throttled", "no, a shadow policy enforces nothing; it would deny: "+cause)
	case e.Shadow:
		r.row("throttled", "no, a shadow policy enforces nothing")
	case cause != "":
		r.row("throttled", "yes, "+cause)
	case dependsOnRegions(e):
		r.row("throttled", "perhaps: no more can be leased, so a call needs credit that its region holds")
	default:
		r.row("throttled", "no")
	}
	if e.Denials != nil {
		printDenials(r, e.Denials)
	}
	return r.flush()
}

func printWindow(r report, e *tranchev1.ExplainResponse) {
	r.row("window", fmt.Sprintf("ends %s, in %s", clockTime(e.WindowEndMs), span(e.WindowEndMs-e.NowMs)))
	r.row("granted", fmt.Sprintf("%d, spent or still held", e.Granted))
	closed := e.Granted
	for _, region := range e.Regions {
		r.row("", fmt.Sprintf("%d to %s", region.Granted, cmp.Or(region.Region, "callers with no region")))
		closed -= region.Granted
	}
	if closed > 0 {
		r.row("", fmt.Sprintf("%d to holders that have closed", closed))
	}
	r.row("free", strconv.FormatInt(e.Free, 10))
}

func isBlocked(e *tranchev1.ExplainResponse) bool {
	return e.Terms.GetOrigin() == string(account.FromBlock)
}

// printTerms says what the limit is, and where it comes from.
func printTerms(r report, e *tranchev1.ExplainResponse) {
	if plan := e.Settings.GetPlan(); plan != "" {
		r.row("plan", plan)
	}
	source := "the policy's own"
	switch origin := account.Origin(e.Terms.GetOrigin()); {
	case origin == account.FromBlock:
		source = "as the key is blocked"
		r.row("blocked", "yes"+endingAt(e.Settings.GetBlockedUntilMs())+"; every check is denied")
	case e.Shared:
		source = "shared by all tenants"
	case e.Override != "":
		source = "from the override " + strconv.Quote(e.Override)
	case origin == account.FromPlan:
		source = "from the plan " + strconv.Quote(e.Settings.GetPlan())
	case origin == account.FromKey:
		source = "the key's own"
		for _, own := range e.Settings.GetAdjustments() {
			if own.Policy == e.Policy {
				source += endingAt(own.LimitUntilMs)
			}
		}
	}
	granted := e.Terms.GetGranted()
	if e.Stock != nil {
		r.row("limit", e.Terms.GetRule()+"; "+source)
		return
	}
	r.row("limit", fmt.Sprintf("%d per %s, %s", e.Limit-granted, e.Window, source))
	if granted > 0 {
		r.row("", fmt.Sprintf("%d more from grants, so %d in this window", granted, e.Limit))
	}
	if forgiven := e.Terms.GetForgiven(); forgiven > 0 {
		r.row("forgiven", fmt.Sprintf("%d by a reset, which does not count against the limit", forgiven))
	}
}

func endingAt(untilMs int64) string {
	if untilMs == 0 {
		return ""
	}
	return ", until " + clockTime(untilMs)
}

func describeSetAside(e *tranchev1.ExplainResponse) string {
	seats := fmt.Sprintf("%d seats", e.Seats)
	if e.Seats == 1 {
		seats = "1 seat"
	}
	switch {
	case !e.Recalled:
		return fmt.Sprintf("%d of what is free, for allowances, with %s taken; the key is not recalled", e.SetAside, seats)
	case e.Stock != nil && e.SetAside > 0:
		// A stock's count of seats includes those that have answered.
		return fmt.Sprintf("%d of what is free; the key is recalled, and a seat has yet to answer", e.SetAside)
	case e.Stock != nil:
		return "0; the key is recalled"
	case e.Seats > 0:
		return fmt.Sprintf("%d of what is free; the key is recalled, with %s yet to answer", e.SetAside, seats)
	}
	return "0; the key is recalled, and no seat covers it"
}

// whyDenied is empty if the key can get credit.
func whyDenied(e *tranchev1.ExplainResponse) string {
	switch total := e.Tenant.GetTotal(); {
	case e.Stock.GetNeedsUpgrade():
		return "the store serves this algorithm only after `tranche upgrade`"
	case e.Fence != nil:
		return describeFence(e.Fence)
	case e.Limit == 0:
		return "the limit is 0"
	case dependsOnRegions(e):
		return ""
	case e.Stock != nil && e.Free == 0:
		return "all of it is spent and not yet back"
	case cappedNode(e) != nil:
		return strconv.Quote(cappedNode(e).Name) + " has used its hard cap"
	case !e.Tenant.GetStopped() && total.GetAsked() > 0 && total.Used >= total.Cap && total.Cap < e.Limit:
		return "the tenant has used its share"
	case e.Free == 0:
		return "all of the limit is granted"
	case e.Recalled && e.Free == e.SetAside:
		return "the rest of the limit is kept for seats that have not answered"
	}
	return ""
}

func printTenant(r report, e *tranchev1.ExplainResponse) {
	t, source := e.Tenant, "the default"
	switch {
	case isBlocked(e):
		source = "unused while the key is blocked"
	case t.WeightRule != "":
		source = "from " + strconv.Quote(t.WeightRule)
	case e.Terms.GetOrigin() == string(account.FromPlan):
		source = "from the plan " + strconv.Quote(e.Settings.GetPlan())
	}
	r.row("weight", fmt.Sprintf("%d, %s", cmp.Or(t.Weight, e.Terms.GetWeight()), source))
	position := func(p *tranchev1.TenantPosition) string {
		return fmt.Sprintf("used %d of a cap of %d; asked for %d, forecast %d", p.Used, p.Cap, p.Asked, p.Forecast)
	}
	switch {
	case len(t.Regions) > 0:
		r.row("share", position(t.Total))
	case slices.ContainsFunc(t.Tree, func(n *tranchev1.TenantNode) bool { return n.OnPath && n.Share != nil }):
		r.row("share", "no entry of its own; see the tree")
	case t.Overflow != nil:
		r.row("share", "no entry of its own; tenants past max_tenants together "+position(t.Overflow))
	default:
		r.row("share", "no agent reports a recent call")
	}
	for _, region := range t.Regions {
		r.row("", cmp.Or(region.Region, "no region")+": "+position(region))
	}
	printTree(r, t.Tree)
	if t.Stopped {
		r.row("", "the agents that reported this have stopped, so these caps no longer apply")
	}
	if len(t.Skipped) > 0 {
		r.row("skipped", fmt.Sprintf("%d of the agents' reports, so the share may be incomplete", len(t.Skipped)))
		r.list("", slices.Compact(slices.Sorted(slices.Values(t.Skipped)))...)
	}
}
