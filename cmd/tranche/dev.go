package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/daemon/dev"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/safetext"
)

func devCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "dev",
		Short: "Run a coordinator and three regions in one process",
		Long:  "Run a coordinator and three regions in one process, on loopback. It keeps no state, so a restart starts every budget afresh.",
		Args:  cli.Args(0, 0),
	}
	var config dev.Config
	cmd.Flags().StringVar(&config.Policies.File, "policies", "", "policy `file`, reloaded when it changes (default a sample)")
	cli.EnvoyRuleFlags(cmd.Flags(), &config.Policies.EnvoyDir, &config.Policies.MergeDomains)
	cmd.Flags().IntVar(&config.Port, "port", 7400, "the coordinator's port; the regions take the 11th to 13th after it, and 0 picks free ones")
	logging := cli.LogFlags(cmd.Flags(), "warn")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if config.Log, err = logging.Logger(cmd.ErrOrStderr()); err != nil {
			return err
		}
		deployment, err := dev.New(config)
		if errors.Is(err, syscall.EADDRINUSE) {
			return fmt.Errorf("%w; stop what is there, or choose other ports with --port", err)
		}
		if err != nil {
			return err
		}
		cli.OnHangup(cmd.Context(), deployment.Coordinator.Reload)
		return deployment.Run(cmd.Context(), func() { printWelcome(cmd.OutOrStdout(), deployment) })
	}
	return cmd
}

func printWelcome(w io.Writer, d *dev.Deployment) {
	fmt.Fprint(w, "Tranche is running. Ctrl-C stops it.\n\n")
	r := newReport(w)
	r.row("  coordinator", d.Coordinator.URL())
	for i, agent := range d.Agents {
		r.row("  "+dev.Regions[i], agent.URL())
	}
	_ = r.flush() // The daemons are of use without their banner.
	set := d.Coordinator.Policies()
	fmt.Fprint(w, "\nThe regions share these limits:\n\n")
	_ = printPolicies(w, set)
	checked, held := firstPolicy(set, false), firstPolicy(set, true)
	if checked != "" {
		fmt.Fprint(w, "\nTry one, on any region's port:\n\n")
		printCurl(w, d, "Check", sampleCheck(checked))
	}
	if held != "" {
		fmt.Fprint(w, "\nTake a permit, and give it back on the same port:\n\n")
		printCurl(w, d, "Acquire", `{"checks":[`+sampleCheck(held)+`]}`)
		printCurl(w, d, "Release", `{"permit":"THE PERMIT"}`)
	}
}

// firstPolicy names the first of the user's policies that is, or is not, a concurrency limit.
func firstPolicy(set *policy.Set, concurrency bool) string {
	for i := range set.Policies {
		if p := &set.Policies[i]; !p.Auxiliary() && (p.Algorithm == policy.Concurrency) == concurrency {
			return p.Name
		}
	}
	return ""
}

func sampleCheck(policyName string) string {
	name, _ := json.Marshal(policyName)
	return fmt.Sprintf(`{"policy":%s,"key":"acme","cost":1}`, name)
}

func printCurl(w io.Writer, d *dev.Deployment, method, body string) {
	fmt.Fprintf(w, "  curl -H 'content-type: application/json' -d '%s' %s/tranche.v1.LimiterService/%s\n",
		safetext.Line(strings.ReplaceAll(body, "'", `'\''`)), d.Agents[0].URL(), method)
}
