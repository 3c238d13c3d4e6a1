"""The plugin's entry in a node's CNI configuration, and what else is left on a node."""

import json
import uuid
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gatekeeper.config.state_dir import StateDir
from gatekeeper.core.errors import GatekeeperError
from gatekeeper.kubernetes.node import bin_dir_check, chain, installation, seccomp, sweep
from gatekeeper.kubernetes.node.settings import Host, Settings
from gatekeeper.policy.model import Pod

SINGLE = {"cniVersion": "0.3.1", "name": "pods", "type": "bridge", "ipam": {"type": "host-local"}}
LIST = {"cniVersion": "1.0.0", "name": "pods", "disableCheck": True, "plugins": [{"type": "ptp"}, {"type": "portmap"}]}


@pytest.fixture
def host(tmp_path):
    found = Host(tmp_path, tmp_path / "netns", StateDir(tmp_path / "state"))
    for folder in (found.networks, found.plugin.parent, found.seccomp, found.netns, found.own):
        folder.mkdir(parents=True)
    for primary in ("bridge", "ptp"):
        found.plugin.with_name(primary).touch()
    (tmp_path / "program").write_text("the program")
    return found


def settings(host, *namespaces):
    who = (namespaces or ("agents",), "node", Pod("gatekeeper", "daemon"), "uid")
    paths = (Path("/srv/state"), host.root, host.root / "program", host.root)
    return Settings(host, *who, *paths, 1, 2)


def installer(host, *namespaces):
    return installation.Installation(settings(host, *namespaces))


def write(host, files):
    for name, content in files.items():
        (host.networks / name).write_text(json.dumps(content))


def read(host):
    return {path.name: json.loads(path.read_text()) for path in sorted(host.networks.iterdir())}


def types(network):
    return [each["type"] for each in network["plugins"]]


def test_only_the_file_in_use_gets_the_plugin(host):
    files = {"00-old.conflist.bak": LIST, "10-a.conflist": LIST, "20-b.conflist": LIST, "99-loopback.conf": SINGLE}
    write(host, files)
    (host.networks / "10-a.conflist").chmod(0o664)
    installed = installer(host)
    assert (installed.ensure(), installed.ensure()) == (["10-a.conflist"], [])
    entry = {"type": "gatekeeper", "namespaces": ["agents"], "socket": "/srv/state/kubernetes/cni.sock"}
    entry["netnsDir"] = str(host.netns)
    assert read(host) == files | {"10-a.conflist": LIST | {"plugins": [*LIST["plugins"], entry]}}
    assert (host.networks / "10-a.conflist").stat().st_mode & 0o777 == 0o664
    assert host.plugin.read_text() == "the program" and host.plugin.stat().st_mode & 0o100

    seccomp.write_profile(host.seccomp)
    installation.remove(host)
    assert read(host) == files and not list(host.seccomp.iterdir())


@pytest.mark.parametrize("name", ["10-a.conf", "10-a.json"])
@pytest.mark.parametrize("is_rewritten", [False, True])
def test_one_plugins_file_becomes_a_list_and_is_restored(host, name, is_rewritten):
    files = {name: SINGLE, f"{name}x.conflist": LIST}
    write(host, files)
    installer(host).ensure()
    first = next(iter(read(host).values()))
    assert name not in read(host) and (first["name"], types(first)) == ("pods", ["bridge", "gatekeeper"])
    if is_rewritten:
        files[name] = SINGLE | {"mtu": 1400}
        write(host, files)
        assert next(iter(read(host))) == name  # so that the runtime follows the primary while no daemon runs
    installation.remove(host)
    assert read(host) == files


def test_a_file_that_comes_first_later_gets_it_too_and_no_entry_goes_stale(host):
    write(host, {"10-a.conflist": LIST})
    installer(host).ensure()
    write(host, {"05-b.conflist": LIST})
    installer(host, "b", "a").ensure()
    assert [network["plugins"][-1]["namespaces"] for network in read(host).values()] == [["a", "b"]] * 2
    installation.remove(host)
    assert list(read(host).values()) == [LIST] * 2


@pytest.mark.parametrize(
    "text", [b"", b'{"name": "po', b"[]", b"{}", b'{"plugins": []}', b'{"plugins": [1]}', b"\xef\xbb\xbf{}", b"\xff"]
)
def test_a_file_that_the_runtime_cannot_use_is_named_and_left_alone(host, text):
    (path := host.networks / "10-a.conflist").write_bytes(text)
    with pytest.raises(GatekeeperError, match=r"10-a\.conflist"):
        installer(host).ensure()
    installation.remove(host)
    assert list(host.networks.iterdir()) == [path] and path.read_bytes() == text


