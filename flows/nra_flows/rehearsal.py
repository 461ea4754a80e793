"""`rehearse`: the whole path, in small, against the real sources and a real target. It needs no Prefect.

It writes only to that target and to a temporary folder, under a key that it makes and throws away.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import nra_reader
from nra_flows.runtime.listener import Result
from nra_reader.errors import NraError, PublishError, UsageError, explain_os_error
from nra_reader.format.keys import Key
from nra_reader.storage.addresses import is_remote, public_address
from nra_reader.units import counted, format_size
from nra_writer import publish
from nra_writer.manifest import load_manifest
from nra_writer.manifest.load import shipped_folder
from nra_writer.manifest.release import Release, ReleaseMember
from nra_writer.net.telemetry import set_variables
from nra_writer.pipeline.cleaning import clean_up
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.executors.local import LocalExecutor
from nra_writer.pipeline.executors.retry import retry_delays
from nra_writer.pipeline.interfaces import Built, VolumeStore
from nra_writer.pipeline.plan import Plan
from nra_writer.pipeline.planning import plan_build
from nra_writer.publish.catalogue.inventory import read_catalogue
from nra_writer.publish.targets.base import sha256_of

_NAME = "rehearsal"
_VOLUMES = "volumes"


class _Row(NamedTuple):
    step: str
    held: bool
    seconds: float
    detail: str


def rehearse(to: str, limit: int, note: Callable[[str], None]) -> Result:
    if not to.strip():
        raise UsageError("Name a private scratch repo, as in `make rehearse TO=hf://datasets/YOU/scratch`.")
    with ExitStack() as stack:
        folder, key = Path(stack.enter_context(TemporaryDirectory(prefix="nra-rehearsal-"))), Key(os.urandom(32))
        # Before the Hub's libraries are loaded, which is when they read these. The audit finds its key there too.
        caches = {f"HF_{name}_CACHE": str(folder / name.lower()) for name in ("HUB", "XET", "DATASETS")}
        stack.callback(set_variables({"NRA_ENCRYPTION_KEY": key.secret.hex(), **caches}))
        target = publish.open_target(to)
        _require_scratch(target)
        executor = stack.enter_context(LocalExecutor(None, key, delays=retry_delays()[:2]))
        rows = _Rehearsal(target, folder, key, executor, limit, note).run()
    failed = sum(not row.held for row in rows)
    width = max(len(row.step) for row in rows)
    lines = [f"{'Step':<{width}}  Result  Seconds  Detail"]
    for step, held, seconds, detail in rows:
        lines.append(f"{step:<{width}}  {'held' if held else 'FAILED':<6}  {seconds:7.1f}  {detail}")
    lines.append(
        f"{f'{failed} of {len(rows)} steps failed' if failed else 'Every step held'}. "
        f"Its key is gone, so {target.address} is of no further use: delete it to free the storage."
    )
    value = {"ok": not failed, "target": target.address, "steps": [row._asdict() for row in rows]}
    return Result("\n".join(lines), value, ok=not failed)


def _require_scratch(target: publish.Target) -> None:
    target.check_access(create=False)
    snapshot = target.snapshot()
    if snapshot.is_public(f"{_NAME}-{_VOLUMES}.nra"):
        raise PublishError(f"{target.address} is public, and some sources' terms forbid that. Name a private repo.")
    ours = ("README.md", "catalogue.json", ".gitattributes", f"{_NAME}-")
    for name in (*snapshot.sizes(), *read_catalogue(snapshot).archives):
        if not name.startswith(ours):
            raise PublishError(f"{target.address} holds {name}, so it is no scratch target. Name a new one.")
    target.check_access(create=True)


class _Rehearsal:
    def __init__(
        self,
        target: publish.Target,
        folder: Path,
        key: Key,
        executor: LocalExecutor,
        limit: int,
        note: Callable[[str], None],
    ) -> None:
        self._target, self._folder, self._key, self._executor = target, folder, key, executor
        self._limit, self._note = limit, note
        self._rows: list[_Row] = []
        # A purge reads every version of its dataset, and an earlier rehearsal's key is gone. So the name is new.
        self._volumes = f"{_NAME}-{_VOLUMES}-{key.fingerprint[:6]}"

    def run(self) -> list[_Row]:
        members = []
        shipped = {path.stem: {"extends": str(path)} for path in sorted(shipped_folder().glob("*.yaml"))}
        for name, keys in (shipped | {_VOLUMES: self._two_volumes()}).items():
            dataset = self._volumes if name == _VOLUMES else f"{_NAME}-{name}"
            document: dict[str, Any] = {"archive": {}, **keys, "name": dataset, "publish": {"replace": True}}
            document["archive"]["name"] = document["name"]
            (path := self._folder / f"{name}.yaml").write_text(json.dumps(document))
            if self._step(f"publish {name}", partial(self._publish, path)):
                members.append(ReleaseMember(str(path), plain_copy=name == _VOLUMES))
        if members and self._step("release", partial(self._release, Release(_NAME, members))):
            self._step("read back", self._read_back)
            if self._target.snapshot().repo:
                self._step("download", self._download)
            if any(member.plain_copy for member in members):
                self._step("purge", self._purge)
        self._step("audit", self._audit)
        return self._rows

    def _step(self, step: str, action: Callable[[], str]) -> bool:
        self._note(f"Rehearsing: {step}")
        started = time.monotonic()
        try:
            held, detail = True, action()
        except (NraError, OSError) as error:
            held, detail = False, str(explain_os_error(error) if isinstance(error, OSError) else error)
        self._rows.append(_Row(step, held, round(time.monotonic() - started, 1), " ".join(detail.split())))
        return held

    def _two_volumes(self) -> dict[str, object]:
        """No source's first samples fill a volume, and volumes take a path of their own to the target."""
        (source := self._folder / "rows").mkdir()
        for shard in range(2):
            (source / f"{shard}.jsonl").write_text(json.dumps({"text": os.urandom(2000).hex()}) + "\n")
        return {"source": {"path": str(source)}, "archive": {"volume_size": 1000}}

    def _build(self, plan: Plan, store: VolumeStore) -> Built:
        # Two commits of volumes need no minute between them.
        store.commit_interval = 0
        return run_build(plan, self._executor, store)

    def _publish(self, path: Path) -> str:
        target = self._target
        plan = plan_build(load_manifest(path), self._folder / "work" / path.stem, self._key, limit=self._limit)
        publish.check_target(plan, target)
        entry = publish.publish_built(plan, self._build(plan, publish.volume_store(plan, target)), target).entry
        clean_up(plan)
        if not publish.already_published(plan, target):
            raise PublishError(f"{plan.file_name} was published, but the next build would not find it unchanged.")
        source = f" from {public_address(plan.listing.origin)}" if is_remote(plan.listing.origin) else ""
        source += f" at {plan.listing.commit[:12]}" if plan.listing.commit else ""
        volumes = f" in {counted(len(entry.volumes), 'volume')}" if entry.volumes else ""
        return f"{counted(entry.counts.samples, 'sample')}, {format_size(entry.total_size)}{volumes}{source}"

    def _release(self, release: Release) -> str:
        self._released = publish.make_release(
            release, f"{_NAME}-{{date}}", self._target, self._folder / "release", self._build, limit=self._limit
        )
        return f"{counted(len(self._released.record.archives), 'archive')} and the card, as {self._released.address}"

    def _read_back(self) -> str:
        total = 0
        for file, released in self._released.record.archives.items():
            with nra_reader.open(f"{self._released.address}/{file}") as archive:
                total += (count := sum(1 for _ in archive))
            if count != released.samples:
                raise PublishError(f"{file} gave {count:,} samples under its tag, not {released.samples:,}.")
        return f"all {counted(total, 'sample')}, from under the tag"

    def _download(self) -> str:
        """As the card tells a stranger to."""
        from huggingface_hub import constants, hf_hub_download

        from nra_writer.publish.targets.hub_calls import call_hub

        record, repo = self._released.record, self._target.snapshot().repo
        assert repo
        file = min(record.archives, key=lambda name: record.archives[name].size)
        download = partial(hf_hub_download, repo.id, file, repo_type="dataset", revision=record.tag)
        path = call_hub(repo.id, f"download {file}", partial(download, local_dir=self._folder / "download"))
        if sha256_of(Path(str(path))) != record.archives[file].sha256:
            raise PublishError(f"The Hub's own client downloaded other bytes for {file}.")
        return f"{file} by the Hub's own client, with Xet {'off' if constants.HF_HUB_DISABLE_XET else 'on'}"

    def _purge(self) -> str:
        """The archive of two volumes is in the release by now, both encrypted and plain."""
        file = next(file for file in self._released.record.archives if file.startswith(f"{self._volumes}-first"))
        with nra_reader.open(self._target.snapshot().address(file)) as archive:
            key = next(archive.entries()).key
        result = publish.purge_samples(file, [key], self._target, self._folder / "work" / "purge", dry_run=False)
        if result.remaining:
            raise PublishError(f"The purge left copies behind. {' '.join(result.remaining)}")
        with nra_reader.open(f"{self._released.address}/{file}") as archive:
            if any(entry.key == key for entry in archive.entries()):
                raise PublishError(f"{file} still has the purged sample under its tag.")
        old = counted(len(result.old_copies), "old file")
        return f"one sample from {counted(len(result.versions), 'version')}, and {old} from the store"

    def _audit(self) -> str:
        found = publish.audit(self._target)
        found.require()
        if not found.archives:
            raise PublishError("Nothing was published, so there was nothing to audit.")
        earlier = f"; {len(found.unchecked)} under earlier rehearsals' keys only in part" if found.unchecked else ""
        return f"{counted(len(found.archives), 'archive')}{earlier}"
