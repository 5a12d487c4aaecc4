"""The HTML player, in a headless browser."""

import base64
import io
import shutil

import numpy as np
import pytest
from ninja_quail.scenarios.classic import classic
from pictures import read_frames, read_pixels
from playwright.sync_api import expect, sync_playwright

import ninja_quail as nq
from ninja_quail import render

CHROMIUM_PATH = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
HEADER_HEIGHT = 65  # pixels that the player crops from a frame of the default size


@pytest.fixture
def page():
    """An offline browser page. A script error or an HTTP request fails the test."""
    if not CHROMIUM_PATH:
        pytest.skip("Chromium is not installed")
    failures = []

    def record_http_request(request):
        if request.url.startswith("http"):
            failures.append(request.url)

    with sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=CHROMIUM_PATH, args=["--disable-background-networking"]
        )
        page = browser.new_context(offline=True, has_touch=True).new_page()
        page.on("pageerror", failures.append)
        page.on("request", record_http_request)
        yield page
        browser.close()
    assert failures == []


def read_canvas_pixels(page, frame_index):
    """Wait until the canvas shows the frame, and return its pixels."""
    expect(page.locator("canvas")).to_have_attribute("data-frame", str(frame_index))
    data_url = page.evaluate("document.querySelector('canvas').toDataURL()")
    return read_pixels(io.BytesIO(base64.b64decode(data_url.partition(",")[2])))


def test_clicks_and_keys_show_same_frames_as_gif(page, tmp_path):
    hunt = nq.run(classic(squawks=30))
    gif_frames, _ = read_frames(hunt.save(tmp_path / "a.gif"))
    page.goto(hunt.save(tmp_path / "a.html", fps=40).as_uri())

    def assert_frame(frame_index, expected_counter):
        expect(page.locator("#counter")).to_have_text(expected_counter)
        expected_pixels = gif_frames[frame_index][HEADER_HEIGHT:]
        assert np.array_equal(read_canvas_pixels(page, frame_index), expected_pixels)

    assert_frame(0, "the prior")
    page.click("#next")
    for key in ("ArrowRight",) * 14 + ("ArrowLeft",):
        page.keyboard.press(key)
    assert_frame(14, "squawk 14 of 30")
    page.click("#back")
    assert_frame(13, "squawk 13 of 30")
    page.keyboard.press("Space")  # it must not also activate the focused button
    assert_frame(31, "the throw, after squawk 30")
    expect(page.locator("#play")).to_have_text("Play")
    box = page.locator("#scrubber").bounding_box()
    page.mouse.click(box["x"] + box["width"] * 10 / 31, box["y"] + box["height"] / 2)
    assert_frame(10, "squawk 10 of 30")
    page.keyboard.press("ArrowRight")  # it must not also step the focused scrubber
    assert_frame(11, "squawk 11 of 30")


@pytest.mark.slow
def test_slider_preserves_timeline_position_and_pause_stops_playback(page, cli, tmp_path):
    assert cli("run classic --sweep squawks=12,4,20 --fps 2 --out a.html")[0] == 0
    page.goto((tmp_path / "a.html").as_uri())
    counter = page.locator("#counter")
    box = page.locator("#knob").bounding_box()
    for _ in range(7):
        page.keyboard.press("ArrowRight")
    for expected_counter in ("squawk 4 of 4", "squawk 7 of 20"):
        page.keyboard.press("ArrowUp")
        expect(counter).to_have_text(expected_counter)
    page.keyboard.press("End")
    page.mouse.click(box["x"] + 2, box["y"] + box["height"] / 2)
    expect(page.locator("#label")).to_have_text("squawks = 12")
    expect(counter).to_have_text("the throw, after squawk 12")
    page.click("#play")
    expect(counter).to_contain_text("of 12")
    page.click("#play")
    paused_counter = counter.text_content()
    page.wait_for_timeout(700)
    assert counter.text_content() == paused_counter


def test_player_fits_mobile_viewport_and_escapes_text(page, tmp_path):
    markup = '</script><script>document.title = "x"</script> $data &amp; "忍者" <!--'
    hunts = {markup: nq.run(classic(squawks=2)), "second": nq.run(classic(1, 2))}
    page.goto(render.save_with_slider(hunts, tmp_path / "a.html", title=markup).as_uri())
    assert page.title() == page.text_content("h1") == page.text_content("#label") == markup
    for width, height in ((320, 568), (667, 375)):
        page.set_viewport_size({"width": width, "height": height})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for selector in ("canvas", "#play", "#scrubber", "#knob"):
            box = page.locator(selector).bounding_box()
            assert box["height"] > 30 and box["y"] + box["height"] <= height
        page.tap("#next")
    expect(page.locator("#counter")).to_have_text("squawk 2 of 2")

    page.set_content(hunts["second"].show(title=markup)._repr_html_())  # as a notebook embeds it
    iframe = page.frame_locator("iframe")
    iframe.locator("#next").click()
    expect(iframe.locator("canvas")).to_have_attribute("data-frame", "1")
    expect(iframe.locator("h1")).to_have_text(markup)


def test_player_of_classic_scenario_is_under_two_megabytes(tmp_path):
    assert nq.run(classic()).save(tmp_path / "a.html").stat().st_size < 2_000_000
