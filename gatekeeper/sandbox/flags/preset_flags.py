"""`--preset`: a preset's rules, filled in with this machine's registries."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from gatekeeper.config import cluster_preset, discovery, presets
from gatekeeper.config.discovery.findings import Findings
from gatekeeper.config.discovery.machine import Machine
from gatekeeper.core.errors import UsageError
from gatekeeper.core.text import printable
from gatekeeper.policy import marks, schema
from gatekeeper.sandbox.notices import tell
from gatekeeper.sandbox.spec import Account

type Expanded = tuple[list[schema.Rule], list[str], dict[str, schema.Credential]]


def expand(uses: Sequence[str], workspace: str | None) -> Expanded:
    """The rules, the NAME=VALUE settings that point package managers at the registries, and the credentials."""
    found = _registries(uses, Account.of_caller().host_path(workspace) if workspace else None)
    mirrors = [f"{name}={value}" for each in found.values() for name, value in each.variables.items()]
    credentials: dict[str, schema.Credential] = {}
    return list(_rules(uses, found, credentials)), mirrors, credentials


def _registries(uses: Sequence[str], workspace: Path | None) -> dict[str, Findings]:
    """This machine's registries, for each preset that is given no `hosts`. Notes go to standard error."""
    wanted = [use.use.lower() for use in map(_use, uses) if "hosts" not in use.parameters]
    found = {}
    for name in dict.fromkeys(name for name in wanted if name in discovery.FINDERS):
        found[name] = discovery.discover(name, Machine.of_caller(workspace))
        for note in found[name].notes:
            tell(printable(f"--preset {name}: {note}"))
    return found


def _use(text: str) -> schema.Preset:
    """Read `NAME` or `NAME:KEY=VALUE,KEY=VALUE`. A key that is repeated makes a list."""
    name, _, settings = text.partition(":")
    given: dict[str, tuple[str, ...]] = {}
    for setting in filter(None, settings.split(",")):
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not (equals and value):
            cure = f"; for a list, repeat the key: {list(given)[-1]}={setting}" if given and not equals else ""
            raise UsageError(f"--preset {name}: expected KEY=VALUE after the colon, found '{setting}'{cure}")
        given[key] = (*given.get(key, ()), value)
    credential = given.pop("credential", (None,))[-1]
    try:
        marked = marks.joined(map(marks.name, given.pop("marks", ())))
    except ValueError as error:
        raise UsageError(f"--preset {name}: marks: {error}") from None
    return schema.Preset(name, given, credential=credential, marks=marked)


def _rules(
    uses: Sequence[str], found: Mapping[str, Findings], credentials: dict[str, schema.Credential]
) -> Iterator[schema.Rule]:
    """The presets' own credentials are added to `credentials`."""
    counts = Counter[str]()
    for written in map(_use, uses):
        try:
            file = presets.find(written.use, Path())
            for use in _completed(written, found):
                counts[file.stem] += 1
                suffix = f"-{counts[file.stem]}" if counts[file.stem] > 1 else ""
                rules, added = cluster_preset.expand(file, use, f"--preset {file.stem}{suffix}", Path(), credentials)
                credentials |= added
                yield from rules
        except presets.BadUse as error:
            raise UsageError(f"--preset {written.use}: {error}") from None


def _completed(use: schema.Preset, found: Mapping[str, Findings]) -> list[schema.Preset]:
    """The uses of a preset for the machine's registries, with the flag's own parameters added."""
    name = use.use.lower()
    if name not in found or "hosts" in use.parameters:
        return [use]
    if not (bases := found[name].uses(name)):
        raise presets.BadUse(f"no registry was found on this machine; name one, as in --preset {name}:hosts=HOST")
    if use.credential and len(hosts := {place.host for place in found[name].places["hosts"]}) > 1:
        raise presets.BadUse(f"say which of {', '.join(sorted(hosts))} gets the credential, with hosts=HOST")
    completed = []
    for base in bases:
        added = {key: base.parameters.get(key, ()) + more for key, more in use.parameters.items()}
        completed.append(replace(base, parameters=base.parameters | added, credential=use.credential, marks=use.marks))
    return completed
