"""graphql-core's parser, with a pause before each token. It is slow to import."""

from graphql.language import DocumentNode, Lexer, Source, Token
from graphql.language.parser import Parser

from gatekeeper.core.pacing import pause


class _PacedLexer(Lexer):
    def read_next_token(self, start: int) -> Token:
        pause()
        self.token.prev = None  # or the tokens would form cycles, which only a long collection frees
        return super().read_next_token(start)


def parse(text: str, most_tokens: int) -> DocumentNode:
    """Raises GraphQLError or RecursionError."""
    source = Source(text)
    return Parser(source, no_location=True, max_tokens=most_tokens, lexer=_PacedLexer(source)).parse_document()
