"""The `sandbox` section: defaults for `run`, which a daemon hands to each launcher."""

import re
from collections.abc import Callable
from typing import Annotated

from gatekeeper import limits
from gatekeeper.config import values
from gatekeeper.config.section import Section

OFF = 0  # for a bound that is deliberately not set

_LEAST_MEMORY = 8 * limits.MIB
_LEAST_PIDS = 4  # bubblewrap takes two
_MOST_PIDS = 1 << 22


def memory_bound(text: str) -> int:
    return int(_bound(text, values.size, _LEAST_MEMORY, 2**60, "a size of 8M or more"))


def pids_bound(text: str) -> int:
    return int(_bound(text, lambda text: _number(text, "[0-9]+"), _LEAST_PIDS, _MOST_PIDS, "a whole number from 4"))


def cpus_bound(text: str) -> float:
    return _bound(text, lambda text: _number(text, r"[0-9]*\.?[0-9]+"), 0.01, 4096, "a number of CPUs such as 0.5 or 2")


def time_bound(text: str) -> float:
    return _bound(text, values.duration, 0.001, 2**31, "a duration such as 30s, 10m or 2h")


def _number(text: str, form: str) -> float:
    return float(text if re.fullmatch(form, text) else "")


def _bound(text: str, convert: Callable[[str], float], least: float, most: float, wanted: str) -> float:
    if text.lower() in ("off", "none", "unlimited"):
        return OFF
    try:
        if least <= (value := convert(text)) <= most:
            return value
    except ValueError:
        pass
    raise ValueError(f"'{text}' is not {wanted}, or `off`")


class Sandbox(Section, frozen=True):
    proxy_port: Annotated[int, values.port_or_off] = 3128
    memory: Annotated[int, memory_bound] | None = None
    pids: Annotated[int, pids_bound] | None = None
    cpus: Annotated[float, cpus_bound] | None = None
    timeout: Annotated[float, time_bound] | None = None
