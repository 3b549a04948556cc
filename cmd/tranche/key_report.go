package main

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/proto"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/daemon/cli"
)

// keyReply is the answer to any call about one key.
type keyReply interface {
	proto.Message
	GetState() *tranchev1.KeyState
}

// printKey prints the notes, and then the key as it now is.
func printKey(cmd *cobra.Command, t *target, reply keyReply, notes ...string) error {
	if t.json {
		return cli.PrintMessage(cmd.OutOrStdout(), reply)
	}
	r, state := newReport(cmd.OutOrStdout()), reply.GetState()
	if address.IsRange(state.GetSettings().GetKey()) {
		notes = append(notes, "These settings are for the text of this range, not for the addresses in it. To limit those, use a policy's overrides.")
	}
	for _, note := range notes {
		r.row(note)
	}
	if len(notes) > 0 {
		r.row()
	}
	printKeySettings(r, state)
	r.row()
	r.row("POLICY", "LIMIT", "FROM", "WINDOW")
	for _, terms := range state.Terms {
		window := clockTime(terms.WindowStartMs) + " to " + clockTime(terms.WindowEndMs)
		if terms.WindowEndMs == 0 {
			window = fmt.Sprintf("none: %s, %s", terms.Algorithm, terms.Rule)
		}
		r.row(terms.Policy, strconv.FormatInt(terms.Limit, 10), keyOrigin(terms, state.Settings), window)
	}
	return r.flush()
}

func printKeySettings(r report, state *tranchev1.KeyState) {
	settings := state.Settings
	r.row("key", settings.Key)
	r.row("plan", cmp.Or(settings.Plan, "none"))
	if settings.CycleDay != 0 {
		r.row("cycle day", strconv.Itoa(int(settings.CycleDay)))
	}
	if settings.TimeZone != "" {
		r.row("time zone", settings.TimeZone)
	}
	if settings.Blocked {
		r.row("blocked", "yes"+endingAt(settings.BlockedUntilMs))
	}
	var limits []string
	for _, own := range settings.Adjustments {
		if own.Limit == nil {
			continue
		}
		limit := fmt.Sprintf("%d under %s%s", *own.Limit, own.Policy, endingAt(own.LimitUntilMs))
		if !slices.ContainsFunc(state.Terms, func(t *tranchev1.KeyTerms) bool { return t.Policy == own.Policy }) {
			limit += "; that policy is gone"
		}
		limits = append(limits, limit)
	}
	r.list("own limit", limits...)
}

func keyOrigin(terms *tranchev1.KeyTerms, settings *tranchev1.KeySettings) string {
	origin := "the " + terms.Origin
	switch account.Origin(terms.Origin) {
	case account.FromBlock:
		return origin
	case account.FromKey:
		origin = "its own limit"
	case account.FromOverride:
		origin += " " + strconv.Quote(terms.Override)
	case account.FromPlan:
		origin += " " + settings.Plan
	}
	if terms.Weight > 0 {
		origin = fmt.Sprintf("a shared budget, with weight %d from %s", terms.Weight, origin)
	}
	if terms.Granted > 0 {
		origin += fmt.Sprintf(", and %d granted", terms.Granted)
	}
	if terms.Forgiven > 0 {
		origin += fmt.Sprintf("; %d forgiven", terms.Forgiven)
	}
	return origin
}

func changeNotes(changed bool, restarts []*tranchev1.BudgetRestart) (notes []string) {
	if !changed {
		return []string{"Nothing changed: the key was like this already."}
	}
	for _, restart := range restarts {
		note := fmt.Sprintf("The budget under %s restarts, as the key's window has changed.", restart.Policy)
		if restart.Lapsed > 0 {
			note += fmt.Sprintf(" The %d granted in the old window lapse; grant them again if they are still due.", restart.Lapsed)
		}
		notes = append(notes, note)
	}
	return notes
}
