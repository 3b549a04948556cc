package compat_test

import (
	"fmt"
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// Metrics and routes are read from the source, as no one process shows them all:
// a metric may need a Raft node, an escrow or a fence.

// inspect visits the packages that the patterns match under internal, without their tests.
func inspect(t *testing.T, visit func(pkg string, node ast.Node), patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		paths, _ := filepath.Glob(filepath.Join("..", "..", "internal", pattern, "*.go"))
		if len(paths) == 0 {
			t.Fatalf("no package matches internal/%s", pattern)
		}
		for _, path := range paths {
			if strings.HasSuffix(path, "_test.go") {
				continue
			}
			file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.SkipObjectResolution)
			if err != nil {
				t.Fatal(err)
			}
			for node := range ast.Preorder(file) {
				visit(file.Name.Name, node)
			}
		}
	}
}

// texts returns the string literals under a node, in order.
func texts(root ast.Node) (all []string) {
	for node := range ast.Preorder(root) {
		if literal, ok := node.(*ast.BasicLit); ok && literal.Kind == token.STRING {
			text, _ := strconv.Unquote(literal.Value) // The parser has accepted it.
			all = append(all, text)
		}
	}
	return all
}

// callee is the last name of a called function, or empty if the node is no call.
func callee(node ast.Node) string {
	if call, ok := node.(*ast.CallExpr); ok {
		switch function := call.Fun.(type) {
		case *ast.Ident:
			return function.Name
		case *ast.SelectorExpr:
			return function.Sel.Name
		}
	}
	return ""
}

func TestTheMetricsKeepTheirNamesTypesAndLabels(t *testing.T) {
	kinds := map[string]string{
		"gauge": "gauge", "NewGauge": "gauge", "NewGaugeVec": "gauge", "counter": "counter", "NewCounter": "counter", "NewCounterVec": "counter",
		"NewHistogram": "histogram", "NewHistogramVec": "histogram", "newTripTimer": "histogram",
	}
	var lines []string
	inspect(t, func(_ string, node ast.Node) {
		// Each of these takes a name, a sentence of help, and then the labels.
		if kind := kinds[callee(node)]; kind != "" && len(texts(node)) >= 2 {
			words := texts(node)
			lines = append(lines, fmt.Sprintf("tranche_%s %s", words[0], kind))
			for _, label := range words[2:] {
				lines = append(lines, fmt.Sprintf("tranche_%s label %s", words[0], label))
			}
		}
	}, "observe/*", "daemon/*")
	compare(t, "metrics.txt", lines)
}

func TestTheDaemonsKeepTheirRoutes(t *testing.T) {
	route := regexp.MustCompile(`^([A-Z]+ )?/\S*$`)
	var lines []string
	inspect(t, func(pkg string, node ast.Node) {
		var pattern ast.Expr
		if entry, ok := node.(*ast.KeyValueExpr); ok {
			pattern = entry.Key // of a table of routes
		} else if call, ok := node.(*ast.CallExpr); ok && strings.HasPrefix(callee(call), "Handle") && len(call.Args) > 0 {
			pattern = call.Args[0]
		}
		if literal, ok := pattern.(*ast.BasicLit); ok && literal.Kind == token.STRING && route.MatchString(texts(literal)[0]) {
			lines = append(lines, pkg+": "+texts(literal)[0])
		}
	}, "rpc/serve", "observe/statuspage", "daemon/*")
	compare(t, "routes.txt", lines)
}
