package coordinatord

import (
	"slices"

	"google.golang.org/protobuf/proto"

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

// keysOfChange returns the keys whose settings a change is meant for.
func (s keyService) keysOfChange(r *rules, change *account.Change) ([]string, error) {
	if change.Policy == "" {
		return s.keysOf(r, change.Key)
	}
	// A limit that was set before the policy's keys became addresses must still be removable.
	stored := s.registry.Settings(change.Key)
	removes := change.Action == account.Unlimit && stored != nil && stored.Adjustment(change.Policy).HasLimit
	if rule := r.byName[change.Policy]; rule != nil && !removes {
		key, err := rule.readKey(change.Key)
		return []string{key}, err
	}
	return []string{change.Key}, nil
}

// keysOf returns the one or two keys that the policies read text as, with an address's key first.
// For example, 2001:db8::7 is 2001:db8::/64 under `keys: address`, and itself under other policies.
// Text that has settings is always among them, so that those can be removed.
func (s keyService) keysOf(r *rules, text string) ([]string, error) {
	if !slices.ContainsFunc(r.set.Policies, func(p policy.Policy) bool { return p.AddressKeys }) {
		return []string{text}, nil
	}
	asWritten := s.registry.Settings(text) != nil ||
		slices.ContainsFunc(r.set.Policies, func(p policy.Policy) bool { return !p.AddressKeys && p.TakesSettings() })
	switch key, err := address.Key(text); {
	case err == nil && key != text && asWritten:
		return []string{key, text}, nil
	case err == nil:
		return []string{key}, nil
	case !asWritten && address.IsRange(text):
		return nil, invalid("%s is a range, and settings belong to one address; give the range an entry in the policy's overrides, such as a limit of 0", safetext.Quote(text))
	}
	return []string{text}, nil
}

// keyToShow picks the one key that a reply describes: the address's, unless the text has a setting that it lacks.
func (s keyService) keyToShow(keys []string) string {
	nowMs, text := s.nowMs(), keys[len(keys)-1]
	first, own := s.settings(keys[0], nowMs), s.settings(text, nowMs)
	if len(own.Adjustments) > 0 || own.Blocked && !first.Blocked || own.Profile != first.Profile && own.Profile != (account.Profile{}) {
		return text
	}
	return keys[0]
}

// restartsUnder is restartsOf for only the policies that read text as the key.
func (r *rules) restartsUnder(text, key string, before, after *account.Settings, nowMs int64) []*tranchev1.BudgetRestart {
	return slices.DeleteFunc(r.restartsOf(key, before, after, nowMs), func(restart *tranchev1.BudgetRestart) bool {
		read, _ := r.byName[restart.Policy].ReadKey(text)
		return read != key
	})
}

// readRows returns a row for each key that the given ones stand for.
func (s keyService) readRows(r *rules, given []*tranchev1.KeyRow) ([]*tranchev1.KeyRow, error) {
	named := make(map[string]bool, len(given))
	for _, row := range given {
		named[row.Key] = true
	}
	rows := make([]*tranchev1.KeyRow, 0, len(given))
	for _, row := range given {
		keys, err := s.keysOf(r, row.Key)
		if err != nil {
			return nil, atLine(row, err)
		}
		// An export lists an address's key as well as its spellings, and each must keep its own settings.
		if key := keys[0]; key != row.Key && (len(keys) == 1 || !named[key] && s.rowIsNews(row, key)) {
			if named[key] {
				return nil, invalid("line %d: %s is the key %s, which another line also has", row.Line, safetext.Quote(row.Key), key)
			}
			implied := proto.CloneOf(row)
			implied.Key, named[key] = key, true
			rows = append(rows, implied)
		}
		if keys[len(keys)-1] == row.Key {
			rows = append(rows, row)
		}
	}
	return rows, nil
}

// rowIsNews reports whether a row changes its own key, or its address's key has no profile yet.
func (s keyService) rowIsNews(row *tranchev1.KeyRow, addressKey string) bool {
	change, before := setChange(row), account.Settings{Profile: s.profile(row.Key)}
	after, err := change.Apply(before, 0)
	return err != nil || after.Profile != before.Profile || s.profile(addressKey) == account.Profile{}
}
