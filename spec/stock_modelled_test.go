package spec

import "slices"

// newestStep is the number of every new step, since only the order of steps matters.
const newestStep = 3

// modelledLedger is the ledger of Stock.tla. Its times count down, so a run has no end.
type modelledLedger struct{ *stocking }

type modelledRecords struct {
	owed                  debt
	paidIn, fence, recall int8
	accounts              [maxStockHolders]modelledAccount
	seats                 [maxStockHolders]modelledSeat
}

type modelledAccount struct{ left, number, part, granted, charged int8 }

type modelledSeat struct {
	left    int8
	settled bool
}

func (l modelledLedger) leased(k *modelledRecords) (total int8) {
	if l.fault == "pool-refills-while-out" {
		return 0
	}
	for _, a := range k.accounts {
		total += a.part
	}
	return total
}

func (l modelledLedger) pool(k *modelledRecords) int8 {
	withheld := l.setAside
	if k.recall > 0 {
		withheld = 0
		for _, seat := range k.seats {
			if seat.left > 0 && !seat.settled {
				withheld += l.share
			}
		}
	}
	return max(l.size-l.leased(k)-withheld, 0)
}

func (l modelledLedger) free(k *modelledRecords) int8 { return max(l.pool(k)-l.used(k.owed), 0) }

func (l modelledLedger) owe(k *modelledRecords, d debt) {
	if k.owed = k.owed.plus(d); l.bucket() {
		k.owed = l.within(k.owed, l.size)
	}
	if l.troubles.overdue && d != (debt{}) {
		k.paidIn = l.refill
	}
}

func (l modelledLedger) recallTicks() int8 {
	if l.fault == "recall-ends-early" {
		return l.lease
	}
	return l.refill + 2*l.lease
}

// unsettle makes answers to earlier recalls count for nothing.
func (s *stockState) unsettle() {
	for who := range s.holders {
		s.modelled.seats[who].settled, s.holders[who].read = false, false
	}
}

// recall needs no new answers to extend one that outlasts every seat's lease.
func (l modelledLedger) recall(s *stockState, asked int8) {
	k := &s.modelled
	if l.setAside == 0 || l.leased(k)+l.used(k.owed)+asked <= l.size-l.setAside {
		return
	}
	if k.recall == 0 || k.recall <= l.lease && l.fault != "extension-unanswered" {
		s.unsettle()
	}
	k.recall = l.recallTicks()
}

func (l modelledLedger) takeRefund(k *modelledRecords, r stockStep) {
	if r.refundBy > 0 || l.fault == "refund-past-deadline" {
		k.owed = k.owed.minus(r.refund)
	}
}

// number keeps the order of the two older steps that are still known.
func (modelledLedger) number(s *stockState, who int, r *stockStep) {
	rank := func(n, other int8) int8 {
		if n > other {
			return 2
		}
		return min(n, 1)
	}
	if a := &s.modelled.accounts[who]; who == 0 {
		a.number, s.late.number = rank(a.number, s.late.number), rank(s.late.number, a.number)
	} else {
		a.number = rank(a.number, 0)
	}
	r.number = newestStep
}

func (l modelledLedger) serve(s *stockState, who int, r stockStep) (stockReply, bool) {
	k, a := &s.modelled, &s.modelled.accounts[who]
	switch {
	case k.fence > 0:
		return stockReply{}, false
	case r.number > a.number || l.fault == "step-applied-again":
		l.apply(s, a, r)
	case r.number < a.number:
		return stockReply{}, false
	default:
		if l.fault == "refund-applied-again" {
			l.takeRefund(k, r)
		}
		l.recall(s, max(r.want-a.part, 0))
	}
	reply := stockReply{sent: true, kept: a.part - a.granted, granted: a.granted, charged: a.charged, lease: l.lease, pause: k.recall}
	if a.left = l.lease; l.sliding() && a.part > 0 && l.fault != "expired-unspent" {
		a.left += l.refill
	}
	// A holder whose steps are never repeated needs no record of them.
	if !slices.Contains(l.unreliable, who) {
		*a = modelledAccount{left: a.left * min(a.part, 1), part: a.part}
	}
	return reply, true
}

func (l modelledLedger) apply(s *stockState, a *modelledAccount, r stockStep) {
	k, kept := &s.modelled, r.hold
	if kept > a.part {
		kept = 0
	}
	*a = modelledAccount{number: r.number, part: kept}
	l.owe(k, r.debts)
	l.takeRefund(k, r)
	l.recall(s, r.calls+r.want-kept)
	free := l.free(k)
	a.charged = min(r.calls, free)
	a.granted = min(r.want-kept, free-a.charged)
	a.part += a.granted
	if l.owe(k, l.spent(a.charged)); l.fault == "pool-refills-while-out" {
		l.owe(k, l.spent(a.granted))
	}
}

func (l modelledLedger) call(s *stockState) (int8, bool) {
	k := &s.modelled
	l.recall(s, 1)
	charged := min(l.free(k), 1)
	l.owe(k, l.spent(charged))
	return charged, k.fence == 0
}

// poll keeps a seat on the roster until whatever it could spend has come back.
func (l modelledLedger) poll(s *stockState, who int, confirmed bool) (seatBrief, bool) {
	k, seat := &s.modelled, &s.modelled.seats[who]
	if seat.left == 0 && s.holders[who].part > 0 {
		return seatBrief{retired: true}, k.fence == 0
	}
	settled := seat.left == 0 || seat.settled || confirmed && s.holders[who].read
	*seat = modelledSeat{left: l.lease + l.refill, settled: k.recall > 0 && settled}
	if l.fault == "dead-seat-reissued" {
		seat.left = l.lease
	}
	shares := int8(0)
	for _, other := range k.seats {
		shares += l.share * min(other.left, 1)
	}
	return seatBrief{share: l.share, lease: l.lease, pause: k.recall, recalled: k.recall > 0}, k.fence == 0 && shares <= l.setAside
}

func (modelledLedger) close(s *stockState, who int) bool {
	s.modelled.seats[who] = modelledSeat{}
	return s.modelled.fence == 0
}

func (l modelledLedger) tick(s *stockState) {
	k, before := &s.modelled, s.modelled
	switch countDown(&k.paidIn); {
	case before.paidIn == 1:
		k.owed = debt{}
	case l.fault == "pool-at-whole-rate":
		k.owed = l.aged(k.owed, l.size)
	default:
		k.owed = l.aged(k.owed, l.pool(k))
	}
	for who := range k.accounts {
		a, seat := &k.accounts[who], &k.seats[who]
		if countDown(&a.left); a.left == 0 {
			if l.bucket() && l.fault != "expired-unspent" {
				l.owe(k, l.spent(a.part))
			}
			*a = modelledAccount{}
		}
		if countDown(&seat.left); seat.left == 0 {
			*seat = modelledSeat{}
		}
	}
	countDown(&k.fence)
	countDown(&k.recall)
	if before.fence == 1 {
		l.reopen(k)
	} else if before.recall == 1 {
		s.unsettle()
	}
}

// reopen ends a fence. The leases from before it may have just spent everything.
func (l modelledLedger) reopen(k *modelledRecords) {
	if !l.permits() && l.fault != "restart-unspent" {
		k.owed = l.spent(l.size)
	}
	if l.setAside > 0 && l.fault != "restart-unrecalled" {
		k.recall = l.recallTicks()
	}
}

func (l modelledLedger) lose(s *stockState) {
	s.modelled = modelledRecords{}
	if s.unsettle(); l.fault == "fence-ends-early" {
		l.reopen(&s.modelled)
	} else {
		s.modelled.fence = l.lease
	}
}
