// Package spec holds TLA+ models of leases, seats and stocks and, in its tests, their
// Go twins. A twin visits every state of a small world, using the production
// ledgers, holder accounts and escrow. It then replaces one rule at a time with a
// faulty one, which must lead to overshoot. docs/models.md lists the worlds.
package spec
