"""Loading a configuration: its files, then the checks on the whole."""

from pathlib import Path

from gatekeeper.config import checks, schema, source_checks
from gatekeeper.config.assembly import Assembly
from gatekeeper.config.files import report


def load(path: Path, *, check_sources: bool = True) -> schema.Config:
    """Raises UsageError with a line per problem. Paths in the result are absolute."""
    return assemble(path, check_sources=check_sources).config


def assemble(path: Path, *, check_sources: bool = True) -> Assembly:
    """The same, with where each key was written."""
    assembly = Assembly(path)
    config = assembly.config
    if findings := [*checks.check(config), *(source_checks.check_sources(config) if check_sources else ())]:
        raise report(assembly.located(key, cause) for key, cause in findings)
    return assembly
