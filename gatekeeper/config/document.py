"""From a file's bytes to YAML nodes, which know their lines."""

import codecs
import re

import yaml

_MAX_DEPTH = 32
_LINE_END = re.compile("\r\n?|[\n\x85\u2028\u2029]")  # as YAML counts them
_ODD_INDENT = re.compile(r"^(?:[ -]|\w+:)*([^\S\x00-\x7f])")
_TAG_ADVICE = "YAML reads a leading ! as a tag; put the value in quotes"
_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "seq", "map")}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_ENCODINGS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Problem(Exception):
    """One thing wrong with the file."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line
        self.cause = cause


def parse(data: bytes) -> yaml.Node | None:
    """The file's root node; None if it holds nothing but comments."""
    text = _decode(data)
    if forbidden := yaml.reader.Reader.NON_PRINTABLE.search(text):
        line = len(_LINE_END.split(text[: forbidden.start()]))
        raise Problem(line, f"control character U+{ord(forbidden[0]):04X}; save the file as UTF-8 text")
    try:
        _check_events(text)
        node: yaml.Node | None = yaml.compose(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error, text) from None
    return node


def odd_space(character: str) -> str:
    return f"U+{ord(character):04X} is a no-break space or the like; type a plain space"


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _ENCODINGS if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = len(_LINE_END.split(error.object[: error.start].decode(encoding, errors="replace")))
        raise Problem(line, "these bytes are not UTF-8; save the file as UTF-8") from None


def _check_events(text: str) -> None:
    """Refuse what the composer would mishandle.

    It recurses without a limit, and it drops a lone `!`, which would turn `when: ! x` into `when: x`.
    """
    depth = 0
    for event in yaml.parse(text, Loader=_Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        line = event.start_mark.line + 1 if event.start_mark else 1
        if depth > _MAX_DEPTH:
            raise Problem(line, f"nested more than {_MAX_DEPTH} deep")
        if (tag := getattr(event, "tag", None)) and tag not in _STANDARD_TAGS:
            raise Problem(line, _TAG_ADVICE)


def _syntax_problem(error: yaml.MarkedYAMLError, text: str) -> Problem:
    lines = _LINE_END.split(text.rstrip("\r\n"))
    mark = error.problem_mark or error.context_mark
    number = min(mark.line + 1 if mark else 1, len(lines))
    # Such a space is text to YAML, so the error may show only on a later line.
    for earlier in range(number, max(number - 2, 0), -1):
        if odd := _ODD_INDENT.match(lines[earlier - 1]):
            return Problem(earlier, odd_space(odd[1]))
    cause = f"not valid YAML: {error.problem}"
    if error.context == "while scanning an alias":
        cause = 'a host or pattern that starts with * needs quotes, as in "*.example.test"'
    elif (error.context or "").endswith("a tag") or "tag handle" in (error.problem or ""):
        cause = _TAG_ADVICE
    elif re.search(r"[\[,] *[^\s\"',]*\$\{", lines[number - 1]):
        cause = 'inside [ ], a value with ${...} needs quotes, as in ["/repos/${labels.repo}/**"]'
    elif lines[number - 1].startswith("```"):
        cause = "this line is a Markdown fence, not YAML; remove it"
    elif "single document" in (error.context or ""):
        cause = "a second YAML document starts here; the file must hold only one"
    elif "\t" in lines[number - 1]:
        cause += "; indent with spaces, not tabs"
    elif error.context and error.context_mark:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    return Problem(number, cause)
