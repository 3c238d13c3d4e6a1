"""Recognising what was saved along with a secret by mistake: quotes, a variable's name, a scheme, odd characters.

Nothing is repaired, since a guess could send the wrong text. A password may hold nearly anything, so it is refused on
stronger evidence than a token. No message quotes any part of a secret.
"""

import re
import unicodedata

from gatekeeper.credentials.sources.files import SecretUnavailable, one_line
from gatekeeper.policy import schema

_QUOTES = "\"'`\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
_KEY_WORD = r"(?i:token|key|secret|secret_id|password|passwd|credentials?|auth|authorization)"
_COMMAND = re.compile(r"(?i)(export +|set +|setx +|declare +-x +|\$env:)[a-z_]\w* *=")
# What follows the '=' is not the padding of base64 or base32.
_VARIABLE = re.compile(r"([A-Z][A-Z0-9]{0,23}(_[A-Z0-9]{1,24}){1,8}|[A-Z]{4,16}|KEY|PAT) *=(?!=*$)")
_FIELD = re.compile(rf"[A-Za-z_.-]{{0,32}}{_KEY_WORD}[\"']? *(=(?!=*$)|: )")
_ANY_NAME = re.compile(r"([A-Z][A-Z0-9_]{2,23}|[a-z][a-z_]{2,23}) *(=(?!=*$)|: )")
# Not a query, such as a shared access signature. The second form is a line of .npmrc.
_MIXED_NAME = re.compile(r"[A-Za-z][A-Za-z_]{0,23}[0-9]{0,2}=[^=:&][^&]*$|//\S+:_auth\w*=")
_HEADER_LINE = re.compile(r"[\w-]{3,40}: ")
_SCHEME = re.compile(r"(?i)(bearer|token|basic):? ")
_SCHEME_AND_KEY = re.compile(r"(?i)(bearer|token):? +\S+$")
_ANY_SCHEME_AND_KEY = re.compile(r"[A-Za-z][A-Za-z-]{1,24} +\S{16,}$")
_LONG_WORD = re.compile(r"\S{16}")  # a passphrase has none
_BLANK_LETTERS = "\u2800\u3164\ufe0e\ufe0f"  # these count as printable
_BASIC_VALUE = re.compile(r"(?i)basic +[a-z0-9+/]{8,}=*$")
_CONNECTION = re.compile(rb"(?i)postgres(ql)?(\+\w+)?://|\w=\S* +password=|^[^:\s]+:(\d{4,5}|\*):[^:]+:[^:]+:")
_JSON = re.compile(r'[{\[]\s*".*[}\]]$', re.DOTALL)
_NOT_IN_A_TOKEN = (
    (re.compile(r" #"), "has a comment after the secret"),
    (re.compile(r"\\[nr]$"), "ends in a line break that is spelt out with a backslash"),
    (re.compile(r"[,;]$"), "ends in a comma or a semicolon"),
    (re.compile(r"\*{4}|\.{3}"), "has a row of asterisks or dots, as a page shows in place of a key"),
    (re.compile(r"^<.*>$"), "has angle brackets around the secret"),
    (re.compile(r"^\$(\{.*\}|\(.*\)|[A-Z_]+)$"), "holds a variable or a command that no shell has expanded"),
    (re.compile("[\u2010-\u2015\u2026\u2212]"), "has a typographic dash or an ellipsis, as a word processor writes"),
    (re.compile("[\u2018-\u201f]"), "has typographic quotes, as a word processor writes"),
)


def check(key: schema.SourceKey, secret: bytes, credential: schema.Credential | None = None) -> None:
    """Raise SecretUnavailable if a secret has such a mistake. `credential` is the one that the key belongs to."""
    if credential is not None:
        is_client_secret = key[-1] == "client_secret"
        cause = _in_password(secret) or _scheme(secret) if is_client_secret else _in_credential(credential, secret)
    elif key[0] == "export" and key[2] == "headers":
        cause = _in_header_value(secret, str(key[3]))
    elif key[0] == "daemon" or key in (("web", "tls"), ("kubernetes", "ca")) or key[-1] == "client_certificate":
        cause = None  # PEM, which its own reader checks
    elif key[-1] in ("password", "sso_secret"):
        cause = _in_password(secret)
    else:
        cause = _in_token(secret) or _scheme(secret, any_word=True)
    if cause:
        raise SecretUnavailable(f"{cause}; it must hold the secret alone")


