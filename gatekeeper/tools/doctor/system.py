"""The kernel's version and network features, the interpreter, the system's programs and libraries, and cgroups."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.linux import namespaces, netlink, nftables, seccomp
from gatekeeper.linux.cgroups import CONTROLLERS
from gatekeeper.policy import sandbox_schema
from gatekeeper.sandbox import bounds
from gatekeeper.sandbox.spec import Account
from gatekeeper.tools.doctor.check import Check, problem_with

_OLDEST = (5, 12)  # mount_setattr
_SYSTEM = "/usr/bin:/bin"  # what runs inside a sandbox must be here


def version(release: str) -> Check:
    if tuple(map(int, re.findall(r"\d+", release)[:2])) >= _OLDEST:
        return Check("kernel", "ok", f"Linux {release}")
    return Check("kernel", "fail", f"Linux {release} is too old", "Upgrade to Linux 5.12 or newer.")


def interpreter(prefix: str, build_options: str) -> Check:
    """A distribution's Python is optimised, though Debian's does not say so."""
    if prefix == "/usr" or "--enable-optimizations" in build_options:
        return Check("interpreter", "ok", f"the Python in {prefix} is optimised")
    cure = "Install gatekeeper with the distribution's Python or uv's, or one built with --enable-optimizations."
    return Check("interpreter", "warn", f"the Python in {prefix} is not optimised, so gatekeeper is slower", cure)


def _rule(hook: str, rule: str) -> Callable[[], None]:
    return partial(nftables.load, f"table inet t {{ chain c {{ type filter hook {hook} priority 0; {rule}\n}}\n}}")


def _packet_log() -> None:
    _rule("output", "log group 1")()
    netlink.open_packet_log(1).close()


# Each feature, a use of it, and the modules that provide it.
_FEATURES = (
    ("nftables", _rule("output", "ip daddr { 192.0.2.0/25, 203.0.113.0/24 } accept"), "nf_tables"),
    ("nftables tproxy", _rule("prerouting", "tcp dport 80 tproxy ip to 127.0.0.1:1"), "nft_tproxy"),
    ("nftables reject", _rule("output", "meta l4proto tcp reject with tcp reset"), "nft_reject_inet"),
    ("nftables log", _packet_log, "nft_log nfnetlink_log"),
)


def features(*, can_try: bool) -> Iterator[Check]:
    for name, use, modules in _FEATURES:
        if not can_try:
            yield Check(name, "skip", "it takes libnftables and the privilege to make a namespace")
        elif problem := problem_with(partial(_in_new_network, use)):
            cure = f"On the host, run: modprobe -a {modules}. In a container, also allow netfilter's netlink sockets."
            yield Check(name, "fail", problem.partition(". It needs")[0], cure)
        else:
            yield Check(name, "ok", "works in a throwaway namespace")


def _in_new_network(use: Callable[[], None]) -> None:
    namespaces.unshare(os.CLONE_NEWNET)
    use()


def installed() -> Iterator[Check]:
    for package, programs, path in (("bubblewrap", ["bwrap"], None), ("util-linux", ["setsid", "setpriv"], _SYSTEM)):
        found = {name: shutil.which(name, path=path) for name in programs}
        if missing := [name for name in programs if not found[name]]:
            yield Check(package, "fail", f"not found: {', '.join(missing)}", _cure(package))
        else:
            yield Check(package, "ok", ", ".join(map(str, found.values())))
    for name, load, package in (
        ("libnftables", nftables.library, "libnftables1"),
        ("libseccomp", seccomp.library, "libseccomp2"),
    ):
        try:
            load()
            yield Check(name, "ok", "loads")
        except GatekeeperError:
            yield Check(name, "fail", "it cannot be loaded", _cure(package))
    if python := shutil.which("python3", path=f"/usr/local/bin:{_SYSTEM}"):
        yield Check("python3", "ok", python)
    else:
        yield Check("python3", "warn", "sandboxes have no python3, which `verify` needs", _cure("python3"))


def _cure(package: str) -> str:
    return f"Install it. On Debian or Ubuntu: apt install {package}"


def cgroups(configured: sandbox_schema.Sandbox, flag: str | None) -> Check:
    """Try a sandbox's limits as `run` would. One that the configuration asks for is needed; a default is not."""
    asked = {name: amount for name in CONTROLLERS if (amount := getattr(configured, name)) is not None}
    amounts = bounds.defaults() | asked
    wanted = [name for name in CONTROLLERS if amounts[name] != sandbox_schema.OFF]
    if not wanted:
        return Check("cgroups", "skip", "the configuration turns every limit off")
    named = flag or configured.cgroup_parent
    parent = Account.of_caller().host_path(named) if named else None
    problems = {name: why for name in wanted if (why := problem_with(partial(_limit, name, amounts[name], parent)))}
    if not problems:
        return Check("cgroups", "ok", f"can limit {', '.join(wanted)}")
    detail = f"cannot limit {', '.join(problems)}: {'; '.join(dict.fromkeys(problems.values()))}"
    return Check("cgroups", "fail" if problems.keys() & asked else "warn", detail, bounds.CURE)


def _limit(name: str, amount: float, parent: Path | None) -> None:
    attempt = bounds.Bounds(parent)
    try:
        if problem := attempt.apply(name, amount) or problem_with(attempt.enter):
            raise GatekeeperError(problem)
    finally:
        for cgroup in attempt.cgroups.values():
            cgroup.remove()
