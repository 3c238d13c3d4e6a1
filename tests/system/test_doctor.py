"""`doctor` against the real kernel. Each fault is made in namespaces or filters of the child's own."""

import ctypes.util
import errno
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from gatekeeper.config.state_dir import StateDir
from gatekeeper.linux import namespaces, seccomp, syscalls
from gatekeeper.tools.doctor import daemon, privileges, system
from tests.lab.daemon import TOKEN

NETLINK_NETFILTER = 12


def doctor(gatekeeper, *flags, **options):
    done = gatekeeper("doctor", "--json", *flags, **options)
    assert (done.stderr, TOKEN in done.stdout) == ("", False)
    report = json.loads(done.stdout)
    checks = {check["name"]: check for check in report["checks"]}
    assert (done.returncode, report["ok"]) == ((1, False) if named(checks, "fail") else (0, True))
    assert all(checks[name]["cure"] for name in named(checks, "fail") | named(checks, "warn"))
    del checks["podman"], checks["gvisor"], checks["interpreter"]  # which this machine need not have
    return checks


def named(checks, state):
    return {name for name, check in checks.items() if check["state"] == state}


def refusing(call, *arguments):
    def install():
        library = seccomp.library()
        rules = library.SyscallFilter(library.ALLOW)
        conditions = (library.Arg(position, library.EQ, value) for position, value in arguments)
        rules.add_rule(library.ERRNO(errno.EPERM), call, *conditions)
        rules.load()

    seccomp.library()
    return install


def test_a_healthy_host_passes_and_is_left_as_it_was(gatekeeper, tmp_path):
    mounts = Path("/proc/self/mountinfo").read_text()
    checks = doctor(gatekeeper)
    assert checks.keys() - named(checks, "ok") == {"configuration", "daemon"}
    assert {"kernel", "nftables tproxy", "sandbox", "cgroups", "overlay", "state directory"} <= checks.keys()
    assert (list(tmp_path.iterdir()), Path("/proc/self/mountinfo").read_text()) == ([], mounts)
    assert "ok    nftables tproxy" in gatekeeper("doctor").stdout


@pytest.mark.parametrize(
    ("prefix", "options", "state"),
    [
        ("/usr", "'--enable-shared'", "ok"),
        ("/opt/conda", "'--with-lto' '--enable-optimizations'", "ok"),
        ("/home/dev/.pyenv/versions/3.13.0", "'--enable-shared'", "warn"),
        ("/usr/local", "", "warn"),
    ],
)
def test_a_python_that_is_not_optimised_is_a_warning(prefix, options, state):
    assert system.interpreter(prefix, options).state == state


def test_doctor_and_the_installer_agree_on_this_python(gatekeeper):
    [check] = [
        each for each in json.loads(gatekeeper("doctor", "--json").stdout)["checks"] if each["name"] == "interpreter"
    ]
    script = subprocess.run([Path(__file__).parents[2] / "scripts/is-optimised", sys.executable])
    assert (check["state"], script.returncode) in (("ok", 0), ("warn", 1))


def test_a_user_without_cgroups_is_warned_unless_a_limit_is_asked_for(gatekeeper, as_user):
    checks = doctor(gatekeeper, preexec_fn=as_user)
    assert (named(checks, "fail"), named(checks, "warn")) == (set(), {"cgroups"})
    checks = doctor(gatekeeper, "-c", gatekeeper.config("sandbox: {pids: 100}"), preexec_fn=as_user)
    assert named(checks, "fail") == {"cgroups"}


def test_a_sysctl_that_forbids_user_namespaces_is_named(gatekeeper):
    def forbid():
        os.unshare(os.CLONE_NEWUSER)  # the setting below is then this namespace's own
        Path("/proc/self/setgroups").write_text("deny")
        for name in ("uid_map", "gid_map"):
            Path("/proc/self", name).write_text("0 0 1")
        Path("/proc/sys/user/max_user_namespaces").write_text("0")

    checks = doctor(gatekeeper, preexec_fn=forbid)
    assert named(checks, "fail") == {"privileges"}
    assert "user.max_user_namespaces is 0" in checks["privileges"]["detail"]
    assert {"nftables", "overlay"} <= named(checks, "skip")


def test_a_seccomp_filter_is_named(gatekeeper, as_user):
    install = refusing("unshare")
    checks = doctor(gatekeeper, preexec_fn=lambda: (as_user(), install()))
    assert "seccomp" in checks["privileges"]["detail"]


def test_a_capability_that_root_lacks_is_named(gatekeeper):
    checks = doctor(gatekeeper, preexec_fn=lambda: syscalls.prctl(syscalls.PR_CAPBSET_DROP, syscalls.CAP_NET_ADMIN))
    assert "--cap-add NET_ADMIN" in checks["privileges"]["cure"]


def test_nftables_is_tried_for_real(gatekeeper):
    checks = doctor(gatekeeper, preexec_fn=refusing("socket", (0, socket.AF_NETLINK), (2, NETLINK_NETFILTER)))
    assert named(checks, "fail") == {"nftables", "nftables tproxy", "nftables reject", "nftables log"}


def test_bubblewrap_is_tried_for_real(gatekeeper):
    assert named(doctor(gatekeeper, preexec_fn=refusing("pivot_root")), "fail") == {"sandbox"}


def test_missing_packages_are_named(gatekeeper):
    library = next(Path("/usr/lib").glob(f"*/{ctypes.util.find_library('nftables')}"))

    def hide():
        namespaces.unshare(os.CLONE_NEWNS)
        syscalls.mount("/dev/null", library, flags=syscalls.MS_BIND)

    checks = doctor(gatekeeper, env={"PATH": "/nowhere"}, preexec_fn=hide)
    assert named(checks, "fail") == {"bubblewrap", "libnftables"}


