package main

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/tranche/tranche/internal/daemon/dev"
	"github.com/tranche/tranche/internal/drill/fleet"
	"github.com/tranche/tranche/internal/drill/sample"
	"github.com/tranche/tranche/internal/safetext"
)

// regionShares are in the order of dev.Regions. They are uneven, to show credit follow demand.
var regionShares = [len(dev.Regions)]float64{0.7, 0.2, 0.1}

// sendTraffic runs until ctx ends.
func sendTraffic(ctx context.Context, w io.Writer, d *dev.Deployment, roundTrip time.Duration) {
	var regions []sample.Region
	var shares []string
	for i, agent := range d.Agents {
		regions = append(regions, sample.Region{Name: dev.Regions[i], URL: agent.URL(), Share: regionShares[i]})
		shares = append(shares, fmt.Sprintf("%.0f%% to %s", 100*regionShares[i], dev.Regions[i]))
	}
	fmt.Fprintf(w, "\nSample traffic asks for more than the limits allow: %s.\n", strings.Join(shares, ", "))
	fmt.Fprintf(w, "Watch it at %s. Every %v, a line here sums it up.\n\n", d.Coordinator.URL(), sample.Round)
	sample.Run(ctx, regions, d.Coordinator.Policies, func(trace fleet.Trace) { fmt.Fprintln(w, summarize(trace, roundTrip)) })
}

func summarize(trace fleet.Trace, roundTrip time.Duration) string {
	checks, reasons := trace.Checks(), trace.Reasons()
	line := fmt.Sprintf("  %d checks, %d allowed; median %v", checks,
		reasons[fleet.OK]+reasons[fleet.Shadow]+reasons[fleet.Degraded], trace.Latency(0.5).Round(10*time.Microsecond))
	if roundTrip > 0 && checks > 0 {
		quick := trace.Where(func(c fleet.Call) bool { return c.Err == nil && c.Ended.Sub(c.Began) < roundTrip })
		line += fmt.Sprintf(", and %d%% took less than the %v round trip", 100*quick.Checks()/checks, roundTrip)
	}
	if failed := trace.Where(func(c fleet.Call) bool { return c.Err != nil }); len(failed.Calls) > 0 {
		line += fmt.Sprintf("; %d failed, the first with: %s", failed.Checks(), safetext.Line(failed.Calls[0].Err.Error()))
	}
	return line
}
