"""Loads the configurations of a benchmark."""

from collections.abc import Sequence
from functools import cache
from pathlib import PurePath

from tokentiming.bench.configurations import Configuration, EngineConfiguration, ServerConfiguration
from tokentiming.drafting.methods import parse_method
from tokentiming.drafting.pair import Draft
from tokentiming.engine.engine import Engine
from tokentiming.engine.loader import Loader
from tokentiming.errors import InputError, require_torch


def load_configurations(
    loader: Loader,
    model: str,
    drafts: Sequence[str | None],
    methods: Sequence[str],
    peers: Sequence[str],
    tokenizer: str | None = None,
    chat_template: str | None = None,
) -> tuple[EngineConfiguration, list[Configuration]]:
    """Return the plain decoding baseline, and each draft and method pair followed by the peers."""
    pairs = build_draft_method_pairs(drafts, methods)
    assistants, servers = [], []
    for peer in peers:
        kind, _, draft_name = peer.partition("=")
        if kind == "assisted":
            assistants += [draft_name] if draft_name else [name for name in drafts if name]
            if not assistants:
                raise InputError("Peer 'assisted' needs a draft model; name one with -d.")
        elif peer != "transformers":
            servers.append(_connect_server(peer))
    if assistants or "transformers" in peers:
        require_torch("The peer transformers")
        from tokentiming.backends.pytorch.loading import to_transformers_tokenizer
        from tokentiming.bench.transformers_runner import TransformersConfiguration
    loaded_drafts = {name: loader.load_draft(name) for name in drafts if name}
    target = loader.load_target(model, tokenizer, chat_template)
    baseline = EngineConfiguration("plain decoding", Engine.from_parts(target), "none")
    configurations: list[Configuration] = [
        EngineConfiguration(
            name, Engine.from_parts(target, loaded_drafts[draft] if draft else None), method
        )
        for name, (draft, method) in pairs.items()
    ]
    load_reference = cache(
        lambda: (
            loader.load_transformers_model(model),
            target.chat_format,
            baseline.engine.max_context,
        )
    )
    if "transformers" in peers:
        configurations.append(TransformersConfiguration("transformers", *load_reference()))
    for name in assistants:
        tokenizers = (
            to_transformers_tokenizer(target.tokenizer),
            to_transformers_tokenizer(loader.load_tokenizer(name)),
        )
        label = f"transformers + {_shorten_name(name, assistants)}"
        configurations.append(
            TransformersConfiguration(
                label, *load_reference(), loader.load_transformers_model(name), tokenizers
            )
        )
    names = [configuration.name for configuration in (baseline, *configurations, *servers)]
    if duplicates := [name for name in names if names.count(name) > 1]:
        raise InputError(f"Two arms are named {duplicates[0]!r}; give each peer its own NAME=URL.")
    return baseline, [*configurations, *servers]


def build_draft_method_pairs(
    drafts: Sequence[str | None], methods: Sequence[str]
) -> dict[str, tuple[str | None, str]]:
    """Map names to the valid (draft, method) pairs. The chain methods need a draft model."""
    pairs = {}
    for method in methods:
        parsed = parse_method(method)
        needs_draft = getattr(parsed, "needs_draft", False)
        if needs_draft and not any(drafts):
            raise InputError(f"Method {method!r} needs a draft model; name one with -d.")
        for draft in drafts if parsed else ():
            if draft or not needs_draft:
                name_without_draft = "no draft" if method == "tree" else f"{method} + no draft"
                name = f"{method} + {_shorten_name(draft, drafts)}" if draft else name_without_draft
                pairs[name] = draft, method
    return pairs


def describe_drafts(configurations: Sequence[Configuration]) -> dict[str, str]:
    """Map each configuration with a draft model to that model's back end and precision."""
    return {
        configuration.name: describe_draft(configuration.engine.draft, configuration.method)
        for configuration in configurations
        if isinstance(configuration, EngineConfiguration) and configuration.engine.draft
    }


def describe_draft(draft: Draft, method: str) -> str:
    """Return the draft's back end and precision under `method`, such as "fused int6, AVX2"."""
    is_quantized = getattr(parse_method(method), "int8", None)
    return (
        "chosen by the method"
        if is_quantized is None
        else draft.get_backend(is_quantized).capabilities.description
    )


def _shorten_name(name: str, names: Sequence[str | None]) -> str:
    same_basename = {
        other for other in names if other and PurePath(other).name == PurePath(name).name
    }
    return PurePath(name).name if len(same_basename) == 1 else name


def _connect_server(peer: str) -> ServerConfiguration:
    name, _, url = (peer, "", peer) if peer.startswith(("http:", "https:")) else peer.partition("=")
    if not url.startswith(("http://", "https://")):
        raise InputError(f"Unknown peer {peer!r}; use transformers, assisted, a URL or NAME=URL.")
    # Strip any credentials in the URL from the reported name.
    return ServerConfiguration(name.rpartition("@")[2], url)
