"""From a file's bytes to YAML nodes, which know their lines."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

NULL = "tag:yaml.org,2002:null"
MAX_VALUES = 2_000_000

_MAX_DEPTH = 32
_FREE_VALUES = 50_000  # that any file may expand to
_MAX_GROWTH = 30  # how many more its aliases may make for each value that is written
_VALUE_CHARACTERS = 256  # a longer text counts as several values
_LONGEST_LINE = 1000  # of which only this much is searched for the cause of an error
_MERGE = "tag:yaml.org,2002:merge"
_LINE_END = re.compile("\r\n?|[\n\x85\u2028\u2029]")  # as YAML counts them
_ODD_INDENT = re.compile(r"^(?:[ -]|\w+:)*([^\S\x00-\x7f])")
_TAG_ADVICE = "YAML reads a leading ! as a tag; put the value in quotes"
# What a line that YAML cannot read often looks like, and what to do about it.
_SLIPS = (
    (r"^(?:<{7}|={7}|>{7})", "this line is left from a merge conflict"),
    (r"^\s*(?://|;)", "a comment starts with #"),
    (r"^\s*-[A-Za-z_]+:", "put a space after the dash"),
    (r"^[ -]*[a-z_]+:[^\s/:]", "put a space after the colon"),
    (r"^[ -]*\w+: +[`@%]", "put a value that starts with this character in quotes"),
    (r"^[ -]*\w+: +[^\s\"'\[{#&][^#]*:(?:\s|$)", "put a value with ': ' in quotes, or on the lines below a >"),
    (r"""^[ -]*\w+: +("[^"]*"|'[^']*') +[^\s#]""", "put the whole value in quotes, or on the lines below a >"),
    (r"[\[,] *(?::|[^\s\"',\[\]{}]+[\[{])", "inside [ ], a value needs quotes if it has a bracket or starts with ':'"),
)
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Problem(Exception):
    """One thing wrong with the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line
        self.cause = cause

    @classmethod
    def at(cls, node: yaml.Node, cause: str) -> "Problem":
        return cls(node.start_mark.line + 1, cause)


class TooLarge(Problem):
    """The file is past a bound. The cause quotes nothing of it."""


def parse(data: bytes) -> yaml.Node | None:
    """The file's root node, with its merge keys (`<<`) resolved; None if it holds nothing but comments."""
    try:
        written = _check_events(data)
        documents = (root for root in yaml.compose_all(data, Loader=_Loader) if root.tag != NULL)
        node: yaml.Node | None = next(documents, None)
        second = next(documents, None)
    except yaml.reader.ReaderError as error:
        raise _encoding_problem(error, data) from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error, data.decode("utf-8-sig", errors="replace")) from None
    if second is not None:
        raise Problem.at(second, "a second YAML document starts here; the file must hold only one")
    most = _most_values(written)
    if node is not None and b"<" in data:
        _Merger(most).resolve_all(node)
    if node is not None and b"&" in data:
        _expanded_size(node, {}, most, 0)
    return node


def check_bounds(data: bytes) -> None:
    """For a file that is read in another way. Raises Problem, whose cause quotes nothing, or YAMLError."""
    try:
        most = _most_values(_check_events(data))
        for root in yaml.compose_all(data, Loader=_Loader):
            _expanded_size(root, {}, most, 0)
    except yaml.MarkedYAMLError as error:
        if isinstance(problem := _syntax_problem(error, data.decode(errors="replace")), TooLarge):
            raise problem from None
        raise


def _most_values(written: int) -> int:
    return min(MAX_VALUES, _FREE_VALUES + _MAX_GROWTH * written)


def plain_value(text: str) -> Any:
    """Another program's YAML file as `yaml.safe_load` gives it, within our bounds. The ValueError quotes nothing."""
    try:
        node = parse(text.encode())
        return None if node is None else yaml.constructor.SafeConstructor().construct_document(node)
    except Problem as problem:
        cause = problem.cause if isinstance(problem, TooLarge) else "not valid YAML"
        raise ValueError(f"{cause} at line {problem.line}") from None
    except yaml.YAMLError:
        raise ValueError("not valid YAML") from None


