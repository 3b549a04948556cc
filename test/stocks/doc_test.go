// Package stocks tests token buckets, sliding windows and concurrency limits on the real
// engine, on fake time, as callers see them.
package stocks
