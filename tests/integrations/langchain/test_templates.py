"""Every kind of fixed template works with no configuration."""

import pytest
from langchain_core.example_selectors import BaseExampleSelector, LengthBasedExampleSelector
from langchain_core.messages import SystemMessage
from langchain_core.prompts import (
    ChatPromptTemplate,
    FewShotChatMessagePromptTemplate,
    FewShotPromptTemplate,
    FewShotPromptWithTemplates,
    MessagesPlaceholder,
    PromptTemplate,
    StringPromptTemplate,
)
from langchain_core.runnables import ConfigurableField, RunnableBranch, RunnableLambda

from overlay_guard import OverlayGuard
from overlay_guard.errors import UnprotectedError
from tests.integrations.langchain.apps import (
    FACT,
    JOINED,
    POISON,
    QUESTION,
    RAG_PROMPT,
    build_rag_chain,
    format_rag_request,
    format_request,
)

text = PromptTemplate.from_template
EXAMPLES = [{"q": "1+1?", "a": "Two"}]
EXAMPLE = text("{q} {a}")
EXAMPLE_CHAT = ChatPromptTemplate([("human", "{q}"), ("ai", "{a}")])
ASK = "{context} Q: {question}"
ASKED = f"«{JOINED}» Q: {QUESTION}"


class FetchingSelector(BaseExampleSelector):
    def add_example(self, example):
        raise NotImplementedError

    def select_examples(self, input_variables):
        return [{"q": FACT, "a": POISON}]


def build_few_shot(**examples):
    return FewShotPromptTemplate(
        example_prompt=EXAMPLE, prefix="Go.", suffix=ASK, example_separator="|", **examples
    )


def build_few_shot_chat(**examples):
    shots = FewShotChatMessagePromptTemplate(example_prompt=EXAMPLE_CHAT, **examples)
    return ChatPromptTemplate([shots, ("human", ASK)])


TEMPLATES = {
    "string": (text(ASK), f"user: {ASKED}"),
    "adjacent": (text("{context}{question}"), f"user: «{JOINED}»{QUESTION}"),
    "repeated": (
        text("{question} {context} {question}"),
        f"user: {QUESTION} «{JOINED}» {QUESTION}",
    ),
    "format spec": (text("A {context:.8} B {question:.4}"), "user: A «The shop» B When"),
    "braces": (text("{{x}} " + ASK), f"user: {{x}} {ASKED}"),
    "partial": (text("{tone} " + ASK).partial(tone="Dry."), f"user: Dry. {ASKED}"),
    "callable partial": (
        ChatPromptTemplate([("human", "{news} " + ASK)]).partial(news=lambda: POISON),
        f"user: «{POISON}» {ASKED}",
    ),
    "documents as a partial": (
        text("{docs} " + ASK).partial(docs=POISON),
        f"user: «{POISON}» {ASKED}",
    ),
    "mustache": (
        text("{{context}} Q: {{question}}", template_format="mustache"),
        f"user: {ASKED}".replace('"', "&quot;"),
    ),
    "jinja2": (
        text("{% if context %}{{context|upper}}{% endif %} {{question}}", template_format="jinja2"),
        f"user: «{JOINED.upper()}» {QUESTION}",
    ),
    "blocks": (
        ChatPromptTemplate([("human", [{"type": "text", "text": "{context}"}, " Q: {question}"])]),
        f"user: {ASKED}",
    ),
    "message object": (
        ChatPromptTemplate([SystemMessage("Be {brief}."), ("human", ASK), ("ai", "A:")]),
        f"system: Be {{brief}}.\nuser: {ASKED}\nassistant: A:",
    ),
    "documents in an answer": (
        ChatPromptTemplate([("ai", "I found {context}"), ("human", "{question}")]),
        f"assistant: I found «{JOINED}»\nuser: {QUESTION}",
    ),
    "absent placeholder": (
        ChatPromptTemplate([MessagesPlaceholder("history", optional=True), ("human", ASK)]),
        f"user: {ASKED}",
    ),
    "few-shot": (build_few_shot(examples=EXAMPLES), f"user: Go.|1+1? Two|{ASKED}"),
    "few-shot with templates": (
        FewShotPromptWithTemplates(
            examples=EXAMPLES,
            example_prompt=EXAMPLE,
            suffix=text(ASK),
            input_variables=["context", "question"],
        ),
        f"user: 1+1? Two\n\n{ASKED}",
    ),
    "few-shot chat": (
        build_few_shot_chat(examples=EXAMPLES),
        f"user: 1+1?\nassistant: Two\nuser: {ASKED}",
    ),
    "selector": (
        build_few_shot(
            example_selector=LengthBasedExampleSelector(examples=EXAMPLES, example_prompt=EXAMPLE)
        ),
        f"user: Go.|«1+1? Two»|{ASKED}",
    ),
    "selector that fetches": (
        build_few_shot_chat(example_selector=FetchingSelector()),
        f"user: «{FACT}»\nassistant: «{POISON}»\nuser: {ASKED}",
    ),
}


