"""The viewer's page, and what a notebook shows, in a real browser."""

import csv
import io

import av
import numpy as np
import pytest
import soundfile
from PIL import Image

import nra_writer
from nra_reader.training import mix
from tests.support import drawings
from tests.support.browser import save_from
from tests.support.servers import serve_folder
from tests.support.surveys import encode, scene

pytestmark = pytest.mark.slow
expect = pytest.importorskip("playwright.sync_api", reason="Playwright is not installed").expect
expect.set_options(timeout=120_000)

MARKUP = """"'><img src=x onerror=alert(1)><b id=planted>&amp;,"""
SVG = b'<svg xmlns="http://www.w3.org/2000/svg" onload="alert(3)"><script>alert(4)</script></svg>'


@pytest.fixture
def page(browser):
    """A page whose scripts' errors, pop-ups and refused loads fail the test. `asked` has each address that it loads."""
    context = browser.new_context(viewport={"width": 1200, "height": 700})
    page = context.new_page()
    page.set_default_timeout(120_000)
    page.asked, events = [], []
    page.on("request", lambda request: request.url.startswith("data:") or page.asked.append(request.url))
    page.on("pageerror", lambda error: events.append(str(error)))
    page.on("console", lambda message: "status of 400" in message.text or events.append(message.text))
    page.on("dialog", lambda dialog: (events.append(dialog.message), dialog.dismiss()))
    yield page
    context.close()
    assert events == []


@pytest.fixture
def show(page, view):
    def show(address, **options):
        url = view(address, **options).url
        page.goto(url)
        expect(page.locator("#samples .sample:not(.waiting)").first).to_be_visible()
        assert all(asked.startswith(url) for asked in page.asked)
        return page

    return show


def keys_on(page, within="#samples"):
    return page.locator(f"{within} .key")


def test_paging_filtering_and_finding_fetch_only_what_is_on_the_screen(show, photos):
    with serve_folder(photos.parent) as server:
        page = show(f"{server.url}/photos.nra")
        expect(keys_on(page)).to_have_text([f"train/{number}" for number in range(48)])
        assert 6 <= page.locator("#samples img").count() <= 18
        assert server.bytes_sent < photos.stat().st_size / 3
        page.locator("#samples .sample").last.scroll_into_view_if_needed()
        expect(page.get_by_alt_text("train/47")).to_have_js_property("naturalWidth", 96)

        page.click("#next")
        expect(keys_on(page).first).to_have_text("train/48")
        page.click("#previous")
        expect(keys_on(page).first).to_have_text("train/0")
        page.fill("#start", "107")
        page.press("#start", "Enter")
        expect(keys_on(page)).to_have_text(["train/107", "train/twin", "validation/copy"])
        expect(page.locator("#next")).to_be_disabled()

        page.fill("#label", "dog")
        page.select_option("#fact", "image.width")
        page.select_option("#comparison", ">")
        page.fill("#value", "80")
        page.press("#value", "Enter")
        expect(keys_on(page)).to_have_text([f"train/{number}" for number in range(11, 108, 12)])
        page.select_option("#layout", "table")
        expect(page.locator("tbody tr").first).to_contain_text("png, 96×48")
        page.select_option("#split", "validation")
        expect(page.locator("#status")).to_have_text("No samples")
        page.click("#conditions button")
        page.fill("#label", "")
        page.press("#label", "Enter")
        expect(keys_on(page)).to_have_text(["validation/copy"])

        page.fill("#key", "nowhere")
        page.press("#key", "Enter")
        expect(page.locator("#error")).to_have_text("No sample has the key 'nowhere'.")
        page.fill("#key", "train/3")
        page.press("#key", "Enter")
        page.click("#show-copies")
        expect(keys_on(page, "#copies")).to_have_text(["validation/copy", "train/twin"])
        expect(page.locator("#copies .leak")).to_have_count(1)
        page.get_by_alt_text("train/twin").click()
        expect(page.locator("#full-key")).to_have_text("train/twin")


def test_marking_by_keyboard_in_a_narrow_window(show, page, photos, tmp_path):
    page.set_viewport_size({"width": 390, "height": 700})
    show(photos)
    press = page.keyboard.press
    for key in ("ArrowDown", "ArrowDown", "x", "ArrowRight", "l"):
        press(key)
    expect(page.locator("#full-key")).to_have_text("train/3")
    page.keyboard.type("emu\n")
    expect(page.locator("#full-error")).to_have_text("There is no class 'emu'.")
    press("Control+a")
    page.keyboard.type("cat\n")
    expect(page.locator("#full-key")).to_be_focused()
    assert page.evaluate("full.scrollWidth <= full.clientWidth && full.getBoundingClientRect().right <= 390")
    # A mark that is taken back leaves nothing.
    for key in ("ArrowRight", "x", "x", "Escape"):
        press(key)
    expect(page.locator("#samples .sample").nth(4)).to_be_focused()
    press("n")
    expect(keys_on(page).first).to_have_text("train/48")
    for layout in ("table", "grid"):
        page.select_option("#layout", layout)
        assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.reload()
    page.select_option("#among", "marked")
    expect(page.locator("#samples .tags")).to_have_text(["traincatdrop", "traindogcat"])
    assert save_from(page, "drop.txt", tmp_path).read_bytes() == b"train/2\n"
    assert save_from(page, "labels.csv", tmp_path).read_bytes() == b'"__key__","label"\r\n"train/3","cat"\r\n'


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    chat = [{"role": "user", "content": MARKUP}, {"role": MARKUP, "content": "long " * 200 + "end", "tool": [1]}]
    sample = {"__key__": MARKUP, "image": encode(scene(1)), "label": 0, MARKUP: f"</div>{MARKUP}\u202e\ud800"}
    path = tmp_path_factory.mktemp("awkward") / "awkward.nra"
    nra_writer.write([sample | {"messages": chat, "drawing": SVG}], path, label_names=["plain", MARKUP])
    return path


