package address_test

import (
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/address"
)

var spellings = map[string][]string{
	"192.0.2.7": {
		"192.0.2.7:443", " 192.0.2.7\t", "[192.0.2.7]:80", "192.0.2.7/32",
		"::ffff:192.0.2.7", "::FFFF:C000:207", "[::ffff:192.0.2.7]:443", "0:0:0:0:0:ffff:c000:0207", "::ffff:192.0.2.7/128",
		"64:ff9b::192.0.2.7", "[64:FF9B::c000:207]", "64:ff9b::c000:207%eth0",
	},
	"2001:db8:0:1::/64": {
		"2001:db8:0:1::", "2001:DB8:0:1::7", "[2001:db8:0:1::7]", "[2001:db8:0:1:ffff::]:443", "2001:0db8:0000:0001:1:2:3:4",
		"2001:db8:0:1::7%eth0", "[2001:db8:0:1::7%25eth0]:1", "2001:db8:0:1::7/64", "2001:db8:0:1::7/128",
	},
	// These two /64s hold the ranges that carry IPv4, and must not read back as 0.0.0.0.
	"::/64":        {"::1", "[::1]:80"},
	"64:ff9b::/64": {"64:ff9b::1:0:0:1"},
}

func TestEveryWayOfWritingAnAddressIsOneKey(t *testing.T) {
	for want, texts := range spellings {
		for _, text := range append(texts, want) {
			if got, err := address.Key(text); got != want || err != nil {
				t.Errorf("Key(%q) = %q, %v, want %q", text, got, err, want)
			}
		}
	}
}

func TestWhatIsNotOneAddressHasNoKey(t *testing.T) {
	for _, text := range []string{
		"", "alice", "example.com:80", "192.0.2", "192.0.02.7", "3221225991", "192.0.2.7:", "192.0.2.7:65536", "192.0.2.7:http",
		"[::1", "[::1]80", "::1]", "192.0.2.0/24", "2001:db8::/48", "::ffff:192.0.2.0/120", "fe80::%eth0/10", "192.0.2.7, 192.0.2.8",
		strings.Repeat("9", 5000),
	} {
		if key, err := address.Key(text); err == nil || len(err.Error()) > 120 {
			t.Errorf("Key(%.70q) = %q, %v, want a short error", text, key, err)
		}
	}
}

func TestReadingAKeyAllocatesNothing(t *testing.T) {
	for key := range spellings {
		if n := testing.AllocsPerRun(10, func() { _, _ = address.Key(key) }); n != 0 {
			t.Errorf("Key(%q) allocates %v times", key, n)
		}
	}
}

func FuzzAKeyReadsBackAsItself(f *testing.F) {
	for _, texts := range spellings {
		for _, text := range texts {
			f.Add(text)
		}
	}
	f.Fuzz(func(t *testing.T, text string) {
		if key, err := address.Key(text); err == nil {
			if again, err := address.Key(key); again != key {
				t.Errorf("%q has the key %q, which reads back as %q, %v", text, key, again, err)
			}
		}
	})
}

func TestRangesOfKeys(t *testing.T) {
	for text, want := range map[string]string{
		"10.20.0.0/22":          "10.20.0.0/22",
		"::ffff:10.20.0.0/118":  "10.20.0.0/22",
		"64:ff9b::/96":          "0.0.0.0/0",
		"10.20.1.7/32":          "10.20.1.7",
		"2001:DB8::/32":         "2001:db8::/32",
		"2001:db8::7":           "2001:db8::/64",
		"10.20.1.7/22":          `"10.20.1.7/22" has bits set after the first 22: write 10.20.0.0/22 for the range, or 10.20.1.7 for the address`,
		"2001:db8:0:0:100::/72": `"2001:db8:0:0:100::/72" is only part of the key 2001:db8::/64, as IPv6 counts by /64`,
		"10.20.*":               `"10.20.*" is not an IP address or a CIDR range such as 10.0.0.0/8`,
	} {
		keys, err := address.ParseKeys(text)
		got := address.Format(keys)
		if err != nil {
			got = err.Error()
		}
		if got != want {
			t.Errorf("ParseKeys(%q) gives %s, want %s", text, got, want)
		}
	}
}

func TestTheClientIsTheLastHopThatIsNotTrusted(t *testing.T) {
	proxies, err := address.ParseProxies([]string{"10.0.0.0/8", " 2001:db8::1", "::ffff:172.16.0.0/108"})
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range []struct {
		name, peer string
		lines      []string
		want       string
	}{
		{"no header", "10.0.0.1:5", nil, "10.0.0.1"},
		{"a stranger's header", "192.0.2.7:5", []string{"198.51.100.1"}, "192.0.2.7"},
		{"the client's own hops", "10.0.0.1:5", []string{"198.51.100.1, 10.0.0.9, 192.0.2.7"}, "192.0.2.7"},
		{"several proxies and lines", "[::ffff:10.0.0.1]:5", []string{"198.51.100.1", "junk,192.0.2.7:9 ,\t172.16.0.1", "10.0.0.2"}, "192.0.2.7"},
		{"all trusted", "10.0.0.1:5", []string{"10.0.0.3, 10.0.0.2"}, "10.0.0.3"},
		{"a hop that is no address", "10.0.0.1:5", []string{"198.51.100.1, unknown, 10.0.0.2"}, "10.0.0.2"},
		{"an empty hop", "10.0.0.1:5", []string{"198.51.100.1,"}, "10.0.0.1"},
		{"an empty line", "10.0.0.1:5", []string{"198.51.100.1", ""}, "10.0.0.1"},
		{"an IPv6 proxy", "[2001:db8::1]:5", []string{"[2001:DB8:1::7]"}, "2001:db8:1::/64"},
		{"that proxy's neighbour", "[2001:db8::2]:5", []string{"192.0.2.7"}, "2001:db8::/64"},
		{"a Unix socket", "@", []string{"192.0.2.7"}, "@"},
		{"no peer", "", nil, "unknown"},
	} {
		if got := proxies.ClientKey(c.peer, c.lines); got != c.want {
			t.Errorf("%s: the key is %q, want %q", c.name, got, c.want)
		}
	}
	for _, text := range []string{"", "proxy.internal", "10.0.0.1/8", "10.0.0.0/33"} {
		if _, err := address.ParseProxies([]string{text}); err == nil {
			t.Errorf("%q was taken for a proxy", text)
		}
	}
}
