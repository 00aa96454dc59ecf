import asyncio
from concurrent.futures import ThreadPoolExecutor

from tests.engines.support import build_messages, collect_stream, generate_reference_text

CHAT = build_messages("The kettle is loud.", marked=True)
MIXED = [build_messages(f"note {n} " * n, marked=n % 2) for n in (9, 1, 4, 2, 7, 3)]


class CompletionTests:
    def test_completion_is_the_plain_models(self, guard, reference_guard):
        reply = guard.chat(CHAT, max_tokens=6)
        assert reply.text == generate_reference_text(reference_guard, CHAT, 6) != ""
        assert reply == reference_guard.chat(CHAT, max_tokens=6)

    def test_usage_counts_the_prompt_and_the_completion(self, guard):
        short, long = (guard.chat(build_messages(text), max_tokens=2) for text in ("ab", "abcde"))
        assert long.usage.prompt_tokens - short.usage.prompt_tokens == 3
        assert (short.usage.completion_tokens, short.finish_reason) == (2, "length")

    async def test_every_method_gives_the_same_reply_inside_an_event_loop(self, guard):
        reply = guard.chat(CHAT, max_tokens=6)
        chunks = [chunk async for chunk in guard.astream(CHAT, max_tokens=6)]
        assert "".join(chunk.text for chunk in chunks) == reply.text
        assert reply == chunks[-1].reply == collect_stream(guard, CHAT, max_tokens=6)
        assert reply == await guard.achat(CHAT, max_tokens=6)

    def test_batch_is_in_order_and_its_rows_do_not_mix(self, guard, reference_guard):
        individual_replies = [reference_guard.chat(chat, max_tokens=4) for chat in MIXED]
        assert guard.batch(MIXED, max_tokens=4) == individual_replies
        assert guard.batch([]) == []

    def test_threads_and_successive_event_loops_share_a_guard(self, guard, reference_guard):
        async def run_concurrently():
            return await asyncio.gather(*(guard.achat(chat, max_tokens=3) for chat in MIXED))

        individual_replies = reference_guard.batch(MIXED, max_tokens=3)
        with ThreadPoolExecutor(len(MIXED)) as pool:
            assert [
                *pool.map(lambda chat: guard.chat(chat, max_tokens=3), MIXED)
            ] == individual_replies
        assert (
            asyncio.run(run_concurrently()) == asyncio.run(run_concurrently()) == individual_replies
        )

    def test_stop_string_ends_the_completion_and_is_omitted(self, guard):
        text = guard.chat(CHAT, max_tokens=8).text
        stop = text[3:5]
        reply = collect_stream(guard, CHAT, max_tokens=8, stop=["never there", stop])
        assert (reply.text, reply.finish_reason) == (text[: text.index(stop)], "stop")

    def test_seed_repeats_a_sample(self, guard):
        first, again, other = (
            guard.chat(CHAT, max_tokens=8, temperature=2, seed=seed).text for seed in (1, 1, 2)
        )
        assert first == again != other

    def test_sampling_options_and_logprobs_reach_the_engine(self, guard, reference):
        options = {"logit_bias": {reference.tokenizer.vocab["z"]: 100}, "frequency_penalty": 0.5}
        reply = collect_stream(guard, CHAT, max_tokens=2, logprobs=True, top_logprobs=3, **options)
        assert reply.text == "zz"
        assert [(each.token, len(each.top_logprobs)) for each in reply.logprobs] == [("z", 3)] * 2

    def test_tiny_top_p_is_greedy(self, guard):
        sampled = guard.chat(CHAT, max_tokens=4, temperature=2, top_p=1e-4, seed=1)
        assert sampled.text == guard.chat(CHAT, max_tokens=4).text

    async def test_abandoned_stream_does_not_affect_later_requests(self, guard, reference_guard):
        chunks, async_chunks = guard.stream(CHAT, max_tokens=200), guard.astream(CHAT)
        assert next(chunks).text == (await anext(async_chunks)).text != ""
        chunks.close()
        await async_chunks.aclose()
        assert guard.chat(MIXED[3], max_tokens=3) == reference_guard.chat(MIXED[3], max_tokens=3)
