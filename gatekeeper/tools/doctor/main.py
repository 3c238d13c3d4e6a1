"""Every check, in an order that lets one be skipped when what it needs has failed."""

import os
import sys
import sysconfig
from pathlib import Path

from gatekeeper.config.state_dir import StateDir
from gatekeeper.policy import schema
from gatekeeper.tools.doctor import configuration, containers, daemon, gvisor, privileges, storage, system
from gatekeeper.tools.doctor.check import Check


def examine(config_file: Path | None, state: StateDir, cgroup_parent: str | None) -> list[Check]:
    interpreter = system.interpreter(sys.base_prefix, sysconfig.get_config_var("CONFIG_ARGS") or "")
    found = [system.version(os.uname().release), interpreter, *system.installed(), *privileges.checks()]

    def have(*names: str) -> bool:
        return not any(check.name in names and check.state == "fail" for check in found)

    loaded, config = configuration.read(config_file)
    found += system.features(can_try=have("privileges", "libnftables"))
    found += [system.cgroups((config or schema.Config()).sandbox, cgroup_parent), storage.state_directory(state)]
    found += [storage.overlay(state, can_try=have("privileges", "state directory")), containers.check()]
    found += [gvisor.check(can_try=have("privileges")), loaded]
    return [*found, *(configuration.sources(config) if config else ()), daemon.check(state, config)]
