package fairsim

import (
	"reflect"
	"testing"
)

// A run is chaotic, so a miscounted call or a credit left in a till would show in the totals.
func TestTillsChangeNoVerdict(t *testing.T) {
	for _, reserveWindow := range []bool{false, true} {
		for _, traffic := range []Traffic{Repeating, HeavyTailed} {
			config := Config{Seed: 11, Workload: Random(11), Traffic: traffic, Windows: 3, ReserveWindow: reserveWindow}
			without := sound(t, Run(config))
			config.Tills = 3
			with := sound(t, Run(config))
			if !reflect.DeepEqual(with.Windows, without.Windows) || with.Waited != without.Waited || with.Trips != without.Trips {
				t.Errorf("%+v: with tills %+v, without %+v", config, with, without)
			}
			if traffic == Repeating && with.FromTills < 1000 {
				t.Errorf("tills admitted only %d calls", with.FromTills)
			}
		}
	}
}
