package replay_test

import (
	"strings"
	"testing"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/account"
	"github.com/tranche/tranche/internal/calllog"
	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/replay"
)

func TestATracesAddressesAreReadAsAnAgentWould(t *testing.T) {
	p := &policy.Policy{Name: "ip", Limit: 100, Window: coordinator.Every(time.Minute), AddressKeys: true, Overrides: map[string]int64{"10.20.0.0/22": 1}}
	none := new(account.Table).Get
	result, err := replay.Run(p, none, []calllog.Call{{Key: "10.20.1.7:80", Cost: 1}, {Key: "::ffff:10.20.1.7", Cost: 1}})
	if err != nil || result.Keys != 1 || result.Denied != 1 || result.DeniedKeys[0].Key != "10.20.1.7" {
		t.Errorf("got %+v, %v, want one denial of 10.20.1.7", result, err)
	}
	if _, err := replay.Run(p, none, []calllog.Call{{Key: "alice", Cost: 1}}); err == nil || !strings.Contains(err.Error(), `"alice" is not an IP address`) {
		t.Errorf("a key that is no address gave %v", err)
	}
}
