"""The registries of Yarn: version 1, which also reads npm's settings, and Berry, which does not."""

import re

from gatekeeper.config.discovery.findings import Location
from gatekeeper.config.discovery.search import Search, Setting, settings
from gatekeeper.config.document import plain_value

_LINE = re.compile(r"""^["']?((?:@[\w.-]+:)?registry)["']?[ \t]+["']?([^\s"']+)""", re.MULTILINE)
_VARIABLE = re.compile(r"\$\{(\w+)(?::?-([^}]*))?\}")
# Corepack's `yarn` would download a Yarn that it does not have.
_OFFLINE = dict.fromkeys(("COREPACK_ENABLE_NETWORK", "COREPACK_DEFAULT_TO_LATEST", "YARN_ENABLE_TELEMETRY"), "0")


def find(search: Search, mirror: Location | None, *, is_npm_set: bool) -> None:
    """Add Yarn's registries. Where npm is given one and Yarn is not, Yarn gets that `mirror`, and not its default."""
    machine = search.machine
    old_file, new_file = machine.home / ".yarnrc", machine.home / ".yarnrc.yml"
    old = {key: Setting(value, str(old_file)) for key, value in _LINE.findall(search.text(old_file))}
    new = search.parsed(new_file, plain_value, "YAML")

    def add(setting: Setting | None) -> Location | None:
        if setting is None:
            return None
        value = _VARIABLE.sub(lambda match: machine.environment.get(match[1]) or match[2] or "", setting.value)
        return search.add(setting._replace(value=value))

    written = old.pop("registry", None), next(iter(settings(new, new_file, "npmRegistryServer")), None)
    classic = search.variable("YARN_REGISTRY", "yarn_registry") or written[0]
    berry = search.variable("YARN_NPM_REGISTRY_SERVER") or written[1]
    search.export("YARN_REGISTRY", [add(classic)])
    search.export("YARN_NPM_REGISTRY_SERVER", [add(berry) if berry else mirror])
    for key, setting in old.items():
        place = add(setting)
        if f"npm_config_{key}" not in search.found.variables:
            search.export(f"npm_config_{key}", [place])
    if list(filter(None, map(add, settings(new, new_file, "npmScopes", "*", "npmRegistryServer")))):
        search.note(f"no variable can carry the scopes of {new_file}; a sandbox's Yarn needs them in the project's")
    if not (is_npm_set or (classic and berry)):
        search.add(_default(search, {"registry": classic, "npmRegistryServer": berry}))


def _default(search: Search, known: dict[str, Setting | None]) -> Setting:
    """Each version of Yarn answers to one of the keys, and fails or says `undefined` to the other."""
    machine = search.machine
    kept = {name: machine.environment[name] for name in {"COREPACK_HOME", "XDG_CACHE_HOME"} & set(machine.environment)}
    answers = (machine.ask(["yarn", "config", "get", key], kept | _OFFLINE) for key in known if not known[key])
    return Setting(next((answer for answer in answers if "://" in answer), ""), "Yarn's default")
