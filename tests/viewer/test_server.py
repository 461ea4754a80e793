"""The viewer's server, through HTTP: who may ask, what the filters find, and what is fetched."""

import io
import json
import operator
import os
import random
import shutil
import signal
import socket
import sys
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import psutil
import pyarrow as pa
import pytest
import soundfile

import nra_writer
from nra_reader import UsageError
from tests.support.browser import viewing
from tests.support.commands import NRA_PIPELINE, run
from tests.support.running import wait_for
from tests.support.servers import serve_folder


def ask(url, body=None, **headers):
    """Return the answer, with its content in `body`. No redirect is followed."""
    parts = urlsplit(url)
    connection = HTTPConnection(parts.netloc)
    method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
    connection.request(method, url.removeprefix(f"http://{parts.netloc}"), content, headers)
    answer = connection.getresponse()
    answer.body = answer.read()
    connection.close()
    return answer


def ask_json(url, body=None):
    answer = ask(url, body)
    assert answer.status == 200, answer.body
    return json.loads(answer.body)


def keys_found(url, **query):
    keys, start = [], 0
    while start is not None:
        page = ask_json(url + "page", query | {"start": start})
        keys += [sample["key"] for sample in page["samples"]]
        start = page["next"]
    return keys


def copies_of(url, position):
    while not (found := ask_json(f"{url}samples/{position}/copies"))["is_done"]:
        pass
    return [(copy["sample"]["key"], copy["kind"], copy["is_leak"]) for copy in found["copies"]]


def test_only_the_token_and_our_own_host_get_an_answer(view, photos):
    viewer = view(photos)
    origin, token, _ = viewer.url.rsplit("/", 2)
    port = urlsplit(origin).port
    for path in ("", "summary", "viewer.js", "samples/0", "labels.csv"):
        allowed = ask(viewer.url + path)
        assert (allowed.status, allowed.headers["Cache-Control"]) == (200, "no-store")
        assert "default-src 'none'" in allowed.headers["Content-Security-Policy"]
        assert ask(viewer.url + path, Host=f"localhost:{port + 1}").status == 200
        for host in (f"example.test:{port}", f"127.0.0.1.example.test:{port}", "localhost@example.test"):
            assert ask(viewer.url + path, Host=host).status == 403
        for wrong in ("", f"{token[:-1]}/", f"{token}x/", "%E7%8C%AB/"):
            refused = ask(f"{origin}/{wrong}{path}")
            assert (refused.status, token.encode() in refused.body) == (403, False)
    listening = [found.laddr for found in psutil.Process().net_connections() if found.status == "LISTEN"]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
    once = viewer.one_time_url()
    assert token not in once
    assert ask(once).headers["Location"] == f"/{token}/"
    assert ask(once).status == 403


def test_filters_find_what_a_plain_loop_finds(view, photos, monkeypatch):
    # Small batches make a filter answer before its page is full.
    monkeypatch.setattr("nra_writer.viewer.finding._FIRST_BATCH", 4)
    monkeypatch.setattr("nra_writer.viewer.finding._LAST_BATCH", 16)
    with nra_writer.open(photos) as data:
        rows = list(data.access.scan(["__key__", "__split__", "label", "width"]))
    chance = random.Random(1)
    listed = chance.sample([row["__key__"] for row in rows], 60)
    url = view(photos, keys=listed).url
    comparisons = {"=": operator.eq, "!=": operator.ne, "<": operator.lt, ">=": operator.ge}
    for _ in range(20):
        split, label = chance.choice([None, "train", "validation"]), chance.choice([None, "cat", "dog"])
        among, sign = chance.choice(["all", "listed"]), chance.choice([None, *comparisons])
        conditions = [{"fact": "image.width", "comparison": sign, "value": "80"}] if sign else []
        expected = [
            row["__key__"]
            for row in rows
            if split in (None, row["__split__"])
            and label in (None, ["cat", "dog"][row["label"]])
            and (among == "all" or row["__key__"] in listed)
            and (not sign or comparisons[sign](row["width"], 80))
        ]
        query = {"split": split, "label": label, "among": among, "conditions": conditions}
        assert keys_found(url, count=chance.randint(5, 48), **query) == expected
    assert keys_found(url, conditions=[{"fact": "image.format", "comparison": "=", "value": "jpeg"}]) == [
        "validation/copy"
    ]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("page", {"label": "emu"}, "no class 'emu'"),
        ("page", {"conditions": [{"fact": "image.width", "comparison": "<", "value": "wide"}]}, "is a number"),
        ("page", {"conditions": [{"fact": "image", "comparison": "=", "value": ""}]}, "no fact 'image'"),
        ("page", {"start": -1}, ">= 0"),
        ("find", "train/999", "No sample has the key 'train/999'"),
        ("previews", [110], "none at 110"),
        ("corrections", {"position": 0, "label": "emu"}, "no class 'emu'"),
        ("samples/0/stored?field=image", None, "no clip or video"),
    ],
)
def test_a_bad_request_is_told_why(view, photos, path, body, message):
    answer = ask(view(photos).url + path, body)
    assert answer.status == 400
    assert message in answer.body.decode()


