// Package python tests the package in clients/python against real agents, and beside the Go middleware.
package python
