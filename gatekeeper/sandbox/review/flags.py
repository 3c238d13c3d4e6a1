"""Which paths, by their names alone, could run code on the host or in CI without anyone opening them. No I/O."""

import re
import stat
from collections.abc import Callable
from functools import cache

from gatekeeper.sandbox.review.model import Change

GIT_HOOK, GIT_CONFIG, RUNS_ON_OPEN, AGENT_SETTINGS = "git-hook", "git-config", "runs-on-open", "agent-settings"

# Each is matched from the start of any part of a path, in any case. A folder's name counts, since it could be a link.
_ON_THE_HOST = {
    GIT_HOOK: (
        r"\.(githooks|git-hooks|husky|lefthook(-local)?|cargo-husky)(/|$)|\.huskyrc[^/]*$|husky\.config\.c?js$"
        r"|\.pre-commit-config\.ya?ml$|prek\.toml$|\.overcommit\.yml$|\.?lefthook(-local)?\.(ya?ml|toml|jsonc?)$"
        r"|\.lintstagedrc[^/]*$|lint-staged\.config\.[cm]?[jt]s$|\.?simple-git-hooks\.(json|[cm]?js)$"
    ),
    GIT_CONFIG: r"\.(gitconfig|lfsconfig)$|\.(hg|sl)(/hgrc|/config)?$|\.jj(/repo(/config\.toml)?)?$",
    RUNS_ON_OPEN: (
        r"\.(vscode|devcontainer|idea|run|fleet|zed|helix|theia|externaltoolbuilders|direnv|mise)(/|$)"
        r"|[^/]*\.(code-workspace|sublime-project|ipr|iws)$|\.devcontainer\.json$|\.gitpod\.yml$|\.envrc[^/]*$"
        r"|\.(exrc|l?vimrc|nvimrc|nvim\.lua|lazy\.lua|neoconf\.json|dir-locals(-2)?\.el|ycm_extra_conf\.py)$"
        r"|\.vim(/coc-settings\.json)?$|\.?mise(\.[^/]+)?\.toml$|mise/(config(\.[^/]+)?|conf\.d/[^/]+)\.toml$"
        r"|\.(vs|nova)(/|$)|\.(kateproject(\.local)?|rprofile|autoenv(\.zsh)?)$"
    ),
    AGENT_SETTINGS: (
        r"\.claude(/(?!worktrees/|worktrees$)|$)|\.cursor(/(?!rules/|rules$)|$)"
        r"|\.(codex|gemini|opencode|agents|amazonq|amp|augment|claude-plugin|continue|crush|factory|goose|junie"
        r"|kilocode|kiro|qwen|roo|trae|windsurf|cline|devin|kilo|openhands|pi|rovodev|vibe)(/|$)"
        r"|kilo\.jsonc?$|conductor\.json$"
        r"|\.mcp\.json$|opencode\.jsonc?$|\.?crush\.json$|\.aider\.(conf|model\.settings)\.ya?ml$"
        r"|(\.github|\.clinerules)/hooks(/|$)|\.github/(copilot(/|$)|mcp\.json$)"
    ),
}
_MAY_LEAD_TO_SETTINGS = re.compile(r"(^|/)(\.github|\.clinerules)\Z")
_CI = (
    r"(\.(github|gitea|forgejo)/(workflows|actions)|\.gitlab|\.circleci|\.buildkite|\.woodpecker|\.tekton|\.ci)(/|$)"
    r"|\.(github|gitea|forgejo)$|jenkinsfile[^/]*$"
    r"|([^/]*\.gitlab-ci|\.travis|\.drone|\.woodpecker|\.cirrus|\.?appveyor|action|cloudbuild|buildspec"
    r"|\.?azure-pipelines|bitbucket-pipelines)\.ya?ml$"
)
# Flagged for a reviewer even when the guard finds their content harmless.
_GIT = r"[^/]*\.git"
_FOR_REVIEW = {
    GIT_HOOK: rf"{_GIT}/(.+/)?hooks(/|$)",
    GIT_CONFIG: (
        rf"({_GIT}(/(.+/)?(config|config\.worktree|commondir|gitdir|info|info/attributes|alternates))?"
        r"|\.gitmodules|\.gitattributes)$"
    ),
    "ci": _CI,
}
# Files in which people keep keys for a project's programs, besides the settings of editors and agents.
_KEY_FILES = re.compile(
    r"(^|/)(\.env[^/]*|[^/]*\.env|\.dev\.vars|\.flaskenv|\.npmrc|\.pypirc|\.yarnrc\.yml|\.secrets?(\.toml)?"
    r"|\.git/config|(docker-)?compose[^/]*\.ya?ml|[^/]*\.tfvars|secrets\.(toml|json|ya?ml))\Z"
)


def _compiled(patterns: dict[str, str]) -> Callable[[], dict[str, re.Pattern[str]]]:
    """On first use, since every run imports this."""
    return cache(lambda: {flag: re.compile(f"(?:^|/)(?:{text})", re.DOTALL) for flag, text in patterns.items()})


_host_patterns, _review_patterns = _compiled(_ON_THE_HOST), _compiled(_FOR_REVIEW)


def by_name(path: str, *, is_link: bool = False) -> str | None:
    """The flag of a path that a program on the host acts on, whatever the file holds."""
    folded = path.casefold()
    if is_link and _MAY_LEAD_TO_SETTINGS.search(folded):
        return AGENT_SETTINGS
    return next((flag for flag, pattern in _host_patterns().items() if pattern.search(folded)), None)


def may_hold_secrets(path: str) -> bool:
    if "/." not in f"/{path}" and not path.endswith((".env", ".json", ".jsonc", ".toml", "ml", ".tfvars")):
        return False  # most of a project, without a search
    return bool(_KEY_FILES.search(path.casefold()) or (by_name(path) and not path.endswith((".md", ".mdc", ".js"))))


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
        found += of_file(change.path)
    return list(dict.fromkeys([*found, *filter(None, [change.held])]))


def of_file(path: str) -> list[str]:
    """The flags that a file has by its name."""
    found = [flag for flag, pattern in _review_patterns().items() if pattern.search(path.casefold())]
    return list(dict.fromkeys([*found, *filter(None, [by_name(path)])]))
