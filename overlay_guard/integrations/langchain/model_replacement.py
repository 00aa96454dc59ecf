"""Copying a chain with its models replaced. The original is never changed."""

from contextlib import suppress
from types import CellType, FunctionType
from typing import Any

from langchain_core.documents import BaseDocumentCompressor
from langchain_core.language_models import BaseLanguageModel, BaseLLM
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import Runnable, RunnableLambda
from langchain_core.runnables.history import RunnableWithMessageHistory
from pydantic import BaseModel

from overlay_guard.errors import InputError
from overlay_guard.guard import Guard
from overlay_guard.integrations.langchain.chat_model import ChatOverlay
from overlay_guard.integrations.langchain.persistence import add_history_digests

_PIPELINE_MAX_TOKENS = 256


class ModelReplacer:
    """Replaces each reachable model with `model`, or converts local Hugging Face models.

    It cannot reach into a compiled graph or a function's globals. `instrumentation` redirects
    those chat models when they are called.
    """

    def __init__(self, model: ChatOverlay | None) -> None:
        if not isinstance(model, ChatOverlay | None):
            raise InputError(
                f"model must be a ChatOverlay, got {type(model).__name__}. "
                "Make one with ChatOverlay(guard=Guard.local())."
            )
        self._model = model
        self._copies: dict[int, tuple[object, object]] = {}

    def replace(self, item: Any) -> Any:
        """Return a copy of `item` with the new models, or `item` if it has none to replace."""
        if type(item) in (list, tuple):
            items = [self.replace(child) for child in item]
            return (
                item if all(a is b for a, b in zip(items, item, strict=True)) else type(item)(items)
            )
        if type(item) is dict:
            return item | changed if (changed := self._replace_fields(item)) else item
        if not isinstance(item, Runnable | BaseDocumentCompressor):
            return item
        if isinstance(item, BaseLanguageModel) and (self._model or not _get_pipeline(item)):
            if self._model and isinstance(item, BaseLLM):
                return self._model | StrOutputParser()
            return self._model or item
        if id(item) not in self._copies:
            self._copies[id(item)] = item, item  # Ends cycles, and keeps the id from being reused.
            try:
                self._copies[id(item)] = item, self._replace_in_runnable(item)
            except BaseException:
                del self._copies[id(item)]
                raise
        return self._copies[id(item)][1]

    def _replace_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: new for name, old in fields.items() if (new := self.replace(old)) is not old}

    def _replace_in_runnable(self, item: object) -> object:
        if isinstance(item, BaseLanguageModel):
            return _convert_hugging_face(item)
        if self._model and type(item).__name__ == "_ConfigurableModel":
            # `init_chat_model` would build the provider's model on each call, which needs its key.
            model: Any = self._model
            for name, args, kwargs in vars(item)["_queued_declarative_operations"]:
                model = getattr(model, name)(*args, **kwargs)
            return model
        if type(item) is RunnableLambda:
            old = [getattr(item, name) for name in ("func", "afunc") if hasattr(item, name)]
            new = [self._replace_in_closure(function) for function in old]
            afunc = new[1] if len(new) > 1 else None
            return item if new == old else RunnableLambda(new[0], afunc, item.get_name())
        if not isinstance(item, BaseModel):
            return item
        update = self._replace_fields(
            {name: vars(item).get(name) for name in type(item).model_fields}
        )
        if isinstance(item, RunnableWithMessageHistory):
            update["get_session_history"] = add_history_digests(item.get_session_history)
        return item.model_copy(update=update) if update else item

    def _replace_in_closure(self, function: Any) -> Any:
        if not isinstance(function, FunctionType) or not function.__closure__:
            return function
        cells = [self._replace_in_cell(cell) for cell in function.__closure__]
        if all(a is b for a, b in zip(cells, function.__closure__, strict=True)):
            return function
        copy = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__, tuple(cells)
        )
        copy.__kwdefaults__, copy.__annotations__ = (
            function.__kwdefaults__,
            function.__annotations__,
        )
        return copy

    def _replace_in_cell(self, cell: CellType) -> CellType:
        old = None
        with suppress(ValueError):  # The variable has no value yet.
            old = cell.cell_contents
        new = self.replace(old) if isinstance(old, Runnable) else old
        return cell if new is old else CellType(new)


def _get_pipeline(model: Any) -> Any:
    """Return the transformers pipeline of a local `ChatHuggingFace`. A hosted endpoint has none."""
    is_hugging_face = any(base.__name__ == "ChatHuggingFace" for base in type(model).__mro__)
    return getattr(model.llm, "pipeline", None) if is_hugging_face else None


def _convert_hugging_face(model: Any) -> ChatOverlay:
    """Return a `ChatOverlay` on the same weights."""
    pipeline = _get_pipeline(model)
    # transformers has no public view of the arguments that a pipeline was made with.
    settings = (
        {"max_new_tokens": _PIPELINE_MAX_TOKENS}
        | pipeline.model.generation_config.to_diff_dict()
        | (model.llm.pipeline_kwargs or {})
        | getattr(pipeline, "_generate_kwargs", {})
    )
    sampling = ("temperature", "top_p") if settings.get("do_sample") else ()
    return ChatOverlay(
        guard=Guard.local(pipeline.model, tokenizer=pipeline.tokenizer),
        max_tokens=model.max_tokens or settings.get("max_new_tokens"),
        stop=model.stop,
        seed=model.seed,
        **{name: settings.get(name) for name in sampling},
    )
