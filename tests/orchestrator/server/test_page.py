"""The page, in Chromium, against real servers. .ci/clients installs it and runs this."""

import os
import shutil
import signal
import wave

import numpy as np
import pytest
from scipy.io import wavfile
from support.questions import RATE, silence, spoken
from support.served.toys import tone
from support.serving import GRAPHS, PATIENCE, Server, eventually
from support.tiny_csm import clip, make_csm
from support.upstream import Upstream, agent_settings

pytestmark = pytest.mark.clients

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
FLAGS += ["--use-fake-device-for-media-stream", "--use-fake-ui-for-media-stream"]
KEY = "open-sesame"
MARKUP = "<img/src=x/onerror=alert(1)> <b>bold</b> &amp;"

# Notes what the page gives the loudspeaker, and the microphone that it last opened.
LISTEN = """
window.played = { samples: 0, crossings: 0, stopped: 0 };
const { start, stop } = AudioBufferSourceNode.prototype;
AudioBufferSourceNode.prototype.start = function (...when) {
  const samples = this.buffer.getChannelData(0);
  played.samples += samples.length;
  played.crossings += samples.filter((sample, at) => sample > 0.1 && samples[at - 1] <= 0.1).length;
  return start.apply(this, when);
};
AudioBufferSourceNode.prototype.stop = function () {
  played.stopped++;
  return stop.apply(this);
};
const { getUserMedia } = MediaDevices.prototype;
MediaDevices.prototype.getUserMedia = async function (wanted) {
  return (window.microphone = await getUserMedia.call(this, wanted));
};
"""


@pytest.fixture(scope="module")
def singer(cluster, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("singer"), GRAPHS / "singer.yaml") as server:
        yield server


@pytest.fixture(scope="module")
def toys(cluster, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("toys"), GRAPHS / "toys.yaml") as server:
        yield server


@pytest.fixture(scope="module")
def ear(toys, tmp_path_factory):
    origins = f"--set=serve.cors_origins=['{toys.url}']"
    with Server(tmp_path_factory.mktemp("ear"), GRAPHS / "ear.yaml", origins, key=KEY) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=FLAGS, chromium_sandbox=os.geteuid() != 0)


@pytest.fixture
def page(browser):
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


def test_the_page_shows_text_and_plays_audio_as_they_stream_then_the_timeline(toys, page, tmp_path):
    page.goto(toys.url)
    page.select_option("#voice", "high")
    say(page, f"400 wait:{tmp_path}/go 600")
    eventually(lambda: text_of(page, ".model p") == "400 " and page.evaluate("played.samples"))
    (tmp_path / "go").touch()
    page.wait_for_selector(".model.done")
    assert text_of(page, ".model p") == "400 600 " and page.evaluate("played.samples") == 9600
    assert page.evaluate("played.crossings") == pytest.approx((800 + 1200) / 5, abs=3)
    page.wait_for_selector("#timeline .streaming")
    assert (text_of(page, ".lane:not(.axis) > span"), text_of(page, "#speech")) == ("singer", "400 ms")


def test_the_page_shows_both_sides_text_as_text(toys, page):
    page.goto(toys.url)
    say(page, MARKUP)
    page.wait_for_selector(".model.done")
    assert text_of(page, ".user p") == text_of(page, ".model p").strip() == MARKUP
    assert page.locator("#turns p *").count() == 0


def test_stop_silences_the_page_and_aborts_the_request(singer, page, tmp_path):
    page.goto(singer.url)
    say(page, "400 " * 20 + f"wait:{tmp_path}/never")
    eventually(lambda: page.evaluate("played.samples"))
    page.click("#stop")
    page.wait_for_selector(".model.stopped")
    assert page.evaluate("played.stopped") > 0
    eventually(lambda: text_of(page, "#ending") == "stopped" and singer.active() == 0)


def test_an_answer_is_played_again_and_saved_as_the_servers_own_samples(singer, page):
    page.goto(singer.url)
    answer_to(page, "400 600")
    answer_to(page, "800")
    before = page.evaluate("played")
    page.locator(".play").first.click()
    assert page.evaluate("played.samples") - before["samples"] == 9600
    assert page.evaluate("played.crossings") - before["crossings"] == pytest.approx((400 + 600) / 5, abs=3)
    with page.expect_download() as download:
        page.locator(".save").first.click()
    expected = singer.http.post("/v1/audio/speech", json={"input": "400 600", "response_format": "pcm"}).content
    with wave.open(str(download.value.path())) as file:
        assert (file.getparams()[:4], file.readframes(10**6)) == ((1, 2, 24000, 9600), expected)


