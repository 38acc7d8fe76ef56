"""The server's page, and a saved timeline, in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from emojax.inference.timeline import TimedTurn, Timeline
from tests.inference.timeline.synthetic_calls import construct_fast_call
from tests.serving.servers import TIMEOUT_SECONDS, block_model, wait_until
from tests.tones import write_wav

pytestmark = pytest.mark.slow

SCRIPT = "<script>window.ran = 1</script>"
_CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=1000 * TIMEOUT_SECONDS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS, timeout=1000 * TIMEOUT_SECONDS)


@contextmanager
def open_page(browser, url, origin, **options):
    """On exit, asserts that the page requested only `origin`, had no script or CSP error, and executed no user text."""
    with browser.new_page(**options) as page:
        request_urls, errors = [], []
        page.set_default_timeout(1000 * TIMEOUT_SECONDS)
        page.on("request", lambda request: request_urls.append(request.url.removeprefix("blob:")))
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        page.goto(url)
        yield page
        assert page.evaluate("window.ran") is None
    assert request_urls
    assert all(url.startswith((origin, "data:")) for url in request_urls)  # The audio player's icons are data URLs.
    assert not errors


def assert_plays_from_last_turn(page):
    def get_current_time():
        return page.locator("audio").evaluate("audio => audio.currentTime")

    expect(page.locator(".tl-text").nth(1)).to_have_text(f"awful {SCRIPT}")
    page.get_by_role("button", name="Play from 0:04").click()
    assert get_current_time() >= 4
    wait_until(lambda: get_current_time() > 4.2)
    expect(page.locator(".tl-turn").last).to_have_attribute("aria-current", "true")


def test_server_page_submits_dialogue_by_keyboard(browser, fusion_server, fusion_model):
    texts = ["what a lovely day", f"{SCRIPT} <img src=x onerror=window.ran=1>", "Listen to me: awful"]
    with open_page(browser, fusion_server.url, fusion_server.url, viewport={"width": 360, "height": 700}) as page:
        expect(page.get_by_label("Type a dialogue")).to_be_visible()
        page.keyboard.press("Tab")
        page.keyboard.insert_text(f"[09:12] Ann: {texts[0]}\n\n[09:13] Dr. Bo Li: {texts[1]}\n[09:15] Ann: {texts[2]}")
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.locator(".tl-text")).to_have_text(texts)
        expect(page.locator(".tl-speaker")).to_have_text(["Ann", "Dr. Bo Li", "Ann"])
        expect(page.locator(".tl-emotion")).to_contain_text(
            [prediction.label for prediction in fusion_model.predict(texts)]
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= 360

        page.get_by_label("Type a dialogue").fill("oh no.\n" * 6)
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("alert")).to_contain_text("6 turns")
        expect(page.locator("#result")).to_be_empty()


def test_server_page_plays_dropped_recording_from_turn(browser, fusion_server, recording_files):
    drop_script = """files => {
        const dataTransfer = new DataTransfer();
        for (const [name, bytes] of files) dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true, cancelable: true}));
    }"""
    with open_page(browser, fusion_server.url, fusion_server.url) as page:
        expect(page.get_by_text("Choose a recording")).to_be_visible()
        page.locator("#recording").set_input_files({"name": "<i>.wav", "mimeType": "audio/wav", "buffer": b"Words."})
        expect(page.get_by_role("alert")).to_contain_text("<i>.wav is damaged")
        with block_model() as blocked_model:
            page.evaluate(drop_script, [(file.name, list(file.read_bytes())) for file in recording_files])
            expect(page.get_by_role("status")).to_contain_text("Listening")
            expect(page.get_by_role("alert")).to_be_hidden()
            blocked_model.release.set()
            expect(page.get_by_role("heading", name="call.wav")).to_be_visible()
        assert page.locator("audio").get_attribute("src").startswith("blob:")
        assert_plays_from_last_turn(page)


def test_server_page_sends_speaker_count(browser, fusion_server, tmp_path, seeded_speaker_encoder):
    with open_page(browser, fusion_server.url, fusion_server.url) as page:
        page.get_by_label("Speakers").fill("1")
        page.locator("#recording").set_input_files(write_wav(tmp_path / "call.wav", construct_fast_call([3, 8])[0]))
        expect(page.locator(".tl-name")).to_have_text(["speaker 1"], timeout=30_000)
        page.get_by_label("Speakers").fill("2")
        page.keyboard.press("Enter")
        expect(page.locator(".tl-name")).to_have_text(["speaker 1", "speaker 2"], timeout=30_000)
        page.get_by_label("Speakers").fill("0")
        page.keyboard.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("from 1 to 20")


def test_server_page_hides_unsupported_inputs(browser, text_server):
    assert text_server.get("/").headers["Content-Security-Policy"].startswith("default-src 'none'; script-src 'self';")
    with open_page(browser, text_server.url, text_server.url) as page:
        expect(page.get_by_label("Type a dialogue")).to_be_visible()
        expect(page.get_by_text("Choose a recording")).to_be_hidden()


def test_server_page_marks_truncated_turn(browser, text_server):
    with open_page(browser, text_server.url, text_server.url) as page:
        page.get_by_label("Type a dialogue").fill(f"Ann: We won!\nBo: {'so ' * 51}")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".tl-facts")).to_contain_text("1 turn cut")
        assert [row.locator(".tl-cut").count() for row in page.locator(".tl-turn").all()] == [0, 1]


def test_saved_page_marks_truncated_and_unlabelled_turns(browser, tmp_path):
    turns = (
        TimedTurn(0, 1, "", "so long", "joy", {"joy": 0.9, "anger": 0.1}, cut=True),
        TimedTurn(1, 4, "", "", "", {}, note="no speech"),
    )
    Timeline(tmp_path / "call.wav", 4, ("joy", "anger"), turns).save(tmp_path / "call.html")
    with open_page(browser, (tmp_path / "call.html").as_uri(), "file://") as page:
        expect(page.locator(".tl-turn")).to_contain_text(["Cut: too long", "no speech"])
        expect(page.locator(".tl-emotion")).to_contain_text(["joy 90%", "no prediction"])
        expect(page.locator(".tl-figure")).to_have_text(["100%", "0%"])


def test_saved_page_plays_recording_from_turn(browser, fusion_model, recording_files, tmp_path):
    fusion_model.timeline(recording_files[0], turns=recording_files[1]).save(tmp_path / "call.html")
    with open_page(browser, (tmp_path / "call.html").as_uri(), "file://") as page:
        assert_plays_from_last_turn(page)
