"""What a guarded container is given, as podman's flags and as parts of an OCI configuration."""

import json
import stat
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError, UsageError
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.linux.files import replace_whole
from gatekeeper.sandbox.containers import hook
from gatekeeper.sandbox.environment import TRUST_BUNDLE, TRUST_VARIABLES


@dataclass(frozen=True)
class Settings:
    """A guarded container's ticket, variables, files and hook."""

    ticket: str  # with the ports to publish
    env: dict[str, str]
    files: dict[str, str]  # from a path in the container to one on the host
    hook: dict[str, Any]

    @staticmethod
    def of(provisions: Provisions, state: StateDir, publish: Sequence[str]) -> "Settings":
        if provisions.ticket is None:
            raise GatekeeperError("the daemon gave no ticket")
        resolver = Path(__file__).with_name("resolv.conf").resolve()  # podman refuses --dns without a network
        return Settings(
            hook.annotation(provisions.ticket, publish),
            dict.fromkeys(TRUST_VARIABLES, TRUST_BUNDLE) | provisions.placeholders,
            {"/etc/resolv.conf": str(resolver), TRUST_BUNDLE: str(state.trust_bundle)},
            hook.definition(state)["hook"],
        )

    def flags(self) -> list[str]:
        for source in self.files.values():
            if ":" in source:
                raise GatekeeperError(f"podman cannot mount {source}, because of the colon in its path")
        return [
            "--network=none",
            "--http-proxy=false",  # or podman copies in the host's proxy variables, passwords and all
            f"--annotation={hook.ANNOTATION}={self.ticket}",
            *(f"--volume={source}:{target}:ro" for target, source in self.files.items()),
            *(f"--env={name}={value}" for name, value in self.env.items()),
        ]

    def as_json(self) -> dict[str, Any]:
        return {
            "args": self.flags(),
            "annotations": {hook.ANNOTATION: self.ticket},
            "env": self.env,
            "mounts": self.mounts(),
            "hooks": {"createRuntime": [self.hook]},
        }

    def mounts(self) -> list[dict[str, Any]]:
        options = ["bind", "ro", "nosuid", "nodev", "noexec"]
        return [
            {"destination": target, "type": "bind", "source": source, "options": options}
            for target, source in self.files.items()
        ]


def amend(bundle: Path, settings: Settings) -> None:
    """Write the settings into a bundle, for a runtime without an engine. Doing it again replaces them."""
    path = bundle / "config.json"
    try:
        config = json.loads(path.read_bytes())
        _merge(config, settings)
        replace_whole(path, json.dumps(config, indent=2).encode() + b"\n", stat.S_IMODE(path.stat().st_mode))
    except OSError as error:
        raise GatekeeperError(f"cannot amend {path}: {error.strerror}") from None
    except KeyError as error:
        raise UsageError(f"{path} is not an OCI configuration: it lacks {error}") from None
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{path} is not an OCI configuration: {error}") from None


def _merge(config: dict[str, Any], settings: Settings) -> None:
    process, linux = config["process"], config["linux"]
    kept = [each for each in process.get("env") or () if each.partition("=")[0] not in settings.env]
    process["env"] = [*kept, *(f"{name}={value}" for name, value in settings.env.items())]
    kept = [each for each in linux.get("namespaces") or () if each["type"] != "network"]
    linux["namespaces"] = [*kept, {"type": "network"}]
    kept = [each for each in config.get("mounts") or () if each["destination"] not in settings.files]
    config["mounts"] = [*kept, *settings.mounts()]
    config["annotations"] = (config.get("annotations") or {}) | {hook.ANNOTATION: settings.ticket}
    hooks = config["hooks"] = config.get("hooks") or {}
    kept = [each for each in hooks.get("createRuntime") or () if not _is_ours(each)]
    hooks["createRuntime"] = [*kept, settings.hook]


def _is_ours(hook: dict[str, Any]) -> bool:
    return "gatekeeper hook " in " ".join([*(hook.get("args") or ()), ""])
