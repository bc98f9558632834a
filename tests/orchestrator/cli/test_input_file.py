import csv
import io
import random

import pytest

from omni_orchestrate.cli import input_file as rows
from omni_orchestrate.cli.arguments import make_parser
from omni_orchestrate.cli.input_file import InputFile, Layout
from omni_orchestrate.cli.output_folder import file_name
from omni_orchestrate.driver.local_files import media_message, read_files
from omni_orchestrate.errors import UsageError
from omni_orchestrate.files.reading import as_text

EXPECTED = [{"id": "a", "text": "Café, please", "seed": 7}, {"id": "b", "text": 'Say "hi"'}]
CSV = 'id,text,seed\na,"Café, please",7\nb,"Say ""hi""",\n'
JSONL = '{"id": "a", "text": "Café, please", "seed": 7}\n{"id": "b", "text": "Say \\"hi\\""}\n'


def read(text, suffix, encoding="utf-8", flags="", command="run", notify=print):
    content = text if isinstance(text, bytes) else text.encode(encoding)
    layout = Layout.of(make_parser().parse_args([command, "graph", *flags.split()]))
    return list(InputFile(as_text(io.BufferedReader(io.BytesIO(content))), "jobs", suffix, layout, notify))


def prompts(text, suffix, **options):
    return [row.error or row.fields["text"] for row in read(text, suffix, **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "suffix"),
    [
        (JSONL, ".jsonl"),
        ("\n" + JSONL.replace("}\n", "}  \n\n").rstrip(), ".txt"),
        (CSV, ".csv"),
        (CSV, ".txt"),
        (f"```csv\n{CSV}```\n", ".csv"),  # copied from a chat
        (f"```\n{CSV}```", ".txt"),
        (f"Here are the rows:,,\n```csv,,\n{CSV}```,,\n", ".csv"),
        (f"~~~jsonl\n{JSONL}~~~\n", ".txt"),
        ("Text\n" + CSV, ".csv"),
        ('Speech jobs;;\n;;\n ID ;Text;SEED\na;Café, please;7,0\n;;\n\nb;"Say ""hi""";\n', ".CSV"),
        ('sep=\t\nid\ttext\tseed\tnotes\na\tCafé, please\t7\tsoon\nb\tSay "hi"\n', ".tsv"),
    ],
)
def test_files_as_people_save_them_give_the_same_requests(text, suffix, newline, encoding):
    assert [row.fields for row in read(text.replace("\n", newline), suffix, encoding)] == EXPECTED


def test_plain_text_is_one_prompt_a_line():
    got = read("Hello, world\n\n  {braces} too \ntext\n", ".txt")
    assert [(row.line, row.fields["text"]) for row in got] == [(1, "Hello, world"), (3, "{braces} too"), (4, "text")]


def test_a_markdown_fence_is_no_row_but_stays_within_a_cell():
    assert prompts("```text\none.wav\ntwo.wav\n```\n", ".txt") == ["one.wav", "two.wav"]
    assert [row.line for row in read("audio\none.wav\n```\n", ".csv")] == [2]
    assert prompts('text\n"Explain:\n```\nx = 1\n```\n"\n', ".csv") == ["Explain:\n```\nx = 1\n```"]


def test_a_single_column_keeps_its_commas_and_a_cell_its_line_breaks():
    got = read('text\nOne, two\n"Three\nfour"\nFive\n', ".csv")
    assert [(row.line, row.fields["text"]) for row in got] == [(2, "One, two"), (3, "Three\nfour"), (5, "Five")]


@pytest.mark.parametrize(
    ("suffix", "bad", "cause"),
    [
        (".jsonl", b'{"text": "cut', "not JSON"),
        (".jsonl", b'"just text"', "one JSON object"),
        (".jsonl", b'{"text": "a", "text": "b"}', "'text' is given twice"),
        (".jsonl", b'{"text": "caf\xe9"}', "not UTF-8"),
        (".jsonl", b'{"text": "' + b"a" * 300 + b'"}', "longer than"),
        (".csv", b"Hello, world,1", "more cells than the header"),
        (".csv", b"Hello,1.000", "whole number"),
        (".csv", b'"Hello" world,1', "quotation mark"),
        (".csv", b'"Hello,1', "quotation mark"),
    ],
)
def test_a_bad_row_is_reported_with_its_line_and_the_rest_go_on(monkeypatch, suffix, bad, cause):
    monkeypatch.setattr(rows, "LINE_CHARACTERS", 200)
    first, good = (b"", b'{"text": "ok"}') if suffix == ".jsonl" else (b"text,seed", b"ok,")
    before, wrong, after = read(b"\n".join([first, good, bad, good]), suffix)
    assert (before.fields, after.fields, after.line) == ({"text": "ok"}, {"text": "ok"}, 4)
    assert wrong.line == 3
    assert cause in wrong.error


