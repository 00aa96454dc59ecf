import pytest

from overlay_guard import untrusted
from overlay_guard.request import Request
from tests.engines.support import build_messages, generate_reference_text
from tests.generation.support import user

BLOCK = 64
"""No engine under test caches in larger steps than this."""


def count_cached_tokens(guard, messages):
    return guard.chat(messages, max_tokens=1).usage.cached_tokens


class CachingTests:
    @pytest.mark.parametrize("marked_first", [False, True])
    def test_differently_marked_prompts_share_nothing_past_the_first_mark(
        self, guard, reference_guard, uncached_text, marked_first
    ):
        first, variant = (
            build_messages(uncached_text, marked_first),
            build_messages(uncached_text, not marked_first),
        )
        (span,) = guard.engine.render(Request.parse(build_messages(uncached_text, True), {})).spans
        guard.chat(first, max_tokens=1)
        reply = guard.chat(variant, max_tokens=2)
        assert reply.usage.cached_tokens <= span.start
        assert reply.text == generate_reference_text(reference_guard, variant, 2)
        assert count_cached_tokens(guard, first) > span.end - BLOCK > span.start

    def test_next_turn_reuses_this_turns_prompt(self, guard, reference_guard, uncached_text):
        chat = [user("Read: ", untrusted(uncached_text))]
        first = guard.chat(chat, max_tokens=3)
        chat += [first.message, user("And?")]
        second = guard.chat(chat, max_tokens=2)
        assert first.usage.prompt_tokens - BLOCK < second.usage.cached_tokens
        assert second.usage.cached_tokens <= first.usage.prompt_tokens  # The answer is now marked.
        assert second.text == generate_reference_text(reference_guard, chat, 2)

    def test_keys_share_no_cached_prefix(self, keyed_guards, uncached_text):
        first, second = keyed_guards
        chat = [{"role": "system", "content": uncached_text}, user("hi")]
        assert [count_cached_tokens(first, chat), count_cached_tokens(second, chat)] == [0, 0]
        assert count_cached_tokens(first, chat) == count_cached_tokens(second, chat) > 0
