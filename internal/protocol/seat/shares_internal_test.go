package seat

import (
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
)

// The table in docs/allowances.md has most of these rows.
func TestWhatASeatIsWorth(t *testing.T) {
	minute, hour := coordinator.Every(time.Minute), coordinator.Every(time.Hour)
	for _, c := range []struct {
		period               coordinator.Period
		limit, peers         int64
		allowance, mostSeats int64
	}{
		{coordinator.Every(999 * time.Millisecond), 600, 3, 0, 0},
		{coordinator.Every(time.Second), 5, 3, 0, 0},
		{coordinator.Every(time.Second), 6, 100, 1, 3},
		{minute, 1, 3, 0, 0},
		{minute, 5, 3, 1, 2},
		{minute, 60, 0, 10, 3},
		{minute, 60, 10, 3, 10},
		{minute, 60, 100, 1, 30},
		{hour, 100, 3, 1, 3},
		{hour, 10_000, 3, 10, 20},
		{coordinator.Month, 999, 3, 0, 0},
		{coordinator.Month, 1000, 21, 1, 20},
		{coordinator.Month, 10_000, 3, 10, 20},
		{coordinator.Month, coordinator.MaxLimit, 40, coordinator.MaxLimit / 2000, 40},
	} {
		p := &Policy{Largest: c.limit}
		p.Period, p.Terms.Limit, p.Terms.SetAside = c.period, c.limit, SetAside(c.period, c.limit)
		var share, seats int64
		if share = ShareToAsk(p, c.peers); share > 0 {
			seats = p.Terms.SetAside / share
		}
		if got := allowance(c.limit, share); got != c.allowance || seats != c.mostSeats {
			t.Errorf("%+v: an allowance of %d for %d seats", c, got, seats)
		}
	}
}

func TestTheDigestFollowsEveryLimit(t *testing.T) {
	seen := map[uint64]bool{}
	for _, digest := range []uint64{
		Digest(5, nil, nil, false), Digest(5, nil, nil, true), Digest(6, nil, nil, false), Digest(5, map[string]int64{"a": 6}, nil, false), Digest(6, map[string]int64{"a": 5}, nil, false),
		Digest(5, map[string]int64{"a": 6, "b": 7}, nil, false), Digest(5, map[string]int64{"a": 7, "b": 6}, nil, false),
	} {
		if seen[digest] {
			t.Errorf("two sets of limits have the digest %d", digest)
		}
		seen[digest] = true
	}
}

func TestRoundingUpStrandsLittleOfALargeOverride(t *testing.T) {
	const large = 1_000_000
	for period, most := range map[coordinator.Period]int64{
		coordinator.Every(10 * time.Minute): large / 6, coordinator.Every(time.Hour): large / 100, coordinator.Week: large / 100, coordinator.Month: large / 1000,
	} {
		for _, limit := range []int64{0, 1, 2, 5, 10, 99, 100, 999} {
			p := &Policy{Largest: large}
			p.Period, p.Terms.Limit, p.Terms.SetAside = period, limit, SetAside(period, limit)
			if got := allowance(large, ShareToAsk(p, 3)); got == 0 || got > most {
				t.Errorf("beside %d per %v, a seat has %d of %d", limit, period, got, large)
			}
		}
	}
}
