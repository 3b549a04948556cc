package envoy

import "github.com/tranche/tranche/federate"

// reportDenials names the denials that no limiter's observer takes for one: those of
// descriptors that were only looked at, or refused for a debt.
func (s *Service) reportDenials(items []item) {
	if s.options.Denied == nil {
		return
	}
	for i := range items {
		it := &items[i]
		if it.refund || it.timing == late {
			continue
		}
		for j := range it.charges {
			c := &it.charges[j]
			reason := c.decision.Reason
			if c.checked || !c.denied && reason != federate.ReasonShadow {
				continue
			}
			if c.denied && c.decision.Allowed {
				reason = federate.ReasonOverLimit
			}
			s.options.Denied(c.policy, c.kind, c.key, reason)
		}
	}
}
