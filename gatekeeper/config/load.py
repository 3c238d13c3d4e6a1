"""Loading a configuration from a file, the files that it includes and their presets, and checking the whole."""

import operator
import os
import shlex
from collections import Counter
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml
from msgspec.structs import replace

from gatekeeper.config import checks, cluster_preset, presets
from gatekeeper.config.problems import Findings, KeyPath, Located, describe, report
from gatekeeper.config.reader import Reader, read_nodes, typed
from gatekeeper.policy import schema

type Check = Callable[[schema.Config], Findings]

TEST_SUFFIXES = (".test.yaml", ".test.yml")
_LISTS, _MAPS = ("rules", "notify"), ("credentials", "people")
_SHAREABLE = ("version", "include", "presets", *_LISTS, *_MAPS)
_MAX_FILES = 20_000
_MAX_DEPTH = 16


class _Place(NamedTuple):
    """The file and key at which a part of the configuration was written."""

    file: Path
    reader: Reader
    key: KeyPath

    def located(self, cause: str, rest: KeyPath = ()) -> Located:
        key = (*self.key, *rest)
        return Located(self.file, self.reader.line(key), describe(key) + cause)


class Assembly:
    """A configuration put together from its files, which remembers where each part was written. Raises UsageError.

    `files` are the main one and those that it includes. `root` is given for a configuration that is only a part of
    its file.
    """

    def __init__(self, path: Path, root: yaml.Node | None = None) -> None:
        self.files: list[Path] = []
        self._parts: dict[str, Any] = {**{name: [] for name in _LISTS}, **{name: {} for name in _MAPS}}
        self._places: dict[KeyPath, _Place] = {}
        self._inputs: dict[str, None] = {}
        self._seen: set[Path] = set()
        self._uses = Counter[str]()
        main = self._add(path, (), root)
        parts = {name: tuple(part) if name in _LISTS else part for name, part in self._parts.items()}
        parts["rules"] = tuple(_with_role(rule, self._parts["credentials"]) for rule in parts["rules"])
        self.config = replace(main, **parts, presets=(), include=tuple(self._inputs))

    def located(self, key: KeyPath, cause: str) -> Located:
        """Trace a key of the assembled configuration back to its file and line."""
        place = self._places.get(key[:2])
        if place is None:
            return self._places[()].located(cause, key)
        if place.key[0] == "presets" and key[0] == "credentials":
            return place.located(cause.removeprefix("file:"))
        if place.key[0] == "presets":
            return place.located(f"rule '{self.config.rules[int(key[1])].name}': {describe(key[2:])}{cause}")
        return place.located(cause, key[2:])

    def _add(self, path: Path, within: tuple[Path, ...], root: yaml.Node | None = None) -> schema.Config:
        self.files.append(path)
        self._seen.add(real := Path(os.path.realpath(path)))
        config, reader = typed(path, root or read_nodes(path), schema.Config)
        config, top = _anchor_paths(config, path.absolute().parent), _Place(path, reader, ())
        self._places.setdefault((), top)
        if within and (foreign := [key for key in reader.keys_at_top() if key not in _SHAREABLE]):
            cause = f"belongs in the main file; an included one may have {', '.join(_SHAREABLE[1:])}"
            raise report(top.located(cause, (key,)) for key in foreign)
        for section in _LISTS:
            for index, item in enumerate(getattr(config, section)):
                self._append(section, item, top._replace(key=(section, index)))
        for section in _MAPS:
            for name, item in getattr(config, section).items():
                place = top._replace(key=(section, name))
                if (first := self._places.setdefault(place.key, place)) is not place:
                    raise report([place.located(f"is already defined in {first.file}")])
                self._parts[section][name] = item
        for index, use in enumerate(config.presets):
            self._expand(use, top._replace(key=("presets", index)))
        for index, text in enumerate(config.include):
            self._include(path.parent / os.path.expanduser(text), top._replace(key=("include", index)), (*within, real))  # noqa: PTH111
        return config

    def _append(self, section: str, item: object, place: _Place) -> None:
        self._places[section, len(self._parts[section])] = place
        self._parts[section].append(item)

    def _expand(self, use: schema.Preset, place: _Place) -> None:
        try:
            file = presets.find(use.use, place.file.parent)
            self._uses[use.name or file.stem] += 1
            repeat = self._uses[file.stem]
            prefix = use.name or (file.stem if repeat == 1 else f"{file.stem}-{repeat}")
            rules, added = cluster_preset.expand(file, use, prefix, place.file.parent, self._parts["credentials"])
        except presets.BadUse as error:
            raise report([place.located(str(error), error.key)]) from None
        if not presets.is_built_in(file):
            self._inputs[str(file.absolute())] = None
        for name, credential in added.items():
            if self._places.setdefault(("credentials", name), place) is not place:
                raise report([place.located(f"there is already a credential '{name}'; give the preset another `name`")])
            self._parts["credentials"][name] = credential
        for rule in rules:
            self._append("rules", rule, place)

    def _include(self, path: Path, place: _Place, within: tuple[Path, ...]) -> None:
        try:
            path.stat()
            found = sorted(filter(_is_configuration, path.iterdir())) if path.is_dir() else [path]
        except OSError as error:
            hint = "; name the folder, without a wildcard" if "*" in path.name else ""
            raise report([place.located(f"cannot read {path}: {error.strerror}{hint}")]) from None
        self._inputs[str(path.absolute())] = None
        for file in found:
            real = Path(os.path.realpath(file))
            if real in within and file is path:
                raise report([place.located(f"{file} includes itself")])
            if len(within) > _MAX_DEPTH or len(self.files) > _MAX_FILES:
                raise report([place.located(f"at most {_MAX_FILES} files can be included, {_MAX_DEPTH} deep")])
            if real not in self._seen:
                if file.is_symlink():
                    self._inputs[str(real)] = None
                self._add(file, within)


