"""The configurations that a benchmark times: this engine, transformers, and servers."""

import json
import os
import time
from dataclasses import dataclass
from typing import Protocol

import httpx

from tokentiming.engine.engine import Engine
from tokentiming.engine.prompts import Prompt
from tokentiming.errors import InputError, summarize_error
from tokentiming.options import Options
from tokentiming.results import Stats


@dataclass(frozen=True)
class TimedCompletion:
    """A completion, with its arrival times at the caller."""

    text: str
    token_count: int
    arrival_times: list[float]  # seconds since the request, per token or per chunk
    stats: Stats | None = None


class Configuration(Protocol):
    @property
    def name(self) -> str: ...

    def generate_completion(self, prompt: Prompt, options: Options) -> TimedCompletion: ...


@dataclass(frozen=True)
class EngineConfiguration:
    name: str
    engine: Engine  # not shared, so that caches and learned state stay separate
    method: str

    def generate_completion(self, prompt: Prompt, options: Options) -> TimedCompletion:
        # Every configuration prefills the whole prompt.
        self.engine.scheduler.prefix_cache.clear()
        start, arrival_times = time.perf_counter(), []
        for chunk in self.engine.stream(prompt, **vars(options) | {"method": self.method}):
            arrival_times.append(time.perf_counter() - start)
            result = chunk.result
        assert result is not None
        return TimedCompletion(result.text, len(result.token_ids), arrival_times, result.stats)


class ServerConfiguration:
    """An OpenAI-compatible server. `TOKENTIMING_PEER_API_KEY` is its optional API key."""

    def __init__(self, name: str, url: str) -> None:
        self.name = name
        api_key = os.environ.get("TOKENTIMING_PEER_API_KEY")
        try:
            self._client = httpx.Client(
                base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=httpx.Timeout(600, connect=5),
            )
            self._model = self._client.get("/models").raise_for_status().json()["data"][0]["id"]
        except (httpx.HTTPError, httpx.InvalidURL, LookupError, TypeError, ValueError) as error:
            raise InputError(
                f"Peer {name!r} lists no model ({summarize_error(error)}); start it first."
            ) from error

    def generate_completion(self, prompt: Prompt, options: Options) -> TimedCompletion:
        is_chat = not isinstance(prompt, str)
        body = {
            "model": self._model,
            "messages" if is_chat else "prompt": prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
            "cache_prompt": False,  # as in the other configurations; llama.cpp's name
            "seed": (options.seed or 0) % 2**31,
            "repeat_penalty": options.repetition_penalty,  # llama.cpp's name
        } | {name: getattr(options, name) for name in _FORWARDED_OPTIONS}
        if options.chat_template_kwargs:
            body["chat_template_kwargs"] = dict(options.chat_template_kwargs)
        start, texts, arrival_times, token_count = time.perf_counter(), [], [], None
        route = "/chat/completions" if is_chat else "/completions"
        with self._client.stream("POST", route, json=body) as response:
            if response.is_error:
                raise RuntimeError(f"HTTP {response.status_code}: {response.read()[:200]!r}")
            for line in response.iter_lines():
                if not line.startswith("data:") or line[5:].strip() == "[DONE]":
                    continue
                if "error" in (event := json.loads(line[5:])):
                    raise RuntimeError(str(event["error"]))
                token_count = (event.get("usage") or {}).get("completion_tokens", token_count)
                for choice in event.get("choices") or ():
                    text = choice.get("text") or choice.get("delta", {}).get("content") or ""
                    if text or choice.get("finish_reason") == "stop":  # EOS has no text
                        texts.append(text)
                        arrival_times.append(time.perf_counter() - start)
        if not token_count or not arrival_times:
            raise RuntimeError("The server sent no tokens, or no count of them.")
        return TimedCompletion("".join(texts), token_count, arrival_times)


_FORWARDED_OPTIONS = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty")
