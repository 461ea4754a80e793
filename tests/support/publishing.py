"""A folder and a Hub repo behind one face, and small builds to publish to them."""

import random
from functools import partial
from pathlib import Path

import yaml

import nra_writer
from nra_reader.format.keys import writing_key
from nra_writer import publish
from nra_writer.manifest import load_manifest
from nra_writer.pipeline.cleaning import clean_up
from nra_writer.pipeline.coordinator.engine import run_build
from nra_writer.pipeline.planning import plan_build
from nra_writer.publish.catalogue.schema import parse
from tests.support.builds import Recorder

REPO = "me/archives"
OTHER_KEY = "ab" * 32


class Place:
    """Looks at a target as a stranger would, without the code under test."""

    hub = None

    @property
    def target(self):
        return publish.open_target(self.address)

    def catalogue(self, tag=None):
        return parse(self.files(tag)["catalogue.json"])

    def card(self, tag=None):
        return self.files(tag)["README.md"].decode()

    def volumes(self, folder):
        return {path.partition("/")[2] for path in self.files() if path.startswith(f"{folder}/")}


class FolderPlace(Place):
    def __init__(self, folder):
        self.folder, self.address = folder, str(folder)

    def at(self, file, tag=None):
        return str(self.folder / (tag or "") / file)

    def paths(self, tag=None):
        top = self.folder / (tag or "")
        found = {path.relative_to(top).as_posix(): path for path in top.rglob("*") if path.is_file()}
        apart = (".", "previous/", *(f"{name}/" for name in self.tags()))
        return {name: path for name, path in found.items() if not name.startswith(apart) and "/." not in name}

    def files(self, tag=None):
        return {name: path.read_bytes() for name, path in self.paths(tag).items()}

    def tags(self):
        return sorted(path.parent.name for path in self.folder.glob("*/catalogue.json"))

    def write(self, files):
        for name, content in files.items():
            (path := self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if content is not None:
                path.write_bytes(content)

    def state(self):
        """Changes whenever anything is published."""
        return {name: (path.stat().st_ino, path.stat().st_mtime_ns) for name, path in self.paths().items()}, self.tags()

    def all_bytes(self):
        return b"\n".join(bytes(path) + path.read_bytes() for path in self.folder.rglob("*") if path.is_file())


class HubPlace(Place):
    address = f"hf://datasets/{REPO}"

    def __init__(self, hub):
        self.hub = hub

    @property
    def repo(self):
        return self.hub.repos.get(("dataset", REPO))

    def at(self, file, tag=None):
        return f"{self.address}{f'@{tag}' if tag else ''}/{file}"

    def files(self, tag=None):
        files = self.hub.files(REPO, tag or "main") if self.repo else {}
        return {name: content for name, content in files.items() if name != ".gitattributes"}

    def tags(self):
        return sorted(self.repo.tags) if self.repo else []

    def write(self, files):
        if not self.repo:
            self.hub.add_repo(REPO, private=True)
        self.hub.commit(REPO, files)

    def state(self):
        return self.repo and (self.hub.head(REPO), dict(self.repo.tags))

    def all_bytes(self):
        files = (self.hub.files(REPO, commit.id) | {"title": commit.title.encode()} for commit in self.repo.history())
        return b"\n".join(name.encode() + content for commit in files for name, content in commit.items())


def build_one(plan, store):
    return run_build(plan, Recorder(), store)


class Project:
    """A user's sources, manifests and work folder."""

    def __init__(self, folder):
        self.folder, self.work = Path(folder), Path(folder) / "work"
        self.built = []

    def source(self, name, count=20, *, edition=0, shards=1):
        """Each shard is a table, so that `volume_size` can put it in a volume of its own."""
        folder = self.folder / "sources" / name
        folder.mkdir(parents=True, exist_ok=True)
        for shard in range(shards):
            rows = [f'{{"text": "{text}"}}\n' for text in texts(name, count, edition=edition, shard=shard)]
            path = folder / f"train-{shard:03}.jsonl"
            if not path.exists() or path.read_text() != "".join(rows):
                path.write_text("".join(rows))
        return folder

    def manifest(self, name, **keys):
        if "source" not in keys and not (self.folder / "sources" / name).exists():
            self.source(name)
        path = self.folder / f"{name}.yaml"
        path.write_text(yaml.safe_dump({"name": name, "source": {"path": f"sources/{name}"}, **keys}))
        return load_manifest(path)

    def plan(self, manifest, target=None, **options):
        key = writing_key(manifest.archive.key, may_create=False) if manifest.archive.encrypt else None
        return (partial(publish.plan_for, target) if target else plan_build)(
            manifest, self.work / manifest.file_name, key, **options
        )

    def build(self, plan, store):
        self.built.append(plan.file_name)
        return build_one(plan, store)

    def publish(self, manifest, place, *, replace=False, **options):
        """The steps of the build flow."""
        plan = self.plan(manifest, target := place.target, **options)
        publish.check_target(plan, target, replace=replace)
        if held := publish.already_published(plan, target):
            return held
        built = publish.build_for(plan, target, self.build)
        published = publish.publish_built(plan, built, target, replace=replace)
        clean_up(plan)
        return published

    def release_file(self, *names, plain=(), **keys):
        for name in names:
            if not (self.folder / f"{name}.yaml").exists():
                self.manifest(name)
        members = [{"manifest": f"{name}.yaml", "plain_copy": name in plain} for name in names]
        path = self.folder / "release.yaml"
        path.write_text(yaml.safe_dump({"name": "set", "archives": members, **keys}))
        return publish.load_release(path)

    def release(self, release, tag, place, **options):
        return publish.make_release(release, tag, place.target, self.work / "release", self.build, **options)


def texts(name, count=20, *, edition=0, shard=0):
    generator = random.Random(f"{name} {edition} {shard}")
    return [generator.randbytes(40).hex() for _ in range(count)]


def read_texts(address):
    with nra_writer.open(address) as archive:
        return [sample["text"] for sample in archive]
