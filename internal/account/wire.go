package account

import (
	"fmt"

	"github.com/tranche/tranche/coordinator"
	tranchev1 "github.com/tranche/tranche/gen/tranche/v1"
	"github.com/tranche/tranche/internal/calendar"
	"github.com/tranche/tranche/internal/policy"
)

// Message returns a key's settings as RPCs carry them.
func (s *Settings) Message(key string) *tranchev1.KeySettings {
	message := &tranchev1.KeySettings{
		Key: key, Plan: s.Plan, CycleDay: int32(s.Day), TimeZone: s.ZoneName(), Blocked: s.Blocked, BlockedUntilMs: s.BlockedUntilMs,
	}
	for _, a := range s.Adjustments {
		adjustment := &tranchev1.KeyAdjustment{
			Policy: a.Policy, LimitUntilMs: a.LimitUntilMs, WindowStartMs: a.Window.StartMs, WindowEndMs: a.Window.EndMs,
			Granted: a.Granted, Forgiven: a.Forgiven,
		}
		if a.HasLimit {
			adjustment.Limit = &a.Limit
		}
		message.Adjustments = append(message.Adjustments, adjustment)
	}
	return message
}

// Message returns the terms that a key had at atMs as RPCs carry them.
func (t *Terms) Message(p *policy.Policy, atMs int64) *tranchev1.KeyTerms {
	window, rule := coordinator.Window{}, p.Describe(t.Limit)
	if !p.HasStock() {
		// The key may have a zone of its own, so the policy's is left out.
		window, rule = t.Period.At(atMs), fmt.Sprintf("%d per %s", t.Limit, t.Period)
	}
	return &tranchev1.KeyTerms{
		Policy: p.Name, Limit: t.Limit, Origin: string(t.Origin), Override: t.Override, Granted: t.Granted, Forgiven: t.Forgiven,
		Weight: t.Weight, WindowStartMs: window.StartMs, WindowEndMs: window.EndMs, Algorithm: p.Algorithm.String(), Rule: rule,
	}
}

// Message returns the cursor as RPCs carry it.
func (c Cursor) Message() *tranchev1.KeyCursor {
	return &tranchev1.KeyCursor{Row: c.Row, Entry: c.Entry, Stamp: c.Stamp}
}

// CursorOf reverses [Cursor.Message]. Nil is the zero cursor.
func CursorOf(message *tranchev1.KeyCursor) Cursor {
	return Cursor{Row: message.GetRow(), Entry: message.GetEntry(), Stamp: message.GetStamp()}
}

// Message returns the page with the rules of each zone that it names.
func (p *Page) Message() *tranchev1.WatchKeysResponse {
	message := &tranchev1.WatchKeysResponse{
		Zones: map[string][]byte{}, Next: p.Next.Message(), More: p.More, Restart: p.Restart, Behind: p.Behind, NowMs: p.NowMs,
	}
	for i := range p.Rows {
		row := &p.Rows[i]
		if message.Keys = append(message.Keys, row.Message(row.Key)); row.Zone != nil {
			message.Zones[row.Zone.Name] = row.Zone.Rules
		}
	}
	for _, c := range p.Counts {
		message.Questions = append(message.Questions, &tranchev1.UsageQuestion{
			Id: c.ID, Policy: c.Policy, Key: c.Key, WindowStartMs: c.StartMs, WindowEndMs: c.EndMs,
		})
	}
	return message
}

// PageOf reverses [Page.Message].
func PageOf(message *tranchev1.WatchKeysResponse) (page Page, err error) {
	page = Page{Next: CursorOf(message.Next), More: message.More, Restart: message.Restart, Behind: message.Behind, NowMs: message.NowMs}
	zones := map[string]*calendar.Zone{}
	for name, rules := range message.Zones {
		if zones[name], err = calendar.Adopt(name, rules); err != nil {
			return Page{}, err
		}
	}
	for _, m := range message.Keys {
		row := Row{Key: m.Key, Settings: Settings{
			Profile: Profile{Plan: m.Plan, Cycle: Cycle{Day: int(m.CycleDay), Zone: zones[m.TimeZone]}},
			Blocked: m.Blocked, BlockedUntilMs: m.BlockedUntilMs,
		}}
		for _, a := range m.Adjustments {
			row.Adjustments = append(row.Adjustments, Adjustment{
				Policy: a.Policy, HasLimit: a.Limit != nil, Limit: a.GetLimit(), LimitUntilMs: a.LimitUntilMs,
				Window: coordinator.Window{StartMs: a.WindowStartMs, EndMs: a.WindowEndMs}, Granted: a.Granted, Forgiven: a.Forgiven,
			})
		}
		page.Rows = append(page.Rows, row)
	}
	for _, q := range message.Questions {
		page.Counts = append(page.Counts, Change{Action: Count, ID: q.Id, Policy: q.Policy, Key: q.Key, StartMs: q.WindowStartMs, EndMs: q.WindowEndMs})
	}
	return page, nil
}
