"""`cache_bytes` bounds measured memory, and snapshots are where later prompts resume."""

import json
import re
import tracemalloc
import weakref

import numpy as np
import openai
import pytest

from tests.support import texts, tiny
from tests.support.scripted import get_outcome
from tests.support.serving import serve_engine
from tests.support.tokenizers import train_tokenizer
from tokentiming import Engine, InputError
from tokentiming.backends.cpu import block_table, kv_cache, loading
from tokentiming.runtime import resources

pytestmark = pytest.mark.slow

MIB = 1 << 20
# A float32 cache of 4 KiB a token, which dwarfs the engine's other allocations.
WIDE_HEADS = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
FIXED_TREE_METHOD = "tree,nodes=6,depth=3"
# Like Qwen3.5's, this merges tool results, and has reasoning only after the last user message.
AGENT_TEMPLATE = (
    "{% set last = messages | map(attribute='role') | list | reverse | list %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.role == 'assistant' and loop.revindex0 < last.index('user') %}(thinking){% endif %}"
    "{{ m.content }}{% if m.role != 'tool' or loop.last or loop.nextitem.role != 'tool' %}<end>"
    "{% endif %}{% endfor %}[assistant]"
)


@pytest.fixture
def save_model(tmp_path):
    def save_to_directory(name, **settings):
        model = tiny.create_model(name, max_position_embeddings=1 << 15, **settings)
        model.save_pretrained(tmp_path / name)
        train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(tmp_path / name)
        return tmp_path / name

    return save_to_directory


def build_prompt(length, seed=0):
    return [1 + (seed + index * index) % (tiny.VOCAB_SIZE - 1) for index in range(length)]


@pytest.fixture
def live_byte_counts(monkeypatch):
    """The bytes of all live blocks and recurrent states, after each allocation of one."""
    counts, live_arrays = [], weakref.WeakValueDictionary()

    def allocate_and_count(element_count, dtype):
        array = np.zeros(element_count, dtype)
        live_arrays[len(counts)] = array
        counts.append(sum(live.nbytes for live in live_arrays.values()))
        return array

    for module in (block_table, kv_cache):
        monkeypatch.setattr(module, "allocate_aligned_zeros", allocate_and_count)
    return counts


def test_long_prompt_with_sliding_window_takes_megabytes(save_model):
    engine = Engine(save_model("mistral", sliding_window=128, **WIDE_HEADS), cache_bytes=12 * MIB)
    prompt = build_prompt(30_000)  # 117 MiB with full attention
    tracemalloc.start()
    engine.generate(prompt, max_tokens=2, method="none")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < engine.cache_bytes


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_growth_choices_and_drafts_stay_within_cache_bytes(save_model, live_byte_counts, name):
    directory = save_model(name, **WIDE_HEADS)
    engine = Engine(directory, directory, cache_bytes=24 * MIB)
    options = {"max_tokens": 40, "temperature": 1.0, "seed": 1, "method": FIXED_TREE_METHOD}
    for seed, length in enumerate((2040, 370, 1010)):
        prompts = build_prompt(length, seed), build_prompt(length, 9 + seed)
        choices = [engine.prepare_choices(prompt, options, 3) for prompt in prompts]
        engine.run_requests([*choices[0], *choices[1]])
    assert engine.cache_bytes / 3 < max(live_byte_counts) <= engine.cache_bytes


def test_request_that_cannot_fit_is_refused_while_another_runs(save_model):
    engine = Engine(save_model("llama", **WIDE_HEADS), cache_bytes=4 * MIB)
    stream = engine.stream(build_prompt(800), end_token_ids=[])
    next(stream)
    with pytest.raises(InputError, match=r"2000 tokens.* 9\.00 MiB.* 896 tokens.* 4\.00 MiB"):
        engine.generate(build_prompt(2000))
    result = list(stream)[-1].result
    assert (result.finish_reason, 800 + len(result.token_ids)) == ("length", 896)
    with serve_engine(engine) as client:
        assert client.models.list().data[0].max_model_len == 896
        with pytest.raises(openai.BadRequestError, match=r"9\.00 MiB.*4\.00 MiB") as error:
            client.completions.create(model="m", prompt=build_prompt(2000), n=2)
    assert error.value.code == "context_length_exceeded"


