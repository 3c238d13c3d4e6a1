"""Usage: chat.py SDK URL. Prints each piece of a streamed answer, and reports it to the server."""

import sys
import urllib.request

sdk, url = sys.argv[1:]
question = {"model": "mock", "max_tokens": 16, "messages": [{"role": "user", "content": "Count."}]}


def from_openai():
    import openai

    for chunk in openai.OpenAI(base_url=f"{url}/v1").chat.completions.create(**question, stream=True):
        yield chunk.choices[0].delta.content


def from_anthropic():
    import anthropic

    with anthropic.Anthropic(base_url=url).messages.stream(**question) as stream:
        yield from stream.text_stream


for piece in {"openai": from_openai, "anthropic": from_anthropic}[sdk]():
    print(piece)
    urllib.request.urlopen(f"{url}/received").close()
