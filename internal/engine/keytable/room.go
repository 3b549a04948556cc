package keytable

// Room shares the bound on keys in memory with tabs and with keys that have a stock. They may
// use whatever the key tables' entries do not, and always half of the bound. They never get all of it,
// because an entry can be evicted at once and a tab must first be reported.
type Room struct{ *Keys }

func (r Room) mostTabs() int64 {
	entries := r.held.Load() - r.tabs.Load()
	return max(r.most/2, r.most-r.most/evictionParts-max(entries, 1))
}

// Take implements [seat.Room]. Its caller may hold an entry's lock, so it evicts nothing itself.
func (r Room) Take() bool {
	tabs, held := r.tabs.Add(1), r.held.Add(1)
	if held > r.most {
		r.evictSoon()
	}
	if tabs > r.mostTabs() || held > r.most+r.most/evictionParts {
		r.Release(1)
		return false
	}
	return true
}

// Release implements [seat.Room].
func (r Room) Release(tabs int) {
	r.tabs.Add(-int64(tabs))
	r.held.Add(-int64(tabs))
}

// Evict is Release for keys that had to make way.
func (r Room) Evict(tabs int) {
	r.Release(tabs)
	r.evictions.Add(int64(tabs))
}

// Excess implements [seat.Room].
func (r Room) Excess() int { return int(max(r.tabs.Load()-r.mostTabs()*7/8, 0)) }