def test_a_filesystem_that_cannot_carry_an_overlay_is_a_warning(gatekeeper, tmp_path):
    def on_an_overlay():
        namespaces.unshare(os.CLONE_NEWNS)
        for name in ("lower", "upper", "work", "state"):
            (tmp_path / name).mkdir()
        options = ",".join(f"{name}dir={tmp_path / name}" for name in ("lower", "upper", "work"))
        syscalls.mount("overlay", gatekeeper.state, "overlay", options=options)

    assert named(doctor(gatekeeper, preexec_fn=on_an_overlay), "warn") == {"overlay"}


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (lambda state: state.chmod(0o777), "anyone can write"),
        (lambda state: os.chown(state, 4321, 4321), "belongs to user 4321"),
        (lambda state: (state / "format").write_text("99"), "format '99'"),
        (lambda state: (state.rmdir(), state.touch()), "not a directory"),
    ],
)
def test_an_unusable_state_directory(gatekeeper, spoil, said):
    gatekeeper.state.mkdir()
    spoil(gatekeeper.state)
    check = doctor(gatekeeper)["state directory"]
    assert (check["state"], said in check["detail"]) == ("fail", True)


def test_a_bad_configuration_is_a_failed_check(gatekeeper):
    check = doctor(gatekeeper, "-c", gatekeeper.config("rulez: []"))["configuration"]
    assert (check["state"], "rulez" in check["detail"]) == ("fail", True)


def test_each_source_is_tried_and_no_value_is_shown(gatekeeper, tmp_path):
    (tmp_path / "open").write_text(TOKEN)
    (tmp_path / "open").chmod(0o644)
    (tmp_path / "lines").write_text(f"{TOKEN}\n{TOKEN}")
    sources = {
        "set": ("env:FORGE_TOKEN", "ok"),
        "unset": ("env:ABSENT", "fail"),
        "open": (f"file:{tmp_path}/open", "warn"),
        "lines": (f"file:{tmp_path}/lines", "fail"),
        "absent": (f"file:{tmp_path}/absent", "fail"),
        "unit": ("systemd:forge", "fail"),
        "prints": (f"exec:echo {TOKEN}", "ok"),
        "fails": (f"exec:sh -c 'echo {TOKEN} >&2; exit 3'", "fail"),
    }
    credentials = {name: {"from": source, "hosts": ["api.forge.test"]} for name, (source, _) in sources.items()}
    checks = doctor(gatekeeper, "-c", gatekeeper.config(f"credentials: {json.dumps(credentials)}"))
    assert [checks[f"credentials.{name}.from"]["state"] for name in sources] == [state for _, state in sources.values()]


def test_a_running_daemon_is_compared_with_the_file(serve, gatekeeper):
    rules = "rules: [{name: docs, hosts: [docs.forge.test]}]"
    serve(rules)
    assert doctor(gatekeeper, "-c", gatekeeper.config(rules))["daemon"]["state"] == "ok"
    assert "another policy" in doctor(gatekeeper, "-c", gatekeeper.config("rules: []"))["daemon"]["detail"]


def test_the_daemon_is_the_one_that_a_run_would_join(serve, gatekeeper, tmp_path, monkeypatch):
    serve("rules: []")
    monkeypatch.setattr("gatekeeper.config.state_dir.SYSTEM_PATH", gatekeeper.state)
    assert daemon.check(StateDir(tmp_path / "own", is_default=True), None).state == "ok"
    assert daemon.check(StateDir(tmp_path / "own"), None).state == "skip"


def test_the_configurations_cgroup_parent_is_tried(gatekeeper, tmp_path):
    assert doctor(gatekeeper, "-c", gatekeeper.config("sandbox: {pids: 100}"))["cgroups"]["state"] == "ok"
    config = gatekeeper.config("sandbox: {pids: 100, cgroup_parent: '~'}")
    check = doctor(gatekeeper, "-c", config, env={"HOME": str(tmp_path)})["cgroups"]
    assert (check["state"], f"{tmp_path} is not a cgroup v2 folder" in check["detail"]) == ("fail", True)


def test_a_ca_file_that_the_daemon_would_refuse_fails(gatekeeper, world, tmp_path):
    (tmp_path / "damaged.pem").write_text("-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    checks = doctor(gatekeeper, "-c", gatekeeper.config(f"upstream: {{ca_files: [{world.root_file}, damaged.pem]}}"))
    assert [checks[f"upstream.ca_files.{index}"]["state"] for index in (0, 1)] == ["ok", "fail"]


@pytest.mark.parametrize(
    ("release", "state"), [("5.11.22", "fail"), ("5.4.0-9", "fail"), ("5.12", "ok"), ("6.1.0", "ok")]
)
def test_kernel_versions(release, state):
    assert system.version(release).state == state


@pytest.mark.parametrize(
    ("facts", "said"),
    [
        ({"sysctls": {"kernel.unprivileged_userns_clone": "0"}}, "unprivileged_userns_clone is 0"),
        ({"sysctls": {"kernel.apparmor_restrict_unprivileged_userns": "1"}}, "AppArmor"),
        ({"sysctls": {"kernel.apparmor_restrict_unprivileged_userns": "1"}, "is_root": True}, "no setting"),
        ({"sysctls": {"user.max_net_namespaces": "0"}, "is_root": True}, "max_net_namespaces is 0"),
        ({"has_user_namespaces": False}, "no user namespaces"),
    ],
)
def test_obstacles_that_only_a_whole_host_can_have(facts, said):
    [(cause, _)] = privileges.explain(privileges.Host(False, [], {}, True, False, "/usr/bin/python3")._replace(**facts))
    assert said in cause
