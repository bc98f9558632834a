"""Opens the page in Chromium, and uses it as a person would."""

import contextlib
import os
import shutil

import pytest

from .serving import PATIENCE

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FLAGS += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
KEY = "open-sesame"
PHONE = {"width": 360, "height": 640}

# Notes what the page gives the loudspeaker, and each microphone that it opens. `granted` holds back the permission.
LISTEN = """
window.played = { samples: 0, crossings: 0, stopped: 0 };
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (...when) {
  if (this.context === window.room) return start.apply(this, when);
  window.loudspeaker = this.context;
  const samples = this.buffer.getChannelData(0);
  played.samples += samples.length;
  played.crossings += samples.filter((sample, at) => sample > 0.1 && samples[at - 1] <= 0.1).length;
  return start.apply(this, when);
};
AudioBufferSourceNode.prototype.stop = function () {
  played.stopped++;
  return stop.apply(this);
};
window.microphones = [];
const { getUserMedia } = MediaDevices.prototype;
MediaDevices.prototype.getUserMedia = async function (wanted) {
  await window.granted;
  microphones.push(await (window.openRoom?.() ?? getUserMedia.call(this, wanted)));
  return microphones.at(-1);
};
window.unplug = () => {
  const [track] = microphones.at(-1).getTracks();
  track.stop();
  track.dispatchEvent(new Event("ended"));
};
"""

# What is shown with too little contrast by WCAG 2's formula, with no label, or smaller than `least` pixels.
_FLAWS = """(least) => {
  const shown = (selector) => [...document.querySelectorAll(selector)].filter((node) => node.checkVisibility());
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4);
  const light = (rgb) => [0.2126, 0.7152, 0.0722].reduce((sum, weight, at) => sum + weight * linear(rgb[at] / 255), 0);
  const behind = (node) => {
    const colour = channels(getComputedStyle(node).backgroundColor);
    return colour[3] === 0 ? behind(node.parentElement) : colour;
  };
  const opacity = (node) => (node ? getComputedStyle(node).opacity * opacity(node.parentElement) : 1);
  const contrast = (node) => {
    const back = behind(node), ink = channels(getComputedStyle(node).color);
    const seen = ink.map((value, at) => back[at] + opacity(node) * (value - back[at]));
    const [dark, bright] = [light(back), light(seen)].sort((one, other) => one - other);
    return (bright + 0.05) / (dark + 0.05);
  };
  const hasText = (node) => [...node.childNodes].some((child) => child.data?.trim());
  const named = (flaw) => (node) => `${flaw}: ${node.outerHTML.slice(0, 80)}`;
  return [
    ...shown("body :not(:disabled)").filter((node) => hasText(node) && contrast(node) < 4.5).map(named("faint")),
    ...shown("input, textarea, select").filter((node) => !node.labels.length).map(named("unlabelled")),
    ...shown("button, input, select").filter((node) => Math.min(node.offsetWidth, node.offsetHeight) < least)
      .map(named("small")),
    ...(document.documentElement.scrollWidth > innerWidth ? ["too wide"] : []),
  ];
}"""


@contextlib.contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    if not (path := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=FLAGS, chromium_sandbox=os.geteuid() != 0)


@contextlib.contextmanager
def new_page(browser):
    """It fails if the page raised, or asked another site for anything."""
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url))
        page.add_init_script(LISTEN)
        yield page
        assert not errors


def say(page, text):
    page.fill("#prompt", text)
    page.press("#prompt", "Enter")


def answer_to(page, text):
    say(page, text)
    return last_answer(page)


def last_answer(page):
    page.wait_for_selector(".model:last-child:not(.running)")
    return text_of(page, ".model p")


def unlock(page, key=KEY):
    page.fill("#key", key)
    page.press("#key", "Enter")


def text_of(page, selector):
    return page.locator(selector).last.text_content()


def open_microphones(page):
    return page.evaluate("microphones.filter((microphone) => microphone.active).length")


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.name")


def is_on_screen(page, selector):
    box = page.locator(selector).bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= page.viewport_size["height"]


def flaws(page):
    """On a desktop and a phone, in light and dark."""
    found, before = [], page.viewport_size
    for size, least in [(PHONE, 44), ({"width": 1280, "height": 720}, 36)]:
        page.set_viewport_size(size)
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme)
            found += page.evaluate(_FLAWS, least)
    page.set_viewport_size(before)
    return found
