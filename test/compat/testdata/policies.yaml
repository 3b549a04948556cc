# Every key and word of the policy file, as released. Lines are only ever added.
x-shared: &shared
  limit: 1_000
  window: 1m

policies:
  - <<: *shared
    name: api
    overrides: {acme: 5000, "free:*": 100}
    mode: leased
    allowance: auto
    batch: auto
    shadow: false
    ride_through: 30s
    on_outage: fail-closed
    on_state_loss: deny
    max_keys: 5000000
    reservation: {hold_cost: 1, overrun_cost: 4, max: 500}
  - {name: fixed, limit: 1e6, window: second, batch: 16, on_outage: fail-open, on_state_loss: resume}
  - {name: unseated, limit: 10, window: minute, allowance: off}
  - {name: learned, limit: 10, window: minute, batch: eoq, sizer: {order_cost: 10, strand_penalty: 1}}
  - {name: predicted, limit: 10, window: hour, batch: predictive, sizer: {predicted_demand: 8}}
  - {name: cached, limit: 10, window: day, mode: cached-deny, on_outage: regional-only, regional_limit: 5}
  - {name: strict, limit: 10, window: week, mode: strict, shadow: true}
  - {name: equal, limit: 10, window: month, fair: {}}
  - {name: kept, limit: 10, window: 100ms, fair: {reserve: window}}
  - name: llm
    limit: 30000
    window: 1d
    fair: {weights: {"enterprise:*": 4}, default_weight: 1, reserve: forecast, max_tenants: 10000}
  - {name: planned, limit: 10, window: quarter, plans: {pro: 100}, time_zone: America/New_York, history: 12}
  - {name: weighted, limit: 10, window: year, fair: {plans: {pro: 4}}}
  - {name: capped, limit: 10, window: 1m, fair: {separator: "/", caps: {"trial:*": 5}}}
  - {name: spelled, algorithm: fixed, limit: 10, window: 1m}
  - {name: bucket, algorithm: bucket, limit: 600, window: 1m, burst: 50}
  - {name: sliding, algorithm: sliding, limit: 5, window: 15m}
  - {name: streams, algorithm: concurrency, limit: 20, ttl: 30s}
  - {name: named, limit: 10, window: 1m, keys: text}
  - {name: visitors, limit: 10, window: 1m, keys: address, overrides: {10.20.0.0/22: 100, "2001:db8::/32": 0}}

envoy:
  - domain: edge
    defaults: {ride_through: 30s, on_outage: fail-open}
    routes:
      - descriptor: [tenant]
        policies: [api, llm]