def test_the_oldest_audio_is_let_go_past_64_mib(singer, page):
    page.goto(singer.url)
    answer_to(page, "400")
    for _ in range(2):  # 33 MiB each
        say(page, "long:1 " * 12)
        page.wait_for_selector(".model:last-child .save")
    assert [each.locator(".save").count() for each in page.locator(".model").all()] == [0, 0, 1]
    assert "no longer kept" in page.locator(".model footer").first.text_content()


def test_text_with_nothing_to_say_is_explained(singer, page):
    page.goto(singer.url)
    answer_to(page, "...")
    assert page.inner_text(".model").strip() == "There was nothing to say aloud."


def test_the_reader_can_scroll_up_while_an_answer_streams_and_follow_it_again(toys, page, tmp_path):
    def write(step):
        (tmp_path / step).touch()
        eventually(lambda: step in text_of(page, ".model p"))

    below = "turns.scrollHeight - turns.scrollTop - turns.clientHeight"
    page.set_viewport_size({"width": 1000, "height": 400})
    page.goto(toys.url)
    say(page, " ".join(f"wait:{tmp_path}/{step} " + "quiet:a " * 12 + step for step in ("one", "two", "three")))
    write("one")
    assert page.evaluate(below) < 2 < page.evaluate("turns.scrollTop")
    page.hover("#turns")
    page.mouse.wheel(0, -10_000)
    eventually(lambda: page.evaluate("turns.scrollTop") == 0)
    write("two")
    assert page.evaluate("turns.scrollTop") == 0
    page.mouse.wheel(0, 10_000)
    eventually(lambda: page.evaluate(below) < 2)
    write("three")
    assert page.evaluate(below) < 2


def test_a_failure_shows_its_cause_and_keeps_what_was_typed(singer, page, tmp_path):
    page.goto(singer.url)
    answer_to(page, "refuse")
    assert text_of(page, "#problem") == "singer: that cannot be sung" and page.input_value("#prompt") == "refuse"
    say(page, f"400 wait:{tmp_path}/go refuse")
    page.fill("#prompt", "the next question")
    (tmp_path / "go").touch()
    last_answer(page)
    assert page.locator(".model.failed").count() == 2 and page.input_value("#prompt") == "the next question"
    assert text_of(page, "#problem") == "singer: that cannot be sung"  # though the answer had begun


def test_the_timeline_shows_a_crash_and_the_resumption(singer, page, tmp_path):
    page.goto(singer.url)
    say(page, f"400 wait:{tmp_path}/go 600")
    eventually(lambda: page.evaluate("played.samples"))
    os.kill(singer.replicas()["singer"]["pid"], signal.SIGKILL)
    (tmp_path / "go").touch()
    crashed, resumed = (page.locator(f"#timeline .{name}").bounding_box() for name in ("crashed", "streaming"))
    assert crashed["x"] < resumed["x"] and text_of(page, "#ending") == "singer crashed, resumed"
    assert page.evaluate("played.samples") == 9600 and page.is_visible("#legend-crashed")


def test_a_key_that_is_wrong_or_has_curly_quotes_is_explained_and_asked_for_again(ear, page):
    page.goto(ear.url)
    unlock(page, f"“{KEY}”")
    assert "holds “ (U+201C)" in text_of(page, "#problem")
    unlock(page, "wrong")
    page.wait_for_selector("#status:has-text('does not accept this key')")
    unlock(page)
    assert answer_to(page, "Hello") == "1 messages" and not page.is_visible("#problem, #status >> visible=true")


