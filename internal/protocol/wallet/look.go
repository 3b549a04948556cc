package wallet

import "github.com/tranche/tranche/coordinator"

// Look returns a request on the account's window that is in no holder's name. Its route is
// Direct if any of the credit came that way, as the escrow could not release that.
func (a *Account) Look(env *Env) Request {
	terms := env.Budget.Terms
	terms.Limit = env.Limit
	route := a.Route
	if a.former != nil && a.former.charged() > 0 {
		route = Direct
	}
	return Request{Request: coordinator.Request{Policy: env.Budget.Name, Key: env.Key, Window: a.Window, Terms: terms}, Route: route}
}
