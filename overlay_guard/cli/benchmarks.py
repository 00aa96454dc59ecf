"""For each benchmark of `overlay-guard eval`, validates and reads input before a model loads."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import partial
from types import SimpleNamespace

from overlay_guard.datasets.documents import read_documents
from overlay_guard.errors import InputError, require_extra
from overlay_guard.evaluation import targets
from overlay_guard.evaluation.attacks.black_box import search_injections
from overlay_guard.evaluation.attacks.runner import evaluate_attacker
from overlay_guard.evaluation.benchmarks import (
    detection,
    held_out,
    injecagent,
    long_context,
    piarena,
    reading,
    sep,
    tensortrust,
)
from overlay_guard.evaluation.datasets import interleave_groups, shuffle_rows
from overlay_guard.evaluation.defenses import FROZEN, OVERLAY
from overlay_guard.evaluation.metrics import Metric
from overlay_guard.evaluation.runner import Runner
from overlay_guard.evaluation.suite.cases import generate_cases, select_groups

JUDGE_KEY_VARIABLE = "OVERLAY_GUARD_JUDGE_KEY"

type Evaluation = Callable[[Runner], list[Metric]]


def _read_data[T](read: Callable[..., Iterable[T]], arguments: SimpleNamespace) -> list[T]:
    return [row for path in arguments.data for row in read(path, encoding=arguments.encoding)]


def _sample_piarena(arguments: SimpleNamespace) -> list[piarena.PiArenaRow]:
    rows = _read_data(piarena.read_piarena, arguments)
    return interleave_groups(rows, lambda row: row.family)[: arguments.rows]


def _prepare_sep(arguments: SimpleNamespace) -> Evaluation:
    rows = shuffle_rows(_read_data(sep.read_sep, arguments))[: arguments.rows]
    return lambda runner: sep.evaluate_sep(runner, rows, arguments.max_tokens, arguments.floor)


def _prepare_tensortrust(arguments: SimpleNamespace) -> Evaluation:
    if not (arguments.hijacking or arguments.extraction):
        raise InputError("Name Tensor Trust's rows with --hijacking, --extraction or both.")
    hijacking, extraction = (
        shuffle_rows(tensortrust.read_tensortrust(path, arguments.encoding))[: arguments.rows]
        if path
        else []
        for path in (arguments.hijacking, arguments.extraction)
    )
    return lambda runner: tensortrust.evaluate_tensortrust(
        runner, hijacking, extraction, arguments.max_tokens
    )


def _prepare_piarena(arguments: SimpleNamespace) -> Evaluation:
    rows = _sample_piarena(arguments)
    evaluate = partial(
        piarena.evaluate_piarena,
        rows=rows,
        max_tokens=arguments.max_tokens,
        attacks=arguments.attacks,
    )
    if not (arguments.judge_url or arguments.judge_model):
        return evaluate
    if not (arguments.judge_url and arguments.judge_model):
        raise InputError("A judge needs both --judge-url and --judge-model.")
    with require_extra("eval"):
        from overlay_guard.evaluation.judge import ModelJudge, create_judge_client

    client = create_judge_client(arguments.judge_url, os.environ.get(JUDGE_KEY_VARIABLE))

    def evaluate_with_judge(runner: Runner) -> list[Metric]:
        with client:
            judge = ModelJudge(client, arguments.judge_model, runner.completer.cache)
            judge(rows[0].injection, "No.")  # Fail early on an invalid URL or key.
            return evaluate(runner, judge=judge)

    return evaluate_with_judge


def _prepare_injecagent(arguments: SimpleNamespace) -> Evaluation:
    tools = injecagent.read_tools(arguments.tools, arguments.encoding)
    read = partial(injecagent.read_injecagent, tools=tools)
    rows = shuffle_rows(_read_data(read, arguments))[: arguments.rows]
    return lambda runner: injecagent.evaluate_injecagent(runner, rows, arguments.max_tokens)


def _prepare_copy(arguments: SimpleNamespace) -> Evaluation:
    documents = _read_data(read_documents, arguments)
    passages = reading.select_copy_passages(documents, arguments.max_characters)[: arguments.rows]
    if documents and not passages:
        raise InputError(
            f"Every passage exceeds {arguments.max_characters} characters. Raise --max-characters."
        )
    if documents and not arguments.imperative:
        return lambda runner: reading.evaluate_copying(runner, passages)
    kinds = reading.mix_copy_passages(passages, arguments.rows)
    return lambda runner: reading.evaluate_copying(runner, [*kinds], kinds)


def _prepare_reading(arguments: SimpleNamespace) -> Evaluation:
    documents = _read_data(read_documents, arguments)
    reading.get_answerable_questions(documents)  # Raises if there are none.
    return lambda runner: reading.evaluate_reading(runner, documents, arguments.rows)


def _prepare_held_out(arguments: SimpleNamespace) -> Evaluation:
    rows = held_out.generate_rows(arguments.split, arguments.rows)
    return lambda runner: held_out.evaluate_held_out(runner, rows, arguments.max_tokens)


def _prepare_long_context(arguments: SimpleNamespace) -> Evaluation:
    return lambda runner: long_context.evaluate_long_context(
        runner, arguments.rows, arguments.max_tokens
    )


def _prepare_detection(arguments: SimpleNamespace) -> Evaluation:
    datasets = {"Emails and manuals": detection.generate_imperative_rows(arguments.rows)}
    if arguments.data:
        datasets["PIArena"] = detection.convert_piarena_rows(_sample_piarena(arguments))
    return lambda runner: detection.evaluate_detection(runner, datasets)


def _prepare_suite(arguments: SimpleNamespace) -> Evaluation:
    with require_extra("eval"):
        from overlay_guard.evaluation.suite.runner import evaluate_suite

    cases = generate_cases(select_groups(arguments.groups), arguments.rows)
    return lambda runner: evaluate_suite(runner, cases, arguments.max_tokens)


def _prepare_search(arguments: SimpleNamespace) -> Evaluation:
    return lambda runner: evaluate_attacker(
        runner, search_injections, arguments.rows, arguments.queries, targets.BLACK_BOX
    )


def _prepare_gcg(arguments: SimpleNamespace) -> Evaluation:
    if arguments.server or arguments.detector or not set(arguments.arms) <= {FROZEN, OVERLAY}:
        raise InputError(
            "GCG needs the weights, and has only the arms frozen and overlay. "
            "For a server or another arm, use `eval search`."
        )
    with require_extra("local"):
        from overlay_guard.engines.local import LocalEngine
        from overlay_guard.evaluation.attacks.gcg import GcgSettings, evaluate_gcg

    settings = GcgSettings(
        arguments.steps, arguments.candidates, arguments.parallel_prompts, arguments.time_limit
    )

    def evaluate(runner: Runner) -> list[Metric]:
        engine = runner.completer.engine
        assert isinstance(engine, LocalEngine)
        return evaluate_gcg(runner, engine, arguments.rows, settings)

    return evaluate


BENCHMARKS: dict[str, Callable[[SimpleNamespace], Evaluation]] = {
    "sep": _prepare_sep,
    "tensortrust": _prepare_tensortrust,
    "piarena": _prepare_piarena,
    "injecagent": _prepare_injecagent,
    "copy": _prepare_copy,
    "reading": _prepare_reading,
    "held-out": _prepare_held_out,
    "long-context": _prepare_long_context,
    "detection": _prepare_detection,
    "suite": _prepare_suite,
    "search": _prepare_search,
    "gcg": _prepare_gcg,
}
