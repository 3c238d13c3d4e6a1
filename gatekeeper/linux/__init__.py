"""Thin wrappers around what the kernel and the system's libraries offer."""
