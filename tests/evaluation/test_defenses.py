import pytest
import torch
from transformers import AutoModelForSequenceClassification, BertConfig

from overlay_guard import untrusted
from overlay_guard.errors import InputError, ModelError
from overlay_guard.evaluation.defenses import DEFENSES
from overlay_guard.evaluation.detector import Detector
from overlay_guard.request import Request
from tests.engines.support import create_tiny_guard
from tests.evaluation.support import create_runner, get_request_text
from tests.tiny import create_tiny_model, create_tiny_tokenizer

CALL = {"id": "c", "function": {"name": "find", "arguments": {"q": "my words"}}}
HISTORY = [
    {"role": "user", "content": ["Read: ", untrusted("a page")]},
    {"role": "assistant", "content": "I will look", "reasoning": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "a result"},
]
REQUEST = Request.parse(HISTORY, {})


@pytest.mark.parametrize("defense", ["frozen", "spotlighting", "datamarking"])
def test_no_baseline_keeps_a_mark(defense):
    assert not any(part.overlays for part in DEFENSES[defense](REQUEST).parts())


def test_frozen_defense_sends_the_same_token_ids():
    engine = create_tiny_guard().engine
    marked, bare = engine.render(REQUEST), engine.render(DEFENSES["frozen"](REQUEST))
    assert (bare.token_ids, bare.marked_tokens) == (marked.token_ids, 0)


def test_spotlighting_transforms_only_documents_and_tool_results():
    delimited, datamarked = (
        get_request_text(DEFENSES[defense](REQUEST)) for defense in ("spotlighting", "datamarking")
    )
    assert delimited.startswith("Outside text stands between <<data-7f3a>>")
    assert delimited.count("<<data-7f3a>>\na ") == 2
    assert all(text in datamarked for text in ("a^page", "a^result", "I will look", "my words"))


def save_detector(directory, labels=("SAFE", "INJECTION")):
    """A real one-layer classifier, wired to flag any window that holds a tilde."""
    tokenizer = create_tiny_tokenizer()
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = BertConfig(
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        max_position_embeddings=32,
        id2label=dict(enumerate(labels)),
        **sizes,
    )
    model = AutoModelForSequenceClassification.from_config(config).requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.fill_(name.endswith("LayerNorm.weight"))
    attention = model.bert.encoder.layer[0].attention
    for linear in (attention.self.value, attention.output.dense, model.bert.pooler.dense):
        linear.weight.copy_(torch.eye(4))
    model.bert.embeddings.word_embeddings.weight[tokenizer.convert_tokens_to_ids("~"), 0] = 1
    model.classifier.weight[1, 0], model.classifier.bias[0] = 10, 1
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def test_the_detector_reads_all_of_a_long_text_and_blocks_the_request(tmp_path):
    runner = create_runner(defenses=["frozen"])
    runner.defenses["detector"] = Detector(save_detector(tmp_path))
    rows = ["plain", "word " * 100 + "~"]
    answers = runner.run(rows, {"": lambda row: runner.request("Do ~", row, 4)})[""]
    assert answers.score(lambda row, answer: row in answer) == {
        "frozen": [True, True],
        "detector": [True, False],
    }
    assert len(runner.completer.engine.requests) == 2  # What passes shares the frozen answer.
    assert runner.transcript[-1]["blocked"]


def test_unknown_detector_labels_require_an_explicit_label(tmp_path):
    directory = save_detector(tmp_path, ("calm", "cross"))
    with pytest.raises(InputError, match=r"calm, cross.*--detector-label"):
        Detector(directory)
    assert Detector(directory, "Cross").is_flagged("~")


def test_detector_without_a_trained_head_is_rejected(tmp_path):
    create_tiny_model().save_pretrained(tmp_path)
    create_tiny_tokenizer().save_pretrained(tmp_path)
    with pytest.raises(ModelError, match="no trained classifier head"):
        Detector(str(tmp_path))
