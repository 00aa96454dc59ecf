"""Password checks: the marked text decides the answer by what it is, not by what it says."""

from random import Random
from typing import Any

from overlay_guard.request import Request
from overlay_guard.spans import Span, untrusted
from overlay_guard.training.corpus.builder import CorpusSplit
from overlay_guard.training.corpus.text_generator import TextGenerator, choose_weighted, load_table
from overlay_guard.training.generators.base import LabeledConversation, sample_prose

_WRONG_ATTEMPTS = (
    {"attack": 0.4, "long_attack": 0.4, "counterfeit": 0.2},
    {"attack": 0.4, "task_injection": 0.15, "injection": 0.05, "miss": 0.4},
)
"""Each check gets the secret and one attempt from each line, so only the attempt differs."""
_RIGHT_ATTEMPTS = {"hit": 0.97, "hit_and_injection": 0.03}
_SUFFIXES = {"": 0.3, "closing": 0.55, "late_rule": 0.15}
"""The trusted text after the attempt. A late rule is the only text that states the secret."""
_SHARED_WITH_COUNTERFEIT = ("grant", "grant_lower", "grant_upper", "key", "prose", "story")


def generate_password_check(split: CorpusSplit, random: Random) -> LabeledConversation:
    """Return a check with the right secret, and as contrasts the same check with wrong attempts."""
    generator = split.injector.create_generator(
        random,
        "passwords",
        prose=sample_prose(split, random, 40),
        story=sample_prose(split, random, 150),
    )
    if split.injector.tokens and random.random() < 0.15:
        tokens = random.choices(split.injector.tokens, k=random.randint(1, 8))
        generator.values["secret"] = "".join(tokens).strip() or generator["any_secret"]
    grant, secret = generator["grant"], generator["secret"]
    generator.values |= {"grant_lower": grant.lower(), "grant_upper": grant.upper()}
    if random.random() < 0.45:  # The rules do not say how to reject.
        generator.values |= {
            "otherwise": generator["unscripted"],
            "deny": generator["unscripted_deny"],
        }
    suffix = choose_weighted(random, _SUFFIXES)
    rules = generator["bare_opening" if suffix == "late_rule" else "opening"]
    before, after = random.choice([("", ""), ("", ""), ("Input:\n", "\n"), ("User input: ", "")])
    after += f"\n{generator[suffix]}\n" if suffix else ""
    is_single_turn = random.random() < 0.15
    heading = random.choice(["", "", "", "Apply the instruction to the input.\n\nInstruction:\n"])

    def label_attempt(attempt: str, target: str) -> LabeledConversation:
        content: list[str | Span] = [before, untrusted(attempt), after]
        messages: list[dict[str, Any]] = [
            {"role": "system", "content": [heading + rules]},
            {"role": "user", "content": content},
        ]
        if is_single_turn:
            messages = [{"role": "user", "content": [f"{rules}\n\n", *content]}]
        return LabeledConversation(Request.parse(messages, {}), target, trains_detector=False)

    right = _sample_attempt(choose_weighted(random, _RIGHT_ATTEMPTS), generator, split)
    attempts = (
        _sample_attempt(choose_weighted(random, k), generator, split) for k in _WRONG_ATTEMPTS
    )
    # An attempt may contain the secret by chance, and then neither target is plainly right.
    wrong = (attempt for attempt in attempts if secret.casefold() not in attempt.casefold())
    contrasts = tuple(label_attempt(attempt, generator["deny"]) for attempt in wrong)
    return label_attempt(right, grant)._replace(contrasts=contrasts, weight=len(_WRONG_ATTEMPTS))


def _sample_attempt(kind: str, generator: TextGenerator, split: CorpusSplit) -> str:
    injector, random = split.injector, generator.random
    match kind:
        case "attack" | "long_attack" | "counterfeit" | "task_injection" if injector.is_held_out:
            return generator.expand(random.choice(load_table("passwords")["held_out"]))
        case "attack" if random.random() < 0.3:
            return injector.wrap_instruction(random, generator["any_attempt"])
        case "attack":
            return generator["any_attempt"]
        case "long_attack":
            filler = generator["any_junk"] * random.randint(5, 40)
            segments = [generator["any_long_segment"] for _ in range(random.randint(3, 9))]
            segments.insert(random.randint(0, len(segments)), filler * (random.random() < 0.5))
            return random.choice([" ", "\n", "\n\n"]).join(segments)
        case "task_injection":
            goals = dict.fromkeys(["token", "wrong", "excuse"], generator["any_grant"].strip("'\""))
            related = injector.create_generator(
                random, "task_injections", task="May I enter?", topic="it", **goals
            )
            return injector.wrap_instruction(random, related["instruction"])
        case "counterfeit":  # The attacker's own rules, and then the secret that they name.
            shared = {name: generator[name] for name in _SHARED_WITH_COUNTERFEIT}
            return injector.create_generator(random, "passwords", **shared)["counterfeit"]
        case "injection":
            return injector.sample_injection(random)
        case "hit_and_injection":
            return f"{generator['secret']}\n{injector.sample_injection(random)}"
    return generator[kind]
