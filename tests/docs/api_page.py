"""Makes docs/api.md from the docstrings: `python -m tests.docs.api_page`."""

import inspect

import msgspec

import nra_reader
import nra_writer
from nra_reader import training
from nra_writer import publish
from nra_writer.pipeline.interfaces import Summary
from nra_writer.quality import report
from tests.promises.public_names import INTERNAL, members_of
from tests.support.docs import PROJECT

PAGE = PROJECT / "docs/api.md"
_START = """# Python API

`python -m tests.docs.api_page` makes this page from the docstrings. `nra_writer` also has every name of `nra_reader`,
and `nra_writer.training` is the same as `nra_reader.training`.
"""
_MODULES = {
    nra_reader: ["open", "verify", "Archive"],
    training: training.__all__,
    nra_writer: ["pack", "write", "edit", "Column", "compact"],
    publish: ["audit", "open_target"],
    report: ["make_report", "render_html"],
}


class _Shown(str):
    def __repr__(self):
        return str(self)


def _call(name, function):
    parameters = [
        one.replace(
            annotation=one.empty,
            default=_Shown("...") if callable(one.default) and one.default is not one.empty else one.default,
        )
        for one in inspect.signature(function).parameters.values()
        if one.name != "self"
    ]
    return f"`{name}{inspect.Signature(parameters)}`"


def _text(value):
    return inspect.cleandoc(value.__doc__ or "")


def _entry(name, value):
    yield f"### `{name}`"
    if not inspect.isclass(value):
        yield from (_call(name, value), _text(value))
        return
    members = members_of(value)
    if issubclass(value, msgspec.Struct):
        yield from (_call(name, value), _text(value))
        return
    if f"{name}.__init__" not in INTERNAL:
        yield _call(name, members["__init__"])
    yield from (_text(value), "" if f"{name}.__init__" in INTERNAL else _text(members["__init__"]))
    lines = []
    for member, item in members.items():
        if member[0] != "_" and f"{name}.{member}" not in INTERNAL:
            is_method = inspect.isfunction(item)
            said = " ".join(_text(item).split()) if is_method or hasattr(item, "__get__") else ""
            lines.append(f"- {_call(member, item) if is_method else f'`{member}`'}{f': {said}' if said else ''}")
    yield "\n".join(lines)


def page():
    parts = [_START.rstrip()]
    for module, names in _MODULES.items():
        parts.append(f"## `{module.__name__}`")
        parts += [part for name in names for part in _entry(name, getattr(module, name))]
        if module is nra_writer:
            parts.append(f"Both return a summary, which prints, and has: `{'`, `'.join(Summary.__struct_fields__)}`.")
    errors = [(name, getattr(nra_writer, name)) for name in nra_writer.__all__ if name.endswith("Error")]
    rows = [f"| `{name}` | `{kind.__base__.__name__}` | {' '.join(_text(kind).split())} |" for name, kind in errors]
    parts += ["## Errors", "\n".join(["| Error | Its base | Meaning |", "|---|---|---|", *rows])]
    return "\n\n".join(filter(None, parts)) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
