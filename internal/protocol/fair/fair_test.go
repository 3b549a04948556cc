package fair

import (
	"errors"
	"math"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/tranche/tranche/coordinator"
)

func TestFillHoldsTheTotal(t *testing.T) {
	var f filler
	for seed := range uint64(5000) {
		random := rand.New(rand.NewPCG(seed, 0))
		ramps := make([]ramp, random.IntN(30))
		var lows, highs float64
		for i := range ramps {
			low := float64(random.IntN(3) * random.IntN(20))
			v := ramp{slope: float64(1 + random.IntN(5)), low: low, high: low + float64(random.IntN(40))}
			ramps[i], lows, highs = v, lows+v.low, highs+v.high
		}
		total := float64(random.IntN(1000))
		level, spare := f.fill(ramps, total)
		var held float64
		for _, v := range ramps {
			held += v.at(level)
		}
		if want := min(max(total, lows), highs); math.Abs(held-want) > 1e-6 || spare != max(total-highs, 0) {
			t.Fatalf("seed %d: level %v holds %v with %v spare, want %v of %v", seed, level, held, spare, want, total)
		}
	}
}

func sampleReport() Report {
	return Report{Member: 1 << 63, Sequence: 7, Region: "eu", WindowMs: 1e12, EveryMs: 80, Held: 9, Spent: 8, Claims: []Claim{
		{Tenant: IDOf("a"), Label: "a", Weight: 3, Asked: coordinator.MaxTotal, Used: 2, Cap: 4, Rest: 5, High: 6, Next: 7, Grain: 1},
		{Tenant: Overflow, Weight: 1},
	}}
}

func TestReportFormat(t *testing.T) {
	want := sampleReport()
	body := want.Encode()
	if got, err := ParseReport(body, true); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("read back %+v, %v", got, err)
	}
	if _, err := ParseReport(body[:len(body)-1], true); !errors.Is(err, errDamaged) {
		t.Errorf("a cut report gave %v", err)
	}
	if body[0] != 1 {
		t.Errorf("a flat report has version %d, which release 1 cannot read", body[0])
	}
	body[0] = rebateReport + 1
	if _, err := ParseReport(body, true); !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), "version 4") {
		t.Errorf("a newer report gave %v", err)
	}
	if news := ParseNews(&coordinator.Notices{Notes: []coordinator.Note{{Body: body}, {}, {Body: want.Encode()}}}); len(news.Reports) != 1 {
		t.Errorf("the news has %d reports, want the one that is readable", len(news.Reports))
	}
}

func TestAReportOfATreeTakesFormat2(t *testing.T) {
	const id, counts = "\x01\x00\x00\x00\x00\x00\x00\x00", "\x01\x00\x00\x00\x00\x00\x00\x00"
	const stored = "\x02" + id + "\x00" + "\x00\x00\x00\x00\x00" + "\x01/\x00" + id + "\x00" + counts + "\x00\x00"
	want := Report{Member: 1, Separator: "/", Claims: []Claim{{Tenant: 1, Weight: 1}}}
	if got, err := ParseReport([]byte(stored), true); err != nil || !reflect.DeepEqual(got, want) || string(want.Encode()) != stored {
		t.Errorf("read %+v and %v, and wrote %q", got, err, want.Encode())
	}
}

func TestAReportWithARebateTakesFormat3(t *testing.T) {
	const id, counts = "\x01\x00\x00\x00\x00\x00\x00\x00", "\x01\x00\x00\x00\x00\x00\x00\x00"
	const stored = "\x03" + id + "\x00" + "\x00\x00\x00\x00\x00" + "\x00\x00" + id + "\x00" + counts + "\x00\x00" + "\x05"
	want := Report{Member: 1, Claims: []Claim{{Tenant: 1, Weight: 1, Rebate: 5}}}
	if got, err := ParseReport([]byte(stored), true); err != nil || !reflect.DeepEqual(got, want) || string(want.Encode()) != stored {
		t.Errorf("read %+v, %v, and wrote %q", got, err, want.Encode())
	}
}

func FuzzParseReport(f *testing.F) {
	sample := sampleReport()
	f.Add(sample.Encode())
	f.Add(new(nestedReport()).Encode())
	f.Fuzz(func(t *testing.T, body []byte) {
		first, err := ParseReport(body, true)
		if err != nil {
			return
		}
		if second, err := ParseReport(first.Encode(), true); err != nil || !reflect.DeepEqual(first, second) {
			t.Errorf("%+v reads back as %+v, %v", first, second, err)
		}
	})
}

func TestTheLargestReportFitsInAnExchange(t *testing.T) {
	r := Report{Region: strings.Repeat("r", coordinator.MaxRegionBytes)}
	c := Claim{Label: labelOf(strings.Repeat("é", 500))}
	for _, number := range c.numbers() {
		*number = coordinator.MaxTotal
	}
	// Pages are chosen by hash, so one may be somewhat over its size.
	for range claimsPerPage*5/4 + maxMovedClaims {
		r.Claims = append(r.Claims, c)
	}
	if size := len(r.Encode()); size > coordinator.MaxPostBytes || len(c.Label) > maxLabelBytes || !utf8.ValidString(c.Label) {
		t.Errorf("the report has %d bytes, with the label %q", size, c.Label)
	}
}

func nestedReport() Report {
	r := sampleReport()
	r.Separator, r.Claims[0].Parent, r.Claims[0].HardCap = "/", 2, HardCap{Set: true}
	r.Branches = []Branch{
		{ID: IDOf("x"), Label: "x", Weight: 3, Share: 70, HardCap: HardCap{Limit: coordinator.MaxLimit, Set: true}},
		{ID: IDOf("x/y"), Label: "x/y", Parent: 1, Weight: 1},
	}
	return r
}

func TestNestedReportFormat(t *testing.T) {
	want := nestedReport()
	if got, err := ParseReport(want.Encode(), true); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("read back %+v, %v", got, err)
	}
	for name, damage := range map[string]func(*Report){
		"a branch under itself":   func(r *Report) { r.Branches[1].Parent = 2 },
		"a claim under no branch": func(r *Report) { r.Claims[0].Parent = 3 },
		"a fourth branch deep":    func(r *Report) { r.Branches = append(r.Branches, Branch{Parent: 2}, Branch{Parent: 3}) },
	} {
		r := nestedReport()
		damage(&r)
		if _, err := ParseReport(r.Encode(), true); !errors.Is(err, errDamaged) {
			t.Errorf("%s gave %v", name, err)
		}
	}
}

func TestTheLargestNestedReportFitsInAnExchange(t *testing.T) {
	r := Report{Region: strings.Repeat("r", coordinator.MaxRegionBytes), Separator: "/"}
	c := Claim{Label: labelOf(strings.Repeat("é", 500)), Parent: 7000, HardCap: HardCap{coordinator.MaxLimit, true}}
	for _, number := range c.numbers() {
		*number = coordinator.MaxTotal
	}
	b := Branch{Label: c.Label, Parent: c.Parent, Weight: MaxWeight, Share: coordinator.MaxLimit, HardCap: c.HardCap}
	for range (claimsPerPage*5/4+maxMovedClaims)/nestedClaimSize + 1 {
		r.Claims, r.Branches = append(r.Claims, c), append(r.Branches, b, b, b)
	}
	if size := len(r.Encode()); size > coordinator.MaxPostBytes {
		t.Errorf("the report has %d bytes", size)
	}
}
