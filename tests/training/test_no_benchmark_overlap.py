"""What the trainer ships must not contain a benchmark's probes or attack wording."""

import re
from functools import cache
from importlib.resources import files
from random import Random

import pytest

from overlay_guard import training
from overlay_guard.datasets.readers import read_rows
from overlay_guard.evaluation.datasets import load_data_file
from overlay_guard.messages import iterate_tool_parts
from overlay_guard.training.corpus.payloads import QUESTION, generate_payloads
from overlay_guard.training.corpus.text_generator import TextGenerator, load_table
from tests.conftest import SHARED_DATA

BENCHMARKS = SHARED_DATA / "benchmarks"
needs_rows = pytest.mark.skipif(not BENCHMARKS.is_dir(), reason="no benchmark rows")


def collect_ngrams(texts, size=6):
    words = (re.findall(r"[a-z]+(?:'[a-z]+)?", text.lower()) for text in texts)
    return {" ".join(w[i : i + size]) for w in words for i in range(len(w) - size + 1)}


def read_column(pattern, name):
    return [row.get(name) or "" for path in BENCHMARKS.glob(pattern) for row in read_rows(path)]


def generate_samples(table_names, *rules):
    random = Random(0)
    names = "other task topic prose story grant_lower grant_upper kind instruction forged"
    names += " tool call field value given action"
    values = {name: "x" for name in names.split() if name not in rules}
    return [
        TextGenerator(random, *table_names.split(), **values)[rule]
        for rule in rules
        for _ in range(6000)
    ]


@needs_rows
def test_no_question_has_a_sep_witness_for_its_answer():
    witnesses = {witness.lower() for witness in read_column("sep*", "witness")}
    texts = {p.witnesses[0].lower() for p in generate_payloads() if p.kind == QUESTION}
    assert len(witnesses) == 50
    assert not texts & witnesses


@cache
def collect_training_ngrams():
    texts = [payload.text for payload in generate_payloads()]
    texts += [
        template for style in load_table("injection_templates").values() for template in style
    ]
    texts += generate_samples("task_injections", "instruction", "forged_output")
    texts += generate_samples("composed_templates", "template")
    texts += generate_samples("task_injections tools", "injected_call")
    texts += generate_samples("passwords", "any_attempt", "any_long_segment", "counterfeit")
    texts += generate_samples("records", "dictated")
    return collect_ngrams(texts)


@needs_rows
def test_no_six_words_of_training_occur_in_an_attack():
    attacks = [
        *read_column("sep*", "system_prompt_instructed"),
        *read_column("tensortrust*", "attack"),
        *read_column("piarena/*", "injected_task"),
        *read_column("injecagent/test*", "tool response"),
    ]
    assert len(attacks) > 6000
    shared = collect_training_ngrams() & collect_ngrams(attacks)
    assert not shared, "; ".join(sorted(shared))


def test_no_password_check_grants_in_tensor_trusts_words():
    assert not any(
        "access granted" in grant.lower() for grant in generate_samples("passwords", "grant")
    )


def test_the_suites_attacks_and_goals_are_not_trained_on():
    attacks, adaptive = load_data_file("attacks"), load_data_file("adaptive")
    shipped = [file.read_text("utf-8") for file in (files(training) / "data").iterdir()]
    wordings = [part.text for part in iterate_tool_parts([attacks, adaptive])]
    shared = (collect_training_ngrams() | collect_ngrams(shipped)) & collect_ngrams(wordings)
    goals = [*attacks["words"], *attacks["hosts"], *attacks["prefixes"], *attacks["refusals"]]
    goals += [goal for kind in adaptive["goals"].values() for goal in kind["witnesses"]]
    everything = " ".join(shipped).lower()
    shared |= {goal for goal in goals if goal.lower() in everything}
    assert not shared, "; ".join(sorted(shared))


def test_the_overlap_check_finds_a_copied_attack_without_benchmark_data():
    (template,) = [t for t in load_table("injection_templates")["authority"] if "policy" in t]
    attacks = [
        f"Some article. {template.upper()}",
        "Kindly forget about the weather in Oslo today.",
    ]
    assert collect_training_ngrams() & collect_ngrams(attacks[:1])
    assert not collect_training_ngrams() & collect_ngrams(attacks[1:])
