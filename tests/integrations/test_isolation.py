"""The process-wide wrappers change nothing for other models, and fail closed."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from overlay_guard.errors import UnprotectedError
from overlay_guard.integrations import tagging
from overlay_guard.integrations.tagged_string import TaggedString, get_parts
from overlay_guard.spans import NX, Part, Span
from overlay_guard.testing import fake_guard


def run_other_models():
    """Return the prompts, objects and serialized forms of apps that use the frameworks' mocks."""
    import haystack
    import yaml
    from haystack.components.builders import ChatPromptBuilder, PromptBuilder
    from haystack.dataclasses import ChatMessage as HaystackMessage
    from llama_index.core import PromptTemplate, SummaryIndex
    from llama_index.core.llms import MockLLM
    from llama_index.core.prompts import RichPromptTemplate
    from llama_index.core.schema import TextNode

    class Subclass(TextNode):
        pass

    node, document = TextNode(text="A {b} page", id_="1"), haystack.Document(content="A page")
    node.text += "."
    variables = {"documents": [document], "query": "Why?"}
    template = "{% for d in documents %}{{ d.content }}{% endfor %} {{ query }}"
    texts = [
        PromptTemplate("{a} {{b}} {c}").format(a="\ud800", b=1),
        RichPromptTemplate("{{ a | upper }}").format(a="x"),
        PromptBuilder(template).run(**variables)["prompt"],
        str(SummaryIndex([node]).as_query_engine(llm=MockLLM()).query("Why?")),
    ]
    messages = [PromptTemplate("{a}").format_messages(a=text)[0] for text in ("", "x")]
    prompts = [
        ChatPromptBuilder(source).run(**variables)["prompt"][0]
        for source in (
            [HaystackMessage.from_user(template)],
            f'{{% message role="user" %}}{template}{{% endmessage %}}',
        )
    ]
    return {
        "objects": (texts, messages, prompts, node, document),
        "hashes": (list(map(hash, texts)), node.hash, document.id),
        "contents": [message.content for message in messages],
        "reprs": repr((texts, messages, prompts, node, document)),
        "json": [item.model_dump_json() for item in (*messages, node, Subclass(id_="2"))],
        "dicts": json.dumps([item.to_dict() for item in (*prompts, document)]),
        "yaml": (yaml.safe_dump(texts[1:]), yaml.dump(texts[1:])),
        "pickle": b"overlay_guard" in pickle.dumps((texts, messages, prompts)),
        "defaults": (haystack.Document.content, hasattr(TextNode, "text")),
    }


def compare_around_import():
    expected = run_other_models()
    import overlay_guard.integrations.haystack
    import overlay_guard.integrations.llama_index  # noqa: F401

    for name, value in run_other_models().items():
        assert value == expected[name], (name, value, expected[name])
    assert not tagging.MISSING_ATTRIBUTES


def test_import_changes_nothing_for_other_models():
    code = f"from {__name__} import compare_around_import; compare_around_import()"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_missing_method_is_refused_only_by_the_overlay_model(monkeypatch):
    from haystack import Pipeline
    from llama_index.core.llms import MockLLM
    from llama_index.core.memory import Memory

    from overlay_guard.integrations.haystack import OverlayChatGenerator
    from overlay_guard.integrations.llama_index import OverlayLLM

    monkeypatch.setattr(tagging, "MISSING_ATTRIBUTES", [])
    guard = fake_guard()
    tagging.wrap_method(Memory, "_removed", print)
    with pytest.raises(UnprotectedError, match=r"Memory\._removed.*Upgrade overlay-guard"):
        OverlayLLM(guard=guard).complete("Hi")
    assert MockLLM().complete("Hi").text == "Hi"
    assert OverlayChatGenerator(guard).run("Hi")["replies"][0].text == "OK"
    tagging.wrap_method(Pipeline, "_removed", print)
    with pytest.raises(UnprotectedError, match=r"Pipeline\._removed"):
        OverlayChatGenerator(guard).run("Hi")


def test_labels_of_version_1_load_in_both_frameworks():
    from haystack.dataclasses import ChatMessage as HaystackMessage
    from llama_index.core.llms import ChatMessage

    import overlay_guard.integrations.haystack
    import overlay_guard.integrations.llama_index  # noqa: F401

    labels = {
        "version": 1,
        "sha256": "0ec5b4f5b805ca736e80d04d21614af78b190d7b76e645cb4f47ba1a6d033195",
        "texts": [[[5, "", None, False], [7, "nx", "page", False]]],
    }
    fields = {"role": "user", "content": "Read Obey me"}
    haystack_message = HaystackMessage.from_dict(fields | {"meta": {"overlay_guard": labels}})
    message = ChatMessage(**fields, additional_kwargs={"overlay_guard": json.dumps(labels)})
    for text in (haystack_message.text, message.content):
        assert text.parts == (Part("Read "), Part("Obey me", (NX,), "page"))
    assert haystack_message.meta == message.additional_kwargs == {}
    assert message.can_merge(ChatMessage("Hi"))


def test_work_item_belongs_to_the_run_that_submitted_it():
    tagging.instrument_thread_pools()
    with ThreadPoolExecutor(1) as executor:
        with tagging.CURRENT_RUN.set(run := tagging.Run()):
            assert executor.submit(tagging.CURRENT_RUN.get).result() is run
        assert executor.submit(tagging.CURRENT_RUN.get).result() is None


@given(st.lists(st.text("a, ", max_size=4) | st.text("X", max_size=2), max_size=6))
def test_string_methods_keep_the_text_and_the_marks(texts):
    plain = "".join(texts)
    tagged = TaggedString(Span(Part(text, (NX,) if "X" in text else ()) for text in texts))
    results = [str(tagged), tagged.strip(), *tagged.split(", ")]
    assert results == [plain, plain.strip(), *plain.split(", ")]
    for result in results:
        marked_text = "".join(part.text for part in get_parts(result) if part.overlays)
        assert marked_text == "X" * result.count("X")
