"""One module for each parser. Each has:

    check(data)  raises on a finding; otherwise says whether the input got as far as the oracle
    seeds()      the inputs to start from
    WORDS        what the fuzzer could not guess, since regular expressions give it no coverage

None imports atheris, so the ordinary suite can replay them.
"""

import importlib
import pkgutil

NAMES = sorted(module.name for module in pkgutil.iter_modules(__path__))


def load(name):
    return importlib.import_module(f"{__name__}.{name}")
