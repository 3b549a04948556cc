package agent

import (
	"time"

	"github.com/tranche/tranche/federate"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
)

var reasons = [...]tranchev1.Reason{
	federate.ReasonOK:           tranchev1.Reason_REASON_OK,
	federate.ReasonOverLimit:    tranchev1.Reason_REASON_OVER_LIMIT,
	federate.ReasonOverShare:    tranchev1.Reason_REASON_OVER_SHARE,
	federate.ReasonCostTooLarge: tranchev1.Reason_REASON_COST_TOO_LARGE,
	federate.ReasonTooManyKeys:  tranchev1.Reason_REASON_TOO_MANY_KEYS,
	federate.ReasonUnavailable:  tranchev1.Reason_REASON_UNAVAILABLE,
	federate.ReasonFenced:       tranchev1.Reason_REASON_FENCED,
	federate.ReasonDegraded:     tranchev1.Reason_REASON_DEGRADED,
	federate.ReasonShadow:       tranchev1.Reason_REASON_SHADOW,
	federate.ReasonBlocked:      tranchev1.Reason_REASON_BLOCKED,
}

func encodeDecision(message *tranchev1.Decision, d *federate.Decision) *tranchev1.Decision {
	message.Allowed, message.Reason = d.Allowed, reasons[d.Reason]
	message.Limit, message.Remaining, message.ResetAtMs = d.Limit, d.Remaining, d.ResetAtMs
	// Rounded up, so that a caller who waits this long is not early.
	message.RetryAfterMs = (d.RetryAfter + time.Millisecond - 1).Milliseconds()
	if d.Concurrent {
		message.Concurrent = new(true)
	}
	return message
}

func encodeDecisions(decisions []federate.Decision) []*tranchev1.Decision {
	block := make([]tranchev1.Decision, len(decisions))
	messages := make([]*tranchev1.Decision, len(decisions))
	for i := range decisions {
		messages[i] = encodeDecision(&block[i], &decisions[i])
	}
	return messages
}
