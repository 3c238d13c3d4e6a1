import json

import pytest

from gatekeeper.credentials.sources import files
from gatekeeper.credentials.sources.service_accounts import read_key_file
from tests.lab.issuers import EMAIL, key_file


def read(text):
    return read_key_file(files.trimmed(text.encode()))


def test_a_key_file_is_read_however_it_is_laid_out():
    pretty = json.dumps(key_file(), indent=2)
    for text in (json.dumps(key_file()), pretty, "\ufeff" + pretty.replace("\n", "\r\n") + "\r\n"):
        assert read(text)[:3] == (EMAIL, "1a2b", key_file()["private_key"].strip().encode())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: key_file()["private_key"], "only a private key"),
        (lambda: "/etc/keys/canary.json", "holds a path"),
        (lambda: "// canary\n" + json.dumps(key_file()), "text before its JSON"),
        (lambda: json.dumps(key_file())[:-1] + ",}", "trailing comma"),
        (lambda: "ewogICJ0eXBlIjog", "base64"),
        (lambda: json.dumps(key_file())[:-9], "not one valid JSON object"),
        (lambda: json.dumps([key_file()]), "not one valid JSON object"),
        (lambda: json.dumps({"type": "authorized_user", "refresh_token": "canary"}), "`grant: refresh_token`"),
        (lambda: json.dumps({"installed": {"client_secret": "canary"}}), "an OAuth client's secret"),
        (lambda: json.dumps(key_file(client_email=None)), "no `client_email`"),
        (lambda: json.dumps(key_file(private_key="canary")), "not an unencrypted RSA key"),
    ],
)
def test_another_file_is_named_for_what_it_is(make, cause):
    with pytest.raises(files.SecretUnavailable, match=cause) as raised:
        read(make())
    assert "canary" not in str(raised.value)
