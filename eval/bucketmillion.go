package main

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/tranche/tranche/eval/internal/lab"
	"github.com/tranche/tranche/internal/drill/fleet"
)

const (
	bucketKeys = 1_000_000
	// A key gains one credit in this time, so the first is still in debt when the last is called.
	bucketCreditEvery = time.Minute
)

// bucketMillion calls a million bucket keys once each through an agent, and waits for them to go.
func bucketMillion(ctx context.Context, l *lab.Lab) error {
	table := lab.Table{Header: []string{"Live heap, in bytes a key", "Agent", "Coordinator", "Agent, once idle", "Coordinator, once idle"}}
	for _, allowance := range []string{"auto", "off"} {
		err := withBinaries(ctx, func(f *fleet.Fleet, binaries fleet.Binaries) error {
			policy := bucketOf(60, 60*bucketCreditEvery, 60).Policy("api", "allowance: "+allowance)
			began := time.Now()
			d, _, err := agentWithKeys(ctx, f, fleet.Plan{Binaries: binaries, Policies: "policies:\n" + policy}, bucketKeys)
			if err != nil {
				return err
			}
			if took := time.Since(began); took > bucketCreditEvery {
				return fmt.Errorf("the keys took %v to arrive, so the first had left; is the machine busy?", took)
			}
			row := []string{"`allowance: " + allowance + "`"}
			for _, pause := range []time.Duration{0, 2 * bucketCreditEvery} {
				if err := fleet.Sleep(ctx, pause); err != nil {
					return err
				}
				for _, url := range []string{d.Agents[0].URL, d.Coordinators[0].URL} {
					heap, err := liveHeap(ctx, url)
					if err != nil {
						return err
					}
					row = append(row, fmt.Sprintf("%.0f", heap/bucketKeys))
				}
			}
			table.Add(row...)
			return nil
		})
		if err != nil {
			return err
		}
	}
	return l.Table("bucket-million", table)
}

// liveHeap is a daemon's whole heap, in bytes, after a collection.
func liveHeap(ctx context.Context, url string) (float64, error) {
	_, collectErr := fleet.Get(ctx, url+"/debug/pprof/heap?gc=1")
	metrics, err := fleet.Scrape(ctx, url)
	return metrics.Sum("go_memstats_heap_alloc_bytes"), errors.Join(collectErr, err)
}
