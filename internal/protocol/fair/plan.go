package fair

import (
	"math"
	"time"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/check"
)

const (
	// A table this small is planned again at every surprise. A larger one waits
	// for this many calls an entry, which keeps a check O(1) on average.
	smallTable, callsPerPlan = 64, 4
	// From this position, remainders that fit nobody's calls are open to all.
	openFrom = 0.8 * slicesPerWindow
)

// surge notes that a tenant has arrived or outrun its forecast.
func (m *Member) surge(env Env, t *tenant) {
	if m.recallCredit(); !m.shares.countsForecasts() && t.now.calls == 1 {
		m.voidLoans()
	}
	t.alarm, t.eager, t.surgedAt, m.shares.stale = math.Inf(1), true, env.Now, true
	if t.now.calls == 1 && (t.windows == 0 || !m.shares.countsForecasts()) {
		m.shares.capNewcomer(t)
		m.shares.join(t)
	}
	m.announce(env)
}

// plan forecasts every tenant and sets its cap, in O(tenants).
func (m *Member) plan(env Env) {
	m.countTills()
	defer m.renewLoans()
	at := m.forecast(env)
	shortage, _ := m.credit.present.obtainable(env)
	m.shares.alone, m.shares.allocator = shortage != check.OverLimit, m.chooseAllocator()
	m.shares.open, m.shares.stale, m.shares.replanAfter = at >= openFrom, false, 0
	if len(m.table.tenants) > smallTable {
		m.shares.replanAfter = m.table.calls + callsPerPlan*int64(len(m.table.tenants))
	}
	m.shares.spentAtPlan = m.spent() + m.credit.present.waiting
	m.gather()
	m.shares.divide(env)
	// Members split a share by forecasts on which they may differ, so they
	// compare notes more often as it runs out.
	for _, t := range m.table.tenants {
		if !m.shares.keepsMarks {
			t.halfway = coordinator.MaxTotal
		}
		if len(t.remote) > 0 && t.local() {
			t.halfway = min(t.halfway, t.used+max(t.cap-t.used, 0)/2)
		}
	}
}

// forecast brings the local tenants' outlooks up to date, and returns the position.
func (m *Member) forecast(env Env) float64 {
	now := moment{
		at:        m.position(env.span().LatestMs),
		lookahead: float64(m.lookahead(env)/time.Millisecond) * m.slicesPerMs,
		instant:   m.slicesPerMs,
	}
	limit, countsForecasts := float64(m.limit), m.chooseAllocator().countsForecasts()
	for _, t := range m.table.tenants {
		if !t.local() {
			continue
		}
		o := t.forecast(now)
		if t.erratic() {
			o.discount(t.share, float64(t.used+t.usedElsewhere))
		}
		if t.eager {
			o.high = max(o.high, limit)
		} else {
			t.alarm = t.now.sum + o.high + 2*o.lump
		}
		if t.now.calls == 0 && !countsForecasts {
			t.alarm = 0 // The first call of a window starts the reservation.
		}
		t.outlook = o
	}
	return now.at
}

// stake is a tenant's position at one member. It can end the window with
// anything from used to reach, or to high if the forecast is too low.
type stake struct {
	used, reach, high float64
	// demand is the whole window's, and decides how a share is split.
	demand float64
	called bool
}

func (t *tenant) stake() stake {
	if !t.local() {
		return stake{}
	}
	used := float64(t.used)
	return stake{used, used + t.outlook.rest, used + t.outlook.high, t.now.sum + t.outlook.rest, t.now.calls > 0}
}

// gather sums each tenant's stakes into one ramp for the likely demand, one for the
// worst, and one for the whole window's as if nothing had been admitted yet.
func (m *Member) gather() {
	m.shares.likely, m.shares.worst, m.shares.demands = m.shares.likely[:0], m.shares.worst[:0], m.shares.demands[:0]
	m.shares.withdrawn = 0
	root := m.table.root
	root.active, root.used = 0, 0
	for _, b := range m.table.branches {
		b.active, b.used = 0, 0
	}
	for _, t := range m.table.tenants {
		m.applyRebates(t)
		sum := t.stake()
		if !t.local() {
			t.weight = 0
		}
		here, demand := sum.used, sum.demand
		for i := range t.remote {
			s := m.stake(&t.remote[i])
			sum.used, sum.reach, sum.high = sum.used+s.used, sum.reach+s.reach, sum.high+s.high
			sum.called, demand = sum.called || s.called, demand+s.demand
			if !t.local() {
				t.weight = max(t.weight, t.remote[i].weight)
			}
		}
		t.usedElsewhere = int64(min(sum.used-here, float64(m.limit)))
		m.table.seat(t)
		t.under.used += sum.used
		if t.active = sum.called || m.shares.countsForecasts() && sum.high > 0; t.active {
			t.under.active += t.slope
		} else if demand == 0 && t.under == root {
			m.shares.withdrawn += sum.used
		}
		m.shares.likely = append(m.shares.likely, ramp{t.slope, sum.used, sum.reach})
		m.shares.worst = append(m.shares.worst, ramp{t.slope, sum.used, sum.high})
		m.shares.demands = append(m.shares.demands, ramp{t.slope, 0, demand})
	}
	m.table.sumUp(m.shares.likely)
	m.shares.weight = root.active
}

// lookaheadPart is how much of the time left in the window the lookahead covers.
func (m *Member) lookaheadPart(env Env) float64 {
	return min(float64(m.lookahead(env)/time.Millisecond)/float64(m.window.EndMs-env.span().LatestMs), 1)
}

// split returns this member's part of a tenant's share. An amount `even` of it goes in equal parts.
// The rest follows the whole window's demand, on which members agree even when their news is old.
func (m *Member) split(t *tenant, share, even float64) float64 {
	if len(t.remote) == 0 {
		return share
	}
	here := t.stake()
	m.shares.scratch = append(m.shares.scratch[:0], ramp{here.demand, here.used, here.reach})
	members := 1.0
	for i := range t.remote {
		s := m.stake(&t.remote[i])
		m.shares.scratch = append(m.shares.scratch, ramp{s.demand, s.used, s.reach})
		if !t.remote[i].peer.silent && (s.called || m.shares.countsForecasts() && s.demand > 0) {
			members++
		}
	}
	level, surplus := m.shares.filler.fill(m.shares.scratch, share-even)
	return m.shares.scratch[0].at(level) + (surplus+even)/members
}
