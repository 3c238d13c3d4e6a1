"""What a call is taken to use before it has reported that, or if it never does. Each estimate errs high."""

from typing import Annotated, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace

from gatekeeper.policy.spending.usage import MODELS, MOST_TOKENS, ModelName, Report, Tokens, Usage

USUAL_WINDOW = 1_000_000  # for a model whose context window is not known
USUAL_OUTPUT = 128_000  # for a call that sets no limit
FRAMING_TOKENS = 1000  # what a provider adds to a prompt, as for tools
IMAGE_TOKENS = 10_000
BYTES_PER_TOKEN = 4  # of ordinary text. No text has more tokens than bytes.
# Reasoning is billed and not shown, so only the time that a call took bounds its output.
OUTPUT_PER_SECOND = 500
STOPPING_SECONDS = 2  # for a provider to notice that its client has gone
TOOL_INPUT_PER_SECOND = 5000  # what a provider's own tools add to the input
_EVENT_BYTES = 200  # of an event, what is not the model's text


class CallSize(Struct, frozen=True):
    """What a request says of its cost."""

    models: Annotated[tuple[ModelName, ...], Meta(max_length=MODELS)]
    text_bytes: Tokens = 0
    more_input: Tokens | None = 0  # in images, and stored by the provider; None if only the context window bounds it
    output: Tokens = USUAL_OUTPUT  # of each choice
    choices: Annotated[int, Meta(ge=1, le=MOST_TOKENS)] = 1
    has_server_tools: bool = False
    tier: ModelName | None = None

    def likely_input(self) -> Usage:
        return Usage(input=max(1, self.text_bytes // BYTES_PER_TOKEN))

    def steered(self, added: "CallSize") -> "CallSize":
        """The response that follows this one after steering. It has the same settings, and reads this one's output."""
        more = None
        if self.more_input is not None and added.more_input is not None:
            more = min(self.more_input + self.output + added.more_input, MOST_TOKENS)
        return replace(self, text_bytes=min(self.text_bytes + added.text_bytes, MOST_TOKENS), more_input=more)

    def most_input(self, window: int) -> int:
        known = self.text_bytes + FRAMING_TOKENS
        return min(max(window, known) if self.more_input is None else known + self.more_input, MOST_TOKENS)

    def most(self, window: int) -> Usage:
        most_input = max(self.most_input(window), window * self.has_server_tools)
        return Usage(most_input, min(self.output * self.choices, MOST_TOKENS))


class CallEnding(Struct, frozen=True):
    """How a call ended.

    free      The provider did no work: the call was not sent, or was answered with an error.
    reported  The reply gave its final usage.
    stopped   It gave none, but the provider's work is over.
    unknown   The provider may still be working.
    """

    how: Literal["free", "reported", "stopped", "unknown"]
    report: Report | None = None
    seconds: Annotated[float, Meta(ge=0, le=2**31)] = 0
    shown: Tokens = 0  # the output that the reply's size accounts for


def shown_tokens(size: int, events: int) -> int:
    return min(max(events, (size - _EVENT_BYTES * events) // 2), MOST_TOKENS)


def estimated(size: CallSize, window: int, ending: CallEnding) -> Usage:
    """The usage of a call that gave no final one. Input that it did report is believed."""
    most, seconds = size.most(window), ending.seconds + STOPPING_SECONDS
    known = ending.report.usage if ending.report else Usage(input=size.most_input(window))
    if ending.how == "stopped":
        output = min(most.output, ending.shown + int(OUTPUT_PER_SECOND * seconds) * size.choices)
        added = int(TOOL_INPUT_PER_SECOND * seconds)
    else:
        output, added = most.output, most.input
    more_input = min(added, max(0, most.input - known.input)) if size.has_server_tools else 0
    return replace(known, input=known.input + more_input, output=max(output, known.output))
