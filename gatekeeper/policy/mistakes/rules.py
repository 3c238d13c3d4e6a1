"""The mistakes in one rule."""

from collections.abc import Iterator
from typing import NamedTuple

from gatekeeper.policy.cel import variables
from gatekeeper.policy.cel.conditions import Condition, ConditionError, variables_in
from gatekeeper.policy.cel.syntax import chain
from gatekeeper.policy.inspectors import git
from gatekeeper.policy.inspectors.git import PUSH_VARIABLES
from gatekeeper.policy.mistakes import patterns
from gatekeeper.policy.mistakes.constants import constant_parts
from gatekeeper.policy.mistakes.possibility import Possibilities
from gatekeeper.policy.patterns.globs import Globs
from gatekeeper.policy.rules.rule import Rule


class Mistake(NamedTuple):
    """A part of a rule that cannot match. `opens` says that it lets more through than the author meant."""

    key: str
    cause: str
    opens: bool


def mistakes(rule: Rule, *, only_opening: bool = False) -> list[Mistake]:
    """A rule's mistakes. Where a value is misspelt, the contradictions that follow from it are left out."""
    stops = rule.action != "allow"
    found = [Mistake(key, cause, True) for key, cause in _exclusions(rule)]
    if stops or not only_opening:
        found = found or [Mistake(key, cause, stops) for key, cause in _dead_items(rule)]
    if rule.condition is not None:
        for cause, helps_match in constant_parts(rule.condition.tree):
            found.append(Mistake("when", cause, helps_match is None or helps_match != stops))
    if stops or not only_opening:
        is_live = stops and not (rule.condition and _is_switched_off(rule.condition))
        if not found or (is_live and not any(each.opens for each in found)):
            found += [Mistake(key, cause, is_live) for key, cause in _contradictions(rule)]
    return [each for each in dict.fromkeys(found) if each.opens or not only_opening]


def _exclusions(rule: Rule) -> Iterator[tuple[str, str]]:
    """Find items with `!`. A list such as ["*", "!main"] would match main, whatever the rule's action."""
    spec = rule.spec
    listed = [("users", text) for text in spec.users or ()]
    if spec.git is not None:
        listed += [("git", text) for text in (*spec.git.repos, *(spec.git.push or ()), *spec.git.options)]
    for key, text in listed:
        if text.startswith("!"):
            yield key, patterns.exclusion(text, rule.action)


def _dead_items(rule: Rule) -> Iterator[tuple[str, str]]:
    spec = rule.spec
    found = [
        *(("hosts", patterns.host(text)) for text in spec.hosts),
        *(("methods", variables.listed_method(text)) for text in spec.methods or ()),
        *(("paths", patterns.path(text)) for text in spec.paths or ()),
        *(("users", patterns.user(text)) for text in spec.users or ()),
        *(("labels", patterns.label(text)) for text in spec.labels.values()),
    ]
    if spec.git is not None and rule.repositories is not None:
        for text, pattern in zip(spec.git.repos, rule.repositories.patterns, strict=True):
            found.append(
                ("git", patterns.repository(text, spec.hosts) or patterns.forge_repository(pattern, spec.hosts))
            )
        found += [("git", patterns.ref(text)) for text in spec.git.push or ()]
    return ((key, cause) for key, cause in found if cause)


def _contradictions(rule: Rule) -> Iterator[tuple[str, str]]:
    spec, possible = rule.spec, Possibilities(rule)
    if not possible.can_hold():
        scope = " with the rule's `methods`, `paths`, `hosts`, `ports` and `users`" * possible.can_hold(anywhere=True)
        if scope and spec.role and "postgres.user" in rule.reads:
            scope = f" for '{spec.role}', the credential's role, which is the only one that the rule matches"
        yield "when", f"the condition is never true{scope}"
    if "push" in rule.body_parts and spec.methods and "POST" not in spec.methods and not (spec.git and spec.git.fetch):
        yield "methods", "a push is a POST, so this can match no push; leave `methods` out"
    elif rule.is_for_git and spec.methods and {"GET", "HEAD", "POST"}.isdisjoint(spec.methods):
        yield "methods", "git uses only GET and POST, so this can match nothing; leave `methods` out"
    if rule.is_for_git and spec.paths and not any(map(_may_be_gits, spec.paths)):
        yield (
            "paths",
            f"git's requests end in info/refs, {git.FETCH} or {git.PUSH}; use `git.repos` in place of `paths`",
        )
    if rule.condition is not None and rule.action != "allow":
        yield from _hidden_alternatives(rule, rule.condition)


def _may_be_gits(pattern: str) -> bool:
    last = pattern.rstrip("/").rpartition("/")[2]
    return "${" in last or any(Globs([last], "ref", loose=True).match(end, {}) for end in ("refs", git.FETCH, git.PUSH))


def _hidden_alternatives(rule: Rule, condition: Condition) -> Iterator[tuple[str, str]]:
    """Find a side of || that cannot match, since a git variable on another keeps the rule to git's requests."""
    for side in map(variables_in, chain(condition.tree, "_||_")):
        if rule.spec.git is None and rule.is_for_git and not any(name.startswith("git.") for name in side):
            kept = "git's requests"
        elif rule.refs is None and condition.reads & PUSH_VARIABLES and not side & PUSH_VARIABLES:
            kept = "pushes"
        else:
            continue
        yield "when", f"one side of || keeps the whole rule to {kept}; give each side a rule of its own"


def _is_switched_off(condition: Condition) -> bool:
    """Whether a condition is false whatever the request, as `when: false` is. That is no mistake."""
    try:
        return not condition.holds({})
    except ConditionError:
        return False