def test_keys_labels_chats_and_svg_stay_text(show, awkward, tmp_path):
    page = show(awkward, name=MARKUP)
    assert page.title() == page.inner_text("h1") == keys_on(page).text_content() == MARKUP
    page.select_option("#layout", "table")
    expect(page.locator("tbody .turn.asks bdi")).to_have_text(MARKUP)
    keys_on(page).click()
    expect(page.locator("#fields .turn b")).to_have_text(["user", MARKUP])
    texts = page.locator("#fields bdi").all_text_contents()
    assert {SVG.decode(), f"</div>{MARKUP}\\u202e\\ud800", "long " * 200 + "end\ntool: [1]"} <= set(texts)
    page.fill("#new-label", MARKUP)
    page.click("#close")
    expect(page.locator("tbody .new-label")).to_have_text(MARKUP)
    assert page.locator("body script, svg, #planted, [onerror]").count() == 0
    with save_from(page, "labels.csv", tmp_path).open(newline="") as file:
        assert list(csv.DictReader(file)) == [{"__key__": MARKUP, "label": MARKUP}]


def test_boxes_and_masks_are_drawn_and_can_be_hidden(show, tmp_path):
    nra_writer.pack(drawings.dataset(tmp_path / "kites", "coco", masks=True), tmp_path / "kites.nra")
    page = show(tmp_path / "kites.nra")
    page.locator("#samples img").first.click()
    picture = page.locator("#fields img")
    expect(picture).to_have_js_property("naturalWidth", drawings.SIZE[0])
    expect(page.locator("#fields")).to_contain_text("1 kite")
    drawn = np.asarray(Image.open(io.BytesIO(picture.screenshot())).convert("RGB"), int)
    page.uncheck("#drawn")
    plain = np.asarray(Image.open(io.BytesIO(picture.screenshot())).convert("RGB"), int)
    rows, columns = np.nonzero(np.abs(drawn - plain).max(axis=2) > 40)
    changed = np.array([columns.min(), rows.min(), columns.max(), rows.max()]) * drawings.SIZE[0] / plain.shape[1]
    assert changed == pytest.approx(drawings.BOX, abs=5)


def test_clips_play_and_seek_whatever_their_encoding(show, tmp_path):
    (tmp_path / "clips").mkdir()
    for name in ("a.wav", "b.au"):
        soundfile.write(tmp_path / "clips" / name, np.sin(np.arange(8000 * 15) / 3) / 2, 8000)
    nra_writer.pack(tmp_path / "clips", tmp_path / "clips.nra")
    page = show(tmp_path / "clips.nra")
    expect(page.locator("#samples audio")).to_have_count(2)
    for place, form in enumerate(["stored", "converted"]):
        keys_on(page).nth(place).click()
        expect(page.locator("#fields audio")).to_have_js_property("readyState", 4)
        source, duration, reached = page.locator("#fields audio").evaluate(
            """async audio => {
                audio.currentTime = 13;
                await new Promise(done => audio.onseeked = done);
                const reached = audio.currentTime;
                await audio.play();
                while (audio.currentTime == reached) await new Promise(done => setTimeout(done, 20));
                return [audio.src, audio.duration, reached];
            }"""
        )
        assert (form in source, round(duration), reached) == (True, 15, 13)
        page.click("#close")


def test_a_video_plays_and_seeks(show, tmp_path):
    (tmp_path / "videos").mkdir()
    with av.open(str(tmp_path / "videos/a.webm"), "w") as video:
        stream = video.add_stream("libvpx", rate=1, width=64, height=48)
        for frame in [*(av.VideoFrame.from_image(scene(seed, (64, 48))) for seed in range(6)), None]:
            video.mux(stream.encode(frame))
    nra_writer.pack(tmp_path / "videos", tmp_path / "videos.nra")
    page = show(tmp_path / "videos.nra")
    keys_on(page).click()
    expect(page.locator("video")).to_have_js_property("videoWidth", 64)
    seek = "video => new Promise(done => { video.onseeked = () => done(video.currentTime); video.currentTime = 4; })"
    assert page.locator("video").evaluate(seek) == 4


def test_a_notebook_shows_the_summary_and_the_first_samples(page, photos, awkward):
    with nra_writer.open(photos, decode=True, transform=len) as data:
        page.set_content(data._repr_html_())
        expect(page.locator("p")).to_have_text(f"{photos}: 110 samples (train 109, validation 1)")
        assert page.locator("td:last-child").all_inner_texts() == ["cat", "cat", "cat", "dog", "cat"]
        assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [64, 80, 96, 64, 80]
        page.set_content(data.select(["validation/copy"])._repr_html_())
        assert page.locator("td").all_inner_texts() == ["validation/copy", "validation", "", "cat"]
        page.set_content(mix([data, data])._repr_html_())
        expect(page.locator("tbody tr")).to_have_count(5)
    with nra_writer.open(awkward) as data:
        page.set_content(data._repr_html_())
    assert page.locator("td").first.text_content() == MARKUP
    assert f"user {MARKUP}" in page.inner_text("tbody")
    assert page.locator("script, svg, #planted, [onerror]").count() == 0
    assert page.asked == []
