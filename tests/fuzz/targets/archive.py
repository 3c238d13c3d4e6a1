"""A compressed record file is refused, or reads as Zstandard's own reader has it."""

from gatekeeper.audit import archive
from gatekeeper.audit.archive import DamagedArchive, Index, RecordFile, zstd
from gatekeeper.linux.files import sealed_file

WORDS = ["gkindex1", b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18", '"blocks":[', '"sandboxes":{', "-1", "99999999"]


def check(data):
    try:
        file = RecordFile(sealed_file(data))
        text = b"".join(block for _, block in file.blocks())
    except DamagedArchive:
        return False
    assert text == (zstd.decompress(data) if file.index else data)
    assert (file.size(), file.read(40, 30)) == (len(text), text[30:70])
    return True


def seeds():
    index, frames, line = Index(), [], b'{"time":"2027-01-01T00:00:00.000Z","sandbox":"a"}\n'
    for text in (line, line * 3, b"torn"):
        frames.append(archive.packed(text))
        index.add(text, len(frames[-1]))
    return [b"".join(frames) + index.frame(), b"".join(frames), line]
