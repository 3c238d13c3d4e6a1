"""What reading, checking, compressing and signing the records cost, in CPU time: python -m bench.records [COUNT]"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from random import Random

from gatekeeper.audit import compressing
from gatekeeper.audit.checkpoint import public_key_of
from gatekeeper.audit.files import RecordFiles
from gatekeeper.audit.signing import Checkpoints, read_signing_key
from gatekeeper.audit.writer import RecordWriter
from gatekeeper.config.state_dir import StateDir
from gatekeeper.policy.schema import Records

CROSSINGS_OF_A_RUN = 1000
WHO = {"user": "dev", "principal": "dev", "labels": {"team": "web"}}
WHERE = {"kind": "http", "host": "api.forge.test", "port": 443}
HOW = {"rule": "api", "policy": "c" * 32, "address": "192.0.2.1", "scheme": "https", "method": "GET"}


def write(state: StateDir, count: int) -> tuple[RecordFiles, str]:
    """Runs of 1,000 crossings, of which one in 50 is refused. Gives the first run's id too."""
    files, dice, runs = RecordFiles(state, "serve-0"), Random(0), list[str]()
    writer = RecordWriter(files.writer_handle(), files.open_files, "a.test", "")
    while writer.last_seq() < count:
        runs.append(dice.randbytes(8).hex())
        who = {"node": "a.test", "sandbox": runs[-1], **WHO}
        writer.append(writer.new_record() | who | {"kind": "start", "command": ["agent"]})
        for number in range(CROSSINGS_OF_A_RUN):
            verdict = writer.new_record() | who | WHERE | HOW | {"path": f"/repos/acme/{dice.randrange(10**6)}"}
            if number % 50 == 0:
                writer.queue(verdict | {"decision": "deny", "reason": "no rule allows it", "severity": "high"}, True)
                continue
            writer.queue(verdict | {"decision": "allow", "reason": "allowed by rule 'api'"}, False)
            sizes = {"bytes_sent": dice.randrange(10**3), "bytes_received": dice.randrange(10**5), "status": 200}
            outcome = {name: verdict[name] for name in ("format", "id", "time", "sandbox")}
            writer.queue(outcome | WHERE | {"decision": "allow"} | sizes, False)
        writer.flush()
        files.tend(Records(), writer)
    return files, runs[0]


def command(*words: str) -> tuple[float, float]:
    """The CPU time of `gatekeeper log`, its start included, and its peak memory in MiB."""
    process = subprocess.Popen([sys.executable, "-m", "gatekeeper", "log", *words], stdout=subprocess.DEVNULL)
    _, status, used = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"log {' '.join(words)} failed")
    return used.ru_utime + used.ru_stime, used.ru_maxrss / 1024


def size_of(folder: Path) -> float:
    return sum(path.stat().st_size for path in folder.iterdir()) / 2**20


def main() -> None:
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 1_000_000
    with tempfile.TemporaryDirectory() as folder:
        (state := StateDir(Path(folder))).create()
        files, first = write(state, count)
        before, began = size_of(state.archive), time.process_time()
        for _ in compressing.steps(state, time.time()):
            pass
        seconds = time.process_time() - began
        print(f"compressing: {before:.0f} MiB to {size_of(state.archive):.0f} MiB in {seconds:.1f} s")
        print(f"audit.jsonl: {state.audit.stat().st_size / 2**20:.0f} MiB")
        time.sleep(2)
        for words in (["--since", "2s"], ["summary"], ["summary", first], ["summary", "--spending"]):
            print(f"log {' '.join(words)}: {command(*words, '--state-dir', folder)[0]:.2f} s")
        for words in ([], ["--json"], ["verify"]):
            print(f"log {' '.join(words)}: {count / command(*words, '--state-dir', folder)[0]:,.0f} records/s")
        checkpoints, began = Checkpoints(state, files, "a.test"), time.process_time()
        while checkpoints.step():
            pass
        print(f"signing: {(time.process_time() - began) / count * 1e6:.1f} µs a record")
        copy = map(str, [*state.archives_of(state.audit), state.audit])
        seconds, memory = command("verify", "--public-key", public_key_of(read_signing_key(state)), *copy)
        print(f"checking a copy: {count / seconds:,.0f} records/s, {memory:.0f} MiB")


if __name__ == "__main__":
    main()
