"""LCEL apps."""

import json
from operator import itemgetter

import pytest
from langchain_classic.chains import create_history_aware_retriever, create_retrieval_chain
from langchain_classic.chains.combine_documents import create_stuff_documents_chain
from langchain_classic.retrievers import MultiQueryRetriever
from langchain_core.embeddings import DeterministicFakeEmbedding
from langchain_core.example_selectors import SemanticSimilarityExampleSelector
from langchain_core.messages import AIMessage, HumanMessage, SystemMessage
from langchain_core.output_parsers import PydanticOutputParser, StrOutputParser
from langchain_core.prompts import (
    ChatPromptTemplate,
    FewShotChatMessagePromptTemplate,
    MessagesPlaceholder,
    PromptTemplate,
)
from langchain_core.runnables import RunnableBranch, RunnableParallel, RunnablePassthrough, chain
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_text_splitters import RecursiveCharacterTextSplitter
from pydantic import BaseModel, Field

from overlay_guard import OverlayGuard
from overlay_guard.errors import UnprotectedError
from tests.integrations.langchain.tutorials.support import (
    ANSWER,
    FOLLOW_UP,
    INJECTION,
    PAGES,
    QUESTION,
    REWRITE,
    SUMMARY,
    assert_protected,
    create_llm,
    format_docs,
)

RAG_PROMPT = ChatPromptTemplate.from_template(
    "Answer from the context alone.\n\nContext: {context}\n\nQuestion: {question}"
)


class Product(BaseModel):
    """A product that the text mentions."""

    name: str = Field(description="The name of the product")


def test_rag_over_split_documents(loader):
    llm = create_llm()
    splitter = RecursiveCharacterTextSplitter(chunk_size=50, chunk_overlap=10)
    store = InMemoryVectorStore(DeterministicFakeEmbedding(size=8))
    store.add_documents(splitter.split_documents(loader.load()))
    retriever = store.as_retriever(search_kwargs={"k": 10})
    inputs = {"context": retriever | format_docs, "question": RunnablePassthrough()}
    assert OverlayGuard(inputs | RAG_PROMPT | llm | StrOutputParser()).invoke(QUESTION) == ANSWER
    assert_protected(llm, "Answer from the context alone.", QUESTION)


def test_streamed_rag_with_numbered_sources(retriever):
    def number_sources(docs):
        return "\n".join(
            f"[{i}] {doc.metadata['source']}: {doc.page_content}" for i, doc in enumerate(docs)
        )

    llm = create_llm()
    prompt = ChatPromptTemplate([("system", "Cite by number.\n{sources}"), ("human", "{input}")])
    rag = RunnableParallel(docs=retriever, input=RunnablePassthrough()).assign(
        answer=RunnablePassthrough.assign(sources=lambda x: number_sources(x["docs"]))
        | prompt
        | llm
        | StrOutputParser()
    )
    chunks = OverlayGuard(rag).stream(QUESTION)
    assert "".join(chunk.get("answer", "") for chunk in chunks) == ANSWER
    assert_protected(llm, "Cite by number.", QUESTION)


def test_conversational_rag(retriever):
    llm = create_llm(REWRITE, ANSWER)
    turns = [MessagesPlaceholder("chat_history"), ("human", "{input}")]
    condense = ChatPromptTemplate([("system", "Make the last question standalone."), *turns])
    qa_prompt = ChatPromptTemplate([("system", "Use these excerpts.\n\n{context}"), *turns])
    rag = create_retrieval_chain(
        create_history_aware_retriever(llm, retriever, condense),
        create_stuff_documents_chain(llm, qa_prompt),
    )
    history = [HumanMessage(QUESTION), AIMessage(ANSWER)]
    OverlayGuard(rag).invoke({"input": FOLLOW_UP, "chat_history": history})
    assert_protected(llm, "question standalone.", "Use these excerpts.", QUESTION, FOLLOW_UP)


