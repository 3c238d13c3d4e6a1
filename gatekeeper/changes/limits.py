"""What a sandbox can make `changes` read, hold and print."""

DEPTH = 64  # a descriptor is open for each level
ENTRIES = 200_000  # in one run's changes; a large node_modules has half as many
BYTES = 4 << 30  # by length, since a sparse file or a hard link costs a sandbox nothing
WORKSPACE_ENTRIES = 1_000_000  # each is noted when a run begins

DIFF_FILE_BYTES = 1 << 20
DIFF_FILE_LINES = 10_000  # comparing takes quadratic time
DIFF_BYTES = 16 << 20
