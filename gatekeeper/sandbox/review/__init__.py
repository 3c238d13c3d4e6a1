"""Reviewing what a run wrote to its workspace: which changes are held, and storing, showing and applying them."""
