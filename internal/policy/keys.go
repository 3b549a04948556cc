package policy

import (
	"fmt"

	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/safetext"
)

// ReadKey returns the key that a caller's text stands for under the policy.
func (p *Policy) ReadKey(text string) (string, error) {
	if !p.AddressKeys {
		return text, nil
	}
	key, err := address.Key(text)
	if err != nil {
		return "", fmt.Errorf("the keys of the policy %s are addresses, and %w", safetext.Quote(p.Name), err)
	}
	return key, nil
}
