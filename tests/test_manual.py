"""The manual's links resolve, and its examples work. support/manual.py says how a page marks its examples."""

import contextlib
import runpy
import signal
import sys
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file
from support.manual import (
    PAGES,
    ROOT,
    Reader,
    anchors_of,
    arguments_of,
    examples_of,
    links_of,
    name_of,
    save_files,
)

from omni_orchestrate import Pipeline
from omni_orchestrate.cli import entry

DIRECTIVES = {
    "sh": {None, "prints", "not run"},
    "python": {None, "prints", "file", "not run"},
    "yaml": {None, "file"},
    "json": {"requests for", "not run"},
    "jsonl": {"requests for", "file", "not run"},
    "markdown": {"file"},
}


def pages(wanted=lambda example: True):
    return pytest.mark.parametrize("page", [page for page in PAGES if any(map(wanted, examples_of(page)))], ids=name_of)


def command_line(*arguments):
    """The exit status of the real command line. It runs in this process, which saves a second each time."""
    with (
        mock.patch.object(sys, "argv", ["omni-orchestrate", *arguments]),
        mock.patch.object(sys, "path", [*sys.path]),
        mock.patch.object(signal, "signal"),
        pytest.raises(SystemExit) as stopped,
    ):
        runpy.run_module("omni_orchestrate", run_name="__main__")
    return stopped.value.code


def parses(arguments):
    """True if the command line takes the arguments. The command itself does not run."""
    with mock.patch.multiple(entry, resolve_name=lambda _: lambda _: 0, configure_logs=lambda _: None):
        return command_line(*arguments) == 0


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=name_of)
def test_every_relative_link_and_anchor_resolves(page):
    for link in links_of(page):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {ROOT / link.partition("#")[0] for link in links_of(PAGES[0])}


@pages()
def test_every_example_runs_or_says_why_not(page):
    for example in examples_of(page):
        assert example.language in DIRECTIVES, f"{example.place}: name the fence's language, or mark it `text`"
        assert example.directive in DIRECTIVES[example.language], f"{example.place}: see tests/support/manual.py"
        if example.language == "sh" and example.runs:
            assert all(map(arguments_of, example.commands)), f"{example.place}: another program needs `not run: REASON`"


@pages()
def test_graphs_pass_check_and_all_other_examples_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    for example in examples_of(page):
        save_files([example], tmp_path)
        match example.language:
            case "yaml":
                (tmp_path / "example.yaml").write_text(example.code, "utf-8")
                assert command_line("check", "example.yaml", "--gpus", "4") == 0, example.place
            case "sh":
                assert all(map(parses, filter(None, map(arguments_of, example.commands)))), example.place
            case "python":
                compile(example.code, example.place, "exec")
            case "json" | "jsonl":
                assert example.requests, example.place


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory, omni_checkpoint):
    """The Qwen graphs run on tiny random checkpoints. The other shipped thinkers are smaller, and say less."""
    from support.tiny_tts import make_tts

    short = {"stages.thinker.params.max_tokens": 12}
    small = short | {"stages.thinker.model": "HuggingFaceTB/SmolLM2-135M-Instruct", "stages.thinker.prefill_chunk": 32}
    tiny = {"device": "cpu", "stages.talker.cache_tokens": 2048, "stages.talker.params.max_frames": 8}
    return {
        "voice_chat": small,
        "stages.yaml": small,  # the tutorial's
        "speech_to_speech": small,
        "voice_agent": small | {"stages.thinker.params.max_tokens": 40, "stages.thinker.quantization": "none"},
        "qwen3_tts": tiny | {"model": str(make_tts(tmp_path_factory.mktemp("tts")))},
        "qwen3_omni": tiny | short | {"model": str(omni_checkpoint), "stages.thinker.cache_tokens": 2048},
    }


@pytest.fixture(scope="module")
def spoken_question(cluster):
    with Pipeline.from_yaml("piper_tts") as pipeline:
        return pipeline.generate({"text": "What is the capital of France?", "seed": 0})


@pytest.fixture
def readers_folder(tmp_path, monkeypatch, spoken_question):
    """The working directory, with the files that examples expect a reader to have."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    spoken_question.save("question.wav")
    Image.new("RGB", (64, 64), "skyblue").save("photo.jpg")
    np.save("prompt.npy", np.random.default_rng(0).normal(0, 0.1, (4, 576)).astype(np.float32))  # SmolLM2-135M's width
    save_file({"speaker": np.ones(8, np.float32)}, "voices.safetensors")


@pytest.mark.slow
@pytest.mark.timeout(900)  # a page may start several pipelines
@pages(lambda example: example.runs)
@pytest.mark.usefixtures("cluster", "readers_folder")
def test_a_reader_can_follow_the_page_from_start_to_end(page, stand_ins):
    with contextlib.closing(Reader(stand_ins)) as reader:
        for example in examples_of(page):
            reader.follow(example)
