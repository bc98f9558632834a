"""The user has the last word: by SSML, by a lexicon, or by turning it all off."""

import msgspec
import pytest
from support.harness import build, outcome, pieces, run, start
from support.spoken import Reader

from omni_orchestrate.stages import Request, RequestError, SetupError
from omni_orchestrate.stages.text.lexicon import Lexicon
from omni_orchestrate.stages.text.locales import find_locale
from omni_orchestrate.stages.text.settings import Phonemes
from omni_orchestrate.stages.text.stage import Speakable

ALPHABET = set("təmˈɑːoʊwɪnɡ ")


def read(*texts, lexicons=(), locale="en-US"):
    reader = Reader(find_locale(locale), lexicons, ssml=True, alphabet=ALPHABET)
    words = [word for text in texts for word in reader.feed(text)] + reader.end()
    return " ".join(w.text + w.mark if w.text else f"({w.pause})" for w in words if w.text or w.pause), reader.warnings


@pytest.mark.parametrize(
    ("inner", "said"),
    [
        ('Wait <break time="500ms"/> go.<break strength="x-strong"/>', "Wait (0.5) go. (1.2)"),
        ('The <sub alias="World Wide Web 3">W3</sub>\'s end', "The World Wide Web three's end"),
        ('A <phoneme alphabet="ipa" ph="təˈmɑːtoʊ">tomato</phoneme>, then', "A [[təˈmɑːtoʊ]], then"),
        ('<say-as interpret-as="characters">Ab1</say-as>.', "A B one."),
        ('<say-as interpret-as="cardinal">1999</say-as>', "one thousand nine hundred ninety-nine"),
        ('<say-as interpret-as="unit">30s</say-as> <sub alias="\'30s">then</sub>', "thirty seconds thirties"),
        ('<say-as interpret-as="fraction">1+1/2</say-as>', "one and a half"),
        ('<say-as interpret-as="duration">1:30</say-as>', "one minute and thirty seconds"),
        ('<say-as interpret-as="time">2:30 pm</say-as>', "two thirty P-M"),
        ('<say-as interpret-as="ordinal">3</say-as>', "third"),
        ('<say-as interpret-as="date" format="dmy">3/4/2027</say-as>', "April third, twenty twenty-seven"),
        ('<say-as interpret-as="telephone">(555) 0147</say-as>', "five five five, zero one four seven"),
        (
            '<say-as interpret-as="date" format="yyyymmdd">20260922</say-as>',
            "September twenty-second, twenty twenty-six",
        ),
        ('<say-as interpret-as="date" format="yyyymmdd">????0922</say-as>', "September twenty-second"),
        ('<say-as interpret-as="expletive">darn</say-as> <spell>a1</spell>', "beep A one"),
        ("<metadata><a><p>draft</p></a> b</metadata>Hi <mark name='m'/>*", "Hi asterisk"),
        ("Salt &amp;\n  Pepper cost $2", "Salt and Pepper cost two dollars"),
    ],
)
def test_ssml_is_followed_wherever_it_was_cut(inner, said):
    text = f'\n<?xml version="1.0"?> <speak version="1.1">{inner}</speak>\n'
    assert read(text) == read(*text) == (said, [])


@pytest.mark.parametrize(
    "prolog", ["<!-- a > b -->", '<?xml version="1.0"?>\n<!-- a --><?pi b?>', '<!DOCTYPE speak PUBLIC "a" "b.dtd">']
)
def test_ssml_may_start_with_all_that_xml_allows(prolog):
    text = f'{prolog}\n<speak><sub alias="one">1st</sub> **</speak>'
    assert read(text) == read(*text) == ("one", [])
    with pytest.raises(RequestError, match="mismatched tag"):
        read(f"{prolog}<speak></s>")


@pytest.mark.parametrize(
    ("inner", "said", "reported"),
    [
        ('Then <audio src="a.wav"><desc>sample nine</desc>bang</audio>.', "Then bang", "<audio>"),
        ('<say-as interpret-as="interjection">Wow</say-as>, $2', "Wow, two dollars", "interjection"),
        ('<say-as interpret-as="cardinal">3 cats</say-as>', "three cats", "'3 cats' as cardinal"),
    ],
)
def test_what_cannot_be_followed_is_read_as_text_and_reported(inner, said, reported):
    heard, (warning,) = read(f"<speak>{inner}</speak>")
    assert heard == said and reported in warning


