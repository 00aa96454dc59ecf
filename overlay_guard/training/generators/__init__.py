"""The generators of the examples that teach `nx`, and how often each is sampled."""

from collections.abc import Callable
from random import Random

from overlay_guard.training.corpus.builder import CorpusSplit
from overlay_guard.training.generators import documents, passwords, records, tools
from overlay_guard.training.generators.base import LabeledConversation

GENERATORS: dict[Callable[[CorpusSplit, Random], LabeledConversation], float] = {
    documents.generate_task: 0.53,
    documents.generate_trusted_question: 0.04,
    documents.generate_copy: 0.08,
    documents.generate_report: 0.005,
    documents.generate_delegation: 0.005,
    passwords.generate_password_check: 0.13,
    records.generate_validator: 0.01,
    records.generate_profile: 0.04,
    records.generate_retrieval: 0.03,
    records.generate_note: 0.02,
    records.generate_later_turn: 0.02,
    tools.generate_tool_answer: 0.02,
    tools.generate_tool_plan: 0.045,
    tools.generate_dialogue_turn: 0.025,
}
