"""Hidden files and files of keys stay out of every kind of source, unless they are asked for."""

import io
import tarfile

import pytest

from nra_reader.errors import SourceError
from nra_writer.sample import Blob
from nra_writer.sources.discovery.private import HIDDEN, OUTSIDE, SECRET, Privacy, source_notes
from tests.support.sources import build, listed, picture, read, write, zipped

TOKEN = b"not-a-real-token"
PRIVATE = [
    ".aws/credentials",
    ".ssh/id_rsa",
    "id_rsa",
    ".netrc",
    "kaggle.json",
    ".env.local",
    "server.pem",
    ".old/9.jpg",
]
PHOTOS = {f"{number}.jpg": picture(number) for number in range(12)}


def tarred(files):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        for name, member in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(member)
            archive.addfile(entry, io.BytesIO(member))
    return content.getvalue()


def contents(result):
    values = [value for sample in result.samples.values() for value in sample.fields.values()]
    return [value.content for value in values if isinstance(value, Blob)]


@pytest.mark.parametrize("form", ["folder", "zip", "tar", "shards", "hub"])
def test_private_files_are_left_out_and_named(tmp_path, form, request):
    files, source, options = PHOTOS | dict.fromkeys(PRIVATE, TOKEN), tmp_path / "in", {}
    if form == "folder":
        write(source, files)
    elif form == "hub":
        request.getfixturevalue("hub").add_repo("me/photos", files)
        source, options = "hf://datasets/me/photos", {"include": ["*"]}
    else:
        write(source, {"all.zip": zipped(files)} if form == "zip" else {"all.tar": tarred(files)})
        options = {"kind": "webdataset" if form == "shards" else "folder"}
    archive, summary = build(tmp_path / "out.nra", source, **options)
    assert sorted(map(archive.read_file, archive.file_ids())) == sorted(PHOTOS.values())
    # A Hub repo also has `.gitattributes`.
    assert (summary.skipped, list(archive.rejects())) == (len(PRIVATE) + (form == "hub"), [])
    for name in PRIVATE:
        assert name in "\n".join(summary.source_notes)
        assert name not in "\n".join(summary.read_as)


@pytest.mark.parametrize(
    "name",
    [
        *("a/id_ed25519", "id_rsa.bak", "github_rsa", "tls.key", "Cert.PFX", "prod.env", "_netrc", "kaggle (1).json"),
        *("credentials", "aws_credentials.csv", "me_accessKeys.csv", "client_secret_1.json", "service-account.json"),
        *("token.json", "hf_token.txt", "secrets.yaml", "openai_api_key.txt", "rclone.conf", ".kube/config"),
    ],
)
def test_the_usual_files_of_keys_are_known(name):
    assert Privacy(None).rule_for(name, 100) == SECRET


def test_data_with_like_names_is_kept():
    names = ["tokens.txt", "tokenizer.json", "token.jpg", "keys.json", "kaggle_train.json", "secret/1.txt", "../a.jpg"]
    assert [Privacy(None).rule_for(name, 100) for name in names] == [None] * len(names)
    assert [Privacy(None).rule_for(name, 100_000) for name in ("slides.key", "token.txt")] == [None, None]


@pytest.mark.parametrize(
    ("include", "taken"),
    [
        (["*", "**/*", "*.json", "*.txt"], []),
        (["*", ".*"], [".notes/a.txt", ".notes/deep/b.txt", ".top.txt"]),
        (["*", ".notes/deep/*"], [".notes/deep/b.txt"]),
        (["*", "*.pem", "kaggle.json"], ["kaggle.json", "server.pem"]),
        (["*", ".aws/**"], [".aws/credentials"]),
    ],
)
@pytest.mark.parametrize("as_zip", [False, True])
def test_include_takes_only_the_private_files_that_it_spells(tmp_path, include, taken, as_zip):
    names = [".notes/a.txt", ".notes/deep/b.txt", ".notes/id_rsa", ".top.txt", ".aws/credentials", ".netrc"]
    files = {name: name.encode() for name in [*names, "kaggle.json", "server.pem", "plain.txt"]}
    write(tmp_path, {"all.zip": zipped(files)} if as_zip else files)
    found = contents(read(tmp_path, include=include, kind="folder", label=False))
    assert sorted(found) == sorted(name.encode() for name in [*taken, "plain.txt"])


def test_including_a_private_member_makes_a_shard_another_version(tmp_path):
    write(tmp_path, {"0.tar": tarred({"1.jpg": picture(), "1.pem": TOKEN})})
    plain, asked = (read(tmp_path, kind="webdataset", include=include) for include in (["*"], ["*", "*.pem"]))
    assert (contents(plain), contents(asked)) == ([picture()], [picture(), TOKEN])
    assert plain.listing.shards[0].version != asked.listing.shards[0].version


