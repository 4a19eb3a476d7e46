"""Across callers, a cache hit reveals only what the caller already knows."""

import pytest

from tests.support import scripted, tiny
from tests.support.scripted import ScriptedBackend, create_random_backend
from tests.support.texts import ENGLISH
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, Guesser, Guesses
from tokentiming.server.metrics import Metrics

TOKENIZER, BYTE_TOKENIZER = train_tokenizer(400), train_tokenizer(257)
LETTER_IDS = BYTE_TOKENIZER.encode("abcdefgh")
PRIVATE_OPTIONS = {"cache_sharing": "messages", "max_tokens": 30, "method": "tree,nodes=4,depth=1"}
SECRET = "The code is 48151623, so keep it safe. " * 2


def build_chat(*texts):
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def create_engine_and_backends(draft_tokenizer=TOKENIZER):
    target = create_random_backend(BYTE_TOKENIZER, allowed_tokens=LETTER_IDS)
    draft = create_random_backend(draft_tokenizer)
    return scripted.create_engine(target, draft), target, draft


def observe_request(other_prompts, probe, draft_tokenizer=TOKENIZER, **options):
    """Return everything that the caller of `probe` can observe or time after `other_prompts`."""
    engine, target, draft = create_engine_and_backends(draft_tokenizer)
    for prompt in other_prompts:
        engine.generate(prompt, **PRIVATE_OPTIONS | options)
    target.passes.clear(), draft.passes.clear()
    stats = engine.generate(probe, **PRIVATE_OPTIONS | options).stats
    return stats.cached_tokens, stats.accepted_tokens, target.passes, draft.passes


@pytest.mark.parametrize("draft_tokenizer", [TOKENIZER, BYTE_TOKENIZER], ids=["other", "same"])
@pytest.mark.parametrize(
    "form",
    [
        lambda text: ENGLISH + text,
        lambda text: build_chat(text, "Hi"),
        lambda text: build_chat(ENGLISH, text),
        lambda text: build_chat(ENGLISH, "Hi", text, "More"),
    ],
    ids=["raw", "system", "user", "assistant"],
)
def test_partial_prompt_match_is_indistinguishable_from_mismatch(form, draft_tokenizer):
    victims, probe = [form(SECRET), form(SECRET.replace("4", "5"))], form(SECRET[:60])
    matching, mismatching = (
        observe_request([victim], probe, draft_tokenizer) for victim in victims
    )
    assert matching == mismatching
    matching, mismatching = (
        observe_request([v], probe, draft_tokenizer, cache_sharing="tokens") for v in victims
    )
    assert matching[0] > mismatching[0]


def test_partial_prompt_match_is_hidden_while_other_request_runs():
    cached = []
    for secret in (SECRET, SECRET.replace("4", "5")):
        engine, target, _ = create_engine_and_backends()
        prompts = [build_chat("Hi", ENGLISH + text) for text in (secret, SECRET[:60])]
        cached.append(
            (
                engine.generate_batch(prompts, **PRIVATE_OPTIONS)[1].stats.cached_tokens,
                target.passes[:4],
            )
        )
    assert cached[0] == cached[1]


@pytest.mark.parametrize(
    "victim", [ENGLISH + SECRET, build_chat(ENGLISH, SECRET)], ids=["raw", "chat"]
)
def test_cached_prefix_is_not_consumed_by_another_callers_longer_prompt(victim):
    ids = create_engine_and_backends()[0].prepare_request(victim, {}).context.token_ids[:-40]
    for prefix_ids in (ids, [*ids[:-1], ids[-1] + 1]):
        assert observe_request([prefix_ids, victim], prefix_ids)[0] == len(prefix_ids) - 1
        assert observe_request([prefix_ids, victim], [*prefix_ids, 9, 9])[0] == len(prefix_ids)


def test_completion_prefix_is_hidden_from_caller_with_same_prompt():
    sampling_options = {"temperature": 1.0, "seed": 1}
    for build_prompt in (
        lambda *continuation: build_chat("Hi", "Why?", *continuation),
        lambda *continuation: ENGLISH + "".join(continuation),
    ):
        completion = (
            create_engine_and_backends()[0]
            .generate(build_prompt(), **PRIVATE_OPTIONS | sampling_options)
            .text
        )
        matching, mismatching = (
            observe_request([build_prompt()], build_prompt(candidate, "?"), **sampling_options)
            for candidate in (completion[:20], "z" * 20)
        )
        assert matching[0] == mismatching[0] > 0


@pytest.mark.parametrize("draft_tokenizer", [TOKENIZER, BYTE_TOKENIZER], ids=["other", "same"])
def test_next_chat_turn_costs_the_same_under_message_and_token_sharing(draft_tokenizer):
    template = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}[assistant]"
    options = {"chat_template_kwargs": {"chat_template": template}}
    first = build_chat(ENGLISH, "Why?")
    second = build_chat(
        ENGLISH,
        "Why?",
        create_engine_and_backends()[0].generate(first, **PRIVATE_OPTIONS | options).text,
        "And?",
    )
    private = observe_request([first], second, draft_tokenizer, **options)
    assert private == observe_request(
        [first], second, draft_tokenizer, **options, cache_sharing="tokens"
    )
    assert private[2][0] < 25


