"""Containers as sandboxes: those of `run --image`, and those that an OCI hook attaches."""
