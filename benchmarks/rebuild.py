"""This program builds into a folder, by the flow's steps but without Prefect, and prints its figures as JSON."""

import json
import sys
import time
from pathlib import Path

from nra_reader.format.keys import writing_key
from nra_writer import publish
from nra_writer.manifest import load_manifest
from nra_writer.pipeline.cleaning import clean_up
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.executors.local import LocalExecutor


def main(manifest: str, to: str, work: str) -> None:
    target = publish.open_target(to)
    key = writing_key(None, may_create=True, announce=lambda text: None)
    started = time.monotonic()
    plan = publish.plan_for(target, load_manifest(manifest), Path(work), key)
    listed = time.monotonic()
    store = publish.volume_store(plan, target)
    held_before = store.held()
    plan.work.mkdir(exist_ok=True)
    with LocalExecutor(None, key) as executor:
        built = run_build(plan, executor, store)
    publish.publish_built(plan, built, target)
    clean_up(plan)
    new_sizes = [volume.size for volume in built.volumes if volume.name not in held_before]
    figures = {"seconds": time.monotonic() - started, "listing": listed - started, "volumes": len(built.volumes)}
    print(json.dumps(figures | {"new": len(new_sizes), "bytes": sum(new_sizes)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
