package booking

import (
	"encoding/hex"
	"errors"
	"math"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
)

// whole has every field set.
var whole = Booking{
	Cost: 1, OpenedMs: 2, Reason: 3, Limit: 4, Remaining: 5, ResetAtMs: 6, Budgets: []Budget{{"llm", "acme/é"}},
	Credits: []Credit{{
		Budget: 1, Policy: "p", Key: "k", Amount: 7, Window: coordinator.Window{StartMs: 8, EndMs: math.MaxInt64}, Way: ToLedger,
		IssuerFirst: true, Fair: true, Done: true, Counted: true,
		Terms: coordinator.Terms{Limit: 9, HorizonMs: 10, PastHorizonMs: 11, MaxKeys: 12, ResumeOnLoss: true, SetAside: 13},
		Stock: coordinator.StockID{Policy: "s", Algorithm: coordinator.SlidingWindow, WindowMs: 14}, Holder: math.MaxUint64, RefundByMs: 15,
	}, {Fair: true, Counted: true}},
	Permit: Permit{Holds: []Hold{{"streams", "acme", 16, 17, 18, 19, 20}}, EndsMs: 21, Reason: 22, Released: true},
	Used:   23, SettledBy: 24, Refunded: 25, Charged: 26, Shortfall: 27, CollectedBy: 28, writers: [8]uint32{1, 2, 3, 4, 5, 6, 7, math.MaxUint32},
}

func TestOpensFormat1AndRefusesTheRest(t *testing.T) {
	text, err := os.ReadFile("testdata/format1.hex")
	if err != nil {
		t.Fatal(err, hex.EncodeToString([]byte(whole.Encode())))
	}
	bytes, _ := hex.DecodeString(strings.TrimSpace(string(text)))
	stored := string(bytes)
	if got, err := Decode(stored); err != nil || !reflect.DeepEqual(got, whole) || got.Encode() != stored {
		t.Fatalf("the fixture reads as %+v, %v", got, err)
	}
	for length := range stored {
		if _, err := Decode(stored[:length]); !errors.Is(err, errDamaged) {
			t.Errorf("its first %d bytes gave %v", length, err)
		}
	}
	if _, err := Decode("\x02" + stored[1:]); !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "reservation version 2") {
		t.Errorf("a newer one gave %v", err)
	}
}

func TestAnIDNamesItsRecord(t *testing.T) {
	id := NewID(strings.Repeat("A", secretLength), 1_800_000_000_500)
	id.Epoch = coordinator.NewEpoch(16, math.MaxUint64)
	text := FormatID(WithPermit, id)
	if kind, got := ParseID(text); kind != WithPermit || got != id {
		t.Errorf("%s reads as %q, %+v", text, kind, got)
	}
	noEpoch := FormatID(Plain, NewID(id.Name, 0))
	for _, bad := range []string{"", "r", "r...", "ABCDEFGH-" + id.Name, "x" + text, text + "/1", text[:len(text)-1], noEpoch, "r.1.fffffffff." + id.Name} {
		if kind, _ := ParseID(bad); kind != "" {
			t.Errorf("%q passes for an id", bad)
		}
	}
}