def test_multi_query_retriever(retriever):
    llm = create_llm(f"{REWRITE}\nlid cover", ANSWER)
    multi_query = MultiQueryRetriever.from_llm(retriever=retriever, llm=llm)
    inputs = {"context": multi_query | format_docs, "question": RunnablePassthrough()}
    OverlayGuard(inputs | RAG_PROMPT | llm).invoke(QUESTION)
    assert_protected(llm, "You are an AI language model", "Answer from the context", QUESTION)


def test_rag_fusion(retriever):
    def fuse_rankings(rankings):
        scores = {}
        for ranking in rankings:
            for rank, doc in enumerate(ranking):
                scores[doc.page_content] = scores.get(doc.page_content, 0) + 1 / (rank + 60)
        return sorted(scores.items(), key=itemgetter(1), reverse=True)

    llm = create_llm(f"{REWRITE}\nlid cover", ANSWER)
    expand = PromptTemplate.from_template("Write search queries for: {question}")
    search = expand | llm | StrOutputParser() | str.splitlines | retriever.map() | fuse_rankings
    rag = {"context": search, "question": itemgetter("question")} | RAG_PROMPT | llm
    OverlayGuard(rag).invoke({"question": QUESTION})
    assert_protected(llm, "Write search queries for:", QUESTION)


def test_hypothetical_document_search(vector_store):
    llm = create_llm(SUMMARY, ANSWER)

    @chain
    def hyde(question):
        passage = llm.invoke(f"Write a passage that would answer this: {question}").text
        excerpts = format_docs(vector_store.similarity_search(passage))
        return llm.invoke(f"Excerpts:\n{excerpts}\n\nNow answer briefly: {question}")

    OverlayGuard(hyde).invoke(QUESTION)
    assert_protected(llm, "Write a passage", "Now answer briefly:", QUESTION)


def test_rag_with_output_language(retriever):
    llm = create_llm()
    prompt = ChatPromptTemplate.from_template("{context}\n\n{question}\nReply in {language}.")
    rag = RunnablePassthrough.assign(context=itemgetter("question") | retriever) | prompt | llm
    OverlayGuard(rag).invoke({"question": QUESTION, "language": "Italian"})
    assert_protected(llm, "Reply in Italian.", QUESTION)


def test_routing_between_prompts(retriever):
    llm = create_llm("product", ANSWER)
    classify = PromptTemplate.from_template("Say product or other.\n<q>{question}</q>") | llm
    lookup = RunnablePassthrough.assign(context=itemgetter("question") | retriever | format_docs)
    branch = RunnableBranch(
        (lambda x: "product" in x["topic"], lookup | RAG_PROMPT | llm),
        PromptTemplate.from_template("Respond to: {question}") | llm,
    )
    app = {"topic": classify | StrOutputParser(), "question": itemgetter("question")} | branch
    OverlayGuard(app).invoke({"question": QUESTION})
    assert_protected(llm, "Say product or other.", "Answer from the context", QUESTION)


def test_stuff_summary(loader):
    llm = create_llm(SUMMARY)
    prompt = ChatPromptTemplate([("system", "Write a short summary of this:\n\n{context}")])
    OverlayGuard(create_stuff_documents_chain(llm, prompt)).invoke({"context": loader.load()})
    assert_protected(llm, "Write a short summary of this:", marked=PAGES)


def test_extraction_with_format_instructions(loader):
    llm = create_llm(json.dumps({"name": "kettle"}))
    parser = PydanticOutputParser(pydantic_object=Product)
    prompt = ChatPromptTemplate(
        [("system", "Extract the product.\n{format_instructions}"), ("human", "{text}")]
    ).partial(format_instructions=parser.get_format_instructions())
    result = OverlayGuard(prompt | llm | parser).invoke({"text": loader.load()[0].page_content})
    assert result.name == "kettle"
    assert_protected(llm, "Extract the product.", "The output should be formatted")


def test_batch_classification(loader):
    llm = create_llm("neutral")
    prompt = ChatPromptTemplate.from_template("Label the review as one of {labels}.\n\n{review}")
    rows = [
        {"review": doc.page_content, "labels": "happy, neutral, angry"} for doc in loader.load()
    ]
    OverlayGuard(prompt | llm | StrOutputParser()).batch(rows)
    assert_protected(llm, "Label the review as one of happy, neutral, angry.", marked=PAGES)


