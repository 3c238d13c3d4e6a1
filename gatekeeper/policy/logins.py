"""A login to PostgreSQL, as the rules see it."""

from msgspec import Struct

from gatekeeper.core import limits
from gatekeeper.policy.inspectors.variable import Extent, Misspelling, Variable, no_wildcard

PORTS = (5432,)


class Login(Struct, frozen=True):
    """The database and the role that a client asks for. The broker logs in as no other role."""

    database: str
    user: str

    def __str__(self) -> str:
        return f"role '{self.user}' in database '{self.database}'"

    @property
    def facts(self) -> dict[str, object]:
        return {"postgres.database": self.database, "postgres.user": self.user}


def name_problem(name: str) -> str | None:
    """Why text cannot be the name of a role or a database here."""
    if not name:
        return "is empty"
    if not name.isprintable():
        return "is not printable text in UTF-8"
    if len(name.encode()) > limits.POSTGRES_NAME_BYTES:  # the server would cut it, and so make it another
        return f"is longer than {limits.POSTGRES_NAME_BYTES} bytes"
    return None


def _misspelling(text: str, extent: Extent) -> Misspelling | None:
    if problem := name_problem(text):
        return Misspelling(f"that name {problem}")
    if len(text) > 2 and text[0] == text[-1] == '"':
        return Misspelling("a name has none of SQL's quotes", text[1:-1])
    return no_wildcard(text, extent)


VARIABLES = {name: Variable("string", checks={"": _misspelling}) for name in Login("", "").facts}
