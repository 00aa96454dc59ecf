import pytest

from overlay_guard import marked
from overlay_guard.errors import ContextLengthError, InputError, RenderError
from tests.engines.support import build_messages
from tests.generation.support import user


class RejectionTests:
    async def test_prompt_past_the_window_is_rejected_by_every_method(self, guard, model_engine):
        chat = build_messages("x" * model_engine.context_window, marked=True)
        for attempt in (guard.chat, lambda c: [*guard.stream(c)], lambda c: guard.batch([c, c])):
            with pytest.raises(ContextLengthError, match="context window"):
                attempt(chat)
        with pytest.raises(ContextLengthError, match="context window"):
            await guard.achat(chat)

    def test_overlay_that_the_adapter_lacks_is_rejected(self, guard):
        with pytest.raises(RenderError, match="overlay 'unheard_of'"):
            guard.chat([user(marked("x", "unheard_of"))])

    def test_schema_that_cannot_be_enforced_is_rejected_and_the_engine_stays_usable(self, guard):
        response_format = {
            "type": "json_schema",
            "json_schema": {"schema": {"type": "no such type"}, "strict": True},
        }
        with pytest.raises(InputError, match="cannot be enforced"):
            next(guard.stream([user("hi")], response_format=response_format))
        assert guard.chat([user("hi")], max_tokens=1).usage.completion_tokens == 1
