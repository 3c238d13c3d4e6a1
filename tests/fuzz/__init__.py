"""Fuzzing: see docs/fuzzing.md."""
