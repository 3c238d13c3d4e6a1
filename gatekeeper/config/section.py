"""The base of every mapping in the configuration."""

from msgspec import Struct


class Section(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass
