"""The `rules` commands. They use the daemon's own policy code, and need no daemon, root or secret.

`check`, `testing`, `explain`, `diff` and `learn` each serve one command. `simulator` gives the verdict on a crossing
that `specs` describes or that `recorded` reads from a log. `coverage` compares rules without any crossing.
`diff` leaves the rules to `rule_diff` and the other `_diff` modules. `replay` judges the log under both configurations.
"""
