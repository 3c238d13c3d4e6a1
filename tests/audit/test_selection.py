"""The filters of `log`, on crossings that overlap."""

import pytest

from gatekeeper.audit.selection import Filter

RECORDS = [
    {"id": "a", "decision": "allow", "method": "GET", "path": "/repos/x/y", "rule": "api", "credential": "forge"},
    {"id": "b", "decision": "allow", "method": "post", "path": "/Repos/%78/", "rule": "push", "approver": "ops,lead"},
    {"id": "c", "decision": "deny", "method": "GET", "path": "/keys", "rule": None},
    {"id": "d", "decision": "allow", "rule": "api"},
    {"id": "b", "decision": "allow", "bytes_sent": 1, "status": 503},
    {"id": "d", "decision": "allow", "bytes_sent": 1},
    {"id": "a", "decision": "allow", "bytes_sent": 1, "status": 200},
    {"id": "e", "kind": "approval", "approver": "lead", "rule": "push"},
]


@pytest.mark.parametrize(
    ("wanted", "places"),
    [
        ({}, [0, 1, 2, 3, 4, 5, 6, 7]),
        ({"rules": ("api",)}, [0, 3, 5, 6]),
        ({"rules": ("push", "None")}, [1, 4, 7]),
        ({"credentials": ("forge",)}, [0, 6]),
        ({"methods": ("POST",)}, [1, 4]),
        ({"methods": ("GET",), "rules": ("api",)}, [0, 6]),
        ({"paths": ("/repos/*",)}, [1, 4]),
        ({"paths": ("/**",)}, [0, 1, 2, 4, 6]),
        ({"statuses": ("200",)}, [0, 6]),
        ({"statuses": ("5xx", "200")}, [1, 4, 0, 6]),
        ({"statuses": ("5xx",), "methods": ("GET",)}, []),
        ({"approvers": ("lead",)}, [1, 4, 7]),
        ({"approvers": ("op",)}, []),
    ],
)
def test_a_filter_gives_both_lines_of_each_crossing_that_passes(wanted, places):
    first, second = Filter(**wanted).select([RECORDS[:3], RECORDS[3:]])
    assert first + second == [RECORDS[place] for place in places]
