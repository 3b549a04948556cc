package federate

import (
	"fmt"
	"slices"

	"github.com/tranche/tranche/internal/address"
)

// readKey returns the key that a caller's text stands for. Keys are read only as a call
// begins, so a reservation or a debt keeps its key if the policy changes how keys are read.
func (s *settings) readKey(text string) (string, error) {
	if !s.engine.AddressKeys {
		return text, nil
	}
	return s.readAddress(text)
}

func (s *settings) readAddress(text string) (string, error) {
	key, err := address.KeyUnder(s.Name, text)
	if err != nil {
		return "", fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return key, nil
}

// readChecks validates checks and reads their keys. It leaves the caller's slice as it is.
func readChecks(checks []Check) ([]Check, error) {
	if err := validateChecks(checks); err != nil {
		return nil, err
	}
	copied := false
	for i, c := range checks {
		key, err := c.Limiter.state.Load().readKey(c.Key)
		if err != nil {
			return nil, fmt.Errorf("check %d: %w", i, err)
		}
		if key != c.Key {
			if !copied {
				checks, copied = slices.Clone(checks), true
			}
			checks[i].Key = key
		}
	}
	return checks, nil
}
