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
from nra_reader.files import sha256_of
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

_NAME = "rehearsal"
_VOLUMES = "volumes"


class _Row(NamedTuple):
    """The outcome of one step, as a row of the rehearsal's table."""

    step: str
    # Whether the step succeeded. `--json` prints these fields by name.
    held: bool
    seconds: float
    detail: str


def rehearse(to: str, limit: int, note: Callable[[str], None]) -> Result:
    """Publish the first `limit` samples of each shipped manifest to the scratch target `to`, and try what follows.

    The result has a table of the steps, and is not ok if any step failed. `note` is told of each step as it starts.
    """
    if not to.strip():
        raise UsageError("Name a private scratch repo, as in `make rehearse TO=hf://datasets/YOU/scratch`.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="nra-rehearsal-")))
        key = Key(os.urandom(32))
        # The Hub's libraries read these variables on import, so they are set first. The audit finds the key in the
        # environment too.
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
        verdict = "held" if held else "FAILED"
        lines.append(f"{step:<{width}}  {verdict:<6}  {seconds:7.1f}  {detail}")
    outcome = f"{failed} of {len(rows)} steps failed" if failed else "Every step held"
    lines.append(
        f"{outcome}. Its key is gone, so {target.address} is of no further use: delete it to free the storage."
    )
    value = {"ok": not failed, "target": target.address, "steps": [row._asdict() for row in rows]}
    return Result("\n".join(lines), value, ok=not failed)


def _require_scratch(target: publish.Target) -> None:
    """Raise unless the target is private, holds only what rehearsals write, and can be written to."""
    target.check_access(create=False)
    snapshot = target.snapshot()
    if snapshot.is_public(f"{_NAME}-{_VOLUMES}.nra"):
        raise PublishError(f"{target.address} is public, and some sources' terms forbid that. Name a private repo.")
    allowed_prefixes = ("README.md", "catalogue.json", ".gitattributes", f"{_NAME}-")
    for name in (*snapshot.sizes(), *read_catalogue(snapshot).archives):
        if not name.startswith(allowed_prefixes):
            raise PublishError(f"{target.address} holds {name}, so it is no scratch target. Name a new one.")
    target.check_access(create=True)


class _Rehearsal:
    """The steps of one rehearsal. Each step's method raises if it fails, and otherwise returns a line of detail."""

    def __init__(
        self,
        target: publish.Target,
        folder: Path,
        key: Key,
        executor: LocalExecutor,
        limit: int,
        note: Callable[[str], None],
    ) -> None:
        self._target = target
        self._folder = folder
        self._key = key
        self._executor = executor
        self._limit = limit
        self._note = note
        self._rows: list[_Row] = []
        # A purge reads every version of its dataset, and an earlier rehearsal's key is gone. So the name is new.
        self._volumes = f"{_NAME}-{_VOLUMES}-{key.fingerprint[:6]}"

    def run(self) -> list[_Row]:
        """Run each step whose earlier steps succeeded, and return a row for each step that ran."""
        members = []
        shipped = {path.stem: {"extends": str(path)} for path in sorted(shipped_folder().glob("*.yaml"))}
        for name, settings in (shipped | {_VOLUMES: self._two_volumes()}).items():
            dataset = self._volumes if name == _VOLUMES else f"{_NAME}-{name}"
            document: dict[str, Any] = {"archive": {}, **settings, "name": dataset, "publish": {"replace": True}}
            document["archive"]["name"] = dataset
            path = self._folder / f"{name}.yaml"
            path.write_text(json.dumps(document))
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
        """Run and time `action`, add its row to the table, and return whether it succeeded."""
        self._note(f"Rehearsing: {step}")
        started = time.monotonic()
        succeeded = False
        try:
            detail = action()
            succeeded = True
        except OSError as error:
            detail = str(explain_os_error(error))
        except NraError as error:
            detail = str(error)
        seconds = round(time.monotonic() - started, 1)
        self._rows.append(_Row(step, succeeded, seconds, " ".join(detail.split())))
        return succeeded

    def _two_volumes(self) -> dict[str, object]:
        """Write a tiny source, and return the manifest settings that build it as two volumes.

        Volumes reach the target in another way than a single file, and no real source's first samples fill a volume.
        """
        source = self._folder / "rows"
        source.mkdir()
        for shard in range(2):
            (source / f"{shard}.jsonl").write_text(json.dumps({"text": os.urandom(2000).hex()}) + "\n")
        return {"source": {"path": str(source)}, "archive": {"volume_size": 1000}}

    def _build(self, plan: Plan, store: VolumeStore) -> Built:
        # A rehearsal commits so few volumes that the store's usual pause between commits is not needed.
        store.commit_interval = 0
        return run_build(plan, self._executor, store)

    def _publish(self, path: Path) -> str:
        """Build and publish the manifest at `path`, and check that a second build would find it up to date."""
        target = self._target
        plan = plan_build(load_manifest(path), self._folder / "work" / path.stem, self._key, limit=self._limit)
        publish.check_target(plan, target)
        built = self._build(plan, publish.volume_store(plan, target))
        entry = publish.publish_built(plan, built, target).entry
        clean_up(plan)
        if not publish.already_published(plan, target):
            raise PublishError(f"{plan.file_name} was published, but the next build would not find it unchanged.")
        source = f" from {public_address(plan.listing.origin)}" if is_remote(plan.listing.origin) else ""
        source += f" at {plan.listing.commit[:12]}" if plan.listing.commit else ""
        volumes = f" in {counted(len(entry.volumes), 'volume')}" if entry.volumes else ""
        return f"{counted(entry.counts.samples, 'sample')}, {format_size(entry.total_size)}{volumes}{source}"

    def _release(self, release: Release) -> str:
        """Make and tag the release, and keep its record for the later steps."""
        self._released = publish.make_release(
            release, f"{_NAME}-{{date}}", self._target, self._folder / "release", self._build, limit=self._limit
        )
        return f"{counted(len(self._released.record.archives), 'archive')} and the card, as {self._released.address}"

    def _read_back(self) -> str:
        """Read every sample of each released archive under the release's tag, and check their number."""
        total = 0
        for file, released in self._released.record.archives.items():
            with nra_reader.open(f"{self._released.address}/{file}") as archive:
                count = sum(1 for _ in archive)
            total += count
            if count != released.samples:
                raise PublishError(f"{file} gave {count:,} samples under its tag, not {released.samples:,}.")
        return f"all {counted(total, 'sample')}, from under the tag"

    def _download(self) -> str:
        """Download the smallest released archive with the Hub's own client, as the card advises, and check its hash."""
        from huggingface_hub import constants, hf_hub_download

        from nra_writer.publish.targets.hub_calls import call_hub

        record = self._released.record
        repo = self._target.snapshot().repo
        assert repo
        file = min(record.archives, key=lambda name: record.archives[name].size)
        folder = self._folder / "download"
        download = partial(hf_hub_download, repo.id, file, repo_type="dataset", revision=record.tag, local_dir=folder)
        path = call_hub(repo.id, f"download {file}", download)
        if sha256_of(Path(str(path))) != record.archives[file].sha256:
            raise PublishError(f"The Hub's own client downloaded other bytes for {file}.")
        xet = "off" if constants.HF_HUB_DISABLE_XET else "on"
        return f"{file} by the Hub's own client, with Xet {xet}"

    def _purge(self) -> str:
        """Purge the first sample of the two-volume archive, and check that it is gone from under the release's tag.

        The release holds that archive both encrypted and plain.
        """
        file = next(file for file in self._released.record.archives if file.startswith(f"{self._volumes}-first"))
        with nra_reader.open(self._target.snapshot().address(file)) as archive:
            sample_key = next(archive.entries()).key
        result = publish.purge_samples(file, [sample_key], self._target, self._folder / "work" / "purge", dry_run=False)
        if result.remaining:
            raise PublishError(f"The purge left copies behind. {' '.join(result.remaining)}")
        with nra_reader.open(f"{self._released.address}/{file}") as archive:
            if any(entry.key == sample_key for entry in archive.entries()):
                raise PublishError(f"{file} still has the purged sample under its tag.")
        old_files = counted(len(result.old_copies), "old file")
        return f"one sample from {counted(len(result.versions), 'version')}, and {old_files} from the store"

    def _audit(self) -> str:
        """Audit the target, and raise if it has a problem or holds no archive."""
        findings = publish.audit(self._target)
        findings.require()
        if not findings.archives:
            raise PublishError("Nothing was published, so there was nothing to audit.")
        earlier = (
            f"; {len(findings.unchecked)} under earlier rehearsals' keys only in part" if findings.unchecked else ""
        )
        return f"{counted(len(findings.archives), 'archive')}{earlier}"
