"""The report in a real browser, with no network."""

import io
import json

import numpy as np
import pytest
import soundfile

import nra_writer
from nra_writer.quality.report import make_report, render_html
from tests.support.surveys import encode, scene

pytestmark = pytest.mark.slow

MARKUP = """"'><img src=x onerror=alert(1)><b id=planted>&amp;{{7*7}}"""
CAPTION = f"</p></style><script>alert(2)</script>{MARKUP} 猫"


@pytest.fixture
def show(browser, tmp_path):
    """Opens an archive's report. Whatever the page fetches, logs or pops up fails the test."""
    context = browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    page = context.new_page()
    page.set_default_timeout(120_000)
    events = []
    page.on("request", lambda request: request.url.startswith("data:") or events.append(request.url))
    page.on("console", lambda message: events.append(message.text))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    path = tmp_path / "report.html"

    def show(address, name="set.nra"):
        with nra_writer.open(address) as archive:
            path.write_text(render_html(make_report(archive, name=name)), encoding="utf-8")
        page.goto(path.as_uri())
        return page

    yield show
    context.close()
    assert events == [path.as_uri()]


@pytest.fixture(scope="module")
def awkward(build, folder_of):
    files = {
        f"train/{MARKUP}/{MARKUP}.png": encode(scene(1)),
        f"train/{MARKUP}/{MARKUP}.txt": CAPTION,
        "test/plain/copy.jpg": encode(scene(1), "JPEG"),
        "test/plain/copy.json": json.dumps("\ud800 \u202e \0" + "long" * 500),
        "test/plain/deep.tif": encode(scene(2).convert("F"), "TIFF"),
        "train/plain/same.tif": encode(scene(2).convert("F"), "TIFF"),
        f"train/plain/{MARKUP}.jpg": b"no image",
    }
    return build(folder_of(files))[0]


def test_names_labels_and_captions_stay_text(show, awkward):
    page = show(awkward, name=MARKUP)
    assert page.title() == page.inner_text("h1") == MARKUP
    assert page.locator("script, #planted, [onerror]").count() == 0
    card = page.locator("#gallery .sample", has_text="猫")
    assert card.locator(".key").text_content() == card.locator("img").get_attribute("alt") == f"train/{MARKUP}/{MARKUP}"
    assert card.locator(".label").text_content() == MARKUP
    assert CAPTION in card.locator("bdi").all_text_contents()
    assert MARKUP in page.inner_text("#labels")
    assert f"train/plain/{MARKUP}" in page.inner_text("#rejects")
    assert r"\ud800 \u202e \x00long" in page.inner_text("#gallery")


def test_it_shows_groups_side_by_side_with_plots_and_rejects(show, awkward):
    page = show(awkward)
    assert [text.split()[0] for text in page.locator("nav a").all_inner_texts()] == ["4", "2", "1", "1", "1", "1"]
    assert page.evaluate("[...document.images].filter(image => image.naturalWidth == 160).length") == 4 + 2 * 5
    for group in page.locator("#leaks .group").all():
        left, right = (image.bounding_box() for image in group.locator("img").all())
        assert left["y"] == right["y"]
        assert left["x"] + left["width"] <= right["x"]
        between = group.locator(".match").bounding_box()
        assert left["x"] < between["x"] < right["x"]
        assert sorted(group.locator(".split").all_inner_texts()) == ["test", "train"]
    assert sorted(page.locator("#leaks .match").all_inner_texts()) == ["exact", "re-encoded"]
    assert "mirrored or turned" in page.inner_text("#searched")
    assert page.locator("#contents figcaption").count() == 5
    assert all(bar.is_visible() for bar in page.locator(".bar").all())
    assert page.locator("figure", has_text="by reason").locator("th").inner_text() == "it is no image in a known format"
    assert page.locator("figure", has_text="without a field").locator("td.count").all_inner_texts() == ["3", "3"]
    page.click("nav >> text=Rejected")
    page.wait_for_function("scrollY > 0")
    for width in (1280, 390):
        page.set_viewport_size({"width": width, "height": 900})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_every_encoding_of_audio_plays(show, build, folder_of, data):
    files = {path.name: path.read_bytes() for path in (data / "audio-encodings").iterdir()}
    soundfile.write(long := io.BytesIO(), np.sin(np.arange(8000 * 30) / 3), 8000, "ULAW", format="WAV")
    path, summary = build(folder_of(files | {"long.wav": long.getvalue()}))
    page = show(path)
    played = page.evaluate(
        """Promise.all([...document.querySelectorAll('#gallery audio')].map(async audio => {
            await audio.play();
            while (audio.currentTime == 0 && !audio.error) await new Promise(done => setTimeout(done, 20));
            return audio.error ? 0 : audio.duration;
        }))"""
    )
    assert len(played) == summary.samples > 6
    assert min(played) > 0
    assert max(played) == pytest.approx(10, abs=0.3)
    assert "Clips by duration" in page.inner_text("#contents")
