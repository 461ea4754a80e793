"""The publish flow: verify an archive that `pack` made, and publish it."""

from functools import partial

import msgspec

from flows.results import published_result
from flows.runtime.artifacts import shown_progress
from flows.runtime.listener import Result
from flows.runtime.run import nra_flow
from flows.runtime.steps import run_step
from nra_writer.files import user_path
from nra_writer.publish import default_target, open_target, publish_packed


@nra_flow
def publish(
    archive: str, to: str | None = None, name: str | None = None, public: bool = False, replace: bool = False
) -> Result:
    """Verify an archive in full, publish it, and read it back."""
    path = user_path(archive)
    target = open_target(default_target(None, to))
    with shown_progress(f"publish {path.name}") as on_progress:
        send = partial(publish_packed, path, target, name=name, public=public, replace=replace, on_progress=on_progress)
        published = run_step(f"publish {path.name}", send)
    return published_result(published, target, str(published), msgspec.to_builtins(published.summary))
