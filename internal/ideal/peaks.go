package ideal

// peaks is a segment tree over a list of amounts, which is not empty.
type peaks struct {
	from, to int
	// top is the highest in the range. It includes added, which the halves leave out.
	top         peak
	added       int64
	left, right *peaks
}

type peak struct {
	credit
	index int
}

// higher prefers the later of two equals, which gives the shorter span.
func higher(earlier, later peak) peak {
	if later.less(earlier.credit) {
		return earlier
	}
	return later
}

func newPeaks(amounts []credit) *peaks { return buildPeaks(amounts, 0, len(amounts)) }

func buildPeaks(amounts []credit, from, to int) *peaks {
	p := &peaks{from: from, to: to, top: peak{amounts[from], from}}
	if middle := (from + to) / 2; middle > from {
		p.left, p.right = buildPeaks(amounts, from, middle), buildPeaks(amounts, middle, to)
		p.top = higher(p.left.top, p.right.top)
	}
	return p
}

// addBefore adds to every amount whose index is below end.
func (p *peaks) addBefore(end int, whole int64) {
	switch {
	case p.to <= end:
		p.added, p.top.whole = p.added+whole, p.top.whole+whole
	case p.from < end:
		p.left.addBefore(end, whole)
		p.right.addBefore(end, whole)
		p.top = higher(p.left.top, p.right.top)
		p.top.whole += p.added
	}
}

// highest searches the indexes from first to below end, of which p must have at least one.
func (p *peaks) highest(first, end int) (top peak) {
	switch {
	case first <= p.from && p.to <= end:
		return p.top
	case end <= p.left.to:
		top = p.left.highest(first, end)
	case first >= p.right.from:
		top = p.right.highest(first, end)
	default:
		top = higher(p.left.highest(first, end), p.right.highest(first, end))
	}
	top.whole += p.added
	return top
}
