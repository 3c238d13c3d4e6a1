"""What a container is given beside its image: mounts, links and files. No I/O."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from msgspec import Struct

from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.pki import trust
from gatekeeper.sandbox import environment, git_settings, kube_settings
from gatekeeper.sandbox.mounts import trust_stores
from gatekeeper.sandbox.spec import HOME, WORKSPACE, Account, Mount, Spec, is_in

_OF_THE_KERNEL = PurePosixPath("/dev"), PurePosixPath("/sys")
_REPLACED = "/etc/hostname", "/etc/hosts", "/etc/resolv.conf"  # the image keeps its other settings


class Layout(Struct, frozen=True):
    """All by their paths in the container."""

    trees: list[PurePosixPath]  # each is taken whole, with the mounts inside it, from the default runtime's sandbox
    links: dict[PurePosixPath, PurePosixPath]
    files: dict[PurePosixPath, bytes]
    java_store: bytes  # for each place where the image's Java looks
    folder: PurePosixPath  # where the command starts
    spare: PurePosixPath | None  # a tree that is left out if the image has files there


def of(spec: Spec, more: Iterable[Mount], provisions: Provisions) -> Layout:
    bundle = provisions.trust_bundle.read_all()
    given = [*(mount.target for mount in (*spec.mounts, *spec.copies, *more)), *spec.other_work_trees]
    places = {*given, *spec.scratch, *_OF_THE_KERNEL}
    trees = sorted(place for place in places if places.isdisjoint(place.parents))
    links = {PurePosixPath(alias): PurePosixPath(environment.TRUST_BUNDLE) for alias in trust.SYSTEM_BUNDLES}
    links = {link: end for link, end in links.items() if link != end} | spec.links
    if not is_in(spec.directory, WORKSPACE):
        links[WORKSPACE] = spec.directory
    etc, certificates = environment.etc_files(spec.account), trust.decoded(bundle)
    files = {name: etc[name].encode() for name in _REPLACED} | git_settings.files(provisions.git_hosts, spec)
    files |= kube_settings.files(provisions.clusters, spec)
    placed = {PurePosixPath(name): data for name, data in (files | {environment.TRUST_BUNDLE: bundle}).items()}
    placed |= {file.target: file.content for file in trust_stores.for_chromium(certificates)}
    return Layout(
        trees,
        {link: end for link, end in links.items() if not any(is_in(link, tree) for tree in trees)},
        {path: data for path, data in placed.items() if not any(is_in(path, tree) for tree in trees)},
        trust_stores.java_keystore(certificates),
        spec.directory if spec.directory in given or spec.image is None else spec.image.directory,
        None if any(is_in(target, WORKSPACE) for target in given) or spec.workspace else WORKSPACE,
    )


def with_account(passwd: bytes, group: bytes, account: Account, shell: str) -> tuple[bytes, bytes]:
    """An image's /etc/passwd and /etc/group, in which the account has its name, its ids and the sandbox's home."""

    def with_line(table: bytes, line: str) -> bytes:
        name, _, number = line.encode().split(b":")[:3]
        rows = (row.split(b":") for row in table.splitlines())
        others = (b":".join(row) for row in rows if row[0] != name and row[2:3] != [number])
        return b"".join(row + b"\n" for row in (line.encode(), *others))

    user = f"{account.name}:x:{account.uid}:{account.gid}::{HOME}:{shell}"
    return with_line(passwd, user), with_line(group, f"{account.name}:x:{account.gid}:")
