package policy

import (
	"strconv"
	"strings"

	"github.com/tranche/tranche/internal/policy/pattern"
)

// Limits answers what limit a key has under one policy. It is safe for concurrent use.
type Limits struct {
	kind      Kind
	algorithm Algorithm
	limit     int64
	overrides *pattern.Table[int64]
}

// Limits indexes the policy's overrides. Call it once for each Set, not for each key.
func (p *Policy) Limits() *Limits {
	return &Limits{kind: p.Kind(), algorithm: p.Algorithm, limit: p.Limit, overrides: pattern.NewOverrides(p.Overrides, p.AddressKeys)}
}

// For returns the key's limit, and the override that set it, if one did.
// Under LimitInKey, a key that brings no valid limit has the limit 0.
func (l *Limits) For(key string) (limit int64, override string) {
	if l.kind == KindLimitInKey {
		digits, _, found := strings.Cut(key, limitSeparator)
		limit, err := strconv.ParseInt(digits, 10, 64)
		if !found || err != nil || limit < 0 || limit > l.limit {
			return 0, ""
		}
		return limit, ""
	}
	if limit, override, ok := l.overrides.Lookup(key); ok {
		return limit, override
	}
	return l.limit, ""
}

// FairLedgerKey is the key under which the store counts a fair policy's one
// budget. It cannot collide with a caller's key, which is never empty.
const FairLedgerKey = ""

// Leasable reports whether a lease request may name the key: [FairLedgerKey]
// under a fair policy, and any other key under the rest.
func (l *Limits) Leasable(key string) bool {
	if l.kind == KindFair {
		return key == FairLedgerKey
	}
	return key != FairLedgerKey
}

// LedgerKey returns the key under which the store counts a caller's key.
func (l *Limits) LedgerKey(key string) string {
	switch l.kind {
	case KindFair:
		return FairLedgerKey
	case KindLimitInKey:
		if l.algorithm == Bucket {
			// A bucket forgives the debt above a lower limit, so two limits in turn would refill each other.
			return key
		}
		// The limit is left out, so that a changed limit keeps what has been spent.
		return KeyWithoutLimit(key)
	}
	return key
}

const limitSeparator = ":"

// KeyWithLimit returns the key to check under a LimitInKey policy.
func KeyWithLimit(limit int64, key string) string {
	return strconv.FormatInt(limit, 10) + limitSeparator + key
}

// KeyWithoutLimit undoes [KeyWithLimit]. It returns any other key as it is.
func KeyWithoutLimit(key string) string {
	if _, rest, _ := strings.Cut(key, limitSeparator); rest != "" {
		return rest
	}
	return key
}
