package raftcoord

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"iter"
	"strings"

	"github.com/tranche/tranche/coordinator"
	"github.com/tranche/tranche/internal/protocol/ledger"
	"github.com/tranche/tranche/internal/store/stockmem"
)

// A snapshot, which is also a backup, is the magic text, a version byte and then
// frames: the ledger's header, pages of records, and an empty frame to end. A
// frame is its length and CRC-32C, in 4 little-endian bytes each, and its body.
// A page is a policy, a window, and then keys with their records. The version is the
// store's feature level. From 2, a page of a book of seats has an empty string in front,
// a page of a shelf has two, and one of a stock has three and an algorithm and a window's length.
const (
	snapshotMagic   = "tranche-raft-snapshot\n"
	snapshotVersion = byte(coordinator.NewestLevel)
	// A page ends at the first record past this size. The largest record takes
	// 193 KiB, so a page always fits a log entry.
	pageBytes     = 256 << 10
	maxFrameBytes = 64 << 20
)

var (
	castagnoli         = crc32.MakeTable(crc32.Castagnoli)
	errDamagedSnapshot = errors.New("the Raft snapshot is damaged")
)

// state is all that the log decides.
type state struct {
	meta   ledger.Meta
	books  *ledger.Books
	stocks stockmem.Stocks
	shelfState
}

// writeTo returns the number of bytes that it wrote.
func (s *state) writeTo(w io.Writer) (int64, error) {
	out := bufio.NewWriter(w)
	// A bufio.Writer keeps its first error, so only each frame's last write is checked.
	_, _ = out.WriteString(snapshotMagic)
	_ = out.WriteByte(byte(s.meta.FeatureLevel()))
	written := int64(len(snapshotMagic) + 1)
	frame := func(body []byte) error {
		header := binary.LittleEndian.AppendUint32(nil, uint32(len(body)))
		_, _ = out.Write(binary.LittleEndian.AppendUint32(header, crc32.Checksum(body, castagnoli)))
		_, err := out.Write(body)
		written += int64(8 + len(body))
		return err
	}
	if err := frame(s.meta.Encode()); err != nil {
		return 0, err
	}
	parts := []iter.Seq[[]byte]{s.pages(), shelfPages(&s.shelves, 0)}
	if s.stagedFor != 0 {
		parts = append(parts, shelfPages(&s.staged, s.stagedFor))
	}
	for _, pages := range parts {
		for page := range pages {
			if err := frame(page); err != nil {
				return 0, err
			}
		}
	}
	if err := frame(nil); err != nil {
		return 0, err
	}
	return written, out.Flush()
}

// pages encodes the records. Each page is valid until the next.
func (s *state) pages() iter.Seq[[]byte] {
	return func(yield func([]byte) bool) {
		var page []byte
		for id := range s.books.IDs() {
			if page = page[:0]; id.Seats {
				page = appendText(page, "")
			}
			page = appendInts(appendText(page, id.Policy), id.Window.StartMs, id.Window.EndMs)
			if !yieldPages(&page, s.books.Records(id), yield) {
				return
			}
		}
		s.stockPages(yield)
	}
}

// yieldPages adds records to a page that holds only its heading, and yields it each time that it fills.
func yieldPages[Record ~string](page *[]byte, records iter.Seq2[string, Record], yield func([]byte) bool) bool {
	heading := len(*page)
	for key, record := range records {
		if *page = appendText(appendText(*page, key), string(record)); len(*page) < pageBytes {
			continue
		}
		if !yield(*page) {
			return false
		}
		*page = (*page)[:heading]
	}
	return len(*page) == heading || yield(*page)
}

func (s *state) loadPage(page string) error {
	if rest, found := strings.CutPrefix(page, stockPageMark); found {
		return s.loadStockPage(rest)
	}
	in := scanner{rest: page}
	id := ledger.BookID{Policy: in.text()}
	if id.Policy == "" {
		id.Policy, id.Seats = in.text(), true
	}
	if id.Policy == "" {
		return s.loadShelfPage(&in)
	}
	id.Window = in.window()
	for in.more() {
		key := in.text()
		record, err := ledger.Parse(id, key, []byte(in.text()))
		if err != nil {
			return err
		}
		s.books.Put(id, key, record)
	}
	if in.damaged {
		return errDamagedSnapshot
	}
	return nil
}

// readState checks a whole snapshot, and also returns its size.
func readState(r io.Reader) (state, int64, error) {
	in := frameReader{from: bufio.NewReader(r)}
	header := make([]byte, len(snapshotMagic)+1)
	if _, err := io.ReadFull(in.from, header); err != nil || string(header[:len(snapshotMagic)]) != snapshotMagic {
		return state{}, 0, errors.New("this is not a Tranche snapshot or backup")
	}
	if err := checkVersion("snapshot", header[len(snapshotMagic)], snapshotVersion); err != nil {
		return state{}, 0, err
	}
	s := state{books: &ledger.Books{}}
	body, err := in.next()
	if err == nil {
		s.meta, err = ledger.ParseMeta(body)
	}
	for err == nil {
		if body, err = in.next(); err != nil {
			break
		}
		if len(body) == 0 {
			return s, in.bytes, nil
		}
		err = s.loadPage(string(body))
	}
	return state{}, 0, err
}

type frameReader struct {
	from  io.Reader
	body  []byte
	bytes int64
}

func (f *frameReader) next() ([]byte, error) {
	var header [8]byte
	if _, err := io.ReadFull(f.from, header[:]); err != nil {
		return nil, fmt.Errorf("%w: it is cut short: %w", errDamagedSnapshot, err)
	}
	length := int(binary.LittleEndian.Uint32(header[:]))
	if length < 0 || length > maxFrameBytes {
		return nil, fmt.Errorf("%w: a frame claims %d bytes", errDamagedSnapshot, length)
	}
	if length > cap(f.body) {
		f.body = make([]byte, length)
	}
	body := f.body[:length]
	if _, err := io.ReadFull(f.from, body); err != nil {
		return nil, fmt.Errorf("%w: it is cut short: %w", errDamagedSnapshot, err)
	}
	if crc32.Checksum(body, castagnoli) != binary.LittleEndian.Uint32(header[4:]) {
		return nil, fmt.Errorf("%w: a checksum does not match", errDamagedSnapshot)
	}
	f.bytes += int64(len(header) + length)
	return body, nil
}
