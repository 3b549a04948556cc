// Package federate keeps one limit across any number of regions and processes,
// and decides almost every call from a local counter.
//
// A [Limiter] leases credits from a [coordinator.GlobalCoordinator] and spends
// them locally. Credits expire with their window, so all limiters that share a
// coordinator and a policy name together admit at most the limit for each key
// and window. An outage is a [Decision] with a reason, never an error.
//
// A policy may instead be a token bucket, a sliding window or a limit on concurrency,
// each with a global bound of its own; see [Algorithm]. Under [Concurrency], work holds
// a [Permit] from [Acquire].
//
// [New] makes one limiter. A [Group] runs several policies over one connection
// and one memory bound.
package federate
