"""Signatures: hashes of everything that a piece of work depends on. Equal signatures let finished work be reused."""

from typing import Any

from blake3 import blake3
from msgspec import Struct, to_builtins
from msgspec.structs import fields


def signature_of(*inputs: Any) -> str:
    """Return a 32-digit hash of the inputs' printed form. Receipts hold these hashes, so the rule never changes."""
    return blake3(ascii(inputs).encode()).hexdigest(16)


def non_default_settings(settings: Struct) -> dict[str, Any]:
    """Return the settings that differ from their defaults, sorted by name.

    Signatures are made of these alone, so that a setting which a later version adds changes no signature.
    """
    changed = {}
    for setting in fields(settings):
        value = getattr(settings, setting.name)
        default = setting.default_factory() if callable(setting.default_factory) else setting.default
        if value == default:
            continue
        changed[setting.name] = non_default_settings(value) if isinstance(value, Struct) else to_builtins(value)
    return dict(sorted(changed.items()))