@pytest.mark.parametrize(
    ("text", "suffix", "cause"),
    [
        ("a,Hello\nb,Bye\n", ".csv", "has no header"),
        ("text,Text\na,b\n", ".csv", "two columns called 'text'"),
        ("text,voise\na,b\n", ".csv", "Did you mean 'voice'"),
        ('[\n{"text": "a"}\n]', ".json", "one JSON document"),
        ("你好, Ann\n".encode("utf-16-le"), ".txt", "not UTF-8"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(text, suffix, cause):
    with pytest.raises(UsageError, match=cause):
        read(text, suffix)


@pytest.mark.parametrize("suffix", [".txt", ""])
@pytest.mark.parametrize(
    "first", ["Text, audio, and images are all supported.", "Text, audio, image!", "Text; voice; and so on:", "Text"]
)
def test_prose_that_names_columns_is_no_header(first, suffix):
    assert prompts(f"{first}\nOne, two, three\n", suffix) == [first, "One, two, three"]


@pytest.mark.parametrize(
    ("text", "suffix", "expected"),
    [
        ("Text\n\nid,text\na,One\n", ".csv", ["One"]),
        ("Text,\n,\nid,text\na,One\n", ".csv", ["One"]),
        ("Audio, take two\nid,text\na,One\n", ".csv", ["One"]),
        ("Text, audio, and images are all supported.\nname,text\na,One\n", ".csv", ["One"]),
        ("My prompts\n\nText\nOne\n", ".csv", ["One"]),
        ("My prompts\ntext\nOne\n", ".csv", ["One"]),
        ("id, text, notes\na, One, soon\n", ".txt", ["One"]),
        ("text, voice\nOne, Ryan\n", ".txt", ["One"]),
        ("text\nText\nOne\ntext\nAudio\n", ".csv", ["Text", "One", "text", "Audio"]),
        ("text\nText, audio, and more.\nOne\n", ".csv", ["Text, audio, and more.", "One"]),
        ("kind,text\naudio,One\nimage,Two\n", ".csv", ["One", "Two"]),
        ("text\nOne\n\ufefftext\nTwo\n", ".csv", ["One", "Two"]),  # two files, joined
        ("id,text\na,One\nid,text\nb,Two\n", ".csv", ["One", "Two"]),
        (
            'id\ttext\na\t"Stop," she said.\nb\t"No," I said, "go."\n',
            ".tsv",
            ['"Stop," she said.', '"No," I said, "go."'],
        ),
        ('id\ttext\na\t"One\nb\tTwo\nc\t"Three" too\n', ".tsv", ['"One', "Two", '"Three" too']),
        ('id|text\na|"Stop," she said.\n', ".csv", ['"Stop," she said.']),
        ('text\n"Stop," she said.\n', ".csv", ['"Stop," she said.']),
        ('id\ttext\na\t"One\nand two"\n', ".tsv", ["One\nand two"]),
    ],
)
def test_an_ordinary_table_gives_every_row_and_no_other(text, suffix, expected):
    assert prompts(text, suffix) == expected


@pytest.mark.parametrize("command", ["run", "bench"])
@pytest.mark.parametrize(
    ("text", "suffix", "readings"),
    [
        ("Text, voice\nOne\n", ".txt", {"--format table": ["One"], "--format text": ["Text, voice", "One"]}),
        ("Jobs\nid,text\na,One\n", ".txt", {"--format table": ["One"], "--format text": ["Jobs", "id,text", "a,One"]}),
        ('[{"text": "a"}]\n', ".txt", {"--format text": ['[{"text": "a"}]']}),
        (
            "Text\nBy Al\nid,text\na,One\n",
            ".csv",
            {"--header-line 1": ["By Al", "id,text", "a,One"], "--header-line 3": ["One"]},
        ),
        ("Text\n\nname,text\nAl,One\n", ".csv", {"--header-line 3": ["One"]}),
        ("One\nText\nTwo\n", ".csv", {"--header-line 2": ["Two"], "--format text": ["One", "Text", "Two"]}),
        ("One\nCall, text, or write.\n", ".csv", {"--format text": ["One", "Call, text, or write."]}),
        (
            'id\ttext\na\t"One\nb\tTwo\nc\tThree"\n',
            ".tsv",
            {"--quotes literal": ['"One', "Two", 'Three"'], "--quotes csv": ["One\nb\tTwo\nc\tThree"]},
        ),
        ('text\n"One\nTwo"\n', ".tsv", {"--quotes literal": ['"One', 'Two"'], "--quotes csv": ["One\nTwo"]}),
        ("text,voices\nOne,3\n", ".csv", {"--ignore-column voices": ["One"]}),
    ],
)
def test_a_file_with_two_readings_is_refused_with_the_flags_that_choose(text, suffix, readings, command):
    with pytest.raises(UsageError) as refusal:
        read(text, suffix)
    for flags, expected in readings.items():
        assert f"`{flags}`" in str(refusal.value)
        assert prompts(text, suffix, flags=flags, command=command) == expected


def test_a_stray_quotation_mark_in_a_csv_file_names_the_flag():
    text = 'id,text\na,"Stop" she said\n'
    assert "`--quotes literal`" in prompts(text, ".csv")[0]
    assert prompts(text, ".csv", flags="--quotes literal") == ['"Stop" she said']


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--header-line 2", "jobs:2: --header-line: this line has no column"),
        ("--header-line 9", "jobs:9: --header-line"),
        ("--ignore-column notes", "there is no column 'notes'"),
        ("--quotes csv --format text", "cannot go with --format text"),
    ],
)
def test_a_flag_that_does_not_fit_the_file_is_refused(flags, cause):
    with pytest.raises(UsageError, match=cause):
        read(CSV, ".csv", flags=flags)


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_what_the_csv_module_writes_is_read_back_or_refused_but_never_misread(delimiter, quoting):
    draw = random.Random(0)
    for _ in range(100):
        texts = ["".join(draw.choices('ab" ,;|\t\n', k=4)).strip() or "a" for _ in range(3)]
        csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting).writerows(
            [("id", "text"), *enumerate(texts)]
        )
        assert prompts(file.getvalue(), ".csv", flags="--quotes csv") == texts
        try:
            assert prompts(file.getvalue(), ".csv") == texts
        except UsageError as error:
            assert delimiter in "\t|" and "`--quotes csv`" in str(error)


