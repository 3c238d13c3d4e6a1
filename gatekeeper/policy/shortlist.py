"""Finding the few of a host's many rules that could fit a path or a repository."""

from collections.abc import Iterable, Iterator, Sequence

from gatekeeper.policy.globs import Globs
from gatekeeper.policy.rules import Rule

_FEW = 8


class _Tree:
    def __init__(self) -> None:
        self._rules: dict[tuple[str, ...], list[Rule]] = {}
        self._depth = 0

    def add(self, globs: Globs, rule: Rule) -> None:
        for beginning in globs.beginnings():
            self._rules.setdefault(beginning, []).append(rule)
            self._depth = max(self._depth, len(beginning))

    def find(self, text: str) -> Iterator[Rule]:
        segments = tuple(text.casefold().split("/", self._depth))
        for length in range(min(len(segments), self._depth) + 1):
            yield from self._rules.get(segments[:length], ())


class Shortlist:
    """`rules` are in order of name, and so is what it finds."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._by_path, self._by_repository = _Tree(), _Tree()
        self._always = []
        for rule in rules:
            if len(rules) > _FEW and rule.repositories is not None:
                self._by_repository.add(rule.repositories, rule)
            elif len(rules) > _FEW and rule.paths is not None:
                self._by_path.add(rule.paths, rule)
            else:
                self._always.append(rule)
        self._is_all = len(self._always) == len(rules)

    def find(self, path: str, repository: str | None) -> Iterable[Rule]:
        if self._is_all:
            return self._always
        found = {
            *self._always,
            *self._by_path.find(path),
            *(self._by_repository.find(repository) if repository else ()),
        }
        return sorted(found, key=lambda rule: rule.name)
