"""A database whose files are taken from under its daemons."""

import os
import sqlite3
import time
from contextlib import closing

import pytest

from gatekeeper.approvals.store import database as module
from gatekeeper.approvals.store.database import Database
from gatekeeper.config.state_dir import StateDir
from gatekeeper.core import tasks
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.daemon.supervisor.storage import restore_database


@pytest.fixture
async def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(module, "health", fresh := tasks.Health())
    monkeypatch.setattr(tasks, "health", fresh)
    both = [await Database.open(tmp_path / "state.sqlite") for _ in range(2)]
    yield both
    for each in both:
        await each.close()


async def note(database, daemon):
    async with database.transaction():
        await database.execute("INSERT INTO watched VALUES (?, 0, 0)", daemon)


def noted(folder):
    with closing(sqlite3.connect(folder / "state.sqlite")) as connection:
        return "".join(daemon for (daemon,) in connection.execute("SELECT daemon FROM watched ORDER BY daemon"))


@pytest.mark.parametrize("deleted", ["state.sqlite", "state.sqlite-wal", "state.sqlite-shm", "*"])
async def test_what_is_deleted_is_put_back_for_every_daemon(opened, tmp_path, monkeypatch, deleted):
    await note(opened[0], "a"), await note(opened[1], "b")
    assert tasks.health.problems() == []
    for path in tmp_path.glob(deleted):
        path.unlink()
    await note(opened[0], "c"), await note(opened[1], "d"), await note(opened[0], "e")
    assert (noted(tmp_path), "is restored" in str(tasks.health.problems())) == ("abcde", True)
    later = time.monotonic() + tasks.SHOWN_SECONDS
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", lambda: later)
        assert tasks.health.problems() == []


async def test_one_that_was_emptied_is_usable_again(opened, tmp_path):
    await note(opened[0], "a")
    await opened[0].empty_log()
    os.truncate(tmp_path / "state.sqlite", 0)
    await note(opened[0], "b"), await note(opened[1], "c")
    assert (noted(tmp_path).endswith("bc"), "emptied" in str(tasks.health.problems())) == (True, True)


async def test_another_file_in_its_place_fails_until_it_is_gone(opened, tmp_path):
    (tmp_path / "other").write_text("this is no database\n" * 100)
    (tmp_path / "other").replace(tmp_path / "state.sqlite")
    for _ in range(2):
        with pytest.raises(GatekeeperError, match="not a database"):
            await note(opened[0], "a")
    assert "the database: file is not a database" in tasks.health.problems()
    (tmp_path / "state.sqlite").unlink()
    await note(opened[0], "b")
    assert (noted(tmp_path), "not a database" in str(tasks.health.problems())) == ("b", False)


@pytest.mark.parametrize("remedy", ["deleted", "repaired"])
async def test_a_damaged_page_counts_against_health_until_it_is_gone(opened, tmp_path, monkeypatch, remedy):
    monkeypatch.setattr(module, "_RECHECK_SECONDS", 0)
    database, path = opened[0], tmp_path / "state.sqlite"
    async with database.transaction():
        [(page,)] = await database.fetch("SELECT rootpage FROM sqlite_master WHERE name = 'names'")
        [(size,)] = await database.fetch("PRAGMA page_size")
    await database.empty_log()
    sound = path.read_bytes()

    async def overwrite(content, mark):
        path.write_bytes(content)
        await note(opened[1], mark)  # which makes the first read its pages afresh

    await overwrite(sound[: (page - 1) * size] + b"\xff" * size + sound[page * size :], "a")
    with pytest.raises(GatekeeperError, match="malformed"):
        async with database.transaction():
            await database.fetch("SELECT * FROM names NOT INDEXED")
    await note(database, "b")
    assert "malformed" in str(tasks.health.problems())
    path.unlink() if remedy == "deleted" else await overwrite(sound, "c")
    await note(database, "d")
    assert "malformed" not in str(tasks.health.problems())


def test_a_lost_folder_is_restored_at_the_next_attempt_and_only_once(tmp_path):
    (state := StateDir(tmp_path / "state")).create()  # db/ is empty, as a full disk leaves it
    for content in (b"first", b"second"):
        restore_database(state, content)
    assert state.database.read_bytes() == b"first"
