// Package regionpool divides one budget among weighted claimants.
//
// [MaxMin] is the exact weighted max-min solver: the ideal that fair policies
// are measured against. [Tree.MaxMin] is the same for organisations, teams and caps.
// A [RegionFairPool] is the shared half of a fair policy.
// It reserves each member a part of the budget by weight, and reads back how
// the members have shared it among their tenants. To admit tenants' calls, use
// package federate, whose fair limiters are members of the pool with their name.
package regionpool