def test_a_busy_port_and_an_unknown_key_are_refused(view, photos):
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(UsageError, match="another --port"):
        view(photos, port=busy.getsockname()[1])
    with pytest.raises(UsageError, match="No sample has the key 'gone'"):
        view(photos, keys=["train/1", "gone"])


def test_a_first_page_reads_little_of_many_rows(view, tmp_path):
    chance = random.Random(0)
    rows = ({"text": chance.randbytes(100).hex(), "label": number % 2} for number in range(30_000))
    nra_writer.write(rows, tmp_path / "rows.nra", rows="grouped", workers=1)
    with serve_folder(tmp_path) as server:
        url = view(f"{server.url}/rows.nra").url
        assert ask_json(url + "summary")["samples"] == 30_000
        page = ask_json(url + "page", {})
        previews = ask_json(url + "previews", [sample["position"] for sample in page["samples"]])
        assert previews[0][0]["text"] == random.Random(0).randbytes(100).hex()
        assert server.bytes_sent < (tmp_path / "rows.nra").stat().st_size / 10


def test_a_damaged_sample_hides_no_other(view, photos, tmp_path):
    with nra_writer.open(photos) as data:
        (entry,) = data.index.entries([1])
    content = bytearray(photos.read_bytes())
    content[entry.files[0].extents[0].offset + 5] ^= 1
    (tmp_path / "damaged.nra").write_bytes(content)
    url = view(tmp_path / "damaged.nra").url
    first, second, third = ask_json(url + "previews", [0, 1, 2])
    assert first[0]["image"] != third[0]["image"]
    assert f"{entry.key!r} cannot be read" in second[0]["text"]
    assert ask(url + "samples/1").status == 502


def test_a_range_of_a_video_fetches_only_its_chunks(view, tmp_path):
    (tmp_path / "clips").mkdir()
    clip = random.Random(0).randbytes(12_000_000)
    (tmp_path / "clips/a.webm").write_bytes(clip)
    nra_writer.pack(tmp_path / "clips", tmp_path / "clips.nra", check="none")
    with serve_folder(tmp_path) as server:
        url = view(f"{server.url}/clips.nra").url
        (field,) = ask_json(url + "samples/0")
        assert field["player"] == "video"
        stored = url + f"samples/0/stored?field={field['field']}"
        assert ask(stored, Range="bytes=9000000-9000099").body == clip[9_000_000:9_000_100]
        assert server.bytes_sent < (tmp_path / "clips.nra").stat().st_size / 2
        assert ask(stored, Range="bytes=-10").body == clip[-10:]
        assert ask(stored, Range=f"bytes={len(clip)}-").status == 416
        assert ask(stored).body == clip


