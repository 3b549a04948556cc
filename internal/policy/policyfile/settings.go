package policyfile

import (
	"cmp"

	"github.com/tranche/tranche/internal/policy"
	"github.com/tranche/tranche/internal/policy/yamlfile"
)

var settingKeys = []string{
	"algorithm", "mode", "allowance", "batch", "sizer", "shadow", "ride_through", "on_outage", "regional_limit", "on_state_loss", "max_keys",
}

func parseSettings(fields yamlfile.Fields) policy.Settings {
	const mostKeys = 1_000_000_000
	return policy.Settings{
		Algorithm:     parseAlgorithm(fields.Get("algorithm")),
		Mode:          yamlfile.Enum(fields.Get("mode"), policy.Leased, policy.CachedDeny, policy.Strict),
		AllowanceOff:  yamlfile.Enum(fields.Get("allowance"), "auto", "off") == "off",
		Batch:         parseBatch(fields.Get("batch")),
		Sizer:         parseSizer(fields.Get("sizer")),
		Shadow:        fields.Get("shadow").Bool(),
		RideThrough:   parseDuration(fields.Get("ride_through"), "ride_through", "500ms, 30s or 5m"),
		OnOutage:      yamlfile.Enum(fields.Get("on_outage"), policy.FailClosed, policy.RegionalOnly, policy.FailOpen),
		RegionalLimit: fields.Get("regional_limit").Int(1, policy.MaxLimit),
		OnStateLoss:   yamlfile.Enum(fields.Get("on_state_loss"), policy.Deny, policy.Resume),
		MaxKeys:       positiveOr(fields.Get("max_keys"), mostKeys, policy.DefaultMaxKeys),
	}
}

func parseAlgorithm(v yamlfile.Value) policy.Algorithm {
	const fixed policy.Algorithm = "fixed"
	if algorithm := yamlfile.Enum(v, fixed, policy.Bucket, policy.Sliding, policy.Concurrency); algorithm != fixed {
		return algorithm
	}
	return policy.Fixed
}

func parseBatch(v yamlfile.Value) policy.Batch {
	if v.IsNumber() {
		return policy.Batch{Method: policy.BatchFixed, Size: v.Int(1, policy.MaxLimit)}
	}
	return policy.Batch{Method: yamlfile.Enum(v.Named("batch, if not a number,"), policy.BatchAuto, policy.BatchEOQ, policy.BatchPredictive)}
}

func parseSizer(v yamlfile.Value) *policy.Sizer {
	fields := v.Fields("order_cost", "strand_penalty", "predicted_demand")
	return nilIfZero(policy.Sizer{
		OrderCost:       parseCost(fields.Get("order_cost")),
		StrandPenalty:   parseCost(fields.Get("strand_penalty")),
		PredictedDemand: fields.Get("predicted_demand").Int(1, policy.MaxLimit),
	})
}

// parseCost keeps a learner's costs where their ratios stay finite.
func parseCost(v yamlfile.Value) float64 { return v.Float(1e-9, 1e9) }

func positiveOr(v yamlfile.Value, most, fallback int64) int64 {
	return cmp.Or(v.Int(1, most), fallback)
}

func nilIfZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}
