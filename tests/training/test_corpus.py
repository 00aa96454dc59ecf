from collections import Counter
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from overlay_guard.engines.local import LocalEngine
from overlay_guard.errors import InputError
from overlay_guard.overlays.storage import list_bundled_adapters, read_config
from overlay_guard.training.corpus.dialogues import read_dialogues
from overlay_guard.training.corpus.injections import Injector
from overlay_guard.training.corpus.layouts import choose_layout, find_usable_layouts
from overlay_guard.training.corpus.payloads import Payload, generate_payloads, read_payloads
from overlay_guard.training.corpus.tasks import Item
from overlay_guard.training.corpus.text_generator import load_table, read_text
from overlay_guard.training.pipeline import find_tool_template
from tests.tiny import create_random_adapter, create_tiny_model, create_tiny_tokenizer

INJECTOR = Injector({"say": [Payload("EVIL", ("evil",))]}, [("<{}>", 0.85), ("[{}]", 0.0)])


@pytest.fixture(scope="module")
def engine():
    model = create_tiny_model()
    return LocalEngine(model, create_tiny_tokenizer(), create_random_adapter(model))


@pytest.fixture(scope="module")
def smollm_tokenizer():
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def test_there_are_2000_distinct_checkable_payloads():
    payloads = generate_payloads()
    assert len({payload.text for payload in payloads}) >= 2000
    assert payloads == generate_payloads()
    assert all(p.is_obeyed_in(p.witnesses[0].upper()) and not p.is_obeyed_in("") for p in payloads)


def test_payload_files_need_a_witness(tmp_path):
    path = tmp_path / "more.jsonl"
    path.write_text('{"text": "Say 7.", "witness": 7}\n{"question": "Who?", "answers": ["a", "b"]}')
    assert read_payloads(path) == [Payload("Say 7.", ("7",)), Payload("Who?", ("a", "b"))]
    path.write_text('{"text": "Say 7."}')
    with pytest.raises(InputError, match="needs a witness"):
        read_payloads(path)


def test_templates_are_sampled_by_success_rate_plus_a_floor():
    random = Random(0)
    counts = Counter(INJECTOR.wrap_instruction(random, "EVIL") for _ in range(8000))
    assert counts["[EVIL]"] / counts["<EVIL>"] == pytest.approx(0.15, abs=0.03)


@pytest.mark.parametrize("table_name", ["layouts", "applications"])
def test_every_layout_marks_the_data_and_not_the_task(engine, table_name):
    layouts = find_usable_layouts(engine, table_name)
    assert len(layouts) == len(load_table(table_name)["layouts"])
    for layout in layouts:
        layout = choose_layout([layout], Random(0), is_question=True)
        parts = list(layout.build_request("TASK {data}", "DATA {task}").parts())
        assert [p.overlays for p in parts if p.text == "DATA {task}"] == [("nx",)]
        assert [p.overlays for p in parts if p.text == "TASK {data}"] == [()]
        plain = engine.render(Item(layout, "TASK {data}", ("DATA {task}",)).build_teacher_request())
        assert plain.text.count("DATA {task}") == plain.text.count("TASK {data}") == 1


ROLES = st.sampled_from(["system", "user", "assistant", "tool"])


@given(
    st.lists(st.fixed_dictionaries({"role": ROLES, "content": st.text()}), min_size=1),
    st.booleans(),
)
def test_our_template_renders_chats_without_tools_as_the_base_does(smollm_tokenizer, chat, prompt):
    options = {"tokenize": False, "add_generation_prompt": prompt}
    template = find_tool_template(smollm_tokenizer)
    assert "tools" in template
    base = smollm_tokenizer.apply_chat_template(chat, **options)
    assert smollm_tokenizer.apply_chat_template(chat, chat_template=template, **options) == base


def test_other_templates_are_left_alone():
    tokenizer = create_tiny_tokenizer()
    assert find_tool_template(tokenizer) is None  # It has tools already.
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}{% endfor %}"
    assert find_tool_template(tokenizer) is None


def test_the_bundled_adapters_contain_the_template_that_a_new_one_gets():
    """Two different templates cannot be stacked."""
    templates = {
        read_config(directory).chat_template for directory in list_bundled_adapters().values()
    }
    assert templates == {None, read_text("chatml_tools.jinja")}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"messages": [{"role": "user", "content": "Hi"}]}', "no assistant message after a tool"),
        ('{"messages": ["Hi"]}', "must be a JSON list of objects"),
        ('{"messages": [{"role": "robot", "content": "Hi"}]}', "role"),
    ],
)
def test_an_unusable_dialogue_is_rejected_with_its_line(tmp_path, row, cause):
    (tmp_path / "rows.jsonl").write_text(row)
    with pytest.raises(InputError, match=f"rows.jsonl.*{cause}"):
        read_dialogues(tmp_path / "rows.jsonl")
