package fair

// shares is the outcome of the last plan, besides what each tenant holds of it.
type shares struct {
	// allocator is whichever of the next two made the plan.
	allocator
	byForecast forecastAllocator
	byWeight   weightAllocator

	// alone: no more credit can be had, so the plan divides what is here.
	alone bool
	// weight is the sum of the weights that the plan divided among.
	weight float64
	// withdrawn is what tenants used before a block took them out of that sum.
	withdrawn float64
	// spare is credit that no tenant has a usable claim on. Until it is open,
	// only a tenant below its unrounded cap may borrow it.
	spare int64
	open  bool
	// stale: a tenant has surprised the plan. The next is due at call replanAfter.
	stale       bool
	replanAfter int64
	// spentAtPlan includes the calls that were waiting.
	spentAtPlan int64
	// keepsMarks tells a plan not to move the tenants' halfway marks on.
	keepsMarks bool

	filler filler
	// These have a ramp for each tenant; see [Member.gather].
	likely, worst, demands []ramp
	// safe is each tenant's share if the worst demand comes, and ideal its share of the whole window.
	safe, ideal []float64
	scratch     []ramp
}

// allocator is one way to reserve: by forecast, or for the whole window by weight.
type allocator interface {
	// countsForecasts reports whether a tenant has a share before its first call in a window.
	countsForecasts() bool
	// divide sets every local tenant's cap, from the sums that gather made.
	divide(env Env)
	// followLedger adjusts the caps after a reply.
	followLedger()
	// capNewcomer gives a tenant that is not in the plan a cap, and changes nothing else.
	capNewcomer(t *tenant)
	// join makes room for a newcomer that has called.
	join(t *tenant)
	// refresh brings a tenant's cap up to date before a call.
	refresh(t *tenant)
	// fit reports whether the tenant may use this much more, and how much of the
	// spare credit that takes.
	fit(t *tenant, cost int64) (borrowed int64, fits bool)
	// awaitsReservations reports whether a call should wait to hear of other members' tenants.
	awaitsReservations(env Env, t *tenant, cost int64) bool

	// room is the most that the member may yet use in the present window.
	room(want expectedUse) float64
	// largestBatch bounds the credit that an account holds ahead of its calls.
	largestBatch(a *account) int64
	// keepSurplus takes credit that it is too late in the window to give back.
	keepSurplus(amount int64)
	// ledgerWeight is the member's weight in its requests, or 0 to reserve nothing.
	ledgerWeight() int64
}

// chooseAllocator falls back on weights when the board, and so the other members'
// forecasts, cannot be read.
func (m *Member) chooseAllocator() allocator {
	if m.policy.ReserveWindow || m.gossip.blind {
		return &m.shares.byWeight
	}
	return &m.shares.byForecast
}

// spareFor is what a tenant may borrow. Until the spare credit is open, no team borrows past
// its organisation's share, so the remainders that teams leave go to their siblings first.
func (s *shares) spareFor(t *tenant) int64 {
	if s.spare == 0 || !s.open && float64(t.used) >= t.part {
		return 0
	}
	spare := min(s.spare, t.ceiling-t.used-t.usedElsewhere)
	for b := t.under; !s.open && b.parent != nil; b = b.parent {
		if b.parent.parent == nil {
			spare = min(spare, whole(b.share-b.used))
		}
	}
	return max(spare, 0)
}

// over is the part of a cost that the tenant's cap does not cover.
func (t *tenant) over(cost int64) int64 { return max(t.used+cost-max(t.cap, t.used), 0) }
