package uplink

import (
	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/wallet"
)

// splitStocks sorts a trip's requests into the two lists that a store takes.
func splitStocks(requests []wallet.Request) (plain []coordinator.Request, stocks []coordinator.StockRequest) {
	for i := range requests {
		if r := &requests[i]; r.Stock != nil {
			if stocks == nil {
				stocks = make([]coordinator.StockRequest, 0, len(requests)-i)
			}
			stocks = append(stocks, *r.Stock)
			continue
		}
		if plain == nil {
			plain = make([]coordinator.Request, 0, len(requests)-i)
		}
		plain = append(plain, requests[i].Request)
	}
	return plain, stocks
}

// joinStocks puts the replies to both lists back in the order of the requests.
func joinStocks(requests []wallet.Request, plain []coordinator.Reply, stock func(index int) wallet.Reply) []wallet.Reply {
	replies, stocks := make([]wallet.Reply, len(requests)), 0
	for i := range requests {
		if requests[i].Stock == nil {
			replies[i].Reply = plain[i-stocks]
		} else {
			replies[i] = stock(stocks)
			stocks++
		}
	}
	return replies
}
