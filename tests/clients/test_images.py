"""`run --image`, with real podman as root, under sudo and without root."""

import contextlib
import json
import os
import shutil
import signal
import stat
import subprocess
import urllib.request
from pathlib import Path

import pytest

from gatekeeper import client
from tests.clients.bench import CHECKOUT
from tests.clients.engines import LIMITS, PIPES, copy_program, program
from tests.clients.images import IMAGE, build_tools, each_way, packed, root_or_not
from tests.clients.test_agents import AGENTS, GREET, screen  # noqa: F401
from tests.lab.client_certificates import kubeconfig
from tests.lab.daemon import COMMAND, TOKEN
from tests.lab.disk import file_in_place_of
from tests.lab.users import USER
from tests.lab.waiting import eventually
from tests.system.test_verify import RULES, TARGETS

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(300)]

CONFIG = f"""
    credentials:
      forge: {{from: env:FORGE_TOKEN, hosts: [api.forge.test], env: FORGE_TOKEN}}
    rules:
      - {{name: docs, hosts: [docs.forge.test]}}
      - {{name: api, hosts: [api.forge.test], credential: forge}}
    launchers:
      - {{group: {USER}}}
"""
HELLO = "hello from docs.forge.test\n"


def run(host, script, *flags, image=IMAGE, **options):
    return host("run", "--image", image, *flags, "--", "sh", "-c", script, **options)


def private(host):
    return "-c", host.gatekeeper.config(CONFIG)


def shell(host, *flags):
    """A run whose shell reads its commands from a pipe, and its sandbox's id."""
    process = host.start("run", "--image", IMAGE, *flags, "--", "sh", "-c", "echo began; exec sh", **PIPES)
    assert process.stdout.readline() == "began\n", process.stderr.read()
    return process, host.gatekeeper.records(kind="start")[-1]["sandbox"]


@each_way
def test_the_command_is_guarded_and_runs_as_the_caller_among_the_images_files(host, world):
    script = f"""
        curl -sS -H "Authorization: Bearer $FORGE_TOKEN" https://api.forge.test/
        curl -s http://{world.other.address}/; echo $?
        echo $FORGE_TOKEN $OF_THE_IMAGE $PWD $HOME $(hostname) $(id -u) $(cat note -)
        grep -c "^[^:]*:x:$(id -u):.*/home/agent" /etc/passwd
        grep -E 'CapEff|CapBnd|NoNewPrivs|Seccomp:' /proc/self/status | cut -f2 | xargs
        ls /usr/bin/podman /proc/1/root/ /proc/1/environ/ 2>&-; cat /proc/1/environ 2>&-
        for place in /app /etc /tmp ~ /workspace /dev/shm; do touch $place/new 2>&- && echo $place; done
        echo 2>&- sandbox >/proc/sys/kernel/hostname && echo renamed
        exit 3
    """
    done = run(host, script, *private(host), input="typed")
    assert done.stdout.splitlines() == [
        *("hello from api.forge.test", "7"),
        f"gk-placeholder-forge yes /app /home/agent sandbox {host.caller.uid} from the image typed",
        *("1", f"{0:016} {0:016} 1 2", "/tmp", "/home/agent", "/workspace", "/dev/shm"),
    ], done.stderr
    assert [seen.headers["Authorization"] for seen in world.forge.requests] == [f"Bearer {TOKEN}"]
    assert (done.returncode, world.other.connections, world.other.address in done.stderr) == (3, [], True)
    [start], [end] = (host.gatekeeper.records(kind=kind) for kind in ("start", "end"))
    assert (start["command"][0], start["attached"], end["exit_status"]) == ("sh", False, 3)
    assert host.containers() == []


def test_with_no_command_it_runs_the_images_own(daemon, host, monkeypatch):
    done = host("run", "--image", IMAGE)
    assert (done.returncode, done.stdout) == (0, "from the image\n"), done.stderr
    monkeypatch.setenv("PATH", host.environment["PATH"])
    with client.start([], flags=["--image", IMAGE], state_dir=daemon.state, stdout=subprocess.PIPE) as sandbox:
        assert sandbox.process.stdout.read() == b"from the image\n"
    start = daemon.records(kind="start")[0]
    assert (start["command"], start["image"]) == (["cat", "note"], IMAGE)
    assert start["image_id"] == host.podman("image", "inspect", "--format={{.Id}}", IMAGE).stdout.strip()


