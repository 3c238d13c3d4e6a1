"""The trust bundle again, for the clients that read no PEM file: Java and Chromium.

A store is made only if its client could run in the sandbox. No variable is set, because Java
announces JAVA_TOOL_OPTIONS on every start.
"""

import base64
import hashlib
import json
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from gatekeeper.pki import trust
from gatekeeper.sandbox.mounts.filesystem import File
from gatekeeper.sandbox.spec import HOME, Mount

_USR = Mount(Path("/usr"), PurePosixPath("/usr"))

# A packaged JDK links to one of these: Debian's, Adoptium's, Fedora's two and openSUSE's.
_SHARED_JAVA_STORES = (
    "/etc/ssl/certs/java/cacerts",
    "/etc/ssl/certs/adoptium/cacerts",
    "/etc/pki/java/cacerts",
    "/etc/pki/ca-trust/extracted/java/cacerts",
    "/var/lib/ca-certificates/java-cacerts",
)
# Any other JDK has its own. These are searched in place of a whole tree, which could take seconds.
_JAVA_HOMES_IN_USR = ("lib/jvm/*", "lib64/jvm/*", "java/*", "local/*")
_JAVA_HOMES_IN_A_MOUNT = (".", "*", "lib/jvm", "candidates/java/*")
_JAVA_STORES_IN_A_PART = {"lib": ("security/cacerts", "jvm/lib/security/cacerts"), "jre": ("lib/security/cacerts",)}
_OWN_JAVA_STORES = ("lib/security/cacerts", "jre/lib/security/cacerts")

# Every build of Chromium loads the system's NSS, even one that an agent downloads.
_NSS_LIBRARIES = ("lib/*-linux-gnu*/libnss3.so", "lib64/libnss3.so", "lib/libnss3.so")
_CHROMIUM_SETTINGS = ("/etc/chromium", "/etc/opt/chrome", "/etc/opt/chrome_for_testing")
_PUBLIC_ROOTS = Path("/usr/share/ca-certificates/mozilla")


def files(bundle: bytes, mounts: Sequence[Mount], *, for_image: bool = False) -> Iterator[File]:
    certificates = trust.decoded(bundle)
    yield from _for_java(certificates, mounts)
    if for_image or any(any(_USR.source.glob(pattern)) for pattern in _NSS_LIBRARIES):
        yield from for_chromium(certificates)


def _for_java(certificates: Sequence[bytes], mounts: Sequence[Mount]) -> list[File]:
    places: list[tuple[PurePosixPath, Mount | None]] = [
        (PurePosixPath(path), None) for path in _SHARED_JAVA_STORES if Path(path).parent.is_dir()
    ]
    # Not in a writable mount, where an earlier agent may have laid links, and this one may want to delete the JDK.
    for mount in dict.fromkeys([_USR, *(mount for mount in mounts if not mount.writable)]):
        places += ((path, mount) for path in _own_java_stores(mount))
    if not places:
        return []
    store = java_keystore(certificates)
    return [File(path, store, over=mount) for path, mount in places]


def java_stores_of_image(java_home: str | None) -> set[PurePosixPath]:
    """Where the Java of the image that is this process's root looks."""
    shared = {PurePosixPath(path) for path in _SHARED_JAVA_STORES if Path(path).parent.is_dir()}
    homes = [Path(os.path.realpath(name)) for name in ("/opt", java_home) if name]
    return shared.union(*map(_own_java_stores, [_USR, *(Mount(home, PurePosixPath(home)) for home in homes)]))


def _own_java_stores(mount: Mount) -> set[PurePosixPath]:
    found = set()
    if mount.is_toolchain:  # each part of an installation is a mount
        paths = (mount.source / name for name in _JAVA_STORES_IN_A_PART.get(mount.source.name, ()))
        return {PurePosixPath(path) for path in paths if os.path.isfile(path) and path.resolve() == path}
    for home in _JAVA_HOMES_IN_USR if mount == _USR else _JAVA_HOMES_IN_A_MOUNT:
        for store in _OWN_JAVA_STORES:
            with suppress(OSError, RuntimeError):  # a folder that the caller cannot read, or a loop of links
                for path in map(Path.resolve, mount.source.glob(f"{home}/{store}")):
                    if path.is_relative_to(mount.source) and path.is_file():
                        found.add(mount.target / path.relative_to(mount.source))
    return found


def for_chromium(certificates: Sequence[bytes]) -> Iterator[File]:
    """The headless shell ignores policies, and the database is not found if HOME changes; hence both."""
    from gatekeeper.sandbox.mounts import nss_database  # other machines need not wait for SQLite

    # Chromium brings its own public roots, and has withdrawn some that the system still lists.
    public = set(trust.decoded(b"".join(path.read_bytes() for path in _PUBLIC_ROOTS.glob("*.crt"))))
    roots = [root for root in certificates if root not in public]
    policy = json.dumps({"CACertificates": [base64.b64encode(root).decode() for root in roots]}).encode()
    for folder in _CHROMIUM_SETTINGS:
        yield File(PurePosixPath(folder, "policies/managed/gatekeeper.json"), policy)
    if nss_database.AVAILABLE:
        yield File(HOME / ".pki/nssdb/cert9.db", nss_database.encode(roots))


_MAGIC, _VERSION, _TRUSTED_CERTIFICATE = 0xFEEDFEED, 2, 2
# The format's checksum covers a password and this phrase. Tools expect this password of a JDK's own store.
_CHECKSUM_PREFIX = "changeit".encode("utf-16-be") + b"Mighty Aphrodite"


def java_keystore(certificates: Sequence[bytes]) -> bytes:
    """Write DER certificates as JKS, the one format that every Java reads without a password."""
    parts = [struct.pack(">III", _MAGIC, _VERSION, len(certificates))]
    for number, certificate in enumerate(certificates):
        parts += [struct.pack(">I", _TRUSTED_CERTIFICATE), _text(f"root-{number}"), bytes(8)]  # added at time 0
        parts += [_text("X.509"), struct.pack(">I", len(certificate)), certificate]
    body = b"".join(parts)
    return body + hashlib.sha1(_CHECKSUM_PREFIX + body, usedforsecurity=False).digest()


def _text(text: str) -> bytes:
    return struct.pack(">H", len(text)) + text.encode("ascii")
