"""What a launcher says of its sandbox. Each field goes into the `start` record under its own name."""

from msgspec import Struct


class Launch(Struct, frozen=True):
    command: list[str] = []
    mounts: list[str] = []
    copies: list[str] = []
    review: bool = False
    exceptions: list[str] = []  # of unreviewed-workspace, kept-home and forced-mount
    forced: list[str] = []  # the sockets and credentials that were shown to it
    limits: dict[str, float] = {}
    unenforced: list[str] = []  # default limits that this host could not apply
    published: dict[int, int] = {}  # from a port on the host to one in the sandbox