def test_tagging_with_structured_output(loader):
    llm = create_llm(json.dumps({"name": "kettle"}))
    prompt = ChatPromptTemplate.from_template("Tag the passage.\n\nPassage:\n{input}")
    tagger = OverlayGuard(prompt | llm.with_structured_output(Product))
    passage = loader.load()[0].page_content
    with pytest.raises(UnprotectedError, match="template string"):
        tagger.invoke({"input": passage})
    tagger.invoke({"input": t"{passage}"})
    assert_protected(llm, "Tag the passage.")


def test_sql_question_answering(run_sql):
    llm = create_llm("SELECT body FROM notes", ANSWER)
    write = PromptTemplate.from_template("Schema: {schema}\nWrite SQLite for: {question}")
    explain = PromptTemplate.from_template(
        "Explain the result.\nQuestion: {question}\nSQL: {query}\nResult: {result}"
    )
    app = (
        RunnablePassthrough.assign(schema=lambda _: run_sql.invoke("SELECT sql FROM sqlite_master"))
        .assign(query=write | llm | StrOutputParser())
        .assign(result=itemgetter("query") | run_sql)
    )
    OverlayGuard(app | explain | llm).invoke({"question": QUESTION})
    assert_protected(llm, "Write SQLite for:", "Explain the result.", QUESTION)


def test_few_shot_with_example_selector():
    llm = create_llm()
    selector = SemanticSimilarityExampleSelector.from_examples(
        [{"input": f"Ticket {index}", "output": page} for index, page in enumerate(PAGES)],
        DeterministicFakeEmbedding(size=8),
        InMemoryVectorStore,
    )
    examples = FewShotChatMessagePromptTemplate(
        input_variables=["input"],
        example_selector=selector,
        example_prompt=ChatPromptTemplate([("human", "{input}"), ("ai", "{output}")]),
    )
    prompt = ChatPromptTemplate([("system", "Reply like this."), examples, ("human", "{input}")])
    OverlayGuard(prompt | llm).invoke({"input": QUESTION})
    assert_protected(llm, "Reply like this.", QUESTION)


async def test_async_rag_with_message_objects(vector_store):
    llm = create_llm()

    @chain
    async def answer(inputs):
        hits = await vector_store.asimilarity_search_with_score(inputs["query"])
        notes = "\n".join(f"- {doc.page_content.strip()} ({score:.2f})" for doc, score in hits)
        system = SystemMessage(f"You are a support agent. Your notes:\n{notes}")
        return await llm.ainvoke([system, HumanMessage(inputs["query"])])

    events = [event async for event in OverlayGuard(answer).astream_events({"query": QUESTION})]
    assert any(event["event"] == "on_chat_model_stream" for event in events)
    assert_protected(llm, "You are a support agent.", QUESTION)


def test_retrieval_before_the_chain(retriever):
    llm = create_llm()
    prompt = ChatPromptTemplate(
        [("system", "Rely on the manual:\n{manual}"), ("human", "{user_question}")]
    )
    manual = format_docs(retriever.invoke(QUESTION))
    inputs = {"manual": manual, "user_question": QUESTION}
    with pytest.raises(UnprotectedError, match=r"trusted_inputs=\['user_question'\]"):
        OverlayGuard(prompt | llm).invoke(inputs)
    OverlayGuard(prompt | llm, trusted_inputs=["user_question"]).invoke(inputs)
    assert_protected(llm, "Rely on the manual:", QUESTION)


def test_summary_then_translation(loader):
    llm = create_llm(SUMMARY, ANSWER)
    summarize = PromptTemplate.from_template("Summarize in a {tone} tone:\n{article}") | llm
    translate = PromptTemplate.from_template("Translate into French:\n{summary}") | llm
    app = OverlayGuard({"summary": summarize | StrOutputParser()} | translate)
    app.invoke({"article": format_docs(loader.load()), "tone": "friendly"})
    assert_protected(
        llm, "Summarize in a friendly tone:", "Translate into French:", marked=[INJECTION, SUMMARY]
    )
