"""Filling in the templates. Every plain string that one prints passes `text.visible`, and is then escaped as HTML."""

import time
from importlib import resources
from typing import Any, get_args
from urllib.parse import unquote

import jinja2
from msgspec.structs import replace

from gatekeeper.core.text import counted, span, visible
from gatekeeper.display import request
from gatekeeper.display.body import unseen_traffic
from gatekeeper.display.status import status_of
from gatekeeper.notify.page.body import gist_of
from gatekeeper.policy.approval import State, Step, timestamp

_OFFERED_SECONDS = (300, 900, 3600, 4 * 3600, 8 * 3600, 86400)


class Templates:
    """The page's templates and its stylesheet."""

    def __init__(self, **constants: object) -> None:
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__),
            autoescape=True,
            undefined=jinja2.StrictUndefined,
            finalize=lambda value: visible(value) if type(value) is str else value,
            auto_reload=False,
            trim_blocks=True,
            lstrip_blocks=True,
        )
        environment.globals.update(constants, states=get_args(State))
        environment.filters.update(
            counted=counted,
            decoded=_decoded,
            destination=request.destination_of,
            gist=gist_of,
            headers=request.headers_of,
            labels=request.listed,
            roughly=roughly,
            shortened=shortened,
            span=span,
            spans=_spans,
            status=status_of,
            step=_step,
            login=request.login_of,
            target=request.target_of,
            time=_time,
            unseen_traffic=unseen_traffic,
            verb=request.verb_of,
            who=request.on_behalf_of,
        )
        environment.tests.update(routine=lambda header: request.is_routine(*header))
        # All are read now, so that an upgrade on disk cannot mix new templates with the code that is running.
        self._templates = {name: environment.get_template(name) for name in environment.list_templates(["html"])}
        self.style = resources.files(__package__).joinpath("templates/style.css").read_text()

    def render(self, name: str, **content: Any) -> str:
        return self._templates[name].render(now=time.time(), **content)


def roughly(seconds: float) -> str:
    """A duration, rounded down."""
    for unit, size, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 1)):
        if seconds >= size * least:
            return f"{seconds // size:.0f} {unit}"
    return f"{max(0, int(seconds))} s"


def shortened(text: str, limit: int) -> str:
    """Leaves out the middle of a long text, since both ends tell a path or a name from its neighbours."""
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-(limit // 2) :]}"


def _decoded(url: str) -> list[str]:
    """The path and each parameter, if that is easier to read than the URL."""
    target = request.target_of(url)
    if "%" not in target and "&" not in target:
        return []
    return [unquote(target.partition("?")[0], errors="backslashreplace"), *request.query_of(url)]


def _spans(longest: float) -> list[float]:
    return [*(seconds for seconds in _OFFERED_SECONDS if seconds < longest), longest]


def _step(step: Step) -> str:
    words = str(replace(step, time=None))
    return words[0].upper() + words[1:]


def _time(seconds: float) -> str:
    return timestamp(seconds)[:-1].replace("T", " ") + " UTC"
