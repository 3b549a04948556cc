package booking

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/tranche/tranche/coordinator"
)

// Format 1 is a version byte, and then the fields in the order of walk. Numbers are
// varints, and a text or a list starts with its length.
const version = 1

var errDamaged = errors.New("a stored reservation is damaged")

// Encode returns the stored form.
func (b *Booking) Encode() string {
	c := codec{data: append(make([]byte, 0, 256), version)}
	b.walk(&c)
	return string(c.data)
}

// Decode reads the stored form.
func Decode(stored string) (b Booking, err error) {
	if stored == "" || stored[0] == 0 {
		return b, errDamaged
	}
	if stored[0] > version {
		return b, fmt.Errorf("%w: reservation version %d, and this release reads up to %d", coordinator.ErrNewerFormat, stored[0], version)
	}
	c := codec{data: []byte(stored[1:]), reading: true}
	b.walk(&c)
	for _, credit := range b.Credits {
		c.damaged = c.damaged || credit.Budget < 0 || credit.Budget > int64(len(b.Budgets))
	}
	if c.damaged || len(c.data) > 0 || len(b.Budgets) == 0 {
		return Booking{}, errDamaged
	}
	return b, nil
}

func (b *Booking) walk(c *codec) {
	numbers(c, &b.Cost, &b.OpenedMs, &b.Limit, &b.Remaining, &b.ResetAtMs, &b.Used, &b.Refunded, &b.Charged, &b.Shortfall, &b.Permit.EndsMs)
	numbers(c, &b.Reason, &b.Permit.Reason)
	numbers(c, &b.SettledBy, &b.CollectedBy)
	c.flags(&b.Permit.Released)
	for i := range b.writers {
		numbers(c, &b.writers[i])
	}
	list(c, &b.Budgets, func(budget *Budget) { c.texts(&budget.Policy, &budget.Key) })
	list(c, &b.Credits, func(credit *Credit) { credit.walk(c) })
	list(c, &b.Permit.Holds, func(h *Hold) {
		c.texts(&h.Policy, &h.Key)
		numbers(c, &h.Amount, &h.Step, &h.CoveredUntilMs)
		numbers(c, &h.Holder)
		numbers(c, &h.Reason)
	})
}

func (credit *Credit) walk(c *codec) {
	terms, stock := &credit.Terms, &credit.Stock
	c.texts(&credit.Policy, &credit.Key, &stock.Policy)
	numbers(c, &credit.Budget, &credit.Amount, &credit.Window.StartMs, &credit.Window.EndMs, &credit.RefundByMs, &stock.WindowMs)
	numbers(c, &terms.Limit, &terms.HorizonMs, &terms.PastHorizonMs, &terms.MaxKeys, &terms.SetAside)
	numbers(c, &credit.Way)
	numbers(c, &stock.Algorithm)
	numbers(c, &credit.Holder)
	c.flags(&credit.IssuerFirst, &credit.Fair, &credit.Done, &credit.Counted, &terms.ResumeOnLoss)
}

// codec writes fields to data, or reads them from it.
type codec struct {
	data             []byte
	reading, damaged bool
}

func numbers[T ~int64 | ~uint64 | ~uint32 | ~uint8](c *codec, fields ...*T) {
	for _, field := range fields {
		if !c.reading {
			c.data = binary.AppendUvarint(c.data, uint64(*field))
			continue
		}
		value, size := binary.Uvarint(c.data)
		*field, c.data, c.damaged = T(value), c.data[max(size, 0):], c.damaged || size <= 0
	}
}

// length never reads one that the data left could not fill.
func (c *codec) length(written int) int {
	length := uint64(written)
	if numbers(c, &length); c.reading && length > uint64(len(c.data)) {
		length, c.damaged = 0, true
	}
	return int(length)
}

func (c *codec) texts(fields ...*string) {
	for _, field := range fields {
		if length := c.length(len(*field)); c.reading {
			*field, c.data = string(c.data[:length]), c.data[length:]
		} else {
			c.data = append(c.data, *field...)
		}
	}
}

// flags share one byte.
func (c *codec) flags(fields ...*bool) {
	var bits uint8
	for i, field := range fields {
		if *field {
			bits |= 1 << i
		}
	}
	if numbers(c, &bits); c.reading {
		for i, field := range fields {
			*field = bits>>i&1 == 1
		}
	}
}

func list[T any](c *codec, items *[]T, walk func(*T)) {
	if length := c.length(len(*items)); c.reading && length > 0 {
		*items = make([]T, length)
	}
	for i := range *items {
		walk(&(*items)[i])
	}
}
