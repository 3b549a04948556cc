// Command eval runs the experiments behind the figures in docs/, and rewrites
// their tables and plots. Run it inside the checkout:
//
//	go run ./eval [-list] [-dry-run] [EXPERIMENT...]
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
)

// An experiment measures something and publishes it through the lab.
type experiment struct {
	name, about string
	run         func(context.Context, *lab.Lab) error
}

func main() {
	list := flag.Bool("list", false, "name the experiments and run none")
	dryRun := flag.Bool("dry-run", false, "print the tables and leave docs/ alone")
	flag.Parse()
	if *list {
		for _, e := range experiments() {
			fmt.Printf("%-17s %s\n", e.name, e.about)
		}
		return
	}
	if err := run(flag.Args(), *dryRun); err != nil {
		fmt.Fprintln(os.Stderr, "eval:", err)
		os.Exit(1)
	}
}

func run(names []string, dryRun bool) error {
	if *emptyEnvoy != "" {
		return serveEmptyEnvoy(*emptyEnvoy)
	}
	chosen, err := choose(names)
	if err != nil {
		return err
	}
	root, err := fleet.ModuleRoot()
	if err != nil {
		return err
	}
	l := &lab.Lab{Out: os.Stdout}
	if !dryRun {
		l.Docs = filepath.Join(root, "docs")
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()
	var failures error
	for _, e := range chosen {
		fmt.Printf("== %s: %s\n", e.name, e.about)
		if err := e.run(ctx, l); err != nil {
			failures = errors.Join(failures, fmt.Errorf("%s: %w", e.name, err))
		}
		if ctx.Err() != nil {
			break
		}
	}
	return failures
}

func choose(names []string) ([]experiment, error) {
	all := experiments()
	if len(names) == 0 {
		return all, nil
	}
	var chosen []experiment
	for _, name := range names {
		i := slices.IndexFunc(all, func(e experiment) bool { return e.name == name })
		if i < 0 {
			return nil, fmt.Errorf("no experiment is named %q; -list names them", name)
		}
		chosen = append(chosen, all[i])
	}
	return chosen, nil
}
