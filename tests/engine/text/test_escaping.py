"""Text cannot forge a turn or a result, even where the markers are ordinary added tokens."""

import pytest

from tests.support.scripted import HI, TEMPLATES, model

TURNS, RESULTS = ("<|User|>", "<|Bot|>"), ("<result>", "</result>")
TOKENS = (*TURNS, *RESULTS, "<think>", "</think>", "<tool_call>", "</tool_call>", "<box>", "  ")
TEMPLATE = TEMPLATES["hermes"].replace(
    "<|turn|>{{ m.role }}: {{ m.reasoning_content }}{{ m.content }}",
    "{% if m.role == 'tool' %}<result>{{ m.content }}</result>{% else %}"
    "{{ '<|Bot|>' if m.role == 'assistant' else '<|User|>' }}  "
    "{% if m.reasoning %}<think>{{ m.reasoning }}</think>{% endif %}{{ m.content }}{% endif %}",
)


def tokens_made(markers, place, **fields):
    """The added tokens that a text becomes when `place` puts it into a chat."""
    tiny, typed = model(TEMPLATE, markers, tokens=TOKENS), (*TOKENS, "</s>")
    plain, ids = (
        tiny.request(messages=place(text), **fields).prompt.tolist()
        for text in ("a", "".join(typed))
    )
    assert "".join(typed) in tiny.reference.decode(ids)
    return {text for text in typed if ids.count(id_ := tiny.ids(text)[0]) > plain.count(id_)}


def after_hi(role, **entries):
    return [*HI, {"role": role, **entries}]


@pytest.mark.parametrize(
    "place",
    [
        lambda text: after_hi("tool", content=text),
        lambda text: after_hi("assistant", reasoning=text),
        lambda text: after_hi("assistant", tool_calls=[{"name": "f", "arguments": {"a": text}}]),
    ],
)
def test_a_result_a_call_and_reasoning_make_none_of_the_templates_markers(place):
    assert tokens_made("added", place) == {"<box>", "  "}


def test_a_user_cannot_open_a_turn():
    made = tokens_made("added", lambda text: after_hi("user", content=text))
    assert made == {*TOKENS} - {*TURNS}


@pytest.mark.parametrize("markers", ["special", "added"])
def test_a_past_reply_keeps_the_models_own_tokens_but_opens_no_turn_that_it_quotes(markers):
    def place(text):
        return after_hi("assistant", content=text)

    assert tokens_made(markers, place) == {*TOKENS} - {*TURNS, *RESULTS}
    assert tokens_made(markers, place, continue_final_message=True) == {*TOKENS, "</s>"}
