package policyfile

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/stock"
)

func TestAlgorithmsAreReadWithTheirDefaults(t *testing.T) {
	for text, want := range map[string]struct {
		rule  stock.Rule
		words string
	}{
		"algorithm: Bucket, window: 1m, burst: 50": {
			stock.Rule{Algorithm: coordinator.TokenBucket, Limit: 600, Burst: 50, Window: time.Minute}, "600 a minute, 50 at once",
		},
		"algorithm: bucket, window: 10s, ride_through: 5s": {
			stock.Rule{Algorithm: coordinator.TokenBucket, Limit: 600, Burst: 600, Window: 10 * time.Second, RideThrough: 5 * time.Second}, "600 every 10s, 600 at once",
		},
		"algorithm: sliding, window: 15 minutes": {
			stock.Rule{Algorithm: coordinator.SlidingWindow, Limit: 600, Burst: 600, Window: 15 * time.Minute}, "600 in any 15m",
		},
		"algorithm: concurrency": {
			stock.Rule{Algorithm: coordinator.Concurrency, Limit: 600, Burst: 600, TTL: 30 * time.Second}, "600 at once, each for 30s unless renewed",
		},
		"algorithm: concurrency, ttl: 1 day": {
			stock.Rule{Algorithm: coordinator.Concurrency, Limit: 600, Burst: 600, TTL: 24 * time.Hour}, "600 at once, each for 1d unless renewed",
		},
	} {
		set := mustParse(t, "policies: [{name: a, limit: 600, "+text+"}]")
		p := &set.Policies[0]
		if p.StockRule() != want.rule || p.Describe(p.Limit) != want.words || p.ReportsUsage() {
			t.Errorf("%s gave %+v, %q, usage reports %v", text, p.StockRule(), p.Describe(p.Limit), p.ReportsUsage())
		}
		// An agent of release 1 refuses the whole set if a policy has no valid window.
		document, err := json.Marshal(p)
		must(t, err)
		var old struct{ Window coordinator.Period }
		must(t, json.Unmarshal(document, &old))
		must(t, old.Window.Validate())
	}
}

func TestSpellingOutAnAlgorithmsDefaultKeepsTheDigest(t *testing.T) {
	for short, extra := range map[string]string{
		"window: 1m": "algorithm: fixed", "window: 1m, algorithm: bucket": "burst: 9", "algorithm: concurrency": "ttl: 30s",
	} {
		const start = "policies: [{name: a, limit: 9, "
		if mustParse(t, start+short+"}]").Digest != mustParse(t, start+short+", "+extra+"}]").Digest {
			t.Errorf("%s changes the digest of {%s}", extra, short)
		}
	}
	// This is the digest that release 1 gives.
	if digest := mustParse(t, onePolicy()).Digest; digest != "2d547690cf10325fb251129b17c1a801" {
		t.Errorf("a fixed policy now has the digest %s", digest)
	}
}

func TestWhatAnAlgorithmCannotDoIsRefusedByName(t *testing.T) {
	// The setting at fault is always on the last line.
	with := func(lines ...string) string {
		return "policies:\n  - name: a\n    " + strings.Join(lines, "\n    ")
	}
	bucket := func(last string) string { return with("algorithm: bucket", "limit: 10", "window: day", last) }
	permits := func(lines ...string) string {
		return with(append([]string{"algorithm: concurrency", "limit: 10"}, lines...)...)
	}
	defaults := func(text string) string { return "envoy:\n  - domain: d\n    defaults: {" + text + "}" }
	for text, cause := range map[string]string{
		with("limit: 1", "window: 1s", "algorithm: leaky"):               "one of fixed, bucket, sliding, concurrency",
		with("limit: 1", "window: 1s", "burst: 5"):                       "burst needs algorithm bucket, not fixed",
		with("algorithm: sliding", "limit: 1", "window: 1s", "burst: 5"): "burst needs algorithm bucket, not sliding",
		with("algorithm: sliding", "limit: 1", "window: month"):          "window month does not work with algorithm sliding",
		with("algorithm: bucket", "limit: 1", "window: year"):            "window year does not work",
		with("algorithm: bucket", "limit: 0", "window: 1s", "burst: 5"):  "burst needs a limit above 0",
		bucket("burst: 0"):               "burst must be",
		bucket("burst: 36601"):           "would take over 3660d to fill",
		bucket("burst: 1e15"):            "would take over 3660d to fill",
		bucket("ttl: 5s"):                "ttl needs algorithm concurrency, not bucket",
		bucket("fair: {}"):               "fair does not work with algorithm bucket",
		bucket("batch: 4"):               "batch 4 does not work",
		bucket("sizer: {order_cost: 2}"): "sizer does not work",
		bucket("time_zone: Asia/Tokyo"):  "time_zone does not work",
		bucket("history: 3"):             "history does not work",
		permits("window: 1m"):            "window does not work with algorithm concurrency",
		permits("burst: 2"):              "burst needs algorithm bucket, not concurrency",
		permits("ttl: 30"):               "ttl must be a duration with a unit",
		permits("ttl: 0s"):               "from 1s to 24h",
		permits("ttl: 25h"):              "from 1s to 24h",
		permits("reservation: {max: 5}"): "reservation does not work",
		permits("regional_limit: 2", "on_outage: regional-only"):                         "regional-only does not work",
		permits("ttl: 1s", "ride_through: 65s"):                                          "64 times the ttl of 1s",
		defaults("algorithm: concurrency"):                                               "Envoy never says that a request has ended",
		defaults("algorithm: bucket, batch: eoq"):                                        "batch eoq does not work",
		defaults("algorithm: bucket, burst: 5"):                                          `unknown key "burst"`,
		permits() + "\nenvoy: [{domain: d, routes: [{descriptor: [k], policies: [a]}]}]": `policy "a", whose algorithm is concurrency`,
	} {
		_, err := Parse("p.yaml", []byte(text))
		got, ok := errors.AsType[*Error](err)
		if !ok || got.File != "p.yaml" || got.Line != strings.Count(text, "\n")+1 || !strings.Contains(got.Cause, cause) {
			t.Errorf("%q\ngave %v\nwant the last line and %s", text, err, cause)
		}
	}
}