def _in_credential(spec: schema.Credential, secret: bytes) -> str | None:
    if spec.type in ("client_certificate", "kubeconfig"):
        return None  # its own reader checks it
    if spec.type == "github_app" or (spec.type == "aws_sigv4" and spec.access_key_id is None):
        return _in_document(secret)
    if spec.grant == "google_service_account":
        return _in_document(secret)
    if spec.grant == "refresh_token":
        return _in_token(secret) or _scheme(secret)
    if spec.type == "basic":
        text = secret.decode(errors="replace")
        is_header_value = _BASIC_VALUE.match(text) or _SCHEME_AND_KEY.match(text)
        return _scheme(secret) if is_header_value else _in_password(secret)
    if spec.type == "postgres":
        return "holds a URL or a connection string" if _CONNECTION.search(secret) else _in_password(secret)
    if spec.type == "oauth2":
        return _in_password(secret) or _scheme(secret)
    if spec.type == "path" and (secret.startswith(b"/") or b"://" in secret):
        return "holds a URL or a path, and not only the part that `<key>` stands for"
    if spec.header is not None and not spec.prefix:
        if re.search(r"(?i)authorization|^cookie$", spec.header):
            return _in_header_value(secret, spec.header)
        if _SCHEME.match(secret.decode(errors="replace")):
            return f"starts with a scheme such as Bearer, which belongs under `prefix` if {spec.header} takes one"
        return _in_token(secret)
    if spec.prefix and spec.prefix[-1] in " =:" and secret.lower().startswith(spec.prefix.lower().encode()):
        return "starts with the credential's `prefix`, which gatekeeper adds"
    # For `substitute` the client writes the header, and may leave an unusual scheme to the variable.
    return _in_token(secret) or _scheme(secret, any_word=spec.type != "substitute")


def _in_document(secret: bytes) -> str | None:
    """The mistake in a PEM key or JSON, whose reader says what else is wrong with it."""
    text = secret.decode(errors="replace")
    if "-----BEGIN" in text or text.startswith("{"):
        return _odd_character(text)
    return _odd_character(text) or _wrapping(text)


def _in_password(secret: bytes) -> str | None:
    text = _line(secret)
    return _odd_character(text) or _wrapping(text) or _named(text, _VARIABLE, _FIELD)


def _in_token(secret: bytes) -> str | None:
    text = _line(secret)
    if cause := _in_password(secret) or _named(text, _ANY_NAME, _MIXED_NAME, _HEADER_LINE):
        return cause
    if text[0] in _QUOTES or text[-1] in _QUOTES:
        return "has a quote at one end"
    if cause := next((cause for pattern, cause in _NOT_IN_A_TOKEN if pattern.search(text)), None):
        return cause
    has_more = " " in text and _LONG_WORD.search(text) and not _ANY_SCHEME_AND_KEY.match(text)
    return "has a space, and more text beside the secret" if has_more else None


def _in_header_value(secret: bytes, header: str) -> str | None:
    """The mistake in the whole value of a header, which may well be `Scheme KEY`, `key=KEY` or a cookie."""
    text = _line(secret)
    if not re.match(r"[\w.-]+=[^=]|[A-Za-z-]+ +[^\s#=]", text):
        return _in_token(secret)
    is_cookie = header.lower() == "cookie"
    return _odd_character(text) or _wrapping(text) or (None if is_cookie else _named(text, _VARIABLE))


def _line(secret: bytes) -> str:
    """Text that is not UTF-8 is read as Windows saves it, where a no-break space or a quote is one byte."""
    try:
        return one_line(secret).decode()
    except UnicodeDecodeError:
        return secret.decode("cp1252", errors="replace")


def _odd_character(text: str) -> str | None:
    for character in () if text.isascii() else text:
        is_blank = unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cc", "Cf") or character in _BLANK_LETTERS
        if is_blank and not character.isascii():
            name = unicodedata.name(character, "a control character").lower()
            return f"has an invisible character, U+{ord(character):04X} ({name})"
    return None


def _wrapping(text: str) -> str | None:
    bare = text.rstrip(",;")
    if len(bare) > 1 and bare[0] in _QUOTES and bare[-1] in _QUOTES and (bare[0] == bare[-1] or not bare[0].isascii()):
        return f"has {'' if bare[0].isascii() else 'typographic '}quotes around the secret"
    if _JSON.match(text):
        return "holds JSON"
    return "is a shell's assignment, as in export NAME=VALUE" if _COMMAND.match(text) else None


def _named(text: str, *patterns: re.Pattern[str]) -> str | None:
    is_named = any(pattern.match(text) for pattern in patterns)
    return "starts with a name, as in NAME=VALUE or NAME: VALUE" if is_named else None


def _scheme(secret: bytes, *, any_word: bool = False) -> str | None:
    text = secret.decode(errors="replace")
    has_scheme = _SCHEME.match(text) or (any_word and _ANY_SCHEME_AND_KEY.match(text))
    return "starts with a scheme such as Bearer, which is added when it is sent" if has_scheme else None
