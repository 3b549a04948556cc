package fair

import "math"

// Credit in a till counts as spent, and a loan counts against its tenant's cap, so a
// step that overlooks them can only admit too little. To be exact, a step calls:
//
//   - recallCredit before it judges or moves what the present account holds;
//   - recallLoans before it judges a tenant or changes what the tenant has used;
//   - countTills before it reads all tenants' calls, and renewLoans after it changes their caps.
//
// The last two leave the tills open, so calls go on while the member reports and plans.

const (
	// MaxTills bounds a member's tills.
	MaxTills = 16
	// A tenant's loans add up to about its headroom over this. It is also how far
	// a verdict's Remaining can lag behind the calls at other tills.
	loanParts = 8
)

// lending is a member's side of its tills.
type lending struct {
	tills []*Till
	// credit is what the tills had left when the member last looked.
	credit     int64
	slice      int
	generation uint32
}

// spent is what calls had taken from the present account when the tills were last counted.
func (m *Member) spent() int64 { return m.credit.present.Spent - m.lending.credit }

// OpenTill lets the member lend to one more till, up to [MaxTills].
func (m *Member) OpenTill(till *Till, guard Guard) {
	till.guard, till.bit = guard, 1<<len(m.lending.tills)
	m.lending.tills = append(m.lending.tills, till)
}

// CloseTills takes everything back from all but the first few tills.
func (m *Member) CloseTills(keep int) {
	m.recallCredit()
	for _, till := range m.lending.tills[keep:] {
		till.guard.Lock()
		till.endLoans()
		till.byName, till.loans, till.used = nil, nil, nil
		till.guard.Unlock()
	}
	clear(m.lending.tills[keep:])
	m.lending.tills = m.lending.tills[:keep]
}

// AdmitAt is [Till.Admit] for a call that an open till left. It stocks the till for the next ones.
func (m *Member) AdmitAt(env Env, till *Till, name string, cost, capsEndMs int64) (limit, remaining, resetAtMs int64, admitted bool) {
	t := m.table.byName[name]
	if t == nil || t.used >= t.cap || t.capped && capsEndMs != m.window.EndMs {
		return 0, 0, 0, false
	}
	// A tenant's calls must be counted in the order of their slices.
	if slice := int(m.position(env.span().LatestMs)); slice != m.lending.slice {
		m.recallCredit()
		m.countTills()
		m.lending.slice = slice
	}
	till.guard.Lock()
	defer till.guard.Unlock()
	m.takeCredit(till)
	l := till.loanOf(t)
	if l != nil {
		l.end(till)
	}
	if limit, remaining, resetAtMs, admitted = m.admitKnown(env, t, cost, capsEndMs); admitted {
		m.lendCredit(till)
		if l != nil {
			m.lendCap(till, l)
		}
	}
	return limit, remaining, resetAtMs, admitted
}

// lendCredit stops short of the low-water mark, so that the member sees it crossed.
func (m *Member) lendCredit(till *Till) {
	a, parts := m.credit.present, int64(len(m.lending.tills)+1)
	till.credit, till.callsLeft = max(a.Held-max(a.waiting, a.lowWater), 0)/parts, math.MaxInt64
	if m.shares.stale {
		till.callsLeft = (m.shares.replanAfter - m.table.calls) / parts
	}
	till.creditLent, till.callsLent = till.credit, till.callsLeft
	till.window, till.slicesPerMs, till.slice, till.generation = m.window, m.slicesPerMs, m.lending.slice, m.lending.generation
	a.Spend(till.credit)
	m.lending.credit += till.credit
}

// lendCap stops short of the halfway mark, the alarm and the cap, as the member must see a call that reaches one.
func (m *Member) lendCap(till *Till, l *loan) {
	t, tills := l.tenant, int64(len(m.lending.tills))
	underCap := (min(t.cap, t.halfway) - t.used - t.lent) / (loanParts * tills)
	amount := int64(min(float64(underCap), (t.alarm-t.now.sum-float64(t.lent))/float64(tills+1)))
	if amount <= 0 || t.blocked {
		return
	}
	t.lent, t.tills = t.lent+amount, t.tills|till.bit
	l.lent, l.left, l.generation = amount, amount, m.lending.generation
	l.limit, l.remaining, l.capped = m.limitOf(t), t.headroom(), t.capped
}

// countCredit notes what a till has spent. The caller holds its guard.
func (m *Member) countCredit(till *Till) {
	spent := till.creditLent - till.credit
	m.lending.credit, m.credit.recent[0] = m.lending.credit-spent, m.credit.recent[0]+float64(spent)
	m.table.calls, m.table.lastCall = m.table.calls+till.callsLent-till.callsLeft, max(m.table.lastCall, till.lastCall)
	till.creditLent, till.callsLent = till.credit, till.callsLeft
}

// takeCredit empties a till of credit, so that it admits nothing. The caller holds its guard.
func (m *Member) takeCredit(till *Till) {
	if till.creditLent == 0 {
		return
	}
	m.countCredit(till)
	m.credit.present.Spend(-till.credit)
	m.lending.credit -= till.credit
	till.credit, till.creditLent = 0, 0
}

func (m *Member) recallCredit() {
	for _, till := range m.lending.tills {
		if till.creditLent > 0 {
			till.guard.Lock()
			m.takeCredit(till)
			till.guard.Unlock()
		}
	}
}

// recallLoans takes a nil tenant for one that has none.
func (m *Member) recallLoans(t *tenant) {
	if t == nil || t.tills == 0 {
		return
	}
	for _, till := range m.lending.tills {
		if t.tills&till.bit != 0 {
			till.guard.Lock()
			till.loanOf(t).end(till)
			till.guard.Unlock()
		}
	}
}

// voidLoans is for caps that have all shrunk, where renewing each loan would take too long.
func (m *Member) voidLoans() {
	m.recallCredit()
	m.lending.generation++
}

func (m *Member) countTills() {
	for _, till := range m.lending.tills {
		till.guard.Lock()
		m.countCredit(till)
		for _, index := range till.used {
			till.loans[index].count()
			till.loans[index].listed = false
		}
		till.used = till.used[:0]
		till.guard.Unlock()
	}
}

// renewLoans fits the loans that are out to the present caps.
func (m *Member) renewLoans() {
	for _, till := range m.lending.tills {
		till.guard.Lock()
		for i := range till.loans {
			if l := &till.loans[i]; l.tenant.tills&till.bit != 0 {
				l.end(till)
				m.shares.refresh(l.tenant)
				m.lendCap(till, l)
			}
		}
		till.guard.Unlock()
	}
}

// emptyTills comes before a window ends, as tenants may then leave the table.
func (m *Member) emptyTills() {
	m.recallCredit()
	for _, till := range m.lending.tills {
		till.guard.Lock()
		till.endLoans()
		till.guard.Unlock()
	}
}
