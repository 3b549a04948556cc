package main

import (
	"strings"
	"testing"

	"github.com/spf13/cobra"

	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

func TestAKeyThatLooksLikeARangeIsSaidToBeOnlyText(t *testing.T) {
	for key, noted := range map[string]bool{"10.0.0.0/8": true, "2001:db8::/32": true, "2001:db8::/64": false, "acme/8": false} {
		var out strings.Builder
		cmd := &cobra.Command{}
		cmd.SetOut(&out)
		err := printKey(cmd, &target{}, &tranchev1.GetKeyResponse{State: &tranchev1.KeyState{Settings: &tranchev1.KeySettings{Key: key}}})
		if err != nil || strings.Contains(out.String(), "not for the addresses in it") != noted {
			t.Errorf("%s: got %v and\n%s", key, err, &out)
		}
	}
}