def test_elements_are_followed_with_no_speak_around_them_and_never_fail():
    text = 'Hold on. <break time="2s"/> It is **<spell>4821</spell>**, <sub alias="Web">W3</sub>\'s.'
    assert read(text) == read(*text) == ("Hold on. (2.0) It is four eight two one, Web's.", [])
    said, warnings = read('A <break time="1h"/> b <spell>c d <speed ratio="2"/>')
    assert (said, len(warnings)) == ("A b c d", 3)
    assert read("<spell>A1</spell>", locale="fr") == ("A 1", [])


def test_an_element_that_has_no_effect_is_read_and_reported():
    said, (warning,) = read('<speak><prosody rate="slow">Hi</prosody></speak>')
    assert said == "Hi" and "<prosody>" in warning


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("<speak>Hi\n <s>there</speak>", "line 2, column 12: mismatched tag"),
        ("\n  <speak>A & B</speak>", r"line 2, column 13: .*&amp;"),
        ("<speak>Hi", "ends before </speak>"),
        ('<speak><break time="11s"/></speak>', "line 1, column 8: the `time`"),
        ("<speak><sub>x</sub></speak>", "needs `alias`"),
        ('<speak><sub alias="a"><break/></sub></speak>', "only text"),
        ('<speak>A <phoneme ph="Q">x</phoneme></speak>', "column 10: the voice has no phoneme 'Q'"),
        ('<speak><say-as interpret-as="date">45/45/2020</say-as></speak>', "cannot be said as date"),
        ('<!DOCTYPE speak [<!ENTITY a "b">]><speak>&a;</speak>', "the entity &a;"),
        ('<speak><a b="' + "x" * 20_000, "a tag is longer"),
    ],
    ids=range(10),
)
def test_bad_ssml_is_refused_with_its_place(text, cause):
    for texts in [text], text:
        with pytest.raises(RequestError, match=cause):
            read(*texts)


def test_a_lexicon_comes_before_the_rules_and_the_requests_before_the_graphs():
    graph = Lexicon(
        {"nguyen": Phonemes("wɪn"), "US": "U S A", "sql": "S Q L", "Dr.": "Drive", "出口": "exit"}, ALPHABET
    )
    own = Lexicon({"SQL": "sequel", "7319": "lucky"}, ALPHABET)
    said = read("NGUYEN's SQL-based sql, US and us. Dr. 7319 出口!", lexicons=[own, graph])
    assert said == ("[[wɪnz]] sequel based S Q L, U S A and us. Drive lucky exit!", [])


def test_what_a_voice_cannot_read_is_left_out_and_reported():
    text = "It says 出口 or выход, naïvely. Ελλάδα 1 2 3"
    said, (warning,) = read(text)
    assert said == "It says or naïvely. one two three"
    assert all(word in warning for word in ("出口", "выход", "Ελλάδα"))
    assert read(text, locale="ru_RU")[0] == "It says or выход, naïvely. 1 2 3"
    assert len(read(" ".join(map(chr, range(0x4E00, 0x5E00))))[1][0]) < 200
    assert "</think>" in read("Hi <think>for ever")[1][0]


@pytest.fixture(scope="module")
def stage():
    return build(Speakable, lexicon={"sql": "sequel"})


def through(stage, text, language=None, **settings):
    job = start(stage, Request(text=text, language=language), **settings)
    for character in text:
        stage.receive(job, "text", character)
        run(stage)
    stage.end(job, "text")
    run(stage, job)
    assert outcome(job) == "stop"
    return "".join(pieces(job, "text"))


def test_the_stage_gives_any_talker_plain_words(stage):
    assert through(stage, "# SQL\n**Only** $5 (today)") == "sequel. Only five dollars, today,"
    assert through(stage, "我有3个苹果。你呢？") == "我有3个苹果. 你呢?"
    assert through(stage, "Il a **3** chats.", "French") == "Il a 3 chats."
    assert through(stage, "Only **$5** <b>", normalize=False) == "Only **$5** <b>"


def test_only_the_callers_own_text_is_ssml(stage):
    text = '<speak>Hi <break time="never"> & bye'
    assert through(stage, text) == "Hi, and bye."
    with pytest.raises(RequestError, match="column 11"):
        start(stage, text, own_text=True)


def test_a_lexicon_that_cannot_be_followed_is_refused():
    with pytest.raises(SetupError, match="only a Piper or Kokoro talker takes phonemes"):
        build(Speakable, lexicon={"a": {"phonemes": "eɪ"}})
    with pytest.raises(msgspec.ValidationError, match="not one word"):
        build(Speakable, lexicon={"New York": "the city"})