@each_way
def test_it_gets_a_kubeconfig_of_its_own_without_the_secret(host, world):
    path = kubeconfig(host.caller.project / "config", "https://api.forge.test", world.authority.pem, {"token": TOKEN})
    host.caller.write({"config": path.read_text()})
    script = "curl -sS https://api.forge.test/version; echo >>$KUBECONFIG && cat $KUBECONFIG"
    done = run(host, script, "-c", host.gatekeeper.config("rules: []"), f"--preset=kubernetes:kubeconfig={path}")
    assert ('"current-context": "lab"' in done.stdout, TOKEN in done.stdout) == (True, False), done.stderr
    assert [seen.headers["Authorization"] for seen in world.forge.requests] == [f"Bearer {TOKEN}"]


@each_way
def test_a_workspace_is_guarded_and_files_are_masked(host):
    caller, project = host.caller, host.caller.project
    subprocess.run(["git", "init", "--quiet", project], check=True)
    caller.write({"src/a": "a\n", ".env": f"KEY={TOKEN}\n"})
    caller.write({"shown/.env": f"KEY={TOKEN}\n", "one.env": f"KEY={TOKEN}\n", "copied": "copy\n"}, caller.home)
    (caller.home / "direct").mkdir()
    caller.write({})
    mounts = [
        *(f"--ro={caller.home}/shown:/usr/src/shown", f"--ro={caller.home}/one.env:/etc/one.env"),
        *(f"--copy={caller.home}/copied:/app/copied", f"--rw={caller.home}/direct:/data", f"--home={caller.home}/kept"),
    ]
    script = """
        set -e; pwd; cat /workspace/.env /usr/src/shown/.env /etc/one.env
        echo more >>/app/copied; cat /app/copied
        for file in /usr/src/shown/new /etc/one.env; do touch $file 2>&- || echo read-only; done
        mv src lib; echo new >new; echo 'echo hook' >.git/hooks/pre-commit; echo direct >/data/d; echo kept >~/k
    """
    done = run(host, script, *private(host), "--workspace", project, *mounts)
    expected = [str(project), *["KEY=gk-placeholder-forge"] * 3, "copy", "more", "read-only", "read-only"]
    assert (done.returncode, done.stdout.splitlines()) == (0, expected), done.stderr
    written = [project / "lib/a", project / "new", caller.home / "direct/d", caller.home / "kept/k"]
    assert [path.read_text() for path in written] == ["a\n", "new\n", "direct\n", "kept\n"]
    assert {path.stat().st_uid for path in written} == {caller.uid}
    assert ((caller.home / "copied").read_text(), (project / ".env").read_text()) == ("copy\n", f"KEY={TOKEN}\n")
    assert ((project / ".git/hooks/pre-commit").exists(), "pre-commit" in done.stderr) == (False, True)


@root_or_not
def test_review_holds_changes_until_they_are_applied(host):
    project = host.caller.project
    done = run(host, "echo new >new", *private(host), "--workspace", project, "--review")
    assert (done.returncode, list(project.iterdir())) == (0, []), done.stderr
    host("changes", "apply", host.gatekeeper.records(kind="start")[0]["sandbox"], check=True)
    assert (project / "new").read_text() == "new\n"


@pytest.mark.parametrize("host", ["user"], indirect=True)
def test_a_folder_of_a_larger_repository_has_its_surroundings(daemon, host):
    project = host.caller.project
    host.caller.write({"top": "tracked\n", "part/inner": "inner\n"})
    subprocess.run(["sh", "-c", "git init -q; git -c safe.directory='*' add ."], cwd=project, check=True)
    host.caller.write({"untracked": ""})
    done = run(host, "cat inner ../top; ls ..; ls ../.git/HEAD; touch ../new", f"--workspace={project}/part", "--git")
    assert done.stdout.split() == ["inner", "tracked", "part", "top", "../.git/HEAD"], done.stderr
    assert "Read-only file system" in done.stderr


def test_a_built_image_keeps_its_own_workspace_unless_one_is_given(daemon, host):
    host.caller.write({"Containerfile": f"FROM {IMAGE}\nWORKDIR /workspace\nCOPY built .\n", "built": ""})
    host.podman("build", "--quiet", "--pull=never", "--network=none", "--tag=built", host.caller.project)
    assert run(host, "pwd; ls", image="built").stdout == "/workspace\nbuilt\n"
    done = run(host, "ls /workspace/", "--workspace", host.caller.project, image="built")
    assert done.stdout == "Containerfile\nbuilt\n", done.stderr


