"""A JSON Schema of the configuration, for editors. It takes the spellings that the reader takes.

It knows keys and types. What a host, a duration or a condition must look like is left to `rules check`.
"""

import types
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec

from gatekeeper.config import schema, values

type Json = dict[str, Any]

_TEXT = ["string", "number", "boolean"]  # an editor reads `no` and `1.10` as YAML would


def json_schema() -> Json:
    sections: Json = {}
    _described(schema.Config, sections)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "gatekeeper's configuration, version 1",
        **sections.pop("Config"),
        "definitions": dict(sorted(sections.items())),
    }


def _described(kind: Any, sections: Json) -> Json:
    if get_origin(kind) in (Union, types.UnionType):
        kind = get_args(kind)[0]
    kind, *extras = get_args(kind) if get_origin(kind) is Annotated else [kind]
    origin = get_origin(kind)
    if origin is tuple:
        item = _described(get_args(kind)[0], sections)
        listed = {"type": "array", "minItems": 1} if extras else {"type": ["array", "null"]}
        is_mapping = "$ref" in item or "additionalProperties" in item
        return {**listed, "items": item} if is_mapping else {"anyOf": [{**listed, "items": item}, item]}
    if origin is dict:
        return {"type": ["object", "null"], "additionalProperties": _described(get_args(kind)[1], sections)}
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        if kind.__name__ not in sections:
            sections[kind.__name__] = _section(kind, sections)
        return {"$ref": f"#/definitions/{kind.__name__}"}
    if origin is Literal:
        return _choice(get_args(kind))
    if kind is bool:
        return {"anyOf": [{"type": "boolean"}, _any_case(("true", "false", "yes", "no", "on", "off"))]}
    if extras and isinstance(extras[0], msgspec.Meta):
        limits = {"minimum": extras[0].ge, "exclusiveMinimum": extras[0].gt, "maximum": extras[0].le}
        bounds = {key: limit for key, limit in limits.items() if limit is not None}
        return {"type": ["integer" if kind is int else "number", "string"], "pattern": "^[0-9.]+$", **bounds}
    if values.duration in extras:
        return {"type": "string", "description": "A duration, such as 30s, 10m or 2h"}
    return {"type": [*_TEXT, "null"] if values.port_or_off in extras else _TEXT}


def _section(kind: type[msgspec.Struct], sections: Json) -> Json:
    fields = msgspec.structs.fields(kind)
    required = [field.encode_name for field in fields if field.required]
    return {
        **({"type": "object", "required": required} if required else {"type": ["object", "null"]}),
        "properties": {field.encode_name: _described(field.type, sections) for field in fields},
        "additionalProperties": False,
    }


def _choice(choices: tuple[object, ...]) -> Json:
    as_yaml_reads = [False] if "off" in choices else []
    return {"anyOf": [{"enum": [*choices, *as_yaml_reads]}, _any_case(choices)]}


def _any_case(words: tuple[object, ...]) -> Json:
    spelt = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in str(word)) for word in words)
    return {"type": "string", "pattern": f"^({'|'.join(spelt)})$"}