@pytest.mark.parametrize(("free_bytes", "expected"), [(100 * MIB, 80 * MIB), (18 * MIB, 17 * MIB)])
def test_default_cache_bytes_follows_free_memory(save_model, monkeypatch, free_bytes, expected):
    directory = save_model("llama", **WIDE_HEADS)
    memory = resources.psutil.virtual_memory()._replace(available=free_bytes)
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: memory)
    assert Engine(directory).cache_bytes == expected


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": 5000, "memory.current": 4000, "memory.stat": "anon 9\ninactive_file 700"},
        {"memory.limit_in_bytes": 5000, "memory.usage_in_bytes": 4000}
        | {"memory.stat": "active_file 1\ntotal_active_file 700"},
    ],
)
def test_container_usage_counts_against_its_limit(tmp_path, files):
    paths = {f"sys/fs/cgroup/{name}": content for name, content in files.items()}
    for name, content in (paths | {"proc/self/cgroup": "0::/"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert resources.get_available_memory(tmp_path) == 1700


def test_model_without_memory_for_its_cache_is_refused_with_flags_that_help(
    save_model, monkeypatch
):
    directory = save_model("llama", **WIDE_HEADS)
    monkeypatch.setattr(resources, "get_available_memory", lambda: 8 * MIB)
    with monkeypatch.context() as patch, pytest.raises(InputError) as error:
        patch.setattr(loading, "Packer", None)
        Engine(directory)
    sizes = r"KiB of memory for its weights and 17\.00 MiB for its KV cache, and 8\.00 MiB are free"
    assert re.search(sizes + ".*--max-context.*--kv-cache-dtype", str(error.value))
    for setting in ({"max_context": 1000}, {"kv_cache_dtype": "int8"}):
        assert Engine(directory, **setting).generate([7], max_tokens=1).token_ids


@pytest.mark.parametrize("sharing", ["tokens", "messages"])
@pytest.mark.parametrize("name", ["qwen3_5", "gemma3"])
def test_question_after_tool_calls_resumes_after_previous_question(save_model, name, sharing):
    engine = Engine(save_model(name), chat_template=AGENT_TEMPLATE)
    chat = [{"role": "system", "content": "Be brief. " * 9}]

    def send_messages(*roles, text):
        chat.extend({"role": role, "content": text} for role in roles)
        return engine.generate(chat, max_tokens=2, method="none", cache_sharing=sharing)

    for question in ("Why? " * 200, "How? "):
        question_length = send_messages("user", text=question).stats.prompt_tokens
        for index in range(20):
            send_messages("assistant", "tool", "tool", text=f"Step {index} of the work. " * 2)
        result = send_messages("assistant", "user", text="And then?")
        assert 0 <= question_length - result.stats.cached_tokens <= len("[assistant]")
        assert result.text == engine.generate(chat, max_tokens=2, cache_sharing="none").text


def test_int8_output_is_independent_of_draft_batch_and_cache(save_model):
    directory = save_model("gemma3")
    engine = Engine(directory, directory, kv_cache_dtype="int8")
    prompts = [build_prompt(length) for length in (3, 250, 760)]
    options = {"max_tokens": 30, "temperature": 1.0, "seed": 1, "logprobs": 2}
    baseline_options = options | {"method": "none", "cache_sharing": "none"}
    expected = [get_outcome(engine.generate(prompt, **baseline_options)) for prompt in prompts]
    for _ in range(2):
        results = engine.generate_batch(prompts, method=FIXED_TREE_METHOD, **options)
        assert list(map(get_outcome, results)) == expected
    assert results[2].stats.cached_tokens > 700 and results[2].stats.accepted_tokens > 9
    assert get_outcome(Engine(directory).generate(prompts[0], **baseline_options)) != expected[0]


def test_int8_is_refused_unless_model_runs_on_cpu_back_end(save_model):
    settings = {"kv_cache_dtype": "int8", "tokenizer": train_tokenizer(tiny.VOCAB_SIZE)}
    for model in (save_model("olmo2"), tiny.create_model("olmo2")):
        with pytest.raises(InputError, match="int8 needs the fused CPU back end"):
            Engine(model, **settings)
    bytes_per_token = [
        Engine(
            tiny.create_model(), **settings | override
        ).target.backend.capabilities.bytes_per_token
        for override in ({}, {"kv_cache_dtype": "auto"})
    ]
    assert 3 * bytes_per_token[0] < bytes_per_token[1]


@pytest.mark.parametrize(
    "command",
    [["generate", "Hi"], ["chat"], ["serve", "--port", 0], ["bench"], ["check"], ["pick"],
     ["record", "-o", "out.json"]],
)  # fmt: skip
def test_commands_pass_kv_cache_dtype_to_loader(run, model_directories, command):
    status, _, err = run(*command, "-m", model_directories[0], "--kv-cache-dtype", "int4")
    assert status and "Unknown kv_cache_dtype 'int4'" in err


def test_batch_job_does_not_resume_with_another_kv_cache_dtype(run, model_directories, tmp_path):
    (tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "Hi"}))
    arguments = "generate", "-m", model_directories[0], "-n", 2, "--prompts", "in.jsonl"
    assert run(*arguments, "-o", "out.jsonl")[0] == run(*arguments, "-o", "out.jsonl")[0] == 0
    assert run(*arguments, "-o", "out.jsonl", "--kv-cache-dtype", "int8")[0]


def test_sliding_window_hit_does_not_reveal_length_of_later_messages():
    model = tiny.create_model("mistral", max_position_embeddings=2048)
    history = [
        {"role": role, "content": texts.ENGLISH[:60]} for role in ("system", "user", "assistant")
    ]

    def count_cached_tokens(secret):
        engine = Engine(model, tokenizer=train_tokenizer(tiny.VOCAB_SIZE))
        results = [
            engine.generate(
                [*history, {"role": "user", "content": text}],
                max_tokens=2,
                cache_sharing="messages",
            )
            for text in (secret, "Hello")
        ]
        return results[1].stats.cached_tokens

    assert count_cached_tokens("No") == count_cached_tokens("~" * 900) > 0
