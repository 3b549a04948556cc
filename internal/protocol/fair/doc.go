// Package fair shares one budget among weighted tenants. A [Member] is one
// process's part in it: a state machine with no I/O, no locks and no clock of
// its own. Its parts are a table of tenants, an allocator that caps them, a wallet
// of credit, and its gossip with the other members.
//
// The budget is one ordinary ledger, and a member admits only what that ledger
// granted it. Everything else here is advice about who should get the credit.
// Members post forecasts on the coordinator's board, and each solves the same
// max-min problem to cap its own tenants.
//
// A driver calls [Member.Try] for each check that [Member.Admit] leaves,
// and after any method:
//
//  1. if [Member.WantsTrip], sends [Member.Requests] by their routes and
//     answers with exactly one Accept;
//  2. at [Member.ExchangeAt], sends [Member.Exchange] to the board and answers
//     with exactly one Absorb, whose news is nil if there is no board or it
//     failed;
//  3. at [Member.TickAt], calls [Member.Tick].
//
// A driver with many threads puts a [Till] in front of the member for each core.
package fair