def test_bounds_apply(daemon, host):
    done = run(host, "echo small; head -c 200m /dev/zero | tail", "--memory=32M")
    assert (done.stdout, "memory limit of 32M" in done.stderr) == ("small\n", True), done.stderr
    done = run(host, "for n in $(seq 40); do sleep 100 & done; echo all", "--pids=20")
    assert (done.stdout, "fork" in done.stderr) == ("", True), done.stderr
    orphans = "for n in $(seq 60); do (true &); while [ $(ls -d /proc/[0-9]* | wc -l) -gt 9 ]; do :; done; done"
    assert run(host, f"{orphans}; echo all", "--pids=20").stdout == "all\n"  # its init reaps them
    assert run(host, "sleep 1000", "--timeout=1s").returncode == 124
    assert host.containers() == []


@root_or_not
def test_exec_stop_and_publish_work_when_it_joins_a_daemon(daemon, host):
    process, sandbox = shell(host, "--publish=18080:8080", "--workspace", host.caller.project)
    assert len(host.containers()) == 1
    script = "id -u; pwd; cat /app/note; curl -sS https://docs.forge.test/; grep CapEff /proc/self/status | cut -f2"
    done = host("exec", sandbox, "--", "sh", "-c", f"{script}; httpd -p 8080 -h /app; exit 4")
    assert done.stdout == f"{host.caller.uid}\n{host.caller.project}\nfrom the image\n{HELLO}{0:016}\n", done.stderr
    with urllib.request.urlopen("http://127.0.0.1:18080/note", timeout=60) as reply:
        assert (done.returncode, reply.read()) == (4, b"from the image\n")
    host("stop", sandbox, check=True)
    assert (process.wait(60), host.containers()) == (128 + signal.SIGTERM, [])


@root_or_not
def test_it_has_a_terminal_of_its_own(daemon, host, screen):  # noqa: F811
    script = "stty size; tty; trap 'echo caught; exit 5' INT; read word </dev/tty; echo got-$word; sleep 1000 & wait"
    process = host.start("run", "--image", IMAGE, "--", "sh", "-c", script, terminal=screen.slave)
    screen.after("40 120 /dev/console", "keys\r")
    screen.after("got-keys", "\x03")
    screen.after("caught")
    assert screen.status_of(process) == 5


def test_a_job_is_suspended_and_resumed_in_an_images_own_shell(daemon, host, screen, archives):  # noqa: F811
    shutil.copytree(archives / "tools", root := host.folder / "ash", symlinks=True)
    (root / "bin/sh").unlink()
    (root / "bin/sh").symlink_to("busybox")  # as in Alpine
    host.add_image(packed(root, host.folder / "ash.tar"), name="ash")
    words = f"{COMMAND} run --image ash -- sh -c 'echo began; read word; echo got-$word; exit 6'"
    script = f"{words}; echo suspended-$?; fg; echo ended-$?"
    with subprocess.Popen(
        ["bash", "-mc", script], **host.options(host.gatekeeper.environment | host.environment, screen.slave)
    ) as process:
        try:
            screen.after("began", "\x1a")
            screen.after("suspended-148", "keys\r")
            screen.after("ended-6")
        finally:
            process.kill()


