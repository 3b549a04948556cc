package main

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/safetext"
)

func validateCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "validate [FILE]",
		Short: "Check a policy file or a folder of Envoy rules",
		Long:  "Check a policy file, a folder of Envoy rules, or both, without starting anything. Exits 1 if they are not valid.",
		Args:  cli.Args(0, 1),
	}
	var source policyfile.Source
	cli.EnvoyRuleFlags(cmd.Flags(), &source.EnvoyDir, &source.MergeDomains)
	asJSON := cmd.Flags().Bool("json", false, "print the policies as understood")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) > 0 {
			source.File = args[0]
		}
		_, set, err := loadPolicies(cmd, source, *asJSON)
		if err != nil {
			return err
		}
		if *asJSON {
			return cli.PrintJSON(cmd.OutOrStdout(), asWritten(set))
		}
		fmt.Fprintln(cmd.OutOrStdout(), "valid, digest", set.Digest)
		return printPolicies(cmd.OutOrStdout(), set)
	}
	return cmd
}

// asWritten leaves out the window that a concurrency policy carries for older agents.
func asWritten(set *policy.Set) policy.Set {
	shown := *set
	shown.Policies = slices.Clone(set.Policies)
	for i := range shown.Policies {
		if p := &shown.Policies[i]; p.Algorithm == policy.Concurrency {
			p.Window = coordinator.Period{}
		}
	}
	return shown
}

// loadPolicies prints the files' warnings. If they are not valid it prints why, and returns [cli.ErrNo].
func loadPolicies(cmd *cobra.Command, source policyfile.Source, asJSON bool) (files policyfile.Files, set *policy.Set, err error) {
	if files, err = source.Read(); err == nil {
		set, err = files.Parse()
	}
	if _, invalid := errors.AsType[*policyfile.Error](err); invalid {
		fmt.Fprintln(cmd.ErrOrStderr(), safetext.Lines(err.Error()))
		if asJSON {
			return files, nil, errors.Join(cli.ErrNo, cli.PrintJSON(cmd.OutOrStdout(), map[string]string{"error": err.Error()}))
		}
		return files, nil, cli.ErrNo
	}
	if err != nil {
		return files, nil, err
	}
	for _, warning := range set.Warnings {
		fmt.Fprintln(cmd.ErrOrStderr(), "warning:", safetext.Line(warning))
	}
	return files, set, nil
}

func printPolicies(w io.Writer, set *policy.Set) error {
	r := newReport(w)
	for _, p := range set.Listed() {
		scope := "for each key"
		if p.Kind() == policy.KindFair {
			scope = "shared fairly"
		}
		cells := []string{"  " + p.Name, p.Describe(p.Limit), scope, string(p.Mode)}
		if len(p.PlanFigures()) > 0 {
			cells = append(cells, describePolicyPlans(p))
		}
		if p.Fair != nil && p.Fair.Separator != "" {
			cells = append(cells, fmt.Sprintf("separator %q", p.Fair.Separator))
		}
		if p.HasCaps() {
			cells = append(cells, "caps: "+listFigures(p.Fair.Caps))
		}
		if p.History != nil {
			cells = append(cells, fmt.Sprintf("history %d", *p.History))
		}
		if p.Shadow {
			cells = append(cells, "shadow: enforces nothing")
		}
		r.row(cells...)
	}
	return r.flush()
}

func describePolicyPlans(p *policy.Policy) string {
	label, figures := "plans: ", p.PlanFigures()
	if p.Kind() == policy.KindFair {
		label = "weights of plans: "
	}
	return label + listFigures(figures)
}

func listFigures(figures map[string]int64) string {
	var entries []string
	for _, name := range slices.Sorted(maps.Keys(figures)) {
		entries = append(entries, fmt.Sprintf("%s %d", name, figures[name]))
	}
	return safetext.List(entries, mostNamed)
}
