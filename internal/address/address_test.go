package address_test

import (
	"encoding/json"
	"os"
	"strings"
	"testing"

	"github.com/tranche/tranche/internal/address"
)

// cases are shared with the tests of the Python package.
type cases struct {
	// Spellings maps a key to other ways of writing it. "::/64" and "64:ff9b::/64" hold the
	// ranges that carry IPv4, and must not read back as 0.0.0.0.
	Spellings map[string][]string
	Refused   []string
	Trusted   []string
	Clients   []struct {
		Name, Peer, Key string
		ForwardedFor    []string
	}
}

func readCases(t testing.TB) (read cases) {
	t.Helper()
	data, err := os.ReadFile("testdata/cases.json")
	if err == nil {
		err = json.Unmarshal(data, &read)
	}
	if err != nil {
		t.Fatal(err)
	}
	return read
}

func TestEveryWayOfWritingAnAddressIsOneKey(t *testing.T) {
	for want, texts := range readCases(t).Spellings {
		for _, text := range append(texts, want) {
			if got, err := address.Key(text); got != want || err != nil {
				t.Errorf("Key(%q) = %q, %v, want %q", text, got, err, want)
			}
		}
	}
}

func TestWhatIsNotOneAddressHasNoKey(t *testing.T) {
	for _, text := range append(readCases(t).Refused, strings.Repeat("9", 5000)) {
		if key, err := address.Key(text); err == nil || len(err.Error()) > 120 {
			t.Errorf("Key(%.70q) = %q, %v, want a short error", text, key, err)
		}
	}
}

func TestReadingAKeyAllocatesNothing(t *testing.T) {
	for key := range readCases(t).Spellings {
		if n := testing.AllocsPerRun(10, func() { _, _ = address.Key(key) }); n != 0 {
			t.Errorf("Key(%q) allocates %v times", key, n)
		}
	}
}

func FuzzAKeyReadsBackAsItself(f *testing.F) {
	for _, texts := range readCases(f).Spellings {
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
	proxies, err := address.ParseProxies(readCases(t).Trusted)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range readCases(t).Clients {
		if got := proxies.ClientKey(c.Peer, c.ForwardedFor); got != c.Key {
			t.Errorf("%s: the key is %q, want %q", c.Name, got, c.Key)
		}
	}
	for _, text := range []string{"", "proxy.internal", "10.0.0.1/8", "10.0.0.0/33"} {
		if _, err := address.ParseProxies([]string{text}); err == nil {
			t.Errorf("%q was taken for a proxy", text)
		}
	}
}
