package account_test

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/account"
)

// The registry's fixture has the other actions.
func TestStoredChangesOpenAndANewerActionIsRefusedByName(t *testing.T) {
	const stored = `[{"action":"unlimit","key":"a","policy":"p"},{"action":"unblock","key":"a"},
		{"action":"count","key":"a","policy":"p","startMs":1,"endMs":2,"id":"c"},{"action":"clear","key":"a"},{"action":"merge","key":"a"}]`
	var changes []account.Change
	if err := json.Unmarshal([]byte(stored), &changes); err != nil {
		t.Fatal(err)
	}
	for i, want := range []account.Action{account.Unlimit, account.Unblock, account.Count, account.Clear} {
		if _, err := changes[i].Apply(account.Settings{}, 1); err != nil || changes[i].Action != want {
			t.Errorf("%+v gave %v, want the action %s", changes[i], err, want)
		}
	}
	if _, err := changes[4].Apply(account.Settings{}, 1); !errors.Is(err, coordinator.ErrNewerFormat) || !strings.Contains(err.Error(), `"merge"`) {
		t.Errorf("a newer action gave %v", err)
	}
}
