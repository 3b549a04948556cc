// Package address gives a network address one key, however it is written, and finds a
// client's address behind trusted proxies.
package address

import (
	"fmt"
	"net/netip"
	"strconv"
	"strings"
)

// subscriberBits is how much of an IPv6 address makes its key: one subscriber can use
// any address in a /64.
const subscriberBits = 64

// carriers are the IPv6 ranges whose last 32 bits are an IPv4 address: IPv4-mapped, and NAT64.
var carriers = [...]netip.Prefix{netip.MustParsePrefix("::ffff:0:0/96"), netip.MustParsePrefix("64:ff9b::/96")}

// Key returns an address's key, such as "192.0.2.7" or "2001:db8::/64". It takes what [Parse] does.
func Key(text string) (string, error) {
	counted, err := Parse(text)
	if err != nil {
		return "", err
	}
	return format(counted, text), nil
}

// KeyUnder is [Key], with an error that names the policy whose keys are addresses.
func KeyUnder(policy, text string) (string, error) {
	key, err := Key(text)
	if err != nil {
		return "", fmt.Errorf("the keys of the policy %q are addresses, and %w", policy, err)
	}
	return key, nil
}

// Parse returns the addresses that count as one with this one: a /32 for IPv4, a /64 for IPv6.
// The text may have a port, brackets or a zone. It may also be a range that lies within
// one key, so a key reads back as itself.
func Parse(text string) (netip.Prefix, error) {
	if ip, ok := parseHost(text); ok {
		return countedWith(ip), nil
	}
	written, err := netip.ParsePrefix(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%.64q is not an IP address", text)
	}
	written = unwrap(written)
	counted := countedWith(written.Addr())
	if written.Bits() < counted.Bits() {
		return netip.Prefix{}, fmt.Errorf("%q is a range of addresses, not one address", text)
	}
	return counted, nil
}

// ParseKeys reads an address, or a CIDR range that is made of whole keys.
func ParseKeys(text string) (netip.Prefix, error) {
	if ip, ok := parseHost(text); ok {
		return countedWith(ip), nil
	}
	keys, err := parseRange(text)
	if err != nil {
		return netip.Prefix{}, err
	}
	if whole := countedWith(keys.Addr()); keys.Bits() > whole.Bits() {
		return netip.Prefix{}, fmt.Errorf("%q is only part of the key %s, as IPv6 counts by /%d", text, whole, subscriberBits)
	}
	return keys, nil
}

// IsRange reports whether text is a CIDR range of more than one key.
func IsRange(text string) bool {
	if _, err := netip.ParsePrefix(strings.TrimSpace(text)); err != nil {
		return false
	}
	_, err := Parse(text)
	return err != nil
}

// Format writes a result of [Parse] or [ParseKeys]. One key is written as [Key] would.
func Format(keys netip.Prefix) string { return format(keys, "") }

// format returns text itself if that is already the answer, which saves an allocation.
func format(keys netip.Prefix, text string) string {
	written := make([]byte, 0, 64)
	if keys.IsSingleIP() {
		written = keys.Addr().AppendTo(written)
	} else {
		written = keys.AppendTo(written)
	}
	if string(written) == text {
		return text
	}
	return string(written)
}

// parseRange refuses host bits, since "10.1.2.3/8" may be a slip for either 10.0.0.0/8 or 10.1.2.3.
func parseRange(text string) (netip.Prefix, error) {
	written, err := netip.ParsePrefix(strings.TrimSpace(text))
	if err != nil {
		return netip.Prefix{}, fmt.Errorf("%.64q is not an IP address or a CIDR range such as 10.0.0.0/8", text)
	}
	if start := written.Masked(); start != written {
		return netip.Prefix{}, fmt.Errorf("%q has bits set after the first %d: write %s for the range, or %s for the address",
			text, written.Bits(), start, written.Addr())
	}
	return unwrap(written), nil
}

// parseHost reads one address, and drops its port, brackets and zone.
func parseHost(text string) (netip.Addr, bool) {
	host, port, hasPort := strings.TrimSpace(text), "", false
	if inside, bracketed := strings.CutPrefix(host, "["); bracketed {
		var after string
		var closed bool
		host, after, closed = strings.Cut(inside, "]")
		if port, hasPort = strings.CutPrefix(after, ":"); !closed || !hasPort && after != "" {
			return netip.Addr{}, false
		}
	} else if strings.Count(host, ":") == 1 {
		host, port, hasPort = strings.Cut(host, ":")
	}
	if hasPort {
		if _, err := strconv.ParseUint(port, 10, 16); err != nil {
			return netip.Addr{}, false
		}
	}
	if strings.Contains(host, "/") {
		return netip.Addr{}, false
	}
	host, _, _ = strings.Cut(host, "%")
	ip, err := netip.ParseAddr(host)
	if err != nil {
		return netip.Addr{}, false
	}
	return unwrap(netip.PrefixFrom(ip, ip.BitLen())).Addr(), true
}

// unwrap returns the IPv4 range that an IPv6 range carries, or else the range itself.
func unwrap(written netip.Prefix) netip.Prefix {
	for _, carrier := range carriers {
		if written.Bits() >= carrier.Bits() && carrier.Contains(written.Addr()) {
			bytes := written.Addr().As16()
			return netip.PrefixFrom(netip.AddrFrom4([4]byte(bytes[12:])), written.Bits()-carrier.Bits())
		}
	}
	return written
}

func countedWith(ip netip.Addr) netip.Prefix {
	return netip.PrefixFrom(ip, min(ip.BitLen(), subscriberBits)).Masked()
}
