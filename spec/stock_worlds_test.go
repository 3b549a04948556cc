package spec

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/testkit/tier"
)

// A worldFile is one of the files in worlds/ that configure Stock.tla. The twin reads them
// too, so that both search the same worlds for the same faults.
type worldFile struct {
	*testing.T
	text string
}

func eachStockWorld(t *testing.T, check func(worldFile)) {
	paths, err := filepath.Glob("worlds/Stock.*.cfg")
	if err != nil || len(paths) == 0 {
		t.Fatalf("found no worlds: %v", err)
	}
	for _, path := range paths {
		t.Run(strings.Split(path, ".")[1], func(t *testing.T) {
			text, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			check(worldFile{t, string(text)})
		})
	}
}

// words returns the rest of the line that has the label.
func (f worldFile) words(label string) []string {
	match := regexp.MustCompile(regexp.QuoteMeta(label) + `(.*)`).FindStringSubmatch(f.text)
	if match == nil {
		f.Fatalf("no line has %q", label)
	}
	return strings.FieldsFunc(match[1], func(r rune) bool { return strings.ContainsRune(` ,"{}`, r) })
}

func (f worldFile) numbers(label string) (numbers []int) {
	for _, word := range f.words(label) {
		number, err := strconv.Atoi(word)
		if err != nil {
			f.Fatalf("%s %v", label, err)
		}
		numbers = append(numbers, number)
	}
	return numbers
}

func (f worldFile) constant(name string) int8 { return int8(f.numbers(name + " =")[0]) }

func (f worldFile) holders(name string) []int {
	holders := f.numbers(name + " =")
	for i := range holders {
		holders[i]--
	}
	return holders
}

func (f worldFile) states() int { return f.numbers("States:")[0] }

func (f worldFile) faults() []string { return f.words("Faults that break this world:") }

// modelled returns the world with the model's own ledger.
func (f worldFile) modelled(fault string) *stocking {
	has := func(trouble string) bool { return slices.Contains(f.words("Troubles ="), trouble) }
	algorithm := map[string]coordinator.Algorithm{
		"bucket": coordinator.TokenBucket, "sliding": coordinator.SlidingWindow, "concurrency": coordinator.Concurrency,
	}[f.words("Algorithm =")[0]]
	w := &stocking{
		pace:    pace{algorithm, f.constant("Refill")},
		lessees: f.holders("Lessees"), sitters: f.holders("Sitters"), unreliable: f.holders("Unreliable"),
		size: f.constant("Size"), lease: f.constant("Lease"), setAside: f.constant("SetAside"), share: f.constant("Share"),
		troubles: stockTroubles{
			callers: has("callers"), calls: has("calls"), late: has("late"), slow: has("slow"),
			refund: has("refund"), closes: has("closes"), overdue: has("overdue"), loss: has("loss"),
		},
		fault: fault,
	}
	w.ledger = modelledLedger{w}
	return w
}

// built returns the world with the production ledger.
func (f worldFile) built() *stocking {
	w := f.modelled("none")
	w.ledger = builtLedger{modelledLedger{w}}
	return w
}

func TestEveryStockKeepsItsBoundInTheStatesThatTLCFinds(t *testing.T) {
	eachStockWorld(t, func(f worldFile) {
		w := f.modelled("none")
		if states := wantExactly(f.T, w.model(), int(w.size)); states != f.states() {
			f.Errorf("the twin has %d states, and TLC found %d", states, f.states())
		}
	})
}

func TestEveryStockKeepsItsBoundWithTheProductionLedger(t *testing.T) {
	const fewStates = 3000
	eachStockWorld(t, func(f worldFile) {
		if f.states() > fewStates {
			tier.Long(f.T)
		}
		w := f.built()
		wantExactly(f.T, w.model(), int(w.size))
	})
}

func TestEveryFaultPlantedInAStockOvershoots(t *testing.T) {
	tier.Long(t)
	eachStockWorld(t, func(f worldFile) {
		for _, fault := range f.faults() {
			w := f.modelled(fault)
			f.Run(fault, func(t *testing.T) { wantOvershoot(t, w.model(), int(w.size)) })
		}
	})
}
