package fair

import (
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/tenantpath"
)

const (
	// Release 1 reads only flat reports, so the other formats are kept for those that need them.
	flatReport, treeReport, rebateReport = 1, 2, 3
	// Names in a report are only for display, and are cut to this length.
	maxLabelBytes = 64
)

// TenantID names a tenant in reports. It is a cryptographic hash, so that a
// tenant cannot choose a name that spends another's share.
type TenantID uint64

// Overflow is the entry that tenants share once a member's table is full.
const Overflow TenantID = 0

// IDOf returns the id of a tenant.
func IDOf(tenant string) TenantID {
	sum := sha256.Sum256([]byte(tenant))
	return TenantID(binary.LittleEndian.Uint64(sum[:]) | 1)
}

// Topic is where the members of a policy post their reports.
func Topic(policy string, period coordinator.Period) string {
	return "fair/" + period.String() + "/" + policy
}

// Report is what a member tells the others. It is advice: no value in it can
// make any member admit more than it was granted.
type Report struct {
	Member   uint64
	Sequence int64
	Region   string
	// WindowMs is the start of the window that the claims describe.
	WindowMs int64
	// EveryMs is how soon the next report is due, or 0 in a member's last one.
	EveryMs int64
	// Held is the member's credit in the window, spent or not.
	Held, Spent int64
	Claims      []Claim
	// Branches are the nodes above the claims, parents first, with paths cut at Separator.
	Separator string
	Branches  []Branch
	// PostedMs is the board's stamp, and no part of the encoding.
	PostedMs int64
}

// Claim is one tenant's position at one member, in cost.
type Claim struct {
	Tenant TenantID
	Label  string
	Weight int64
	// Asked counts denied calls too.
	Asked, Used, Cap int64
	// Rest is expected before the window ends, and is unlikely to exceed High.
	Rest, High int64
	// Next is expected in the next window.
	Next int64
	// Grain is the smallest cost that the tenant asks for.
	Grain int64
	// Parent is a place in the report's Branches, from 1, or 0 at the top.
	Parent  int64
	HardCap HardCap
	// Rebate has been refunded of what a member that is gone reported as used.
	Rebate int64
}

// Branch is a node with children, as the member last planned it.
type Branch struct {
	ID    TenantID
	Label string
	// Parent is as in a [Claim]. Share is over all members.
	Parent, Weight, Share int64
	HardCap               HardCap
}

// HardCap bounds a node's use in a window, if it is Set.
type HardCap struct {
	Limit int64
	Set   bool
}

func (r *Report) numbers() [5]*int64 {
	return [...]*int64{&r.Sequence, &r.WindowMs, &r.EveryMs, &r.Held, &r.Spent}
}

func (c *Claim) numbers() [8]*int64 {
	return [...]*int64{&c.Weight, &c.Asked, &c.Used, &c.Cap, &c.Rest, &c.High, &c.Next, &c.Grain}
}

// Encode returns format 1: a version byte, the header, then claims to the end.
// Ids take 8 bytes, and numbers and the lengths of strings are varints.
//
// A report with a separator or a hard cap takes format 2. That adds the separator and
// the branches to the header, and a parent and a hard cap to each claim. One with a rebate
// takes format 3, which adds that to each claim as well.
func (r *Report) Encode() []byte {
	version := byte(flatReport)
	if r.Separator != "" || slices.ContainsFunc(r.Claims, func(c Claim) bool { return c.HardCap.Set }) {
		version = treeReport
	}
	if slices.ContainsFunc(r.Claims, func(c Claim) bool { return c.Rebate > 0 }) {
		version = rebateReport
	}
	out := append(make([]byte, 0, 64+48*len(r.Claims)), version)
	out = appendPart(out, r.Member, r.Region)
	for _, number := range r.numbers() {
		out = binary.AppendUvarint(out, uint64(*number))
	}
	if version >= treeReport {
		out = r.appendBranches(out)
	}
	for i := range r.Claims {
		c := &r.Claims[i]
		out = appendPart(out, uint64(c.Tenant), c.Label)
		for _, number := range c.numbers() {
			out = binary.AppendUvarint(out, uint64(*number))
		}
		if version >= treeReport {
			out = appendPlace(out, c.Parent, c.HardCap)
		}
		if version == rebateReport {
			out = binary.AppendUvarint(out, uint64(c.Rebate))
		}
	}
	return out
}

func (r *Report) appendBranches(out []byte) []byte {
	out = append(binary.AppendUvarint(out, uint64(len(r.Separator))), r.Separator...)
	out = binary.AppendUvarint(out, uint64(len(r.Branches)))
	for _, b := range r.Branches {
		out = appendPart(out, uint64(b.ID), b.Label)
		out = binary.AppendUvarint(binary.AppendUvarint(out, uint64(b.Weight)), uint64(b.Share))
		out = appendPlace(out, b.Parent, b.HardCap)
	}
	return out
}

