package policyfile

import (
	"regexp"
	"strings"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/yamlfile"
	"github.com/tranche/tranche/internal/safetext"
)

var (
	countAndUnit = regexp.MustCompile(`^([0-9.]+) *([a-zA-Z]+)$`)
	unitSuffixes = map[string]string{
		"millisecond": "ms", "second": "s", "sec": "s", "minute": "m", "min": "m", "hour": "h", "hr": "h", "day": "d",
	}
)

// durationText shortens the likes of "10 seconds" to "10s", and "1 month" to "month".
func durationText(v yamlfile.Value) string {
	text := strings.TrimSpace(v.Text())
	parts := countAndUnit.FindStringSubmatch(text)
	if parts == nil {
		return text
	}
	count, unit := parts[1], strings.TrimSuffix(strings.ToLower(parts[2]), "s")
	if suffix, ok := unitSuffixes[unit]; ok {
		return count + suffix
	}
	if count == "1" && (unit == "week" || unit == "month" || unit == "quarter" || unit == "year") {
		return unit
	}
	return count + parts[2]
}

func parseWindow(v yamlfile.Value) coordinator.Period {
	const longestText = 64
	text := durationText(v)
	if len(text) > longestText {
		v.Failf("window %s is not a duration like 10s, 1h or 1d", safetext.Quote(text))
	}
	window, err := coordinator.ParsePeriod(text)
	if err != nil {
		v.Failf("%v", err)
	}
	return window
}

func parseTTL(v yamlfile.Value) policy.Duration {
	ttl := parseDuration(v, "ttl", "30s, 5m or 1h")
	if v.Present() && (ttl < policy.MinTTL || ttl > policy.MaxTTL) {
		v.Failf("ttl must be from 1s to 24h, not %s", safetext.Quote(durationText(v)))
	}
	return ttl
}

func parseDuration(v yamlfile.Value, key, examples string) policy.Duration {
	if !v.Present() {
		return 0
	}
	text := durationText(v)
	length, err := time.ParseDuration(strings.ToLower(text))
	if period, periodErr := coordinator.ParsePeriod(text); periodErr == nil && strings.HasSuffix(strings.ToLower(text), "d") {
		length, err = period.Length(), nil
	}
	if err != nil || length < 0 || length%time.Millisecond != 0 || strings.HasSuffix(text, "M") {
		v.Failf("%s must be a duration with a unit, like %s, not %s", key, examples, safetext.Quote(text))
	}
	return policy.Duration(length)
}
