package policy

import "github.com/tranche/tranche/internal/address"

// ReadKey returns the key that a caller's text stands for under the policy.
func (p *Policy) ReadKey(text string) (string, error) {
	if !p.AddressKeys {
		return text, nil
	}
	return address.KeyUnder(p.Name, text)
}
