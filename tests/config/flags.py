"""A configuration with `--preset` flags, as a private run makes it."""

from gatekeeper.sandbox.flags.additions import for_run


def with_presets(config, uses, **flags):
    return for_run(config, uses, None, **flags)(config, ())
