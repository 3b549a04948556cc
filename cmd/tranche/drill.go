package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/tranche/tranche/internal/daemon/cli"
	"github.com/tranche/tranche/internal/drill"
	"github.com/tranche/tranche/internal/drill/fleet"
)

func drillCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "drill [SCENARIO...]",
		Short: "Break a throwaway deployment under load, and check the limit",
		Long: `Start a throwaway deployment on loopback, offer it twice its limit, break it, and
judge what the callers saw. Exits 1 if the limit was exceeded, service did not return,
or a scenario's own claim failed.

Scenarios:
`,
	}
	for _, scenario := range drill.Scenarios() {
		cmd.Long += fmt.Sprintf("  %-19s %s\n", scenario.Name, scenario.About)
		cmd.ValidArgs = append(cmd.ValidArgs, scenario.Name)
	}
	cmd.Args = cobra.ArbitraryArgs
	backend := cmd.Flags().String("backend", "raft", "the `kind` of store to start: "+strings.Join(drill.Backends, ", "))
	algorithm := algorithmFlag(cmd)
	asJSON := cmd.Flags().Bool("json", false, "print JSON")
	ignoreTimings := cmd.Flags().Bool("ignore-timings", false, "only report the claims that depend on the machine's speed")
	page := htmlFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, names []string) (err error) {
		d := drill.Drill{Backend: *backend, IgnoreTimings: *ignoreTimings, Progress: cmd.ErrOrStderr()}
		if d.Algorithm, err = drill.ParseAlgorithm(*algorithm); err != nil {
			return err
		}
		return reportDrill(cmd, *asJSON, *page, func(show func(drill.Result)) (drill.Report, error) {
			d.Finished = show
			return d.Run(cmd.Context(), names...)
		})
	}
	cmd.AddCommand(drillWatchCommand())
	return cmd
}

func drillWatchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch --agent URLS --policy NAME",
		Short: "Check the limit of a live deployment while you break it",
		Long: `Offer twice a policy's limit to live agents, on a new key, and judge the answers.
It only sends checks, or takes permits and releases them. Ctrl-C ends it early, with a report.
Exits 1 if the limit was exceeded.`,
		Args: cli.Args(0, 0),
	}
	agents := agentTarget(cmd)
	cmd.Flag("agent").Usage = "the `URLs` of the agents to load, comma-separated"
	policy := cmd.Flags().String("policy", "", "the `name` of the policy to check")
	algorithm := algorithmFlag(cmd)
	limit := cmd.Flags().Int64("limit", 0, "for a bucket: the policy's limit")
	window := cmd.Flags().Duration("window", 0, "for a bucket or a sliding window: the policy's window")
	length := cmd.Flags().Duration("for", 30*time.Second, "how long to watch, up to "+drill.MaxWatch.String())
	page := htmlFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *policy == "" {
			return errors.New("--policy is required")
		}
		client, urls, err := agents.connect()
		if err != nil {
			return err
		}
		defer client.CloseIdleConnections()
		watch := drill.Watch{Policy: *policy, Limit: *limit, Window: *window, For: *length, Timeout: agents.timeout, Progress: cmd.ErrOrStderr()}
		if watch.Algorithm, err = drill.ParseAlgorithm(*algorithm); err != nil {
			return err
		}
		for _, url := range urls {
			watch.Agents = append(watch.Agents, fleet.Client{URL: url, HTTP: client})
		}
		return reportDrill(cmd, agents.json, *page, func(show func(drill.Result)) (drill.Report, error) {
			report := drill.NewReport(urls...)
			result, err := watch.Run(cmd.Context())
			if err != nil {
				return drill.Report{}, err
			}
			show(result)
			report.Scenarios = append(report.Scenarios, result)
			return report, nil
		})
	}
	return cmd
}

func algorithmFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("algorithm", "fixed", "the policy's algorithm, by `name`: fixed, bucket, sliding or concurrency")
}

func htmlFlag(cmd *cobra.Command) *string {
	return cmd.Flags().String("html", "", "also save the report as one self-contained page, in this `file`")
}

// reportDrill runs a drill and reports whatever part of it finished.
func reportDrill(cmd *cobra.Command, asJSON bool, page string, run func(show func(drill.Result)) (drill.Report, error)) error {
	if page != "" {
		if err := checkWritable(page); err != nil {
			return fmt.Errorf("--html: %w", err)
		}
	}
	out := cmd.OutOrStdout()
	report, err := run(func(result drill.Result) {
		if !asJSON {
			fmt.Fprintf(out, "\n%s\n", result.Timeline())
		}
	})
	if len(report.Scenarios) == 0 {
		return err
	}
	if asJSON {
		err = errors.Join(err, cli.PrintJSON(out, report))
	} else {
		fmt.Fprint(out, report.Summary())
	}
	if page != "" {
		var html bytes.Buffer
		err = errors.Join(err, report.WriteHTML(&html), os.WriteFile(page, html.Bytes(), 0o644))
	}
	if err == nil && !report.Passed() {
		return cli.ErrNo
	}
	return err
}

// checkWritable fails before a drill rather than after it, and changes nothing.
func checkWritable(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if errors.Is(err, os.ErrNotExist) {
		if file, err = os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644); err == nil {
			return errors.Join(file.Close(), os.Remove(path))
		}
	}
	if err != nil {
		return err
	}
	return file.Close()
}
