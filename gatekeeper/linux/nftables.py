"""Loading a ruleset through libnftables. An executed `nft` would lose a user namespace's capabilities."""

import ctypes
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux.files import Descriptor


@cache
def library() -> ctypes.CDLL:
    try:
        nft = ctypes.CDLL("libnftables.so.1")
    except OSError:
        raise GatekeeperError("libnftables is missing. Install it: apt install libnftables1") from None
    nft.nft_ctx_new.restype = ctypes.c_void_p
    nft.nft_ctx_get_error_buffer.restype = ctypes.c_char_p
    return nft


def load(ruleset: str) -> None:
    """Apply a ruleset to the current network namespace, in one transaction."""
    with _loaded(ruleset):
        pass


def load_before_exit(ruleset: str) -> None:
    """As `load`, for a process that is about to end. Closing libnftables' socket waits some 10 ms for the kernel."""
    load_owned(ruleset).detach()


def load_owned(ruleset: str) -> Descriptor:
    """Load tables that have `flags owner`. They last until the descriptor is closed. Needs a single thread."""
    # libnftables does not give its socket out. That is the first thing it opens, so it gets the lowest free number.
    with socket.socket() as probe:
        number = probe.fileno()
    with _loaded(ruleset):
        return Descriptor(os.dup(number))


@contextmanager
def _loaded(ruleset: str) -> Iterator[None]:
    nft = library()
    context = ctypes.c_void_p(nft.nft_ctx_new(0))
    try:
        nft.nft_ctx_buffer_error(context)
        if nft.nft_run_cmd_from_buffer(context, ruleset.encode()) != 0:
            message = nft.nft_ctx_get_error_buffer(context).decode(errors="replace").strip()
            raise GatekeeperError(
                f"the kernel refused the sandbox's ruleset ({' '.join(message.split()[:40])}). It needs these "
                "modules: modprobe -a nf_tables nft_tproxy nft_log nft_reject_inet nfnetlink_log, and for a "
                "gateway nft_reject_netdev nft_socket nft_ct nft_connlimit nft_limit"
            )
        yield
    finally:
        nft.nft_ctx_free(context)
