"""Real clients in a real sandbox, against real servers in the lab. No test tells a client which CA to trust."""

import pytest

pytest.register_assert_rewrite("tests.clients.bench")