def _expanded_size(node: yaml.Node, sizes: dict[yaml.Node, int], most: int, depth: int) -> int:
    """How many values a node stands for once its aliases are written out. Each node is looked at once."""
    if isinstance(node, yaml.ScalarNode):
        return _weight(node.value)
    is_list = isinstance(node, yaml.SequenceNode)
    if sizes.get(node) == 0 or depth > 2 * _MAX_DEPTH:
        what = "list" if is_list else "mapping"
        raise TooLarge.at(node, f"this {what} contains itself, or is nested more than {_MAX_DEPTH} deep")
    if node not in sizes:
        sizes[node] = 0  # until it is known
        children = node.value if is_list else [child for pair in node.value for child in pair]
        sizes[node] = 1 + sum(_expanded_size(child, sizes, most, depth + 1) for child in children)
        if sizes[node] > most:
            raise _too_many(node, most)
    return sizes[node]


def _weight(text: str) -> int:
    return 1 + len(text) // _VALUE_CHARACTERS


def _too_many(node: yaml.Node, most: int) -> Problem:
    return TooLarge.at(node, f"through its aliases the file expands to more than {most} values")


def items(node: yaml.Node) -> Iterator[yaml.Node]:
    """A list's items, or a lone value. A list inside the list, as an alias gives, adds its own items."""
    pending = [(node, 0)]
    for _ in range(MAX_VALUES):
        if not pending:
            return
        item, depth = pending.pop()
        if not isinstance(item, yaml.SequenceNode):
            yield item
        elif depth < _MAX_DEPTH:
            pending += [(child, depth + 1) for child in reversed(item.value)]
        else:
            raise Problem.at(item, f"this list contains itself, or is nested more than {_MAX_DEPTH} deep")
    raise Problem.at(node, f"the file expands to more than {MAX_VALUES} values")


def odd_space(character: str) -> str:
    return f"U+{ord(character):04X} is a no-break space or the like; type a plain space"


class _Merger:
    """Replaces each `<<` with the pairs that it adds. PyYAML's own way hides a repeated key, and has no bounds."""

    def __init__(self, most: int) -> None:
        self._most = self._allowance = most

    def resolve_all(self, root: yaml.Node) -> None:
        pending, seen = [root], set()
        while pending:
            if (node := pending.pop()) in seen or isinstance(node, yaml.ScalarNode):
                continue
            seen.add(node)
            if isinstance(node, yaml.MappingNode):
                self._resolve(node, 0)
                pending += [value for _, value in reversed(node.value)]
            else:
                pending += reversed(node.value)

    def _resolve(self, node: yaml.MappingNode, depth: int) -> None:
        merges = [pair for pair in node.value if pair[0].tag == _MERGE]
        if not merges:
            return
        key, merged = merges[-1]
        if len(merges) > 1:
            raise Problem.at(key, "repeated key '<<'; write one, with a list, as in <<: [*first, *second]")
        if depth >= _MAX_DEPTH:
            raise Problem.at(key, f"'<<' is nested more than {_MAX_DEPTH} deep, or merges a mapping into itself")
        pairs = [pair for pair in node.value if pair[0] is not key]
        self._allowance -= _listed_size(merged, self._allowance)
        if self._allowance < 0:
            raise _too_many(key, self._most)
        for other in dict.fromkeys(items(merged)):
            if other.tag == NULL:
                continue
            if not isinstance(other, yaml.MappingNode):
                raise Problem.at(key, "'<<' merges keys and values; to add to a list, write the alias as an item")
            self._resolve(other, depth + 1)
            self._allowance -= len(pairs) + len(other.value)
            if self._allowance < 0:
                raise _too_many(key, self._most)
            given = {_name(name) for name, _ in pairs}
            pairs[:0] = [pair for pair in other.value if _name(pair[0]) not in given]
        node.value = pairs


