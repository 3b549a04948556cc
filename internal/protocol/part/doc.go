// Package part is the holder's half of the protocol in package stock. It has no I/O, no
// clock and no lock.
//
// A [Holder] runs the algorithm on what one process has of one key: the allowance from its
// seat, and a leased part if the key is busy. A call that this cannot pay for waits, and
// is charged to the ledger's pool. A [Sitter] keeps the seat.
//
// A driver, for each step:
//
//  1. fills in an [Env], with the allowance that the Sitter gives the key,
//  2. calls [Holder.CatchUp], and then any other methods,
//  3. calls [Holder.Plan], and carries it out,
//  4. calls [Duty.Review], and forgets the holder if it is [Holder.Finished].
//
// It shows a reply's PauseMs to [Sitter.Pause] before the step that accepts the reply.
package part
