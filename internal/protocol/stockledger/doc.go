// Package stockledger is the coordinator's half of the protocol in package stock. It has
// no I/O, no clock and no randomness.
//
// A back end, in the same atomic step as [ledger.Lease] and after it:
//
//  1. loads each request's record, and its stock's record under [RosterKey],
//  2. calls [Lease],
//  3. stores the records that were put, and only then replies.
//
// It may delete a record once its stored clock has reached [Record.IdleAtMs].
package stockledger