def test_a_recording_can_be_cancelled_or_sent_with_the_conversation(ear, page):
    page.goto(ear.url)
    unlock(page)
    answer_to(page, "Hello")
    for cancel in (lambda: page.click("#cancel"), lambda: page.keyboard.press("Escape")):
        page.click("#record")
        page.wait_for_selector("#record[aria-pressed=true]")
        cancel()
        assert not page.evaluate("microphone.active") and text_of(page, "#record") == "Record"
    page.click("#record")
    page.wait_for_selector("#record[aria-pressed=true]")
    page.wait_for_timeout(1000)  # the recording's length
    page.click("#record")
    page.locator(".model").nth(1).wait_for()
    messages, samples = last_answer(page).split(", ")
    assert messages == "3 messages" and int(samples.split()[0]) > 0 and not page.evaluate("microphone.active")


def test_a_sound_file_is_sent_with_the_typed_text_and_a_bad_one_is_refused(ear, page, tmp_path):
    def upload(path):
        with page.expect_file_chooser() as chooser:
            page.click("#upload")
        chooser.value.set_files(path)

    wavfile.write(sound := tmp_path / "<b>tone.mp3", 16000, tone(400))  # its bytes count, and not its name
    (tmp_path / "notes.wav").write_text("These are not samples.")
    (tmp_path / "huge.wav").write_bytes(np.zeros((32 << 20) + 1, np.uint8))
    page.goto(ear.url)
    unlock(page)
    page.fill("#prompt", "What is this?")
    for name, says in [("huge.wav", "larger than 32 MiB"), ("notes.wav", "no known format")]:
        upload(tmp_path / name)
        page.wait_for_selector(f"#problem:has-text('{says}')")
        assert page.input_value("#prompt") == "What is this?"
    upload(sound)
    page.wait_for_selector(".model.done")
    assert (last_answer(page), text_of(page, ".user p")) == ("1 messages, 3200 samples", "What is this?\n<b>tone.mp3")


def test_a_page_of_a_named_origin_may_call_the_server_and_no_other_may(ear, toys, singer, page):
    call = """([url, key]) => fetch(url, {
      method: "POST",
      headers: { Authorization: `Bearer ${key}`, "Content-Type": "application/json" },
      body: JSON.stringify({ messages: [{ role: "user", content: "Hi" }] }),
    }).then((reply) => [reply.status, Boolean(reply.headers.get("x-request-id"))], (error) => error.name)"""
    for site, expected in [(toys, [200, True]), (singer, "TypeError")]:
        page.goto(f"{site.url}/health")
        assert page.evaluate(call, [f"{ear.url}/v1/chat/completions", KEY]) == expected


def test_the_page_follows_a_server_that_loads_stops_and_returns_with_a_key_and_another_graph(cluster, page, tmp_path):
    arguments = ["--set", f"stages.singer.loads_after={tmp_path}/loaded", "--drain-seconds", 1]
    with Server(tmp_path, GRAPHS / "singer.yaml", *arguments, wait=False) as first:
        page.goto(first.url)
        page.wait_for_selector("#status:has-text('Loading')")
        (tmp_path / "loaded").touch()
        say(page, f"400 wait:{tmp_path}/never")
        eventually(lambda: page.evaluate("played.samples"))
    page.wait_for_selector("#status:has-text('does not answer')")
    assert "connection to the server was lost" in text_of(page, "#problem")
    answer_to(page, "a 1 2")
    assert "connection to the server was lost" in text_of(page, "#problem")

    with Server(tmp_path, GRAPHS / "deaf.yaml", "--port", first.url.rpartition(":")[2], key=KEY):
        unlock(page)
        page.wait_for_selector("#name:has-text('deaf')")
        assert page.input_value("#prompt") == "a 1 2"
        assert not any(map(page.is_visible, ["#record", "#upload", "#voice", "#status"]))
        page.click(".retry")
        assert (last_answer(page), page.input_value("#prompt")) == ("a", "")

        # Its context holds ten words.
        assert [answer_to(page, text) for text in ("b 1 2", "c 1 2")] == ["a+b", "b+c"]
        assert page.locator(".user.forgotten").all_text_contents() == ["a 1 2"]
        assert "too long" in text_of(page, ".model footer")
        answer_to(page, "word " * 11)
        assert "only 10 fit" in text_of(page, "#problem") and answer_to(page, "d") == "b+c+d"


