// Package manual holds the tests of the Markdown pages' links.
package manual
