"""The token counts in one JSON document from a provider."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import astuple

MOST_TOKENS = 2**32  # in one count, so that no sum or cost outgrows the database's integers
MODEL_CHARACTERS = 256
MODELS = 16  # of one call

Tokens = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
ModelName = Annotated[str, Meta(max_length=MODEL_CHARACTERS)]

_UNFINISHED = ("queued", "in_progress")


class Usage(Struct, frozen=True, omit_defaults=True):
    """What one model used. `input` and `output` are totals, of which the other counts of tokens are parts."""

    input: Tokens = 0
    output: Tokens = 0
    cache_read: Tokens = 0
    cache_write: Tokens = 0
    cache_write_1h: Tokens = 0  # a part of `cache_write`
    input_audio: Tokens = 0
    input_image: Tokens = 0
    output_audio: Tokens = 0
    output_image: Tokens = 0
    searches: Tokens = 0

    @property
    def tokens(self) -> int:
        return self.input + self.output

    def plus(self, other: "Usage") -> "Usage":
        return Usage(*(min(a + b, MOST_TOKENS) for a, b in zip(astuple(self), astuple(other), strict=True)))


class Report(Struct, frozen=True):
    """What a reply says was used. `others` is what further models did for the same call."""

    usage: Usage
    model: ModelName | None = None
    tier: ModelName | None = None  # such as `priority` or `fast`, which have prices of their own
    is_final: bool = False
    response: ModelName | None = None  # the id by which a later call can continue from it
    others: Annotated[tuple[tuple[ModelName, Usage], ...], Meta(max_length=MODELS)] = ()


class _Choice(Struct):
    finish_reason: Any = None
    finish: Any = msgspec.field(default=None, name="finishReason")


class ReplyDocument(Struct):
    """The members that matter of a reply, or of one of its events. The rest are skipped unread."""

    type: Any = None
    id: Any = None
    status: Any = None
    error: Any = None
    model: Any = None
    service_tier: Any = None
    usage: dict[str, Any] | None = None
    choices: list[_Choice] | None = None
    message: "ReplyDocument | str | None" = None
    response: "ReplyDocument | None" = None
    candidates: list[_Choice] | None = None
    metadata: dict[str, Any] | None = msgspec.field(default=None, name="usageMetadata")
    version: Any = msgspec.field(default=None, name="modelVersion")

    @property
    def inner(self) -> "ReplyDocument":
        """The message or response that an event carries, or else the document itself."""
        return self.response or (self.message if isinstance(self.message, ReplyDocument) else self)

    @property
    def is_failure(self) -> bool:
        return self.type in ("error", "response.failed") or self.error is not None


_decode = msgspec.json.Decoder(ReplyDocument | list[ReplyDocument]).decode


def document_in(text: bytes | bytearray) -> ReplyDocument | None:
    """None if the text is not JSON of the expected shape. Of Gemini's list of chunks, the last has the totals."""
    try:
        found: ReplyDocument | list[ReplyDocument] = _decode(text)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, ReplyDocument) else next((each for each in found[::-1] if each.metadata), None)


def report_of(api: str, document: ReplyDocument, first: ReplyDocument | None = None) -> Report | None:
    """The usage in a reply, or in the last event that has any. `first` is the first such event."""
    inner = document.inner
    if api == "gemini":
        return _gemini(inner)
    if api == "anthropic":
        return _anthropic(document, (first or document).inner)
    if inner.metadata:  # Gemini's embeddings
        return _gemini(inner)
    if not inner.usage or inner.status in _UNFINISHED or (usage := _openai(inner.usage)) is None:
        return None
    is_final = all(choice.finish_reason for choice in inner.choices or ())
    return Report(usage, _name(inner.model), _name(inner.service_tier), is_final, _name(inner.id))


