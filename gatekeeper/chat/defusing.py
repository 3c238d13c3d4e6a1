"""Making a sandbox's text inert in any chat service: no mention, no link, no way out of a code block."""

import re

from gatekeeper.text import visible

_DOTS = ".\u3002\uff0e\uff61"  # browsers take them all for a dot in a host name
_HOST_DOT = re.compile(
    rf"(?<=\S)[{_DOTS}](?=[^\W\d_]{{2}}|[a-zA-Z]?[^\x00-\x7f])|(?<=\d)[{_DOTS}](?=\d+[{_DOTS}]\d+[{_DOTS}]\d)"
)
_BLANKS = re.compile(r" {13,}")
_LOOKALIKES = str.maketrans({"<": "\u2039", "`": "\u02cb"})


def unmarked(text: str) -> str:
    """For the operator's own words, which need only stay on their line and inside their block."""
    return re.sub(r"\{(?=\{)", "{ ", visible(text).translate(_LOOKALIKES))  # {{ starts a function in Teams


def defused(text: str) -> str:
    text = _BLANKS.sub(lambda run: f" [{len(run[0])} spaces] ", unmarked(text))
    return _HOST_DOT.sub("[.]", text).replace(":/", "[:]/").replace("@", "[@]")


def in_ascii(text: str) -> str:
    """For a URL, where a letter that only looks like another matters."""
    return text.encode("ascii", "backslashreplace").decode()


def excerpt(text: str, limit: int) -> str:
    """The start of a text, defused. It says if there is more, even where defusing has made room."""
    shown = defused(text[: 4 * limit])
    return shown if len(shown) <= limit and len(text) <= 4 * limit else f"{shown[:limit]} [cut]"


def shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]} [cut]"
