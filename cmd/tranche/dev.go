package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/daemon/dev"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/safetext"
)

// longestRoundTrip leaves a check that takes several trips inside the time-outs.
const longestRoundTrip = time.Second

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
	roundTrip := cmd.Flags().Duration("round-trip", 0, "delay to add between the regions and the coordinator, such as 100ms")
	traffic := cmd.Flags().Bool("traffic", false, "send sample traffic, on keys of its own, for the status page to show")
	logging := cli.LogFlags(cmd.Flags(), "warn")
	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		if config.Log, err = logging.Logger(cmd.ErrOrStderr()); err != nil {
			return err
		}
		if *roundTrip < 0 || *roundTrip > longestRoundTrip {
			return fmt.Errorf("--round-trip is 0 to %v, not %v", longestRoundTrip, *roundTrip)
		}
		if *roundTrip > 0 {
			links, err := fleet.New()
			if err != nil {
				return err
			}
			defer links.Close()
			config.Link = func(url string) (string, error) { return delayed(links, url, *roundTrip) }
		}
		deployment, err := dev.New(config)
		if errors.Is(err, syscall.EADDRINUSE) {
			return fmt.Errorf("%w; stop what is there, or choose other ports with --port", err)
		}
		if err != nil {
			return err
		}
		cli.OnHangup(cmd.Context(), deployment.Coordinator.Reload)
		var sending sync.WaitGroup
		defer sending.Wait()
		ctx, stop := context.WithCancel(cmd.Context())
		defer stop()
		return deployment.Run(ctx, func() {
			printWelcome(cmd.OutOrStdout(), deployment)
			if *traffic {
				sending.Go(func() { sendTraffic(ctx, cmd.OutOrStdout(), deployment, *roundTrip) })
			}
		})
	}
	return cmd
}

// delayed returns a URL that leads to url, one round trip away.
func delayed(links *fleet.Fleet, url string, roundTrip time.Duration) (string, error) {
	link, err := links.StartLink(strings.TrimPrefix(url, "http://"))
	if err != nil {
		return "", err
	}
	link.SetRoundTrip(roundTrip)
	return "http://" + link.Addr, nil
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
	if checked != nil {
		fmt.Fprint(w, "\nTry one, on any region's port:\n\n")
		printCurl(w, d, "Check", sampleCheck(checked))
	}
	if held != nil {
		fmt.Fprint(w, "\nTake a permit, and give it back on the same port:\n\n")
		printCurl(w, d, "Acquire", `{"checks":[`+sampleCheck(held)+`]}`)
		printCurl(w, d, "Release", `{"permit":"THE PERMIT"}`)
	}
}

// firstPolicy returns the first of the user's policies that is, or is not, a concurrency limit.
func firstPolicy(set *policy.Set, concurrency bool) *policy.Policy {
	for i := range set.Policies {
		if p := &set.Policies[i]; !p.Auxiliary() && (p.Algorithm == policy.Concurrency) == concurrency {
			return p
		}
	}
	return nil
}

func sampleCheck(p *policy.Policy) string {
	name, _ := json.Marshal(p.Name)
	key := "acme"
	if p.AddressKeys {
		key = "192.0.2.7"
	}
	return fmt.Sprintf(`{"policy":%s,"key":%q,"cost":1}`, name, key)
}

func printCurl(w io.Writer, d *dev.Deployment, method, body string) {
	fmt.Fprintf(w, "  curl -H 'content-type: application/json' -d '%s' %s/tranche.v1.LimiterService/%s\n",
		safetext.Line(strings.ReplaceAll(body, "'", `'\''`)), d.Agents[0].URL(), method)
}