def test_a_segment_plays_only_its_span(view, tmp_path):
    sound = np.random.default_rng(0).integers(-9000, 9000, 8000 * 10, np.int16)
    (tmp_path / "talks").mkdir()
    soundfile.write(tmp_path / "talks/a.wav", sound, 8000)
    rows = [{"audio_filepath": "a.wav", "offset": start, "duration": 2, "text": "so"} for start in (1, 5)]
    (tmp_path / "talks/manifest.json").write_text("\n".join(map(json.dumps, rows)))
    nra_writer.pack(tmp_path / "talks", tmp_path / "talks.nra")
    url = view(tmp_path / "talks.nra").url
    assert ask_json(url + "samples/1")[0]["player"] == "audio"
    played, _ = soundfile.read(io.BytesIO(ask(url + "samples/1/stored?field=audio").body), dtype="int16")
    assert np.array_equal(played, sound[5 * 8000 : 7 * 8000])
    assert ask_json(url + "samples/1/copies")["total"] == 0


@pytest.mark.slow
def test_the_command_opens_a_browser_writes_nothing_and_keeps_unsaved_marks(photos, tmp_path):
    opener = tmp_path / "opener"
    opener.write_text(f'#!/bin/sh\necho "$1" > {tmp_path}/part && mv {tmp_path}/part {tmp_path}/opened\n')
    opener.chmod(0o755)
    (tmp_path / "keys.txt").write_text("\ufeffvalidation/copy\r\ntrain/3\r\n")
    (home := tmp_path / "home").mkdir()
    env = os.environ | {"BROWSER": str(opener), "HOME": str(home), "TMPDIR": str(home), "XDG_CACHE_HOME": str(home)}
    before = photos.read_bytes()
    with viewing([NRA_PIPELINE, "view", photos, "--keys-from", tmp_path / "keys.txt"], cwd=home, env=env) as process:
        url = process.url
        wait_for((tmp_path / "opened").exists, "the browser")
        assert url.endswith(ask((tmp_path / "opened").read_text().strip()).headers["Location"])
        assert keys_found(url, among="listed") == ["train/3", "validation/copy"]
        position = ask_json(url + "find", "train/3")["position"]
        assert copies_of(url, position) == [("validation/copy", "re-encoded", True), ("train/twin", "exact", False)]
        assert copies_of(url, position + 1) == []
        ask_json(url + "corrections", {"position": position, "drop": True})
        assert list(home.iterdir()) == []
        if sys.platform == "linux":
            assert [file.path for file in psutil.Process(process.pid).open_files() if file.mode != "r"] == []
        process.send_signal(signal.SIGINT)
        assert any("not saved drop.txt" in line for line in process.stderr)
        assert ask(url + "drop.txt").body == b"train/3\n"
    assert photos.read_bytes() == before
    assert "key" in run("view", photos, "--no-browser", env={"NRA_ENCRYPTION_KEY": None}, status=1).stderr


def test_a_key_that_a_list_of_keys_would_change_is_not_marked(view, tmp_path):
    nra_writer.write([{"__key__": key, "text": key} for key in ("a", "a ")], tmp_path / "spaces.nra")
    url = view(tmp_path / "spaces.nra").url
    assert b"space at either end" in ask(url + "corrections", {"position": 1, "drop": True}).body
    assert b"no labels" in ask(url + "corrections", {"position": 0, "label": "cat"}).body
    assert ask(url + "drop.txt").body == b""


def test_an_edited_archive_shows_its_edits_in_the_page_in_a_query_and_in_a_dataset(view, photos, tmp_path):
    path = shutil.copy(photos, tmp_path)
    nra_writer.edit(path, update={"train/0": {"label": "dog"}}, drop=["train/1"])
    nra_writer.edit(path, columns={"objects": a_box_each}, workers=1)
    url = view(path).url
    assert keys_found(url, label="dog")[:2] == ["train/0", "train/3"]
    assert ask_json(url + "find", "train/3")["position"] == 2
    assert [key for key, _, _ in copies_of(url, 2)] == ["validation/copy", "train/twin"]
    assert ask_json(url + "previews", [2])[0][1] == {"field": "objects", "text": "1 0"}
    assert ask_json(url + "samples/2")[0]["drawn"]
    with nra_writer.open(path) as data:
        first = {"__key__": ["train/0", "train/2"], "label": [1, 0]}
        assert pa.table(data).select(list(first))[:2].to_pydict() == first
        assert next(data.to_datasets(shuffle=False).select_columns(list(first)).iter(2)) == first


def a_box_each(samples):
    return [{"boxes": [[1, 1, 20, 20]], "labels": [0]} for _ in samples]
