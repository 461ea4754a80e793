"""One build into a folder, by the steps of the flow and without Prefect. It prints its figures as JSON."""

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
    target, key = publish.open_target(to), writing_key(None, may_create=True, announce=lambda text: None)
    started = time.monotonic()
    plan = publish.plan_for(target, load_manifest(manifest), Path(work), key)
    listed, store = time.monotonic(), publish.volume_store(plan, target)
    before = store.held()
    plan.work.mkdir(exist_ok=True)
    with LocalExecutor(None, key) as executor:
        built = run_build(plan, executor, store)
    publish.publish_built(plan, built, target)
    clean_up(plan)
    new = [volume.size for volume in built.volumes if volume.name not in before]
    figures = {"seconds": time.monotonic() - started, "listing": listed - started, "volumes": len(built.volumes)}
    print(json.dumps(figures | {"new": len(new), "bytes": sum(new)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
