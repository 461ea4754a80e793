"""The build engine, run step by step in this process, with a record of each step and faults on request."""

import shutil
from concurrent.futures import Future

from nra_reader.format.keys import writing_key
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.planning import plan_build
from tests.support.archives import manifest_for


class Killed(BaseException):
    pass


class Recorder:
    """A scheduler. `kill_at` is a step's number or the start of its label; the step runs, and is never heard of."""

    workers = 2
    is_local = False

    def __init__(self, kill_at=None, after_each=lambda: None):
        self.labels, self._kill_at, self._after_each = [], kill_at, after_each

    def compute(self, label, step, *arguments):
        future = Future()
        try:
            future.set_result(step(*arguments))
        except Exception as error:
            future.set_exception(error)
        self._after_each()
        self.labels.append(label)
        if self._kill_at in (len(self.labels), label):
            raise Killed
        return future

    transfer = compute

    def did(self, verb):
        return [label.removeprefix(f"{verb} ") for label in self.labels if label.startswith(f"{verb} ")]


class Store:
    """Like the Hub, it keeps an upload only once a commit names it."""

    commit_interval = 0

    def __init__(self, folder):
        self.folder, self._uploaded = folder, {}
        folder.mkdir(exist_ok=True)

    def held(self):
        return {path.name: path.stat().st_size for path in self.folder.iterdir()}

    def upload(self, name, path):
        self._uploaded[name] = path.read_bytes()

    def commit(self, volumes):
        for name, path in volumes.items():
            assert path.exists()
            (self.folder / name).write_bytes(self._uploaded.pop(name))


def plan(source, folder, limit=None, cut_by_name=True, **sections):
    manifest, key = manifest_for(source, **sections), writing_key(None, may_create=False)
    return plan_build(manifest, folder / "work", key, limit=limit, cut_by_name=cut_by_name)


def build(source, folder, executor=None, store=None, limit=None, **sections):
    """Into `folder`/a.nra. It gives the bytes of the root and of each volume that the root names."""
    folder.mkdir(exist_ok=True)
    store = store or Store(folder / "a.volumes")
    built = run_build(plan(source, folder, limit, **sections), executor or Recorder(), store)
    shutil.copyfile(built.root, folder / "a.nra")
    return [built.root.read_bytes(), *((store.folder / volume.name).read_bytes() for volume in built.volumes)]
