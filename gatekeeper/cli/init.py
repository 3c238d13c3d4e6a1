"""`init`: writing a first configuration."""

import os
import secrets
from pathlib import Path

import click

from gatekeeper.cli import options
from gatekeeper.cli.options import say, warn
from gatekeeper.config import discovery, presets
from gatekeeper.config.discovery.machine import Machine
from gatekeeper.config.discovery.search import Search
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import UsageError
from gatekeeper.tools.init import starter


@click.command()
@click.argument("file", default="gatekeeper.yaml")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@click.option("--list-presets", is_flag=True, help="Only list the presets and their parameters.")
@options.state_dir
def init(file: str, force: bool, list_presets: bool, state: StateDir) -> None:
    """Write a first configuration, with the registries that this machine uses.

    FILE is gatekeeper.yaml by default, and - is standard output.
    """
    if list_presets:
        click.echo("\n\n".join(_describe_preset(name, path) for name, path in presets.built_in().items()))
        return
    machine = Machine.of_caller()
    found = {preset: discovery.discover(preset, machine) for preset in discovery.FINDERS}
    search = Search(machine)
    text = starter.configuration(found, starter.find_proxy(search), search.found.notes)
    if file == "-":
        click.echo(text, nl=False)
        return
    _write(Path(file), text, force)
    for name, findings in (*found.items(), ("proxy", search.found)):
        for note in findings.notes:
            warn(f"{name}: {note}")
    allowed = ", ".join(preset for preset, findings in found.items() if findings.uses(preset))
    say(f"Wrote {file}. " + (f"It allows downloads for: {allowed}." if allowed else "It allows nothing."))


def _write(path: Path, text: str, force: bool) -> None:
    """Create the file. A link is replaced and never followed: a sandbox may have left it there."""
    if os.path.isdir(path):  # noqa: PTH112 - Path's raises for a closed folder
        raise UsageError(f"{path} is a folder; name a file, such as {path / 'gatekeeper.yaml'}")
    if force and os.path.exists(path) and not (path.is_file() or path.is_symlink()):  # noqa: PTH110
        raise UsageError(f"{path} is not a regular file; for standard output, write -")
    draft = path.with_name(f".gatekeeper-{secrets.token_hex(8)}") if force else path
    try:
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
        draft.replace(path)
    except FileExistsError:
        raise UsageError(f"{path} exists; replace it with --force, or name another file") from None
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _describe_preset(name: str, path: Path) -> str:
    head, _ = presets.read(path)
    lines = [f"{name}: {head.description}"]
    for key, parameter in head.parameters.items():
        remarks = ["required"] if parameter.required else []
        remarks += [f"default: {', '.join(parameter.default)}"] if parameter.default else []
        remarks += [f"none if {parameter.default_unless} is given"] if parameter.default_unless else []
        remarks += [f"needs {', '.join(parameter.needs)}"] if parameter.needs else []
        lines.append(f"  {key:<15} {parameter.description}" + (f" ({'; '.join(remarks)})" if remarks else ""))
    return "\n".join(lines)
