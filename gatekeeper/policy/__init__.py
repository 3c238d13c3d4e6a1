"""Every decision about names, addresses, requests and grants. Nothing here does I/O."""
