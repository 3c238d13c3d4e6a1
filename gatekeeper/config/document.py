"""From a file's bytes to YAML nodes, which know their lines."""

import codecs

import yaml

_MAX_DEPTH = 32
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
        line = text.count("\n", 0, forbidden.start()) + 1
        raise Problem(line, f"control character U+{ord(forbidden[0]):04X}; save the file as UTF-8 text")
    try:
        _check_depth(text)
        node: yaml.Node | None = yaml.compose(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_problem(error, text) from None
    return node


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in _ENCODINGS if data.startswith(mark)), "utf-8-sig")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Problem(line, "these bytes are not UTF-8; save the file as UTF-8") from None


def _check_depth(text: str) -> None:
    # The C composer recurses without a limit.
    depth = 0
    for event in yaml.parse(text, Loader=_Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > _MAX_DEPTH and event.start_mark:
            raise Problem(event.start_mark.line + 1, f"nested more than {_MAX_DEPTH} deep")


def _syntax_problem(error: yaml.MarkedYAMLError, text: str) -> Problem:
    lines = text.splitlines() or [""]
    mark = error.problem_mark or error.context_mark
    number = min(mark.line + 1 if mark else 1, len(lines))
    cause = f"not valid YAML: {error.problem}"
    if error.context == "while scanning an alias":
        cause = 'a host that starts with * needs quotes, as in "*.example.test"'
    elif "single document" in (error.context or ""):
        cause = "a second YAML document starts here; the file must hold only one"
    elif "\t" in lines[number - 1]:
        cause += "; indent with spaces, not tabs"
    elif error.context and error.context_mark:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    return Problem(number, cause)
