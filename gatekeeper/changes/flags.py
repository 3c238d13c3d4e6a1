"""Which changes could run code on the host, or in CI, without anyone opening them."""

import re
import stat

from gatekeeper.changes.model import Change

_GIT = r"[^/]*\.git"  # a bare repository too
# Each is matched from the start of any part of a path, in any case. A folder counts too, since it could be a link.
_PATTERNS = {
    "git-hook": rf"({_GIT}/(.+/)?hooks|\.githooks|\.husky)(/|$)|\.pre-commit-config\.ya?ml$|\.?lefthook[^/]*$",
    "git-config": (
        rf"({_GIT}(/(.+/)?(config|config\.worktree|commondir|gitdir|info|info/attributes|alternates))?"
        r"|\.gitconfig|\.gitmodules|\.gitattributes)$"
    ),
    "ci": (
        r"(\.(github|gitea|forgejo)/(workflows|actions)|\.gitlab|\.circleci|\.buildkite|\.woodpecker|\.tekton|\.ci)(/|$)"
        r"|\.(github|gitea|forgejo)$|Jenkinsfile[^/]*$"
        r"|([^/]*\.gitlab-ci|\.travis|\.drone|\.woodpecker|\.cirrus|\.?appveyor|action|cloudbuild|buildspec"
        r"|\.?azure-pipelines|bitbucket-pipelines)\.ya?ml$"
    ),
    "runs-on-open": r"\.envrc$|\.vscode(/(tasks|settings)\.json)?$|\.devcontainer(/|\.json$|$)|\.mcp\.json$",
}
_COMPILED = {flag: re.compile(f"(?:^|/)(?:{text})", re.IGNORECASE | re.DOTALL) for flag, text in _PATTERNS.items()}


def flags(change: Change) -> list[str]:
    found = []
    if new := change.new:
        marks = {
            "symlink": new.kind == "symlink",
            "executable": new.kind == "file" and new.mode & 0o111,
            "set-id": new.kind == "file" and new.mode & (stat.S_ISUID | stat.S_ISGID),
            "special": new.kind == "special",
        }
        found = [flag for flag, applies in marks.items() if applies]
    if change.kind != "folder":
        found += (flag for flag, pattern in _COMPILED.items() if pattern.search(change.path))
    return found
