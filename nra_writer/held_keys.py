"""How a step finds the build's key. Steps are pickled, so they carry only the key's fingerprint."""

from nra_reader.format.keys import Key, key_path, reading_key

_held_keys: dict[str, Key] = {}


def hold_key(key: Key | None) -> None:
    """Let steps in this process use a key that they could not find by themselves."""
    if key:
        _held_keys[key.fingerprint] = key


def held_key(fingerprint: str | None) -> Key | None:
    """Return the key with this fingerprint if this process was given it, or else None."""
    return _held_keys.get(fingerprint or "")


def find_key(fingerprint: str, name: str | None) -> Key:
    """Return the key with this fingerprint. `name` is the manifest's name for it, which another machine may lack."""
    if fingerprint in _held_keys:
        return _held_keys[fingerprint]
    if name and key_path(name).exists():
        return reading_key(fingerprint, name, address="This build's worker")
    return reading_key(fingerprint, address="This build's worker")