@pytest.mark.parametrize("name", ["invoice", "uid", "speed", "audit", "pid", "seeds", "image2", "language_id", "prior"])
def test_an_ordinary_column_is_ignored_with_a_notice(name):
    notices = []
    assert [row.fields for row in read(f"Jobs\n{name},text\n7,One\n", ".csv", notify=notices.append)] == [
        {"text": "One"}
    ]
    assert notices == ["Ignoring the lines above the header: 1", f"Ignoring the columns: {name}"]


def test_a_row_of_a_table_can_enter_at_a_later_stage():
    rows = read("text,Enter_At,entered_at\nOne,talker,May\nTwo,,June\n", ".csv")
    assert [row.fields for row in rows] == [{"text": "One", "enter_at": "talker"}, {"text": "Two"}]


def test_a_known_column_can_be_ignored():
    assert read("text,image,image\nOne,a,b\n", ".csv", flags="--ignore-column Image")[0].fields == {"text": "One"}


def test_a_very_wide_table_is_read_and_gets_a_short_notice():
    names, notices = [f"c{n}" for n in range(100_000)], []
    assert prompts(f"{','.join(names)},text\n{'0,' * len(names)}One\n", ".csv", notify=notices.append) == ["One"]
    assert notices == [f"Ignoring the columns: {', '.join(names[:10])} and 99,990 more"]


def test_rows_are_read_lazily():
    file = io.BytesIO(b"a prompt\n" * 1_000_000)
    text = as_text(io.BufferedReader(file))
    assert next(iter(InputFile(text, "jobs", "", Layout(), print))).fields == {"text": "a prompt"}
    assert file.tell() < 100_000


def test_no_id_is_a_path_and_no_two_share_a_name():
    ids = ["../up", "/etc/x", "a/b", "a%2Fb", "a\\b", ".", "..", ".hidden", "-rf", "nul\0", "a\nb", "é", "C:x"]
    names = [file_name(id) for id in ids]
    assert len(set(names)) == len(ids)
    assert not any(set(name) & set("/\\\0\n:") or name[0] in ".-" for name in names)
    assert file_name("take 2_é") == "take 2_é.wav"


def test_a_rows_files_are_read_from_its_folder(tmp_path):
    for name in "aiv":
        (tmp_path / name).write_text(name)
    fields = {"messages": media_message(None, ["a"], ["i"], ["v"])}
    read_files(fields, tmp_path)
    parts = [part[part["type"]] for part in fields["messages"][0]["content"]]
    assert parts == [{"data": b"a"}, {"url": b"i"}, {"url": b"v"}]
