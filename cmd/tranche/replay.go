package main

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"github.com/spf13/cobra"

	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/calendar"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/policyfile"
	"github.com/tranche/tranche/internal/replay"
	"github.com/tranche/tranche/internal/safetext"
	"github.com/tranche/tranche/internal/sheet"
)

const defaultPolicyFile = "policies.yaml"

type replayOptions struct {
	policy, policies, keys, start string
	top                           int
	json                          bool
}

func replayCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "replay TRACE.csv --policy NAME",
		Short: "Show who a policy would have denied in recorded traffic",
		Long: `Put recorded calls through an ideal central limiter, offline, and show who it denies.

The CSV has a row for each call, in any order, with the columns at_ms, key and optionally cost.
at_ms is Unix milliseconds, or milliseconds since --start. - reads standard input.
Exits 1 if the policy file is not valid.`,
		Args: cli.Args(1, 1),
	}
	var o replayOptions
	flags := cmd.Flags()
	flags.StringVar(&o.policy, "policy", "", "the policy's `name`")
	flags.StringVar(&o.policies, "policies", "", "the policy `file` (default "+defaultPolicyFile+")")
	flags.StringVar(&o.keys, "keys", "", "a CSV `file` of plans and cycles, as \"tranche key export\" writes")
	flags.StringVar(&o.start, "start", "", "the `time` at which at_ms is 0: "+timeForms+" ago")
	flags.IntVar(&o.top, "top", 20, "list this many of the keys denied most; 0 lists all")
	flags.BoolVar(&o.json, "json", false, "print JSON")
	cmd.RunE = func(cmd *cobra.Command, args []string) error { return o.run(cmd, args[0]) }
	return cmd
}

func (o *replayOptions) run(cmd *cobra.Command, trace string) error {
	switch {
	case o.top < 0:
		return errors.New("--top cannot be negative")
	case trace == "-" && o.keys == "-":
		return errors.New("only one of the trace and --keys can be standard input")
	}
	set, p, err := o.loadPolicy(cmd)
	if err != nil {
		return err
	}
	settings, err := o.loadSettings(cmd, set, p)
	if err != nil {
		return err
	}
	log, err := o.loadTrace(cmd, trace)
	if err != nil {
		return err
	}
	result, err := replay.Run(p, settings.Get, log.Calls)
	if err != nil {
		return err
	}
	report := newReplayReport(p, log, result, o.top)
	if o.json {
		return cli.PrintJSON(cmd.OutOrStdout(), report)
	}
	return report.print(cmd.OutOrStdout())
}

func (o *replayOptions) loadPolicy(cmd *cobra.Command) (*policy.Set, *policy.Policy, error) {
	file := o.policies
	if file == "" {
		file = defaultPolicyFile
	}
	_, set, err := loadPolicies(cmd, policyfile.Source{File: file}, o.json)
	if o.policies == "" && errors.Is(err, fs.ErrNotExist) {
		return nil, nil, fmt.Errorf("there is no %s in this folder; name the policy file with --policies", defaultPolicyFile)
	} else if err != nil {
		return nil, nil, err
	}
	if p, found := set.Find(o.policy); found && !p.Auxiliary() {
		return set, p, nil
	}
	var names []string
	for _, p := range set.Listed() {
		names = append(names, p.Name)
	}
	has := fmt.Sprintf("%s has %s", file, safetext.List(orNone(names), mostNamed))
	if o.policy == "" {
		return nil, nil, errors.New("give --policy; " + has)
	}
	return nil, nil, fmt.Errorf("no policy is named %s; %s", safetext.Quote(o.policy), has)
}

// loadSettings refuses the plans and zones that an import would.
func (o *replayOptions) loadSettings(cmd *cobra.Command, set *policy.Set, p *policy.Policy) (*account.Table, error) {
	settings := &account.Table{}
	if o.keys == "" {
		return settings, nil
	}
	file, err := openKeyFile(cmd, o.keys)
	if err != nil {
		return nil, err
	}
	printSkipped(cmd.ErrOrStderr(), file.skipped)
	plans := set.Plans()
	for _, l := range file.lines {
		profile := account.Profile{Plan: l.plan, Cycle: account.Cycle{Day: int(l.day)}}
		switch {
		case l.plan != "" && !l.retired && !plans[l.plan]:
			err = fmt.Errorf("no policy has the plan %s; to replay the key without it, write %q after it", safetext.Quote(l.plan), retiredMark)
		case l.zone != "":
			profile.Zone, err = calendar.Read(l.zone)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: line %d: %w", o.keys, l.line, err)
		}
		// An export also has the keys of other policies, which this one may not read.
		if key, err := p.ReadKey(l.key); err == nil {
			settings.Put(key, account.Settings{Profile: profile})
		}
	}
	return settings, nil
}

func (o *replayOptions) loadTrace(cmd *cobra.Command, path string) (log calllog.Log, err error) {
	var startMs int64
	if o.start != "" {
		if startMs, err = parseTime("start", o.start, time.Now(), ago); err != nil {
			return log, err
		}
	}
	in := cmd.InOrStdin()
	if path != "-" {
		file, err := os.Open(path)
		if err != nil {
			return log, err
		}
		defer file.Close()
		in = file
	}
	if log, err = calllog.Read(in, calllog.Format{MaxCalls: calllog.MaxCalls, MaxKeyBytes: policy.MaxKeyBytes}); err != nil {
		return log, fmt.Errorf("%s: %w", path, err)
	}
	printSkipped(cmd.ErrOrStderr(), sheet.Skipped{Titles: log.Titles})
	switch firstMs := log.Calls[0].AtMs; {
	case o.start != "" && firstMs >= datedFromMs:
		return log, fmt.Errorf("%s is dated already, from %s; leave --start out", path, clockTime(firstMs))
	case o.start == "" && firstMs >= datedFromMs/1000 && firstMs < datedFromMs/100:
		return log, fmt.Errorf("%s: the earliest at_ms is %d, which may be Unix seconds; multiply the column by 1000, or give --start if it is milliseconds", path, firstMs)
	}
	for i := range log.Calls {
		log.Calls[i].AtMs += startMs
	}
	return log, nil
}
