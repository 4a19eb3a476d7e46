"""Back ends whose logits are a pure function of the token ids, on a simulated clock."""

import zlib
from dataclasses import dataclass

import numpy as np

from tests.support.tokenizers import get_cached_vocabulary
from tokentiming import Engine
from tokentiming.bench.timing import MeteredBackend, SimulatedClock
from tokentiming.engine.models import Target
from tokentiming.engine.prompts import render_plain_chat
from tokentiming.runtime.backend import BackendCapabilities, get_output_indices
from tokentiming.runtime.cache import Cache
from tokentiming.runtime.costs import Costs

# A forward pass is memory-bound up to 8 tokens, and compute-bound beyond.
TARGET_COSTS = Costs([1, 8, 64], [0.1, 0.105, 0.8], reading_s=0.0125)
DRAFT_COSTS = Costs([1, 8, 64], [0.004, 0.005, 0.04], reading_s=0.0005)


class ScriptedBackend:
    def __init__(self, tokenizer, script, max_context=4096, max_children=None):
        self.tokenizer, self.script = tokenizer, script
        self.capabilities = BackendCapabilities(
            "scripted", len(script([1])), max_context, max_children, 1
        )
        # The token count of each forward pass.
        self.passes = []

    def create_cache(self):
        return Cache()

    def compute_logits(self, sequences):
        self.passes.append(sum(len(sequence.tokens) for sequence in sequences))
        return [self._compute_sequence_logits(sequence) for sequence in sequences]

    def _compute_sequence_logits(self, sequence):
        layout = sequence.cache.extend(sequence.tokens, sequence.parents)
        assert layout.positions.max() < self.capabilities.max_context
        assert max(sequence.tokens) < self.capabilities.vocab_size
        shared, tail = np.split(np.array(sequence.cache.tokens), [layout.shared_length])
        texts = (
            [*shared.tolist(), *tail[layout.attention_mask[r]].tolist()]
            for r in get_output_indices([sequence])
        )
        rows = [self.script(text) for text in texts]
        return np.array(rows, np.float32).reshape(
            sequence.output_count, self.capabilities.vocab_size
        )


@dataclass
class ScriptedDraft:
    vocabulary: object
    scripted: object

    def get_backend(self, int8):
        return self.scripted

    def encode_chat(self, messages, template_kwargs):
        return self.vocabulary.encode(render_plain_chat(messages).encode()).ids


def create_engine(
    target, draft=None, config=None, costs=TARGET_COSTS, draft_costs=DRAFT_COSTS, **limits
):
    clock, tokenizer = SimulatedClock(), target.tokenizer
    config = {"eos_token_id": tokenizer.eos_token_id} if config is None else config
    target_model = Target(
        MeteredBackend(target, costs, clock), tokenizer, get_cached_vocabulary(tokenizer), config
    )
    if draft:
        draft = ScriptedDraft(
            get_cached_vocabulary(draft.tokenizer), MeteredBackend(draft, draft_costs, clock)
        )
    return Engine.from_parts(target_model, draft, clock=clock, **limits)


def create_one_hot_logits(vocab_size, token, logit=20):
    logits = np.zeros(vocab_size, np.float32)
    logits[token] = logit
    return logits


def create_reciting_backend(tokenizer, text, padding=0, **capabilities):
    """Create a perfect draft for `text`, which continues the longest matching input suffix."""
    ids = text if isinstance(text, list) else tokenizer.encode(text, add_special_tokens=False)
    ids, vocab_size = [*ids, tokenizer.eos_token_id or 0], len(tokenizer) + padding
    next_tokens = {}
    for index in reversed(range(1, len(ids))):
        for length in range(1, min(index, 40) + 1):
            next_tokens[tuple(ids[index - length : index])] = ids[index]

    def compute_logits(token_ids):
        keys = (tuple(token_ids[-length:]) for length in range(40, 0, -1))
        return create_one_hot_logits(
            vocab_size, next((next_tokens[key] for key in keys if key in next_tokens), ids[0])
        )

    return ScriptedBackend(tokenizer, compute_logits, **capabilities)


def create_wrong_backend(tokenizer, **capabilities):
    """Create a back end that always predicts a token that occurs in no test text."""
    (token,) = tokenizer.encode("~", add_special_tokens=False)
    return ScriptedBackend(
        tokenizer, lambda token_ids: create_one_hot_logits(len(tokenizer), token), **capabilities
    )


def create_random_backend(tokenizer, seed=0, noise_std=0.0, allowed_tokens=None, **capabilities):
    """Create a back end with random logits that depend on `seed` and the last two tokens.

    `noise_std` is the standard deviation of the noise added to those logits.
    """
    vocab_size = len(tokenizer)
    allowed = np.arange(1, vocab_size) if allowed_tokens is None else np.array(allowed_tokens)

    def compute_logits(token_ids):
        rng = np.random.default_rng([seed, zlib.crc32(repr(token_ids[-2:]).encode())])
        logits = np.full(vocab_size, -40, np.float32)
        logit_std = 3 if allowed_tokens is None else 1
        logits[allowed] = rng.normal(0, logit_std, len(allowed))
        logits[allowed] += rng.normal(0, noise_std, len(allowed))
        return logits

    return ScriptedBackend(tokenizer, compute_logits, **capabilities)


def get_outcome(result):
    """Return the fields of `result` that speculation must not change."""
    return result.text, result.token_ids, result.finish_reason, result.logprobs


def measure_slowdown(engine, prompt, **options):
    """Return the ratio of decode times (`tree` over `none`) and the stats of `tree`."""
    baseline, speculative = (
        engine.generate(prompt, method=m, **options).stats for m in ("none", "tree")
    )
    return speculative.decode_s / baseline.decode_s, speculative
