"""Uses PostgreSQL through psycopg or asyncpg, and prints what it saw as JSON: database.py DRIVER URL."""

import asyncio
import io
import json
import sys
import threading

ROWS = b"".join(b"%d\n" % number for number in range(50_000))
IS_ASLEEP = "select count(*) from pg_stat_activity where wait_event = 'PgSleep' and pid = {}"


def with_psycopg(url):
    import psycopg

    with psycopg.connect(url, autocommit=True) as one, psycopg.connect(url, autocommit=True) as other:
        seen = {"role": one.execute("select current_user").fetchone()[0]}
        one.execute("create temporary table numbers (n int)")
        with one.cursor().copy("copy numbers from stdin") as copy:
            copy.write(ROWS)
        with one.cursor().copy("copy numbers to stdout") as copy:
            seen["copied"] = b"".join(copy) == ROWS
        one.execute("listen news")
        other.execute("notify news, 'hello'")
        [note] = one.notifies(stop_after=1)
        seen["heard"] = note.payload if note.pid == other.info.backend_pid else None

        def cancel(pid):
            while not other.execute(IS_ASLEEP.format(pid)).fetchone()[0]:
                pass
            one.cancel_safe()

        threading.Thread(target=cancel, args=[one.info.backend_pid]).start()
        try:
            one.execute("select pg_sleep(100)")
        except psycopg.Error as error:
            seen["cancelled"] = error.sqlstate
        return seen


async def with_asyncpg(url):
    import asyncpg

    one, other = await asyncpg.connect(url), await asyncpg.connect(url)
    seen, back, notes = {"role": await one.fetchval("select current_user")}, io.BytesIO(), asyncio.Queue()
    await one.execute("create temporary table numbers (n int)")
    await one.copy_to_table("numbers", source=io.BytesIO(ROWS))
    await one.copy_from_table("numbers", output=back)
    seen["copied"] = back.getvalue() == ROWS
    await one.add_listener("news", lambda _connection, pid, _channel, text: notes.put_nowait((pid, text)))
    await other.execute("notify news, 'hello'")
    pid, text = await notes.get()
    seen["heard"] = text if pid == other.get_server_pid() else None
    sleeping, is_asleep = (
        asyncio.create_task(one.execute("select pg_sleep(100)")),
        IS_ASLEEP.format(one.get_server_pid()),
    )
    while not await other.fetchval(is_asleep):
        pass
    sleeping.cancel()  # asyncpg then cancels the query, and keeps the server's error to itself
    await asyncio.wait([sleeping])
    seen["cancelled"] = await one.fetchval("select '57014'", timeout=50)
    await one.close()
    await other.close()
    return seen


driver, url = sys.argv[1:]
print(json.dumps(with_psycopg(url) if driver == "psycopg" else asyncio.run(with_asyncpg(url))))
