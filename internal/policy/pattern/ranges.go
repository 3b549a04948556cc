package pattern

import (
	"net/netip"
	"slices"

	"github.com/tranche/tranche/internal/address"
)

// ranges holds addresses and CIDR ranges.
type ranges[V any] struct {
	entries map[netip.Prefix]entry[V]
	// lengths has the prefix lengths in use, in rising order, by the bits in an address.
	lengths map[int][]int
}

// NewOverrides is [New], unless the keys are addresses. Its entries are then addresses and CIDR
// ranges, and the longest prefix that covers a key wins. Any other entry matches nothing.
func NewOverrides[V any](entries map[string]V, addressKeys bool) *Table[V] {
	if !addressKeys || len(entries) == 0 {
		return New(entries)
	}
	r := &ranges[V]{entries: make(map[netip.Prefix]entry[V], len(entries)), lengths: map[int][]int{}}
	for text, value := range entries {
		keys, err := address.ParseKeys(text)
		if err != nil {
			continue
		}
		r.entries[keys] = entry[V]{text, value}
		family := keys.Addr().BitLen()
		if at, found := slices.BinarySearch(r.lengths[family], keys.Bits()); !found {
			r.lengths[family] = slices.Insert(r.lengths[family], at, keys.Bits())
		}
	}
	return &Table[V]{ranges: r}
}

func (r *ranges[V]) lookup(key string) (value V, matched string, ok bool) {
	counted, err := address.Parse(key)
	if err != nil {
		return value, "", false
	}
	for _, bits := range slices.Backward(r.lengths[counted.Addr().BitLen()]) {
		if found, ok := r.entries[netip.PrefixFrom(counted.Addr(), bits).Masked()]; ok {
			return found.value, found.pattern, true
		}
	}
	return value, "", false
}
