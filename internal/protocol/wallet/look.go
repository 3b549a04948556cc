package wallet

import "github.com/tranche/tranche/coordinator"

// Look returns a request on the account's window and route that is in no holder's name.
func (a *Account) Look(env *Env) Request {
	terms := env.Budget.Terms
	terms.Limit = env.Limit
	return Request{Request: coordinator.Request{Policy: env.Budget.Name, Key: env.Key, Window: a.Window, Terms: terms}, Route: a.Route}
}
