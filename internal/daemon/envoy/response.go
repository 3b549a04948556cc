package envoy

import (
	"cmp"
	"math"
	"strconv"
	"time"

	corev3 "github.com/envoyproxy/go-control-plane/envoy/config/core/v3"
	rlsv3 "github.com/envoyproxy/go-control-plane/envoy/service/ratelimit/v3"
	"google.golang.org/protobuf/types/known/durationpb"
)

func (s *Service) respond(request *rlsv3.RateLimitRequest, items []item) *rlsv3.RateLimitResponse {
	response := &rlsv3.RateLimitResponse{
		OverallCode: codeOf(denied(items)),
		Statuses:    make([]*rlsv3.RateLimitResponse_DescriptorStatus, len(items)),
	}
	nowMs := time.Now().UnixMilli()
	var tightest *charge
	for i := range items {
		it := &items[i]
		var own *charge
		for j := range it.charges {
			own = tighter(own, &it.charges[j])
		}
		switch {
		case own != nil:
			response.Statuses[i] = own.status(nowMs)
			tightest = tighter(tightest, own)
		case it.target != nil && it.target.rule.Unlimited:
			response.Statuses[i] = &rlsv3.RateLimitResponse_DescriptorStatus{Code: rlsv3.RateLimitResponse_OK, LimitRemaining: math.MaxUint32}
		default:
			response.Statuses[i] = &rlsv3.RateLimitResponse_DescriptorStatus{Code: rlsv3.RateLimitResponse_OK}
		}
	}
	if s.options.ResponseHeaders && tightest != nil {
		response.ResponseHeadersToAdd = []*corev3.HeaderValue{
			{Key: "RateLimit-Limit", Value: strconv.FormatInt(tightest.perUnit(), 10)},
			{Key: "RateLimit-Remaining", Value: strconv.FormatInt(tightest.remaining(), 10)},
			{Key: "RateLimit-Reset", Value: strconv.FormatInt(tightest.secondsToReset(nowMs), 10)},
		}
	}
	if tightest != nil && tightest.blocked() && denied(items) {
		// The protocol has no code for a block, and Envoy sends this body with its denial.
		response.RawBody = []byte("access is blocked\n")
	}
	if s.options.DynamicMetadata {
		response.DynamicMetadata = dynamicMetadata(request, items)
	}
	return response
}

func codeOf(over bool) rlsv3.RateLimitResponse_Code {
	if over {
		return rlsv3.RateLimitResponse_OVER_LIMIT
	}
	return rlsv3.RateLimitResponse_OK
}

// tighter returns the charge that a caller should hear about: one that denies, a block
// or else the later to reset if both do, and otherwise the one with less left. a may be nil.
func tighter(a, b *charge) *charge {
	var takeB bool
	switch {
	case a == nil:
		takeB = true
	case a.denied != b.denied:
		takeB = b.denied
	case !a.denied:
		takeB = b.remaining() < a.remaining()
	case a.item.target.rule.Quota != b.item.target.rule.Quota:
		takeB = a.item.target.rule.Quota
	case a.blocked() != b.blocked():
		takeB = b.blocked()
	default:
		takeB = b.reopensAtMs() > a.reopensAtMs()
	}
	if takeB {
		return b
	}
	return a
}

func (c *charge) remaining() int64 {
	if c.denied {
		return 0
	}
	return max(c.left(), 0)
}

// secondsToReset stays within one window, however wrong this machine's clock is. For a
// block that has an end, it is the time until then.
func (c *charge) secondsToReset(nowMs int64) int64 {
	const msPerSecond = 1000
	var ms int64
	switch {
	case c.blocked() && c.decision.RetryAfter > 0:
		ms = c.decision.RetryAfter.Milliseconds()
	case c.stock.exists():
		ms = c.stockWaitMs(nowMs)
	default:
		window := cmp.Or(c.standing.period, c.window).At(max(c.decision.ResetAtMs-1, 0))
		ms = min(max(c.decision.ResetAtMs-nowMs, 1), window.EndMs-window.StartMs)
	}
	return (ms + msPerSecond - 1) / msPerSecond
}

func (c *charge) status(nowMs int64) *rlsv3.RateLimitResponse_DescriptorStatus {
	limit := c.limit
	if own := clampToUint32(c.perUnit()); own != limit.GetRequestsPerUnit() {
		limit = &rlsv3.RateLimitResponse_RateLimit{Name: limit.GetName(), RequestsPerUnit: own, Unit: limit.GetUnit()}
	}
	return &rlsv3.RateLimitResponse_DescriptorStatus{
		Code:               codeOf(c.denied),
		CurrentLimit:       limit,
		LimitRemaining:     clampToUint32(c.remaining()),
		DurationUntilReset: &durationpb.Duration{Seconds: c.secondsToReset(nowMs)},
	}
}
