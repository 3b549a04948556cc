package fairmeter

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/clock"
	"github.com/tranche/tranche/internal/protocol/fair"
)

// visits is where a meter stands with its [Gossip].
type visits struct {
	bookedAt clock.Mono
	underWay bool
	// saidGoodbye: the one visit after Close has begun.
	saidGoodbye bool
}

// bookVisit brings the booking forward to when the member wants it. The caller holds the lock.
func (f *Meter) bookVisit(env fair.Env) {
	at := f.member.ExchangeAt()
	if f.closed {
		at = env.Now
	}
	if v := &f.visits; at < v.bookedAt && !v.underWay && !v.saidGoodbye {
		v.bookedAt = at
		f.gossip.book(f, env.Now, at)
	}
}

// beginVisit returns the member's exchange, and whether it is the last. If ok, endVisit must follow.
func (f *Meter) beginVisit() (exchange coordinator.Exchange, last, ok bool) {
	env := f.lock()
	defer f.unlock(env)
	// A booking can come forward just after it has fallen due, and so be taken twice.
	if f.visits.bookedAt == clock.Never {
		return exchange, false, false
	}
	f.gossip.book(f, env.Now, clock.Never)
	f.visits = visits{bookedAt: clock.Never, underWay: true, saidGoodbye: f.closed}
	exchange = f.member.Exchange(env)
	exchange.Topic = f.settings.Pool.Topic()
	return exchange, f.closed, true
}

func (f *Meter) endVisit(news *fair.News) {
	env := f.lock()
	defer f.unlock(env)
	f.visits.underWay = false
	f.reviewTills()
	f.member.Absorb(env, news)
}
