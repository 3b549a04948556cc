package coordinatord

import (
	"slices"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/address"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/safetext"
)

// readKey is the policy's ReadKey, with an error fit for an RPC.
func (r *rule) readKey(text string) (string, error) {
	key, err := r.ReadKey(text)
	if err != nil {
		return "", invalid("%w", err)
	}
	return key, nil
}

// keyOfChange returns the key whose settings a change is meant for.
func (s keyService) keyOfChange(r *rules, change *account.Change) (string, error) {
	if change.Policy == "" {
		return s.keyOfSettings(r, change.Key)
	}
	// A limit that was set before the policy's keys became addresses must still be removable.
	stored := s.registry.Settings(change.Key)
	removes := change.Action == account.Unlimit && stored != nil && stored.Adjustment(change.Policy).HasLimit
	if rule := r.byName[change.Policy]; rule != nil && !removes {
		return rule.readKey(change.Key)
	}
	return change.Key, nil
}

// keyOfSettings is for the calls that name no policy. Once any policy's keys are addresses, they
// read an address as its key. Text that has settings already is left alone, so those stay in reach.
func (s keyService) keyOfSettings(r *rules, text string) (string, error) {
	if !slices.ContainsFunc(r.set.Policies, func(p policy.Policy) bool { return p.AddressKeys }) || s.registry.Settings(text) != nil {
		return text, nil
	}
	if key, err := address.Key(text); err == nil {
		return key, nil
	}
	if _, err := address.ParseKeys(text); err == nil {
		return "", invalid("%s is a range, and settings belong to one address; give the range an entry in the policy's overrides, such as a limit of 0", safetext.Quote(text))
	}
	return text, nil
}

// readRows replaces each row's text with its key.
func (s keyService) readRows(r *rules, rows []*tranchev1.KeyRow) error {
	rewritten := false
	for _, row := range rows {
		key, err := s.keyOfSettings(r, row.Key)
		if err != nil {
			return atLine(row, err)
		}
		row.Key, rewritten = key, rewritten || key != row.Key
	}
	if rewritten {
		// Two spellings of one address are a repeated key.
		return checkRows(rows)
	}
	return nil
}
