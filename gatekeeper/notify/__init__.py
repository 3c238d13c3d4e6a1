"""Telling people: the chat channels, the approval page, and the hub that serves many hosts."""
