package fair

import (
	"math"
	"testing"
)

// evenWindow has a tenant call at an even pace from a position to the window's end.
func evenWindow(d *demand, from float64, perSlice int) {
	for call := int(from) * perSlice; call < slicesPerWindow*perSlice; call++ {
		d.record(1, float64(call)/float64(perSlice))
	}
	d.endWindow()
}

func TestTheSecondWindowReplacesOneThatWasJoinedLate(t *testing.T) {
	d := demand{habits: &habits{firstAt: 2}}
	evenWindow(&d, 2, 4)
	evenWindow(&d, 0, 4)
	if rest := d.forecast(moment{instant: 0.01}).rest; math.Abs(rest-200) > 0.01 || d.swing != 0 {
		t.Errorf("%v calls are expected with a swing of %v, want 200 and 0", rest, d.swing)
	}
}

func TestOnlyCallsThatComeTogetherCountAsBursts(t *testing.T) {
	// Each window has 100 calls. The listed number come at the start of each fifth of it.
	for _, c := range []struct {
		name    string
		windows [][5]int
		erratic bool
	}{
		{"uneven by chance", [][5]int{{25, 15, 20, 24, 16}, {16, 24, 14, 21, 25}, {25, 16, 23, 15, 21}}, false},
		{"in bursts", [][5]int{{50, 0, 0, 50, 0}, {0, 50, 50, 0, 0}, {50, 0, 0, 0, 50}}, true},
	} {
		d := demand{habits: &habits{}}
		for _, window := range c.windows {
			for fifth, calls := range window {
				for range calls {
					d.record(1, float64(fifth*burstSlices))
				}
			}
			d.endWindow()
		}
		if d.erratic() != c.erratic || d.burst() > 1 != c.erratic {
			t.Errorf("%s: erratic is %v, with bursts of %v calls", c.name, d.erratic(), d.burst())
		}
	}
}