// appendPlace writes a hard cap as one more than its limit, and none as 0.
func appendPlace(out []byte, parent int64, hardCap HardCap) []byte {
	if out = binary.AppendUvarint(out, uint64(parent)); !hardCap.Set {
		return append(out, 0)
	}
	return binary.AppendUvarint(out, uint64(hardCap.Limit)+1)
}

func appendPart(out []byte, id uint64, name string) []byte {
	out = binary.LittleEndian.AppendUint64(out, id)
	return append(binary.AppendUvarint(out, uint64(len(name))), name...)
}

var errDamaged = errors.New("a fair policy's report is damaged")

// ParseReport reads a note's body. It leaves out the labels unless asked.
func ParseReport(body []byte, labels bool) (Report, error) {
	if len(body) == 0 || body[0] == 0 {
		return Report{}, errDamaged
	}
	if body[0] > rebateReport {
		return Report{}, fmt.Errorf("%w: fair report version %d, and this release reads up to %d",
			coordinator.ErrNewerFormat, body[0], rebateReport)
	}
	in := reader{rest: body[1:]}
	r := Report{Member: in.id(), Region: string(in.name())}
	for _, number := range r.numbers() {
		*number = in.number()
	}
	if body[0] >= treeReport {
		r.readBranches(&in, labels)
	}
	for len(in.rest) > 0 {
		c := Claim{Tenant: TenantID(in.id())}
		if label := in.name(); labels {
			c.Label = string(label)
		}
		for _, number := range c.numbers() {
			*number = in.number()
		}
		if body[0] >= treeReport {
			c.Parent, c.HardCap = in.place(r.Branches)
		}
		if body[0] == rebateReport {
			c.Rebate = in.number()
		}
		c.Weight = min(max(c.Weight, 1), MaxWeight)
		r.Claims = append(r.Claims, c)
	}
	if in.failed {
		return Report{}, errDamaged
	}
	return r, nil
}

func (r *Report) readBranches(in *reader, labels bool) {
	r.Separator = string(in.name())
	for count := in.number(); count > 0 && !in.failed; count-- {
		b := Branch{ID: TenantID(in.id())}
		if label := in.name(); labels {
			b.Label = string(label)
		}
		b.Weight, b.Share = min(max(in.number(), 1), MaxWeight), in.number()
		b.Parent, b.HardCap = in.place(r.Branches)
		depth := 1
		for above := b.Parent; above > 0; above = r.Branches[above-1].Parent {
			depth++
		}
		if depth >= tenantpath.MaxDepth || r.Separator == "" {
			in.fail()
		}
		r.Branches = append(r.Branches, b)
	}
}

// News is what one visit to the board brought.
type News struct {
	NowMs   int64
	Reports []Report
}

// ParseNews reads the reports in notices, which may be nil. A report that cannot
// be read counts as lost.
func ParseNews(notices *coordinator.Notices) *News {
	if notices == nil {
		return nil
	}
	news := &News{NowMs: notices.NowMs}
	for _, note := range notices.Notes {
		if r, err := ParseReport(note.Body, false); err == nil {
			r.PostedMs = note.PostedMs
			news.Reports = append(news.Reports, r)
		}
	}
	return news
}

// reader yields zeros once it has failed.
type reader struct {
	rest   []byte
	failed bool
}

func (r *reader) fail() { r.rest, r.failed = nil, true }

// place reads a parent, which must be among the branches, and a hard cap.
func (r *reader) place(branches []Branch) (parent int64, hardCap HardCap) {
	if parent = r.number(); parent > int64(len(branches)) {
		r.fail()
		return 0, HardCap{}
	}
	if written := r.number(); written > 0 {
		hardCap = HardCap{Limit: written - 1, Set: true}
	}
	return parent, hardCap
}

func (r *reader) take(count int64) []byte {
	if count > int64(len(r.rest)) {
		r.fail()
		return nil
	}
	taken := r.rest[:count]
	r.rest = r.rest[count:]
	return taken
}

func (r *reader) id() uint64 {
	if taken := r.take(8); taken != nil {
		return binary.LittleEndian.Uint64(taken)
	}
	return 0
}

func (r *reader) name() []byte { return r.take(r.number()) }

func (r *reader) number() int64 {
	value, size := binary.Uvarint(r.rest)
	if size <= 0 || value > coordinator.MaxTotal {
		r.fail()
		return 0
	}
	r.rest = r.rest[size:]
	return int64(value)
}

func labelOf(tenant string) string {
	if len(tenant) <= maxLabelBytes {
		return tenant
	}
	return strings.ToValidUTF8(tenant[:maxLabelBytes-len("…")], "") + "…"
}
