"""Text for people: a sandbox's own made safe to show, counts and durations."""

import re
import unicodedata

# Printable to Python, and drawn as nothing: joiners, fillers, variation selectors and the blank braille pattern.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\ufffc\U000e0100-\U000e01ef]"
)
_RIGHT_TO_LEFT = ("R", "AL", "AN")
_MARKS_IN_A_ROW = 3  # a pointed Hebrew letter can have three
# In the letters of _class_of. Quotes, slashes and the like end a phrase, so that fields keep their order.
_PHRASE = re.compile(r"r[rm]*+(?:,? (?:0++(?:,0++)*+,? )?r[rm]*+)*+")


def printable(text: str) -> str:
    """Escape control, bidirectional and other invisible characters, which could drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def visible(text: str) -> str:
    """Text for an approver. It also escapes what a display would hide or pile up, and isolates right-to-left text."""
    text = printable(text)
    if text.isascii():
        return text
    shown, marks = [], 0
    for c in text:
        marks = marks + 1 if unicodedata.category(c) in ("Mn", "Me") else 0
        hides = marks > _MARKS_IN_A_ROW or _BLANK.match(c)
        shown.append(c.encode("unicode_escape").decode() if hides else c)
    return _isolated("".join(shown))


def _isolated(text: str) -> str:
    """Put each right-to-left phrase between FSI and PDI (Unicode's UAX #9), so that nothing outside it can move."""
    classes = text.translate({ord(c): _class_of(c) for c in set(text)})
    parts, done = [], 0
    for phrase in _PHRASE.finditer(classes):
        parts += [text[done : phrase.start()], "\u2068", text[phrase.start() : phrase.end()], "\u2069"]
        done = phrase.end()
    return "".join([*parts, text[done:]])


def _class_of(c: str) -> str:
    direction = unicodedata.bidirectional(c)
    if direction in _RIGHT_TO_LEFT:
        return "r"
    if direction == "NSM":
        return "m"
    return "0" if direction == "EN" else "," if c in ",.!?\u060c" else " " if c == " " else "x"


def clipped(text: str, limit: int) -> str:
    """Cut text to a length, saying how much is missing."""
    if len(text) <= limit:
        return text
    return f"{text[:limit]}...[{len(text) - limit} more characters]"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def dollars(millionths: int) -> str:
    """To the cent, but for an amount that is less than one."""
    return f"${millionths / 1e6:.6f}".rstrip("0") if 0 < millionths < 10_000 else f"${millionths / 1e6:,.2f}"


def inexact_calls_note(estimated: int, incomplete: int, unpriced: int) -> str:
    """What follows a sum of calls to models, if some of them are not counted exactly."""
    counts = {"estimated": estimated, "counted only in part": incomplete, "with no price": unpriced}
    notes = ", ".join(f"{count} {words}" for words, count in counts.items() if count)
    return f" ({notes})" if notes else ""


def span(seconds: float) -> str:
    """A duration as the configuration would have it."""
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= size and seconds % size == 0:
            return f"{seconds / size:g}{unit}"
    return f"{seconds:g}s"
