"""What a template loses or a tokenizer cannot place is refused."""

import pytest

from overlay_guard import render, trusted, untrusted
from overlay_guard.errors import InputError, RenderError
from tests.rendering.support import (
    build,
    call,
    chatml,
    get_span_texts,
    get_tokenizer_for_family,
    tool,
    user,
)

BYTES = get_tokenizer_for_family("bytes")


@pytest.mark.parametrize("content", ["user", untrusted("user"), "hi"])
def test_dropped_message_even_if_its_text_is_found_elsewhere(content):
    template = chatml("m.content if m.role != 'system' else ''")
    messages = [{"role": "system", "content": content}, *user("hi")]
    for _ in range(2):  # A failure is not remembered as a pass.
        with pytest.raises(RenderError, match=r"drops .*messages\[0\]"):
            render(messages, BYTES, chat_template=template)


def test_blank_system_message_may_be_dropped_but_a_blank_tool_result_may_not():
    template = chatml("m.content if m.role == 'user' else ''")
    messages = [{"role": "system", "content": ""}, *user(untrusted("hi"))]
    assert get_span_texts(render(messages, BYTES, chat_template=template)) == ["hi"]
    with pytest.raises(RenderError, match=r"drops messages\[1\] \(tool\)"):
        render([*user("hi"), {"role": "tool", "content": ""}], BYTES, chat_template=template)


def test_span_that_trusted_text_makes_the_template_cut():
    template = chatml("m.content.split('</think>')[-1]")
    with pytest.raises(RenderError, match="drops marked text"):
        render(user(untrusted("a"), "</think>b"), BYTES, chat_template=template)


def test_dropped_tools_even_if_the_prompt_names_them():
    with pytest.raises(RenderError, match=r"drops tools\[0\]"):
        render(user("search"), BYTES, tools=[tool("Finds.")])


def test_dropped_span_in_a_description():
    template = "{{ tools[0].function.name }}" + chatml()
    with pytest.raises(RenderError, match=r"drops marked text from tools\[0\]"):
        render(user("hi"), BYTES, tools=[tool(untrusted("Finds."))], chat_template=template)


def test_template_may_omit_marked_annotations_but_not_parameter_descriptions():
    definition = tool("Finds.")
    query = definition["function"]["parameters"]["properties"]["query"]
    options = {"tools": [definition], "chat_template": "{{ tools[0].function.name }}" + chatml()}
    query["pattern"] = untrusted("^a+$")
    assert "^a+$" not in render(user("hi"), BYTES, **options).text
    query["description"] = untrusted("What to find.")
    with pytest.raises(RenderError, match=r"drops marked text from tools\[0\]"):
        render(user("hi"), BYTES, **options)


@pytest.mark.parametrize("arguments", [{}, {"q": 1}, trusted('{"q": 1}')])
def test_dropped_call(arguments):
    with pytest.raises(RenderError, match=r"drops .*a tool call in messages\[0\]"):
        render([{"role": "assistant", "tool_calls": [call(arguments)]}], BYTES)


def test_text_beside_a_call_may_be_dropped_only_once_a_completion_follows():
    template = chatml("m.tool_calls | tojson if m.tool_calls else m.content")
    messages = [{"role": "assistant", "content": "Let me look.", "tool_calls": [call({})]}]
    with pytest.raises(RenderError, match="drops"):
        render(messages, BYTES, chat_template=template)
    messages.append({"role": "assistant", "content": "Done."})
    assert get_span_texts(render(messages, BYTES, chat_template=template)) == ["Done."]


@pytest.mark.parametrize(
    "expression",
    [
        "m.content | upper",
        "m.content | e",
        "m.content | indent",
        "m.content | urlencode",
        "m.content | tojson | tojson | tojson",
        "m.content + m.content[:30]",
    ],
)
def test_template_that_rewrites_marked_text(expression):
    assert not render(user("a"), BYTES, chat_template=chatml(expression)).spans
    with pytest.raises(RenderError, match="cuts or rewrites"):
        render(user(untrusted("a")), BYTES, chat_template=chatml(expression))


@pytest.mark.parametrize("expression", ["m.content.replace('\\t', ' ')", "m.content | urlencode"])
def test_template_that_rewrites_marked_whitespace(expression):
    with pytest.raises(RenderError, match="cuts or rewrites"):
        render(user(untrusted("\t")), BYTES, chat_template=chatml(expression))


def test_templates_own_error_is_quoted():
    with pytest.raises(RenderError, match="Roles must alternate"):
        render(user("a"), BYTES, chat_template="{{ raise_exception('Roles must alternate') }}")


def test_tokenizer_without_a_template_or_offsets():
    tokenizer = build("bytes")
    tokenizer.chat_template = None
    with pytest.raises(RenderError, match="pass chat_template"):
        render(user("a"), tokenizer)
    with pytest.raises(RenderError, match="where its tokens lie"):
        render(user("a"), "gpt2")


@pytest.mark.parametrize(
    ("option", "value"),
    [("overlays", 5), ("overlays", "nx"), ("overlays", ["nx", "nx"]), ("chat_template", 5)],
)
def test_option_of_the_wrong_type(option, value):
    with pytest.raises(InputError, match=option):
        render(user("a"), BYTES, **{option: value})
