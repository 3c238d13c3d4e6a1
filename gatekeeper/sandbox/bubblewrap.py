"""Starting a sandbox whose command waits until it has been attached."""

import fcntl
import os
import shutil
import signal
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from gatekeeper.core.errors import GatekeeperError
from gatekeeper.core.text import printable
from gatekeeper.ipc.messages.launch import Provisions
from gatekeeper.linux import namespaces, seccomp, syscalls
from gatekeeper.linux.files import Descriptor, sealed_file
from gatekeeper.sandbox import environment, git_settings, kube_settings
from gatekeeper.sandbox.bounds import Bounds
from gatekeeper.sandbox.command import SOCKET, Command, status_of
from gatekeeper.sandbox.contents import Contents
from gatekeeper.sandbox.mounts import filesystem, trust_stores
from gatekeeper.sandbox.mounts.hiding import View
from gatekeeper.sandbox.notices import tell
from gatekeeper.sandbox.spawner import Spawner, Surroundings, seccomp_program
from gatekeeper.sandbox.spec import Mount, Spec


def find_program(name: str, package: str, path: str | None = None) -> str:
    found = shutil.which(name, path=path)
    if found is None:
        raise GatekeeperError(f"the program {name} is missing. Install it: apt install {package}")
    return found


def check_requirements() -> None:
    find_program("bwrap", "bubblewrap")
    seccomp.library()
    namespaces.require_privilege()


class Outer(NamedTuple):
    """For a sandbox that only holds another runtime. It gets no variables, and none of the caller's streams."""

    options: list[str]  # more of bubblewrap's
    log: Descriptor


class Sandbox:
    """A bubblewrap process and its command. `terminals` has a pseudo-terminal for each stream that needs one."""

    def __init__(
        self,
        contents: Contents,
        provisions: Provisions,
        bounds: Bounds,
        terminals: dict[int, int],
        outer: Outer | None = None,
    ) -> None:
        self.command = Command(terminals)
        self._contents, self._bounds = contents, bounds
        self._status: int | None = None
        self.views = filesystem.views(contents.spec, provisions, contents.masked)
        with self.command.far:
            self._pid = _spawn(contents, provisions, bounds, self.views, self.command, outer)
        self.process = Descriptor(syscalls.pidfd_open(self._pid))

    def wait_until_ready(self) -> Descriptor:
        """Wait until the command is held at its start, and give its network namespace."""
        self.command.wait_until_ready("the sandbox could not be made; the message above says why")
        return Descriptor(os.open(f"/proc/{self.command.pid}/ns/net", os.O_RDONLY))

    def open_resident(self) -> Descriptor:
        return self.command.process.copy()

    def open_init(self) -> Descriptor:
        """The first process among the sandbox's own. It ends after all the others, and takes them with it."""
        status = Path(f"/proc/{os.getsid(self.command.pid)}/status").read_bytes()
        return Descriptor(syscalls.pidfd_open(int(status.partition(b"\nPPid:")[2].split()[0])))

    def open_root(self) -> Descriptor:
        return Descriptor(os.open(f"/proc/{self.command.pid}/root", os.O_PATH))

    def start_command(self) -> Spawner:
        return Spawner(Surroundings.of_process(self.command.pid), self._contents, self._bounds)

    def stop(self) -> int:
        """End whatever still runs, and give the exit status as a shell would."""
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            self._status = status_of(self._pid)
        return self._status


