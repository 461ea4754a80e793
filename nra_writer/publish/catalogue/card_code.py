"""The parts of the card that show how to read and verify an archive."""

import json
from collections.abc import Iterator
from string import Template
from typing import NamedTuple

from nra_reader.storage import volume_folder
from nra_reader.storage.addresses import is_remote
from nra_writer.publish.catalogue.copies import is_stale
from nra_writer.publish.catalogue.schema import Catalogue, ReleaseRecord
from nra_writer.publish.targets.base import CATALOGUE, Repo

_FIRST_BATCH = Template("""```python
import nra_reader

data = nra_reader.open($address)
batch = data[:32]
print(len(data), "samples, with the fields", list(batch[0]))
```""")

_TRAINING = Template("""```python
import nra_reader
from torch.utils.data import DataLoader

if __name__ == "__main__":
    dataset = nra_reader.open($address)
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=4, collate_fn=list)
    print(sum(len(batch) for batch in loader), "samples")
```""")

_STOCK = Template("""```python
${imports}import os

import nra
from torch.utils.data import DataLoader, Dataset


class StockDataset(Dataset):
    def __init__(self, addresses):
        self.files = [(address, name) for address in addresses for name in nra.$reader(address).file_ids()]
        self.archives = {}

    def __len__(self):
        return len(self.files)

    def __getitem__(self, index):
        address, name = self.files[index]
        # Each worker opens an archive itself: one that was opened before the fork can hang.
        if (os.getpid(), address) not in self.archives:
            self.archives[os.getpid(), address] = nra.$reader(address)
        return name, bytes(self.archives[os.getpid(), address].read_file(name))


if __name__ == "__main__":
$listing    dataset = StockDataset($addresses)
    loader = DataLoader(dataset, batch_size=32, shuffle=True, num_workers=4, collate_fn=list)
    print(sum(len(batch) for batch in loader), "files")
```""")

_STOCK_TOOLS = (
    "The stock Python client installs with `pip install nra==1.0.2 torch`, and needs Rust. The stock command, "
    "`nra-cli`, is built from [its source](https://github.com/zevatov/NRA) with `cargo build --release -p nra-cli`; "
    "`verify-beta` is newer than the tag `v1.0.3` there. Both take an encrypted archive's key from "
    "`NRA_ENCRYPTION_KEY`."
)
_STOCK_LIMITS = """The stock tools' limits:

- `nra.CloudArchive(url)` streams only plain archives that need no login: it sends no token and cannot decrypt. \
Download any other archive and open it with `nra.BetaArchive(path)`.
- It asks the Hub anew for each block and does not wait when told to, so the Hub's rate limit holds it to about \
10 blocks a second.
- Each worker loads the whole list of files, and `read_file` returns a list of integers, which is slow for large files.
- They give files, not samples, and see no real names where those are opaque.
- `verify-beta` checks CRCs and sizes, and no hash."""
_VOLUME_LIMITS = (
    "- Of an archive in volumes they see no file in the root, and a file that repeats one of an earlier volume "
    "only under its first name. `verify-beta` fails any file that lists none."
)
_LAYERS = (
    "`{file}` has edits in layers, of which the stock tools know nothing: they would give dropped samples and old "
    "labels. Run `nra-pipeline compact` on a copy first."
)


class _Example(NamedTuple):
    """An archive that the card's code examples use."""

    encrypted: bool
    in_volumes: bool
    file: str
    has_layers: bool


