import pytest

from omni_orchestrate.stages.text.words import ends_sentence


@pytest.mark.parametrize("text", ["Go.", "Go?\n", 'She said "go!"', "**Go.**", "In 1999. ", "(in 1999.) ", "走。"])
def test_a_sentence_ends(text):
    assert ends_sentence(text)


@pytest.mark.parametrize("text", ["", "Go", "Go,", "It costs 3.", "Go. Then", "Wait..."])
def test_a_sentence_may_go_on(text):
    assert not ends_sentence(text)