def _spawn(
    contents: Contents,
    provisions: Provisions,
    bounds: Bounds,
    views: dict[Mount, View],
    command: Command,
    outer: Outer | None,
) -> int:
    spec = contents.spec
    masked = dict.fromkeys(spec.emptied, b"") | contents.masked
    files = [*_files(spec, provisions), *filesystem.masks(spec.mounts, masked)]
    program = seccomp_program(spec)
    blank = [b"" for copy in filter(spec.needs_mount, spec.copies) if not copy.source.is_dir()]
    passed = [sealed_file(data) for data in (*(file.content for file in files), *blank, program)]
    numbers = range(SOCKET + 1, SOCKET + len(passed) + 2)
    *file_numbers, filter_number, options_number = numbers
    file_numbers, blanks = file_numbers[: len(files)], file_numbers[len(files) :]

    options = ["--unshare-net", "--unshare-pid", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"]
    options += ["--hostname", environment.HOSTNAME, "--die-with-parent", "--seccomp", str(filter_number)]
    options += filesystem.arguments(
        spec, [*bounds.mounts(), *contents.enclosing()], dict(zip(files, file_numbers, strict=True)), provisions, views
    )
    for copy in filter(spec.needs_mount, spec.copies):
        if copy.source.is_dir():
            options += filesystem.empty_folder(copy.target)
        else:
            options += filesystem.empty_file(copy, blanks.pop())
    if spec.enclosing:  # only now, since the mount points in it had to be made
        options += ["--remount-ro", str(spec.enclosing)]
    options += outer.options if outer else []
    options += ["--remount-ro", "/", "--chdir", str(spec.directory)]
    # An image's variables are not for the host's programs, which here start with privilege.
    for name, value in ({} if spec.image or outer else variables(spec, provisions)).items():
        options += ["--setenv", name, value]
    privilege_options, wrappers = _privilege(spec)
    # In a file, so that the values of --env do not show in a process listing.
    passed.append(sealed_file(b"".join(os.fsencode(word) + b"\0" for word in options + privilege_options)))

    bwrap = find_program("bwrap", "bubblewrap")
    held = command.words(util_linux_program("setsid"), () if outer else spec.command)
    argv = [bwrap, "--args", str(options_number), "--", *wrappers, *held]

    wiring = {
        **(dict.fromkeys((0, 1, 2), outer.log.fileno()) if outer else command.terminals),
        SOCKET: command.far.fileno(),
        **{n: file.fileno() for n, file in zip(numbers, passed, strict=True)},
    }
    # Copied clear of the numbers being assigned, so that no step overwrites a later one's source.
    copies = {n: Descriptor(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, numbers.stop)) for n, fd in wiring.items()}
    _close_inherited_on_exec()
    if pid := os.fork():
        return pid
    try:
        os.setsid()
        bounds.enter()
        contents.enter()
        if spec.account.is_hosts_root:  # without any capability, user 0 still owns the device nodes
            namespaces.unshare(os.CLONE_NEWNS)
            syscalls.make_read_only("/dev", recursive=False)
        for number, duplicate in copies.items():
            os.dup2(duplicate.fileno(), number)
        for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(ignored_by_python, signal.SIG_DFL)
        os.execve(bwrap, argv, {})
    except (OSError, GatekeeperError) as error:
        tell(f"cannot start the sandbox: {printable(str(error))}")
    finally:
        os._exit(125)


def variables(spec: Spec, provisions: Provisions) -> dict[str, str]:
    for_tools = git_settings.variables(provisions.git_hosts, spec) | kube_settings.variables(provisions.clusters, spec)
    return for_tools | environment.variables(spec, provisions.placeholders)


def _files(spec: Spec, provisions: Provisions) -> list[filesystem.File]:
    bundle = provisions.trust_bundle.read_all()
    contents = {path: text.encode() for path, text in environment.etc_files(spec.account).items()}
    contents |= {environment.TRUST_BUNDLE: bundle, **git_settings.files(provisions.git_hosts, spec)}
    contents |= kube_settings.files(provisions.clusters, spec)
    plain = [filesystem.File(PurePosixPath(path), content) for path, content in contents.items()]
    return [*plain, *trust_stores.files(bundle, spec.mounts, for_image=bool(spec.image))]


def _privilege(spec: Spec) -> tuple[list[str], list[str]]:
    """Bubblewrap's options, and the program that switches user if that is needed."""
    options, account = ["--cap-drop", "ALL"], spec.account
    if not namespaces.is_real_root():
        return [*options, "--unshare-user"], []
    if account.is_hosts_root:
        # Without any capability, user 0 still owns the kernel's settings.
        return [*options, "--remount-ro", "/proc"], []
    # The last lets bubblewrap enter a workspace that only its owner may. setpriv drops them all.
    for capability in ("CAP_SETUID", "CAP_SETGID", "CAP_SETPCAP", "CAP_DAC_READ_SEARCH"):
        options += ["--cap-add", capability]
    switch = [f"--reuid={account.uid}", f"--regid={account.gid}", "--clear-groups"]
    return options, [util_linux_program("setpriv"), *switch, "--inh-caps=-all", "--bounding-set=-all", "--"]


def util_linux_program(name: str) -> str:
    return find_program(name, "util-linux", "/usr/bin:/bin")


def _close_inherited_on_exec() -> None:
    for entry in list(Path("/proc/self/fd").iterdir()):
        if int(entry.name) > 2:
            with suppress(OSError):  # the listing's own descriptor
                os.set_inheritable(int(entry.name), False)
