// Command regionagent answers one region's checks from leased credit.
package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tranche/tranche/coordinator/remote"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/daemon/agent"
	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/observe/telemetry"
	"github.com/tranche/tranche/internal/rpc/access"
	"github.com/tranche/tranche/internal/store/redisstore"
	"github.com/tranche/tranche/regional/redisescrow"
)

func main() {
	cli.PaceCollector()
	cli.Main(command())
}

type options struct {
	agent        agent.Config
	coordinators string
	escrow       string
	proxies      string
	access       access.Config
	caller       access.Caller
	logging      *cli.Logging
}

func command() *cobra.Command {
	var o options
	cmd := &cobra.Command{
		Use:   "regionagent --region NAME",
		Short: "Answer one region's checks from leased credit",
		Long: `regionagent gets its policies from the coordinator, leases credit, and answers checks locally.

Every flag is also TRANCHE_<FLAG> in the environment. On SIGTERM it finishes its calls and gives its credits back.`,
		Args: cli.Args(0, 0),
		RunE: func(cmd *cobra.Command, _ []string) error { return o.run(cmd) },
	}
	flags := cmd.Flags()
	flags.SortFlags = false
	flags.StringVar(&o.agent.Region, "region", "", "this region's `name` (required)")
	flags.StringVar(&o.coordinators, "coordinator", "http://"+cli.CoordinatorAddress, "coordinator `URLs`, comma-separated, nearest first")
	flags.DurationVar(&o.agent.Timeout, "coordinator-timeout", 500*time.Millisecond, "when a trip to the coordinator is overdue; raised to fit the measured round trip; no check waits twice as long")
	flags.StringVar(&o.escrow, "escrow", "", "the `URL` of a Redis in which this region's agents share leased credit")
	flags.IntVar(&o.agent.MaxKeys, "max-keys", 1_000_000, "keys held in memory; past it the coldest give their credits back and leave")
	cli.ListenFlags(flags, &o.agent.Listen, cli.AgentAddress)
	flags.StringVar(&o.proxies, "trusted-proxies", "", "addresses or `CIDRs`, comma-separated, whose X-Forwarded-For /auth believes")
	flags.StringVar(&o.agent.EnvoyListen, "envoy-listen", "", "serve Envoy's rate limit service, over gRPC, on this `address`")
	flags.BoolVar(&o.agent.Envoy.ResponseHeaders, "envoy-response-headers", false, "have Envoy add RateLimit-Limit, -Remaining and -Reset to its responses")
	flags.BoolVar(&o.agent.Envoy.DynamicMetadata, "envoy-dynamic-metadata", false, "give Envoy the request and the metadata of the rules it passed")
	cli.GuardFlags(flags, &o.access)
	cli.HopFlags(flags, &o.caller, "coordinator", "the coordinator")
	o.agent.Telemetry.Flags(flags)
	flags.DurationVar(&o.agent.DenialInterval, "log-denials-every", telemetry.DefaultDenialInterval, "log one denial of each policy and reason, with its key, this often; 0 logs none")
	o.logging = cli.LogFlags(flags, "info")
	return cmd
}

func (o *options) run(cmd *cobra.Command) error {
	switch {
	case o.agent.Region == "":
		return errors.New("--region is required")
	case o.agent.MaxKeys < 1:
		return errors.New("--max-keys must be at least 1")
	case o.agent.DenialInterval < 0:
		return errors.New("--log-denials-every cannot be negative")
	case o.agent.Timeout <= 0:
		return errors.New("--coordinator-timeout must be above 0")
	}
	log, err := o.logging.Logger(cmd.ErrOrStderr())
	if err != nil {
		return err
	}
	o.agent.Log = log
	if o.proxies != "" {
		if o.agent.TrustedProxies, err = address.ParseProxies(strings.Split(o.proxies, ",")); err != nil {
			return fmt.Errorf("--trusted-proxies: %w", err)
		}
	}
	if err := o.loadCredentials(log); err != nil {
		return err
	}
	if o.escrow != "" {
		escrow, err := openEscrow(cmd.Context(), o.escrow, log)
		if err != nil {
			return fmt.Errorf("--escrow: %w", err)
		}
		defer escrow.Close()
		o.agent.Escrow = escrow
	}
	server, err := agent.New(o.agent)
	if err != nil {
		return err
	}
	cli.OnHangup(cmd.Context(), func() { log.Info("SIGHUP changes nothing: the policies come from the coordinator") })
	return server.Run(cmd.Context())
}

func openEscrow(ctx context.Context, url string, log *slog.Logger) (*redisescrow.Escrow, error) {
	redisstore.LogTo(log)
	escrow, err := redisescrow.Open(ctx, url)
	if err != nil {
		return nil, err
	}
	for _, warning := range escrow.Warnings(ctx) {
		log.Warn("the escrow's settings weaken the bound on regional-only", "warning", warning)
	}
	return escrow, nil
}

func (o *options) loadCredentials(log *slog.Logger) error {
	credentials, err := o.caller.Or(o.access).Load(log)
	if err != nil {
		return fmt.Errorf("credentials for the coordinator: %w", err)
	}
	o.agent.Coordinator = remote.Config{URLs: strings.Split(o.coordinators, ","), TLS: credentials.TLS, Token: credentials.Token}
	if o.access.CAFile != "" && o.access.CertFile == "" && o.caller.CAFile == "" && strings.Contains(o.coordinators, "https://") {
		// Release 1 documents this use of --tls-ca, so it cannot be refused as it is elsewhere.
		log.Warn("--tls-ca does not guard this agent: without --tls-cert it serves plain HTTP and checks no certificate; "+
			"to guard it give --tls-cert and --tls-key, or to trust the coordinator give --coordinator-ca instead",
			"callers_need_a_token", o.access.TokensFile != "")
		o.access.CAFile = ""
	}
	o.agent.Guard, err = access.NewGuard(o.access, log)
	return err
}
