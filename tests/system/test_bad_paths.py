"""A folder that is named on the command line and cannot serve is refused with the cause."""

import pytest

PRIVATE = ("--allow", "docs.forge.test")
CAUSES = {
    "file": "is not a folder",
    "file/beneath": "lies beneath something that is not a folder",
    "dangling": "is a link to nothing",
    "loop": "cannot be reached: Too many levels of symbolic links",
    "long" * 70: "cannot be reached: File name too long",
}
each_cause = pytest.mark.parametrize("name", CAUSES, ids=lambda name: name[:12])


@pytest.fixture(autouse=True)
def places(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "folder").mkdir()
    (tmp_path / "dangling").symlink_to("nowhere")
    (tmp_path / "loop").symlink_to("loop")
    monkeypatch.chdir(tmp_path)


@each_cause
@pytest.mark.parametrize("flag", ["--workspace", "--home"])
def test_a_bad_folder_for_the_sandbox(gatekeeper, tmp_path, flag, name):
    done = gatekeeper("run", *PRIVATE, flag, name, "--", "echo", "ran")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr == f"gatekeeper: {flag}: {tmp_path / name} {CAUSES[name]}\n"


def test_a_home_is_made_and_a_workspace_is_not(gatekeeper):
    done = gatekeeper("run", *PRIVATE, "--workspace", "missing", "--", "echo", "ran")
    assert (done.returncode, done.stdout, "missing does not exist" in done.stderr) == (2, "", True)
    assert gatekeeper("run", *PRIVATE, "--workspace", "folder", "--home", "missing", "echo", "ran").stdout == "ran\n"


@each_cause
def test_a_bad_state_directory(gatekeeper, tmp_path, name):
    done = gatekeeper("ps", "--state-dir", name)
    assert done.returncode == 1
    assert f"cannot use the state directory {tmp_path / name}: it {CAUSES[name]}." in done.stderr


@pytest.mark.parametrize(
    ("words", "status"),
    [(["run", "true"], 125), (["run", *PRIVATE, "true"], 125), (["changes", "list"], 1), (["log"], 1)],
)
def test_each_kind_of_command_names_a_bad_state_directory(gatekeeper, words, status):
    done = gatekeeper("--state-dir", "file", *words)
    assert (done.returncode, "file: it is not a folder" in done.stderr) == (status, True)
    assert "cannot use" not in gatekeeper("--state-dir", "folder", *words).stderr


@pytest.mark.parametrize("words", [["ps", "--state-dir="], ["--state-dir=", "ps"]])
def test_an_empty_state_directory_does_not_mean_the_default(gatekeeper, words):
    done = gatekeeper(*words)
    assert (done.returncode, done.stderr) == (2, "gatekeeper: --state-dir: the path is empty\n")


def test_a_state_directory_may_be_under_a_tilde_that_no_shell_expanded(gatekeeper, tmp_path):
    done = gatekeeper("run", *PRIVATE, "--state-dir=~/state", "true", env={"HOME": str(tmp_path / "folder")})
    assert done.returncode == 0, done.stderr
    assert ((tmp_path / "folder/state/audit.jsonl").exists(), (tmp_path / "~").exists()) == (True, False)


@pytest.mark.parametrize("words", [["run", *PRIVATE, "true"], ["doctor"]], ids=["run", "doctor"])
def test_a_missing_cgroup_parent(gatekeeper, words):
    done = gatekeeper(*words, env={"GATEKEEPER_CGROUP_PARENT": "missing"})
    assert (done.returncode, "'--cgroup-parent'" in done.stderr, "does not exist" in done.stderr) == (2, True, True)