def test_whole_messages_and_whole_raw_prompts_are_reused_by_both_models():
    cached, _, _, draft_passes = observe_request(
        [build_chat(ENGLISH, "One")], build_chat(ENGLISH, "Two")
    )
    assert (cached, max(draft_passes) < 12) == (len(f"[system] {ENGLISH}".encode()) + 1, True)
    cached, _, _, draft_passes = observe_request([ENGLISH], ENGLISH + " More")
    assert (cached, max(draft_passes) < 12) == (len(ENGLISH.encode()), True)


def test_draft_tokens_are_not_learned_from_other_callers():
    other_prompts = [f"{n} ab" for n in range(9)]
    assert observe_request(other_prompts, "ab")[1] == observe_request([], "ab")[1]
    assert (
        observe_request(other_prompts, "ab", cache_sharing="tokens")[1]
        > observe_request([], "ab")[1]
    )


def test_custom_guesser_is_not_shared_between_callers():
    instances = []

    class EmptyGuesser(Guesser):
        def __init__(self, create_engine_and_backends):
            instances.append(self)

        def guess(self, contexts, costs):
            return [Guesses() for _ in contexts]

    engine, counts = create_engine_and_backends()[0], []
    for options in ({}, {}, {"cache_salt": "a"}, *[{"cache_sharing": "messages"}] * 2):
        engine.generate("a", max_tokens=3, method=EmptyGuesser, **options)
        counts.append(len(instances))
    assert counts == [1, 1, 2, 3, 4]


def test_sharing_none_bypasses_prefix_cache_but_shares_between_choices():
    engine, options = create_engine_and_backends()[0], {"max_tokens": 5, "cache_sharing": "none"}
    results = engine.run_requests(engine.prepare_choices(ENGLISH, options, 3))
    assert [result.stats.cached_tokens > 0 for result in results] == [False, True, True]
    assert engine.generate(ENGLISH, max_tokens=1).stats.cached_tokens == 0
    assert engine.generate(ENGLISH, **options).stats.cached_tokens == 0


@pytest.mark.parametrize("sharing", ["tokens", "messages"])
@pytest.mark.parametrize("ending", ["closed", "failed", "interrupted"])
def test_chat_history_stays_cached_after_unfinished_turn(sharing, ending):
    base_script = create_random_backend(BYTE_TOKENIZER, allowed_tokens=LETTER_IDS).script
    failures = []

    def compute_logits(token_ids):
        if failures:
            raise failures.pop()
        return base_script(token_ids)

    engine = scripted.create_engine(ScriptedBackend(BYTE_TOKENIZER, compute_logits))
    options = PRIVATE_OPTIONS | {"cache_sharing": sharing}
    history = [ENGLISH, "Why?", engine.generate(build_chat(ENGLISH, "Why?"), **options).text]
    processors = [lambda ids, scores: 1 / 0] * (ending == "failed")
    stream = engine.stream(build_chat(*history, "Second"), **options, logits_processors=processors)
    if ending == "closed":
        next(stream), stream.close()
    else:
        failures += [KeyboardInterrupt()] * (ending == "interrupted")
        with pytest.raises((ZeroDivisionError, KeyboardInterrupt)):
            next(stream)
    third = engine.generate(build_chat(*history, "Third"), **options)
    assert third.stats.cached_tokens > len(ENGLISH)
    assert (
        third.text
        == create_engine_and_backends()[0].generate(build_chat(*history, "Third"), **options).text
    )


def test_chat_history_is_reused_when_template_has_no_end_of_message():
    engine = create_engine_and_backends()[0]
    template = "<end>{% for m in messages %}{{ m.content }}{% endfor %}"
    engine.target.tokenizer.chat_template = template
    original_template = BYTE_TOKENIZER.chat_template
    try:
        first = engine.generate(build_chat(ENGLISH, "Hi"), **PRIVATE_OPTIONS)
        second = engine.generate(build_chat(ENGLISH, "Hi", first.text, "More"), **PRIVATE_OPTIONS)
    finally:
        BYTE_TOKENIZER.chat_template = original_template
    assert second.stats.cached_tokens >= first.stats.prompt_tokens


def test_cancelled_turn_retains_history_of_model_with_limited_rollback():
    engine = Engine(tiny.create_model("lfm2"), tokenizer=train_tokenizer(tiny.VOCAB_SIZE))
    history = list(range(1, 60))
    history += engine.generate(history, max_tokens=5).token_ids
    second = engine.stream([*history, *range(100, 150)])
    next(second), second.close()
    assert engine.generate([*history, 7], max_tokens=1).stats.cached_tokens >= 60


def test_metrics_do_not_reveal_cache_hit_under_message_sharing():
    engine = create_engine_and_backends()[0]
    metrics = Metrics(engine.scheduler, "m")
    for prompt in (SECRET[:13], SECRET):
        engine.run_requests(requests := [engine.prepare_request(prompt, PRIVATE_OPTIONS)])
        metrics.record_finished_requests(requests, 1)
    assert requests[0].context.stats.cached_tokens == 13
    assert (
        metrics.registry.get_sample_value(
            "tokentiming:prefix_cache_hits_total", {"model_name": "m"}
        )
        == 0
    )
