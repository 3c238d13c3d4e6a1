"""The SQLite database that every daemon in a state directory shares. No SQL stands outside this package.

Beside the approvals and the outbox, it has the sandboxes' names and budgets, and how far alerts have got.
"""