class CardCode:
    """Writes the card's instructions and code examples, for one or two of the catalogue's archives.

    Names, tags and repo ids are held to letters, digits and `._-`, so none needs an escape in code.
    """

    def __init__(self, catalogue: Catalogue, repo: Repo | None, where: str, *, in_tag: bool) -> None:
        """Choose the archives and addresses that the examples show, which are the latest release's if there is one.

        `where` is the card's own address, and `in_tag` says that the card lies in a tag's own folder.
        """
        release = catalogue.releases[-1] if catalogue.releases else None
        self._repo = repo
        self._tag = release.tag if release else None
        reader_urls = [record.reader_url for record in catalogue.releases if record.reader_url]
        self._reader_url = reader_urls[-1] if reader_urls else None
        # On the Hub a tag is a revision. Anywhere else it is a folder.
        self._folder = f"{self._tag}/" if self._tag and not (repo or in_tag) else ""
        if repo:
            revision = f"@{self._tag}" if self._tag else ""
            self._base = f"hf://datasets/{repo.id}{revision}/"
        elif is_remote(where):
            self._base = where.rpartition("/")[0] + "/"
        else:
            # A card must not name a path of the machine that wrote it, so a folder's addresses are relative.
            self._base = ""
        self._examples = _choose_examples(catalogue, release)

    def quick_start(self) -> Iterator[str]:
        """Yield the card's paragraphs on installing the reader and loading a first batch."""
        if not self._examples:
            return
        yield "## Quick start"
        if self._reader_url:
            yield "Install the reader, which is on no package index:"
            yield f'```sh\npip install "nra-reader @ git+{self._reader_url}#subdirectory=reader"\n```'
            extras = "`nra-reader[images,torch] @ git+...`"
        else:
            yield (
                "Install the reader, `nra-reader`, which is on no package index. Give pip the git URL of nra-pipeline "
                "with `#subdirectory=reader`, or run this in a checkout of it:"
            )
            yield "```sh\npip install ./reader\n```"
            extras = "`./reader[images,torch]`"
        yield f"Its extras, as in {extras}, are `images`, `audio`, `torch`, `hub`, `arrow` and `s3`. Then load a batch:"
        yield _FIRST_BATCH.substitute(address=self._address(self._examples[0]))
        notes = ["It reads only what it needs, and checks every block. Any archive below can take this one's place."]
        if not self._base:
            notes += ["Run it in this card's folder."]
        if self._repo and not self._repo.public:
            notes += ["The repo was private when this was written: set `HF_TOKEN`."]
        notes += ["An encrypted archive needs the key with the fingerprint below, in `NRA_ENCRYPTION_KEY`."]
        yield " ".join(notes)

    def usage(self) -> Iterator[str]:
        """Yield the card's paragraphs on training, on checking a download, and on using NRA's stock tools."""
        if not self._examples:
            return
        yield "## Training"
        yield _TRAINING.substitute(address=self._address(self._examples[0]))
        yield "## Checking a download"
        yield from self._download()
        yield "This recomputes every hash in an archive, as `nra-pipeline verify` does:"
        checks = (f'nra_reader.verify("{self._folder}{example.file}").require()' for example in self._examples)
        yield _shell(*(f"python -c 'import nra_reader; {check}'" for check in checks))
        yield "With no tool of ours, compare each file's `sha256sum` with its `sha256` in the catalogue."
        yield "## With the stock tools"
        if self._base:
            yield f"{_STOCK_TOOLS} Run these on the download above."
        else:
            yield _STOCK_TOOLS
        for example in self._examples:
            if example.has_layers:
                yield _LAYERS.format(file=example.file)
                continue
            heading = f"### `{example.file}`"
            if example.in_volumes:
                heading += ", volume by volume"
            yield heading
            yield self._stock_commands(example)
            yield self._stock_python(example)
        limits = _STOCK_LIMITS
        if any(example.in_volumes for example in self._examples):
            limits += f"\n{_VOLUME_LIMITS}"
        yield limits

    def _address(self, example: _Example) -> str:
        """Return the example archive's address as a quoted Python string."""
        # Unlike a name, the base address may hold any characters, so it needs escaping.
        return json.dumps(self._base + self._folder + example.file, ensure_ascii=False)

    def _download(self) -> Iterator[str]:
        """Yield the paragraphs on downloading the example archives and the catalogue. A local folder needs none."""
        paths = [CATALOGUE, *(example.file for example in self._examples)]
        paths += [f"{volume_folder(example.file)}/*" for example in self._examples if example.in_volumes]
        if self._repo:
            includes = " ".join(f'--include "{path}"' for path in paths)
            yield "The `hf` command comes with `pip install huggingface_hub`."
            yield _shell(
                f"hf download {self._repo.id} --repo-type dataset --revision {self._tag or 'main'} --local-dir . "
                f"\\\n  {includes}"
            )
        elif self._base:
            path_list = ", ".join(f"`{self._folder}{path}`" for path in paths)
            yield f"Copy {path_list} from beside this card into the current folder, under the same paths."

    def _stock_commands(self, example: _Example) -> str:
        """Return a shell block that verifies and unpacks the archive with `nra-cli`, volume by volume if it has any."""
        stem = example.file.removesuffix(".nra")
        commands = ("nra-cli verify-beta --input", f"nra-cli unpack-beta --output {stem}-files --input")
        if not example.in_volumes:
            return _shell(*(f"{command} {self._folder}{example.file}" for command in commands))
        # The folder may also hold volumes of a build that is under way, so the catalogue says which count.
        listing = (
            f'volumes() {{ python -c \'import json\nfor volume in json.load(open("{self._folder}{CATALOGUE}"))'
            f'["archives"]["{example.file}"]["volumes"]:\n'
            f'    print("{self._folder}{volume_folder(example.file)}/" + volume["name"])\'; }}'
        )
        return _shell(listing, *(f"volumes | xargs -n 1 {command}" for command in commands))

    def _stock_python(self, example: _Example) -> str:
        """Return a Python example that loads the archive's files with NRA's stock client.

        The client can stream only a plain archive in a public repo. For any other archive the example opens a download.
        """
        streams = self._repo and self._repo.public and not example.encrypted
        base = f"{self._repo.url}/resolve/{self._tag or 'main'}/" if self._repo and streams else self._folder
        imports = ""
        listing = ""
        addresses = f'["{base}{example.file}"]'
        if example.in_volumes:
            imports = "import json\n"
            listing = (
                f'    with open("{self._folder}{CATALOGUE}") as file:\n'
                f'        volumes = json.load(file)["archives"]["{example.file}"]["volumes"]\n'
            )
            addresses = f'["{base}{volume_folder(example.file)}/" + volume["name"] for volume in volumes]'
        reader = "CloudArchive" if streams else "BetaArchive"
        return _STOCK.substitute(imports=imports, reader=reader, listing=listing, addresses=addresses)


def _choose_examples(catalogue: Catalogue, release: ReleaseRecord | None) -> list[_Example]:
    """Return up to two archives for the card's examples, from the release or else from the current archives.

    The first is the simplest to read: plain before encrypted, and one file before volumes. The second is the simplest
    of the other shape, because the stock tools take an archive in volumes in another way than a single file.
    """
    if release:
        candidates = [
            _Example(bool(archive.key_fingerprint), bool(archive.first_volume), file, bool(archive.layers))
            for file, archive in release.archives.items()
        ]
    else:
        candidates = [
            _Example(entry.encrypted, bool(entry.volumes), file, bool(entry.counts.layers))
            for file, entry in catalogue.archives.items()
            if not is_stale(catalogue, file)
        ]
    if not candidates:
        return []
    candidates.sort(key=lambda example: (example.encrypted, example.in_volumes))
    simplest = candidates[0]
    of_other_shape = [example for example in candidates if example.in_volumes != simplest.in_volumes]
    return [simplest, *of_other_shape[:1]]


def _shell(*lines: str) -> str:
    """Return the lines as a Markdown block of shell code."""
    return "\n".join(["```sh", *lines, "```"])
