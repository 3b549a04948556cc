package envoy

import (
	"crypto/sha256"
	"encoding/hex"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/policy"
)

const (
	// noValue stands for the empty key, which a limiter refuses.
	noValue = "-"
	// ruleKeyBytes is far below the limit on keys, as paths and tokens would
	// otherwise fill the store and there are no overrides to match.
	ruleKeyBytes = 128
)

// budget is what a ledger counts: a key of a policy, without any limit that came with it,
// except that each such limit has a bucket of its own.
type budget struct{ policy, key string }

func (c *charge) budget() budget {
	if c.kind == policy.KindLimitInKey && c.stock.id.Algorithm != coordinator.TokenBucket {
		return budget{c.policy, policy.KeyWithoutLimit(c.key)}
	}
	return budget{c.policy, c.key}
}

var partEscaper = strings.NewReplacer(`\`, `\\`, "|", `\|`)

// ruleKey makes the key of an imported rule. Different parts give different keys.
func ruleKey(parts []string) string { return fit(join(parts), ruleKeyBytes) }

// routeKey leaves a single value as it is, so that it shares its budget and its
// overrides with direct checks of the same key.
func routeKey(values []string) string {
	if len(values) == 1 {
		return fit(values[0], policy.MaxKeyBytes)
	}
	return fit(join(values), policy.MaxKeyBytes)
}

func join(parts []string) string {
	if len(parts) == 1 {
		return partEscaper.Replace(parts[0])
	}
	var key strings.Builder
	for i, part := range parts {
		if i > 0 {
			key.WriteByte('|')
		}
		key.WriteString(partEscaper.Replace(part))
	}
	return key.String()
}

// fit returns a key of 1 to size bytes. One that is too long keeps its start,
// for patterns to match, and ends in a hash of the whole. Only hashed keys are
// exactly size bytes, so no value can pass for another's hash.
func fit(key string, size int) string {
	switch {
	case key == "":
		return noValue
	case len(key) < size && key != noValue:
		return key
	}
	sum := sha256.Sum256([]byte(key))
	hash := hex.EncodeToString(sum[:])
	start := strings.ToValidUTF8(key[:min(len(key), size-len(hash)-1)], "")
	return start + strings.Repeat("#", size-len(start)-len(hash)) + hash
}
