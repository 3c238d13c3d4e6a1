"""Benchmarks. Each builds a sealed network of its own; docs/performance.md has the results."""