@pytest.mark.parametrize(("missing", "cause"), [("program", "cannot install"), ("cni/bin/ptp", "node.cniBinDir")])
def test_no_entry_is_written_unless_the_runtime_will_find_the_program(host, missing, cause):
    write(host, {"10-a.conflist": LIST})
    (host.root / missing).unlink()
    installed = installer(host)
    with pytest.raises(GatekeeperError, match=cause):
        installed.ensure()
    assert read(host) == {"10-a.conflist": LIST}
    (host.root / missing).touch()
    assert installed.ensure() == ["10-a.conflist"]
    host.plugin.unlink()
    assert installed.ensure() == [] and host.plugin.exists()


def start_pod(host, *programs):
    (host.netns / f"cni-{uuid.uuid4()}").touch()
    for name in programs:
        host.plugin.with_name(name).read_bytes()


@pytest.fixture
def on_trial(host, monkeypatch):
    monkeypatch.setattr(bin_dir_check, "_PATIENCE_SECONDS", 0)
    write(host, {"10-a.conflist": LIST})
    (installed := installer(host)).ensure()
    return installed


def has_entry(host):
    return chain.has_plugin(read(host)["10-a.conflist"])


@pytest.mark.parametrize("is_used_later", [False, True])
def test_the_entry_is_taken_out_if_a_pod_starts_with_no_program_of_its_folder(
    host, on_trial, monkeypatch, is_used_later
):
    (host.netns / "not-a-pods").touch()
    start_pod(host, "ptp")
    assert on_trial.ensure() == [] and has_entry(host)

    start_pod(host)
    list(host.plugin.parent.iterdir())
    for _ in range(2):
        with pytest.raises(GatekeeperError, match=r"Set node\.cniBinDir"):
            on_trial.ensure()
        assert read(host) == {"10-a.conflist": LIST}
    if is_used_later:
        start_pod(host, "ptp")
    else:
        monkeypatch.setattr(bin_dir_check, "_RETRY_SECONDS", 0)
    assert on_trial.ensure() == ["10-a.conflist"] and on_trial.ensure() == []


def test_an_entry_that_the_runtime_has_never_used_does_not_outlast_its_daemon(host, on_trial):
    on_trial.leave()
    assert read(host) == {"10-a.conflist": LIST}


def test_once_the_runtime_has_run_the_plugin_its_entry_stays_until_it_is_uninstalled(host, on_trial):
    start_pod(host, "ptp", "gatekeeper")
    on_trial.leave()
    (later := installer(host)).ensure()
    start_pod(host)
    assert later.ensure() == []
    later.leave()
    assert has_entry(host)
    installation.remove(host)
    (again := installer(host)).ensure()
    again.leave()
    assert not has_entry(host)


def test_what_the_primary_writes_meanwhile_is_not_lost(host, monkeypatch):
    def slow_disk(*arguments):
        replace_whole(*arguments)
        write(host, {"10-a.conflist": LIST | {"name": "newer"}})

    replace_whole, installed = installation.replace_whole, installer(host)
    write(host, {"10-a.conflist": LIST})
    installed.ensure()
    write(host, {"10-a.conflist": LIST})
    monkeypatch.setattr(installation, "replace_whole", slow_disk)
    assert installed.ensure() == [] and read(host) == {"10-a.conflist": LIST | {"name": "newer"}}
    assert installed.ensure() == ["10-a.conflist"] and read(host)["10-a.conflist"]["name"] == "newer"


async def test_a_gateway_is_removed_once_it_has_long_had_neither_a_sandbox_nor_a_process(host, monkeypatch):
    class Daemon:
        async def attached(self):
            return {str(host.pin("attached")): "sandbox"}

    for container in ("attached", "running", "ended"):
        host.pin(container).touch()
    monkeypatch.setattr(sweep, "containers_by_namespace", lambda _: {1: [sweep.Container("uid", "running")]})
    sweeper = sweep.Sweep(settings(host), None, Daemon(), None)
    await sweeper.remove_orphans()
    assert len(host.pins()) == 3  # an ADD may be under way
    monkeypatch.setattr(sweep, "_ORPHAN_SECONDS", -1)
    await sweeper.remove_orphans()
    assert set(host.pins()) == {"attached", "running"}


@given(st.lists(st.sampled_from(["ptp", "portmap", "gatekeeper"]), max_size=6).filter(lambda names: "ptp" in names))
def test_there_is_one_entry_after_the_primary_and_the_rest_keep_their_order(names):
    network, entry = {"plugins": [{"type": name} for name in names]}, {"type": "gatekeeper", "namespaces": []}
    found = chain.with_plugin(network, entry)
    assert types(found).count("gatekeeper") == 1 and entry in found["plugins"][1:]
    assert chain.without_plugin(found) == chain.without_plugin(network) and chain.with_plugin(found, entry) == found