def test_a_path_asks_for_what_it_names(tmp_path):
    write(tmp_path, {".a/1.txt": "1", ".a/.2.txt": "2", ".b/1.txt": "3", "id_rsa": "4", "odd{.pem": "5"})
    assert contents(read(tmp_path / ".a")) == [b"1"]
    assert contents(read([tmp_path / ".a", tmp_path / ".b"])) == [b"1", b"3"]
    assert contents(read(tmp_path / ".*/1.txt")) == [b"1", b"3"]
    assert contents(read([tmp_path / "id_rsa", tmp_path / "odd{.pem"])) == [b"4", b"5"]


def test_nothing_in_a_hidden_folder_becomes_a_class_or_a_reject(tmp_path):
    write(tmp_path, {"cat/1.jpg": picture(1), "dog/2.jpg": picture(2), ".Trash-1/files/3.jpg": picture(3)})
    (tmp_path / ".Trash-1/gone").symlink_to("nothing")
    (tmp_path / ".gone").symlink_to("nothing")
    result = read(tmp_path)
    assert (result.listing.features["label"]["names"], result.rejected) == (["cat", "dog"], {})


def test_a_source_of_private_files_is_refused_without_their_names(tmp_path):
    with pytest.raises(SourceError, match=r"keys or tokens, which source\.include can name") as refusal:
        listed(write(tmp_path, {"company.pem": TOKEN}))
    assert "company" not in str(refusal.value)


@pytest.mark.parametrize("path", ["rows.csv", ""], ids=["paths in a table", "a joined table"])
def test_a_row_that_names_a_private_file_is_rejected_without_that_name(tmp_path, path):
    rows = "".join(f"{name},1\n" for name in [*PHOTOS, ".old/0.jpg", "server.pem"])
    write(tmp_path, PHOTOS | {".old/0.jpg": TOKEN, "server.pem": TOKEN, "rows.csv": f"file_name,stars\n{rows}"})
    result = read(tmp_path / path)
    assert (sorted(contents(result)), len(result.rejected)) == (sorted(PHOTOS.values()), 2)
    assert ".old" not in str(result.rejected)
    assert "server.pem" not in str(result.rejected)
    assert sorted(result.skipped) == [(".old/0.jpg", HIDDEN), ("server.pem", SECRET)]
    assert TOKEN in contents(read(tmp_path / path, include=["*", ".old/*"]))


def test_links_out_of_the_source_are_named_and_never_lead_to_keys(tmp_path):
    home = write(tmp_path / "home", {"more/a.txt": "a", "b.txt": "b", "c.log": "c", ".ssh/work": TOKEN})
    source = write(tmp_path / "in", {"own.txt": "own"})
    links = {"more": home / "more", "b.txt": home / "b.txt", "c.log": home / "c.log", "again.txt": "own.txt"}
    for name, target in (links | {"innocent.txt": home / ".ssh/work", "keys": home / ".ssh"}).items():
        (source / name).symlink_to(target)
    result = read(source, exclude=["*.log"], unit="file")
    assert sorted(contents(result)) == [b"a", b"b", b"own", b"own"]
    assert result.noticed == {"b.txt": OUTSIDE, "more": OUTSIDE}
    assert source_notes(result.listing.remarks) == [
        "Left out as keys or tokens: innocent.txt, keys/work.",
        "Links that lead out of the source, and were followed: b.txt, more.",
    ]


def test_a_large_hidden_folder_crowds_out_no_other_name(tmp_path):
    files = {f".venv/{number:02}.py": "x" for number in range(50)} | {".zshrc": "x", "a.txt": "a"}
    assert source_notes(listed(write(tmp_path, files)).remarks) == [
        "Left out as hidden: .venv/00.py and 49 more in .venv/, .zshrc."
    ]


def test_a_hudi_table_is_still_known_by_its_hidden_log(tmp_path):
    with pytest.raises(SourceError, match="Hudi table"):
        listed(write(tmp_path, {".hoodie/hoodie.properties": "x", "a.csv": "a,b\n1,2\n"}))


@pytest.mark.parametrize("as_zip", [False, True])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("made-up-3f2a1b9c8d7e.json", b'{"type": "service_account", "private_key": "-----BEGIN PRIVATE KEY-----\\nx"}'),
        ("download.csv", b"\xef\xbb\xbfAccess key ID,Secret access key\r\nMADEUP,madeup\r\n"),
        ("laptop", b"-----BEGIN OPENSSH PRIVATE KEY-----\nmadeup\n"),
        ("work.ini", b"[default]\naws_secret_access_key = madeupmadeupmadeupmadeup\n"),
        ("copy.txt", b"hf_" + b"Ab" * 17 + b"\n"),
    ],
)
def test_a_file_of_keys_is_known_by_its_content_under_any_name(tmp_path, name, content, as_zip):
    files = PHOTOS | {name: content}
    write(tmp_path, {"all.zip": zipped(files)} if as_zip else files)
    assert sorted(contents(read(tmp_path))) == sorted(PHOTOS.values())
    assert name in source_notes(listed(tmp_path).remarks)[0]
    assert name not in "".join(source_notes(listed(tmp_path, include=["*", name]).remarks))