def _openai(counts: dict[str, Any]) -> Usage | None:
    is_chat = "prompt_tokens" in counts
    sent, made = ("prompt_tokens", "completion_tokens") if is_chat else ("input_tokens", "output_tokens")
    if not _is_count(counts.get(sent)):
        return None
    of_sent, of_made = counts.get(f"{sent}_details") or counts.get("input_token_details"), counts.get(f"{made}_details")
    total = _count(counts, "total_tokens")  # some servers count reasoning only here
    return Usage(
        input=_count(counts, sent),
        output=max(_count(counts, made), total - _count(counts, sent)),
        cache_read=_count(of_sent, "cached_tokens"),
        cache_write=_count(of_sent, "cache_write_tokens"),
        input_audio=_count(of_sent, "audio_tokens"),
        input_image=_count(of_sent, "image_tokens"),
        output_audio=_count(of_made, "audio_tokens"),
        output_image=_count(of_made, "image_tokens"),
    )


def _anthropic(last: ReplyDocument, first: ReplyDocument) -> Report | None:
    """A stream's `message_delta` repeats or updates the counts of its `message_start`."""
    counts = (first.usage or {}) | {key: value for key, value in (last.inner.usage or {}).items() if value is not None}
    if not _is_count(counts.get("input_tokens")):
        return None
    model, own = _name(first.model), _anthropic_usage(counts)
    by_model = {model: Usage(searches=own.searches)}
    steps = counts.get("iterations")
    # The totals leave out what compaction, an advisor and a model that declined have used.
    for step in steps if isinstance(steps, list) else ():
        name = (_name(step.get("model")) if isinstance(step, dict) and len(by_model) < MODELS else None) or model
        by_model[name] = by_model.get(name, Usage()).plus(_anthropic_usage(step))
    if sum(usage.tokens for usage in by_model.values()) < own.tokens:
        by_model = {model: own}
    usage = by_model.pop(model)
    others = tuple((name, used) for name, used in by_model.items() if name)
    is_final = last.inner is last and last.usage is not None
    return Report(usage, model, _name(counts.get("speed")), is_final, others=others)


def _anthropic_usage(counts: Any) -> Usage:
    read, written = _count(counts, "cache_read_input_tokens"), _count(counts, "cache_creation_input_tokens")
    return Usage(
        input=min(_count(counts, "input_tokens") + read + written, MOST_TOKENS),
        output=_count(counts, "output_tokens"),
        cache_read=read,
        cache_write=written,
        cache_write_1h=_count(counts, "cache_creation", "ephemeral_1h_input_tokens"),
        searches=_count(counts, "server_tool_use", "web_search_requests"),
    )


def _gemini(document: ReplyDocument) -> Report | None:
    counts = document.metadata or {}
    if not _is_count(counts.get("promptTokenCount")):
        return None

    def of_kind(key: str, kind: str) -> int:
        listed = counts.get(key)
        parts = [part for part in listed if isinstance(part, dict)] if isinstance(listed, list) else []
        return next((_count(part, "tokenCount") for part in parts if part.get("modality") == kind), 0)

    usage = Usage(
        input=_count(counts, "promptTokenCount"),
        output=_count(counts, "candidatesTokenCount"),
        cache_read=_count(counts, "cachedContentTokenCount"),
        input_audio=of_kind("promptTokensDetails", "AUDIO"),
        input_image=of_kind("promptTokensDetails", "IMAGE"),
        output_audio=of_kind("candidatesTokensDetails", "AUDIO"),
        output_image=of_kind("candidatesTokensDetails", "IMAGE"),
    ).plus(Usage(_count(counts, "toolUsePromptTokenCount"), _count(counts, "thoughtsTokenCount")))
    is_final = bool(document.candidates) and all(each.finish for each in document.candidates or ())
    return Report(usage, _name(document.version), _name(counts.get("serviceTier")), is_final)


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _count(found: Any, *path: str) -> int:
    for key in path:
        found = found.get(key) if isinstance(found, dict) else None
    return min(found, MOST_TOKENS) if _is_count(found) else 0


def _name(value: object) -> str | None:
    return value[:MODEL_CHARACTERS] if isinstance(value, str) and value else None