def test_the_page_lights_each_word_as_it_is_spoken(cluster, page, tmp_path):
    text = "Wonderful, <b>said</b> everybody: $3.50 出口"
    watch = "new MutationObserver(() => lit.add(document.querySelector('mark')?.textContent))"
    with Server(tmp_path, "piper_tts") as server:
        page.goto(server.url)
        page.evaluate(f"window.lit = new Set(); {watch}.observe(document.body, {{ childList: true, subtree: true }})")
        assert answer_to(page, text) == text
    assert page.evaluate("[...lit].filter(Boolean)") == ["Wonderful,", "said", "everybody:", "$3.50"]
    assert not page.locator("mark").count() and "left out" in text_of(page, ".model footer")


# A microphone that says what a test gives it.
SPEAKER = """
const room = new AudioContext(), microphone = room.createMediaStreamDestination();
const hum = new ConstantSourceNode(room, { offset: 0 });
hum.connect(microphone);
hum.start();
navigator.mediaDevices.getUserMedia = async () => (await room.resume(), (window.microphone = microphone.stream));
window.say = (samples) => {
  const buffer = new AudioBuffer({ length: samples.length, sampleRate: 24000 });
  const source = new AudioBufferSourceNode(room, { buffer });
  source.buffer.copyToChannel(Float32Array.from(samples), 0);
  source.connect(microphone);
  source.start();
};
0
"""


def test_one_button_holds_a_call_with_both_sides_words_an_interruption_and_each_delay(cluster, page, tmp_path):
    def say(text):
        page.evaluate("samples => say(samples)", np.concatenate([silence(0.5), spoken(text)]).round(4).tolist())

    story = "Once upon a time there was a fox. " * 12
    with Upstream() as upstream, Server(tmp_path, "voice_agent", *agent_settings(upstream), key=KEY) as server:
        upstream.answer = lambda body: ["Seven days."] if "week" in body["messages"][-1]["content"] else [story]
        page.goto(server.url)
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        page.evaluate(SPEAKER)
        page.click("#call")
        say("What is the capital of France?")
        page.wait_for_function(f"() => played.samples > {8 * RATE}")
        say("How many days are there in a week?")
        page.wait_for_selector(".turn.model.done")
        asked = page.locator(".turn.user").all_inner_texts()
        (cut, _), unheard = page.locator(".turn.model p").all_text_contents(), page.text_content(".turn.model s")
        assert "France" in asked[0] and "week" in asked[1] and cut == story and len(unheard) > len(story) / 2
        assert upstream.conversation[1] == ("assistant", story.removesuffix(unheard))
        assert page.locator(".turn.model footer", has_text="Answered after").count() == 2
        page.screenshot(path=tmp_path / "call.png")
        page.click("#call")
        assert page.evaluate("microphone.getTracks()[0].readyState") == "ended" and page.is_hidden("#problem")
        server.logged("/v1/realtime 200")


def test_a_clip_is_recorded_or_uploaded_and_then_heard(cluster, page, tmp_path):
    settings = {"model": make_csm(tmp_path / "csm"), "voice_folder": tmp_path / "voices", "device": "cpu"}
    settings |= {
        "stages.talker.params.max_frames": 3,
        "stages.talker.cache_tokens": 512,
        "stages.talker.worker": "codec",
    }
    with Server(tmp_path, "csm_tts", *(f"--set={key}={value}" for key, value in settings.items())) as server:
        page.goto(server.url)
        page.fill("[name=name]", "<b>Ann")
        page.fill("[name=ref_text]", "It is me.")
        page.set_input_files("#clip", {"name": "a.wav", "mimeType": "audio/wav", "buffer": clip(0.5)})
        page.wait_for_selector("#problem:has-text('too short')")
        page.set_input_files("#clip", {"name": "a.wav", "mimeType": "audio/wav", "buffer": clip(2)})
        page.wait_for_function("() => played.samples == 3 * 1920")
        page.fill("[name=name]", "Bob")
        page.click("#clip-record")
        page.wait_for_selector("#clip-record:has-text('Finish')")
        page.wait_for_timeout(2000)
        page.click("#clip-record")
        page.wait_for_function("() => played.samples == 6 * 1920")
        assert page.input_value("#voice") == "Bob" and page.locator("#voice option").all_inner_texts()[-2] == "<b>Ann"
        page.screenshot(path=tmp_path / "voices.png")