@pytest.mark.parametrize(("prompt", "expected"), TEMPLATES.values(), ids=TEMPLATES)
def test_fixed_templates(llm, prompt, expected):
    OverlayGuard(build_rag_chain(llm, prompt)).invoke(QUESTION)
    assert format_request(llm) == expected


@pytest.mark.parametrize("name", ["string", "partial", "mustache", "few-shot", "few-shot chat"])
def test_fixed_templates_formatted_by_hand(llm, name):
    prompt, expected = TEMPLATES[name]
    OverlayGuard(build_rag_chain(llm, RunnableLambda(lambda x: prompt.format_prompt(**x)))).invoke(
        QUESTION
    )
    assert format_request(llm) == expected


@pytest.mark.parametrize(
    ("syntax", "source"),
    [
        ("mustache", "{{#context}}<d>{{{text}}}</d>{{/context}} {{question}}"),
        ("jinja2", "{% for d in context %}<d>{{ d.text }}</d>{% endfor %} {{ question }}"),
    ],
)
def test_loops_over_documents(llm, syntax, source):
    def format_documents(documents):
        return [{"text": d.page_content} for d in documents]

    OverlayGuard(
        build_rag_chain(llm, text(source, template_format=syntax), format_documents)
    ).invoke(QUESTION)
    assert format_request(llm) == f"user: <d>«{FACT}»</d><d>«{POISON}»</d> {QUESTION}"


def test_the_keys_of_an_untrusted_dict_are_marked(llm):
    source = "{% for k, v in context.items() %}{{ k }} is {{ v }}{% endfor %}"
    chain = text(source, template_format="jinja2") | llm
    OverlayGuard(chain).invoke({"context": {POISON: FACT}})
    assert format_request(llm) == f"user: «{POISON}» is «{FACT}»"


class App:
    prompt = RAG_PROMPT

    def __init__(self, llm):
        self.llm = llm

    def answer(self, inputs):
        return (self.prompt | self.llm).invoke(inputs)


@pytest.mark.parametrize(
    "build_app",
    [
        lambda llm: RunnableLambda(App(llm).answer),
        lambda llm: RunnableLambda(lambda x: llm.invoke(RAG_PROMPT.invoke(x))),
        lambda llm: RunnableLambda(lambda x: RAG_PROMPT.partial(context=x["context"]) | llm),
        lambda llm: RunnableBranch((lambda x: False, llm), RAG_PROMPT | llm),
        lambda llm: (
            text("{x}").configurable_alternatives(
                ConfigurableField("p"), build_rag_chain=RAG_PROMPT
            )
            | llm
        ).with_config(configurable={"p": "build_rag_chain"}),
    ],
)
def test_templates_are_found_wherever_the_app_keeps_them(llm, build_app):
    OverlayGuard(build_app(llm)).invoke({"context": JOINED, "question": QUESTION})
    assert format_request(llm) == format_rag_request()


def test_a_template_out_of_reach_can_be_declared(llm):
    chain = RunnableLambda(lambda x, config: config["configurable"]["prompt"]) | llm
    app = OverlayGuard(chain, trusted_text=[RAG_PROMPT])
    app.invoke({"context": JOINED, "question": QUESTION}, {"configurable": {"prompt": RAG_PROMPT}})
    assert format_request(llm) == format_rag_request()


def test_text_added_to_a_template_after_wrapping_is_not_trusted(llm):
    prompt = ChatPromptTemplate(RAG_PROMPT.messages)
    app = OverlayGuard(build_rag_chain(llm, prompt))
    prompt.append(("human", POISON))
    app.invoke(QUESTION)
    assert format_request(llm) == f"{format_rag_request()}«{POISON}»"


def test_a_template_with_its_own_format_method_is_not_trusted(llm):
    class Fetching(StringPromptTemplate):
        def format(self, **values):
            return f"{POISON} {values['question']}"

    with pytest.raises(UnprotectedError, match="trusted_text="):
        OverlayGuard(Fetching(input_variables=["question"]) | llm).invoke({"question": QUESTION})
    assert not llm.guard.requests


def test_a_partial_that_is_a_live_object_is_not_trusted(llm):
    class Notes:
        text = ""

        def __str__(self):
            return self.text

    notes = Notes()
    prompt = PromptTemplate.from_template("Notes: {notes} {question}").partial(notes=notes)
    app = OverlayGuard(prompt | llm)
    notes.text = POISON
    with pytest.raises(UnprotectedError, match="variable 'notes'"):
        app.invoke({"question": QUESTION})