def _listed_size(node: yaml.Node, most: int) -> int:
    """How many nodes `items` would go through, or some number past `most`."""
    pending, count = [(node, 0)], 1
    while pending and count <= most:
        item, depth = pending.pop()
        if isinstance(item, yaml.SequenceNode):
            if depth >= _MAX_DEPTH:
                break  # `items` refuses it here
            pending += [(child, depth + 1) for child in reversed(item.value)]
            count += len(item.value)
    return count


def _name(key: yaml.Node) -> object:
    return key.value if isinstance(key, yaml.ScalarNode) else key


def _encoding_problem(error: yaml.reader.ReaderError, data: bytes) -> Problem:
    line = len(_LINE_END.split(data[: error.position].decode(errors="replace")))
    if "not allowed" in error.reason:
        return Problem(line, f"control character U+{error.character:04X}; save the file as UTF-8 text")
    return Problem(line, "these bytes are not UTF-8; save the file as UTF-8")


def _check_events(data: bytes) -> int:
    """Count the values that are written, and refuse what the composer would mishandle.

    It recurses without a limit, and it drops a lone `!`, which would turn `when: ! x` into `when: x`.
    """
    depth = written = 0
    for event in yaml.parse(data, Loader=_Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        line = event.start_mark.line + 1 if event.start_mark else 1
        if depth > _MAX_DEPTH:
            raise TooLarge(line, f"nested more than {_MAX_DEPTH} deep")
        if (tag := getattr(event, "tag", None)) and tag not in _STANDARD_TAGS:
            raise Problem(line, _TAG_ADVICE)
        if isinstance(event, yaml.ScalarEvent):  # an alias earns nothing
            written += _weight(event.value)
    return written


def _syntax_problem(error: yaml.MarkedYAMLError, text: str) -> Problem:
    lines = [line[:_LONGEST_LINE] for line in _LINE_END.split(text.rstrip("\r\n"))]
    mark = error.problem_mark or error.context_mark
    number = min(mark.line + 1 if mark else 1, len(lines))
    if "nesting depth" in (error.problem or ""):  # libyaml's scanner runs ahead of `_check_events`
        return TooLarge(number, f"nested more than {_MAX_DEPTH} deep")
    # Such a space is text to YAML, so the error may show only on a later line.
    for earlier in range(number, max(number - 2, 0), -1):
        if odd := _ODD_INDENT.match(lines[earlier - 1]):
            return Problem(earlier, odd_space(odd[1]))
    cause = f"not valid YAML: {error.problem}"
    if error.context == "while scanning an alias":
        cause = 'a host or pattern that starts with * needs quotes, as in "*.example.test"'
    elif "undefined alias" in (error.problem or ""):
        cause = "no anchor (&name) has this alias's name; it must stand above the alias, in the same file"
    elif (error.context or "").endswith("a tag") or "tag handle" in (error.problem or ""):
        cause = _TAG_ADVICE
    elif re.search(r"[\[,] *[^\s\"',]*\$\{", lines[number - 1]):
        cause = 'inside [ ], a value with ${...} needs quotes, as in ["/repos/${labels.repo}/**"]'
    elif lines[number - 1].startswith("```"):
        cause = "this line is a Markdown fence, not YAML; remove it"
    elif "\t" in lines[number - 1]:
        cause += "; indent with spaces, not tabs"
    elif slip := _slip(lines, number):
        return Problem(slip[0], f"{cause}; {slip[1]}")
    elif error.context and error.context_mark:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    return Problem(number, cause)


def _slip(lines: list[str], number: int) -> tuple[int, str] | None:
    """A line and its cure. YAML may notice a mistake only on the next line."""
    for earlier in range(number, max(number - 2, 0), -1):
        for pattern, cure in _SLIPS:
            if re.search(pattern, lines[earlier - 1]):
                return earlier, cure
    return None
