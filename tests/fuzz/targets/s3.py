"""A batch delete's keys against an XML parser's, and a call's names against a plain decoding."""

import posixpath
from urllib.parse import parse_qs, unquote
from xml.etree import ElementTree

from gatekeeper.policy.inspectors import Unreadable, s3
from gatekeeper.policy.model import Request

WORDS = [
    *(b"<Delete>", b"</Delete>", b"<Object>", b"</Object>", b"<Key>", b"</Key>", b"<Quiet>true</Quiet>", b"<![CDATA["),
    *(
        b"]]>",
        b"<!--",
        b"-->",
        b"&amp;",
        b"&#46;",
        b"&#x2f;",
        b"<ETag>",
        b"</ETag>",
        b"prefix=",
        b"%2e",
        b"%2f",
        b"/../",
    ),
]


def seeds():
    return [
        b'<?xml version="1.0"?><Delete xmlns="a:b"><Object><Key>a/b&amp;c</Key></Object><Quiet>true</Quiet></Delete>',
        b"<Delete>\n<Object><ETag>&quot;1&quot;</ETag><Key>a</Key></Object><Object><Key>b</Key></Object></Delete>",
        b"/data/work/a%20b.txt?partNumber=1",
        b"/data?list-type=2&prefix=work%2Fa+b",
        b"/data/work/a?acl",
    ]


def check(data):
    try:
        return _check_target(data.decode("latin-1")) if data.startswith(b"/") else _check_batch(data)
    except Unreadable:
        return False


def _check_batch(data):
    keys = s3.deleted_keys(data)
    try:
        root = ElementTree.fromstring(data)
    except ElementTree.ParseError:
        return False
    assert keys == [key.text for key in root.iterfind(".//{*}Key")]
    assert not any(".." in key.split("/") for key in keys)
    return True


def _check_target(target):
    call = s3.read_call(Request("GET", "https", "s3.test", 443, target, []))
    path, _, query = target.partition("?")
    assert call.path == unquote(path)
    assert [call.prefix] == parse_qs(query, keep_blank_values=True).get("prefix", [""])
    assert posixpath.normpath(f"/top{call.path}").startswith("/top")
    return True