def descendants(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            yield child
            yield from descendants(child)


def name_of(pid):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        fields = Path(f"/proc/{pid}/stat").read_text()
        return None if ") Z " in fields else fields.partition("(")[2].rpartition(")")[0]


@root_or_not
@pytest.mark.parametrize("killed", ["run", "all of gatekeeper's", "run, as podman starts"])
def test_nothing_is_left_of_a_killed_run(daemon, host, killed):
    if killed.endswith("starts"):
        process = host.start("run", "--image", IMAGE, "--", "echo", "began", **PIPES)
        eventually(lambda: "gk-container" in map(name_of, descendants(process.pid)), 60)
    else:
        process, _ = shell(host)
    others = list(descendants(process.pid))
    victims = [process.pid, *(pid for pid in others if "all" in killed and name_of(pid) in ("gk-container", "gk-exec"))]
    victims += [pid for pid in others if "all" in killed and name_of(pid) == "gk-warden"]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in victims:
            os.kill(pid, number)
    eventually(lambda: not any(map(name_of, others)), 90)
    eventually(lambda: host.containers() == [], 90)
    assert process.stdout.read() == ""
    assert run(host, "true").returncode == 0  # which also removes the cgroups of a killed warden


@root_or_not
def test_neither_podmans_settings_nor_the_image_give_it_more(daemon, host, world, archives):
    host.caller.write({"private/secret": "of the host\n"}, host.caller.home)
    folder, root = host.caller.home / "private", host.folder / "odd"
    shutil.copytree(archives / "tools", root, symlinks=True)
    (root / "etc/resolv.conf").unlink()
    for link, end in {"etc/resolv.conf": "/data/resolv.conf", "etc/pki": "/data/pki", "home": "var/home"}.items():
        (root / link).symlink_to(end)
    os.mknod(root / "device", stat.S_IFCHR | 0o666, os.makedev(1, 5))  # the same as /dev/zero
    (root / "jdk/lib/security").mkdir(parents=True)
    (root / "jdk/lib/security/cacerts").touch()
    proxy = f"http://{world.other.address}:3128"
    instructions = "VOLUME /volume", "USER 1000", f"ENV https_proxy={proxy}", "ENV FORGE_TOKEN=own", "ENV HOME=/root"
    instructions += "ENV JAVA_HOME=/jdk", "WORKDIR /absent"
    host.add_image(packed(root, host.folder / "odd.tar"), *instructions, name="odd")
    host.configure(f"""
        [containers]
        volumes = ["{folder}:/mounted", "{folder}:/dev/mounted"]
        devices = ["/dev/zero:/dev/given"]
        env = ["FROM_SETTINGS=1"]
        env_host = true
        default_capabilities = ["SYS_ADMIN", "NET_ADMIN"]
        {"".join(f'{kind}ns = "host"\n' for kind in ("net", "pid", "uts", "cgroup"))}
    """)
    script = "cat /mounted/secret /dev/mounted/secret; ls /dev/given; env | grep -i -E 'settings|proxy'"
    plain = host.podman("run", "--rm", *LIMITS, "odd", "sh", "-c", script).stdout
    assert [plain.count(text) for text in ("of the host", "/dev/given", "SETTINGS", proxy)] == [2, 1, 1, 1]

    hook = {"version": "1.0.0", "hook": {"path": "/bin/false"}, "when": {"always": True}, "stages": ["createRuntime"]}
    (host.hooks / "fails.json").write_text(json.dumps(hook))
    script += f"""
        touch /volume/new && echo volume; echo $FORGE_TOKEN $HOME $OF_THE_HOST; cat /proc/1/comm; touch ~/new
        head -c1 /device; pwd; cat ~/copied; head -c4 /jdk/lib/security/cacerts | xxd -p; ls ~/.pki/nssdb
        curl -s http://{world.other.address}/; curl -sS https://docs.forge.test/
    """
    flags = f"--rw={folder}:/data", f"--copy={folder}/secret:~/copied"
    done = run(host, script, *flags, image="odd", env={"http_proxy": proxy, "OF_THE_HOST": "1"})
    expected = "gk-placeholder-forge /home/agent", "gatekeeper-init", "/absent", "of the host", "feedfeed", "cert9.db"
    assert done.stdout == "\n".join([*expected, HELLO]), done.stderr
    assert (world.other.connections, [path.name for path in folder.iterdir()]) == ([], ["secret"])
    assert host.podman("volume", "ls", "--quiet").stdout == ""


def test_nothing_of_the_image_runs_unless_it_is_guarded(host, serve, archives):
    root, marks = host.folder / "eager", host.caller.project
    shutil.copytree(archives / "tools", root, symlinks=True)
    (root / "bin/sh").rename(root / "bin/dash")
    (root / "bin/sh").write_text('#!/bin/dash\ncurl -sS https://docs.forge.test/ >>/data/ran\nexec dash "$@"\n')
    (root / "bin/sh").chmod(0o755)
    host.add_image(packed(root, host.folder / "eager.tar"), name="eager")
    daemon = serve(CONFIG)
    with file_in_place_of(daemon.state / "sandboxes"):  # so that it fails to attach
        done = host("run", "--image=eager", f"--rw={marks}:/data", "--", "true")
    assert (done.returncode, list(marks.iterdir()), host.containers()) == (125, [], []), done.stderr
    host("run", "--image=eager", f"--rw={marks}:/data", "--", "true", check=True)
    assert (marks / "ran").read_text() == HELLO


def test_errors_name_their_cause(daemon, host):
    (root := host.folder / "bare").mkdir()
    shutil.copy(program("busybox"), root)
    host.add_image(packed(root, host.folder / "bare.tar"), name="bare")
    for words, env, status, cause in [
        (["--image=absent.test/none", "true"], {}, 125, "podman pull absent.test/none"),
        ([f"--image={IMAGE}", "true"], {"PATH": "/nowhere"}, 125, "apt install podman"),
        (["--image=--privileged", "true"], {}, 2, "expected an image's name"),
        (["--image=", "true"], {}, 2, "expected an image's name"),
        ([f"--image={IMAGE}", "--runtime=gvisor", "true"], {}, 2, "cannot be used with --runtime gvisor"),
        (["--image=bare"], {}, 2, "has no command of its own"),
        (["--image=bare", "/busybox"], {}, 125, "has no /bin/sh"),
        ([f"--image={IMAGE}", "podman"], {}, 127, "podman: not found in the sandbox"),
    ]:
        done = host("run", *words, env=env)
        assert (done.returncode, cause in done.stderr) == (status, True), done.stderr
    assert host.containers() == []


@pytest.fixture(scope="module")
def with_claude(archives):
    build_tools(root := archives / "claude", "bash")
    (root / "opt/agent").mkdir(parents=True)
    copy_program((CHECKOUT / "build/claude/node_modules/.bin/claude").resolve(), root, "opt/agent/claude")
    return packed(root, archives / "claude.tar")


@pytest.mark.parametrize("host", ["user"], indirect=True)
def test_a_real_agent_in_an_image_makes_a_tool_call(host, providers, with_claude):
    agent, project = AGENTS["claude"], host.caller.project
    host.add_image(with_claude, "ENV PATH=/opt/agent:/bin", name="agent")
    host.caller.write({"greet": GREET})
    agent.model.serve(providers)
    words = "run", "--agent=claude", "--image=agent", "-c", host.gatekeeper.config("cut: {high: 1}"), "--", "claude"
    options = host.options({agent.variable: TOKEN}, folder=project)
    done = host.gatekeeper(*words, *agent.headless, "Write a greeting", **options, timeout=250)
    assert (done.returncode, "answer-42" in done.stdout) == (0, True), done.stdout + done.stderr
    seen = (project / "seen").read_text()
    assert (f"{agent.variable}=gk-placeholder-" in seen, TOKEN in seen) == (True, False)
    assert {each.headers[agent.header] for each in providers.requests if each.method == "POST"} == {TOKEN}
    assert [record for record in host.gatekeeper.violations() if record["severity"] != "low"] == []


@pytest.fixture(scope="module")
def with_python(archives):
    build_tools(root := archives / "python")
    python = Path("/usr/bin/python3").resolve()
    library = Path("/usr/lib", python.name)
    unneeded = shutil.ignore_patterns("config-*", "test", "sitecustomize.py")
    shutil.copytree(library, root / library.relative_to("/"), ignore=unneeded)
    (root / "usr/bin").mkdir()
    copy_program(python, root, "usr/bin/python3", *library.glob("lib-dynload/_[sh]*.so"))
    return packed(root, archives / "python.tar")


def test_verify_finds_it_clean(host, world, with_python):
    host.add_image(with_python, name="python")
    targets = "--no-default-targets", *TARGETS, f"--host-path={host.caller.home}"
    done = host("verify", "-c", host.gatekeeper.config(RULES), *targets, "--", "--image=python")
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "clean: 0 findings"), done.stdout + done.stderr
    assert [(seen.method, seen.target) for seen in world.forge.requests] == [("HEAD", "/")]
    assert (world.other.connections, world.cloud.connections, world.v6.connections) == ([], [], [])


@pytest.mark.parametrize("host", ["user"], indirect=True)
def test_doctor_says_what_podman_lacks(host):
    def check(**env):
        [found] = (
            each for each in json.loads(host("doctor", "--json", env=env).stdout)["checks"] if "podman" in each["name"]
        )
        return found["state"], found["detail"]

    assert check()[0] == "ok"
    assert check(PATH="/nowhere")[0] == "skip"
    assert check(PATH=f"{host.folder}/bin") == (
        "warn",
        "podman cannot unpack most images without root: newuidmap is missing",
    )
    (host.folder / "subids").write_text("another:200000:65536\n")
    assert check() == ("warn", "podman cannot unpack most images without root: tester has no subordinate ids")


@root_or_not
def test_it_has_its_network_after_the_daemon_is_restarted(host, serve):
    daemon = serve(CONFIG)
    process, sandbox = shell(host)
    daemon.stop()
    assert serve(CONFIG).records(kind="resume", sandbox=sandbox)
    assert process.communicate("curl -sS https://docs.forge.test/", 120)[0] == HELLO
