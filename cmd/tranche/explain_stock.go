package main

import (
	"cmp"
	"fmt"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/policy"
)

// printStock says where a key's burst, sliding limit or permits are.
func printStock(r report, e *tranchev1.ExplainResponse) {
	if e.Fence != nil || e.Stock.NeedsUpgrade {
		return // There are no figures, and the row "throttled" says why.
	}
	held := "by regions, spent or not"
	if policy.Algorithm(e.Terms.GetAlgorithm()) == policy.Concurrency {
		held = "by regions, as permits or ready for them"
	} else {
		r.row("owed", fmt.Sprintf("%d, spent and not yet back", e.Stock.Owed))
	}
	r.row("held", fmt.Sprintf("%d %s", e.Stock.Held, held))
	for _, region := range e.Regions {
		r.row("", fmt.Sprintf("%d by %s", region.Granted, cmp.Or(region.Region, "callers with no region")))
	}
	r.row("free", fmt.Sprintf("%d of %d", e.Free, e.Stock.Size))
}

// dependsOnRegions reports that the ledger has nothing, but that a region's part may.
func dependsOnRegions(e *tranchev1.ExplainResponse) bool {
	return e.Stock.GetHeld() > 0 && (e.Free == 0 || e.Recalled && e.Free == e.SetAside)
}
