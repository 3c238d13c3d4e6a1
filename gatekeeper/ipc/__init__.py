"""Typed, size-limited messages between gatekeeper's processes."""