def _with_role(rule: schema.Rule, credentials: dict[str, schema.Credential]) -> schema.Rule:
    credential = credentials.get(rule.credential or "")
    return replace(rule, role=credential.username) if credential and rule.protocol == "postgres" else rule


def _is_configuration(path: Path) -> bool:
    name = path.name.lower()
    return name.endswith((".yaml", ".yml")) and not name.endswith(TEST_SUFFIXES) and not name.startswith(".")


def _anchor_paths(config: schema.Config, folder: Path) -> schema.Config:
    def anchored(text: str) -> str:
        return str(folder / os.path.expanduser(text))  # noqa: PTH111 - Path's raises for an unknown user

    def source(text: str) -> str:
        kind, _, where = text.partition(":")
        if kind != "exec":
            return f"file:{anchored(where)}" if kind == "file" else text
        program, *words = shlex.split(where)
        words = [anchored(word) if word.startswith(("./", "../", "~/")) else word for word in words]
        return "exec:" + shlex.join([anchored(program) if "/" in program else program, *words])

    config = replace(config, sandbox=config.sandbox.anchored(folder))
    rules, uses = config.rules, config.presets
    tree = msgspec.json.decode(msgspec.json.encode(replace(config, rules=(), presets=())))
    for (*parents, key), found in config.sources().items():
        reduce(operator.getitem, parents, tree)[key] = source(found.text)
    if config.upstream.ca_files:
        tree["upstream"]["ca_files"] = list(map(anchored, config.upstream.ca_files))
    return replace(msgspec.convert(tree, schema.Config), rules=rules, presets=uses)


def load(path: Path, *more_checks: Check, hub: schema.Hub | None = None) -> schema.Config:
    """Load a configuration, with its paths made absolute. Raises UsageError with a line for each problem.

    `hub` takes the place of the file's.
    """
    return assemble(path, *more_checks, hub=hub).config


def assemble(path: Path, *more_checks: Check, root: yaml.Node | None = None, hub: schema.Hub | None = None) -> Assembly:
    """Load a configuration, and keep where each key was written."""
    assembly = Assembly(path, root)
    assembly.config = replace(assembly.config, hub=hub or assembly.config.hub)
    if findings := [finding for check in (checks.check, *more_checks) for finding in check(assembly.config)]:
        raise report(assembly.located(key, cause) for key, cause in findings)
    return assembly
