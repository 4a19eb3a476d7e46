"""Runs rows with continuous batching, and yields each as it finishes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field

from tokentiming.batch.rows import Json, Row
from tokentiming.decoding.request import Request
from tokentiming.decoding.scheduler import MAX_RUNNING
from tokentiming.engine.engine import Engine
from tokentiming.engine.prompts import build_chat_prompt
from tokentiming.errors import InputError

_CONSTRAINTS = ("json_schema", "regex")


@dataclass
class Runner:
    engine: Engine
    defaults: Json  # like `Row.options`, which override them
    _running: dict[Request, tuple[Row, list[str]]] = field(default_factory=dict)

    def run_rows(self, rows: Iterable[Row]) -> Iterator[tuple[Row, Json]]:
        try:
            for row in rows:
                yield from self._submit_turn(row, [])
                yield from self._drain_requests(MAX_RUNNING - 1)
            yield from self._drain_requests(0)
        finally:
            self.engine.cancel_requests(self._running)

    def _drain_requests(self, max_running: int) -> Iterator[tuple[Row, Json]]:
        while len(running := self._running) > max_running:
            self.engine.scheduler.run_until(lambda: any(request.is_done for request in running))
            for request in [request for request in running if request.is_done]:
                row, completions = running.pop(request)
                fields = _build_fields(request)
                if "error" in fields or not row.later_turns:
                    yield row, fields
                elif len(completions) == len(row.later_turns):
                    yield row, fields | {"turns": [*completions, fields["text"]]}
                else:
                    yield from self._submit_turn(row, [*completions, fields["text"]])

    def _submit_turn(self, row: Row, completions: list[str]) -> Iterator[tuple[Row, Json]]:
        """Submits the turn that follows `completions`. Yields the row only if that fails."""
        if row.error:
            yield row, {"error": row.error}
            return
        options, messages = dict(self.defaults), list(row.messages)
        if "seed" in options:
            options["seed"] = row.derive_seed(options["seed"])
        if row.options.keys() & _CONSTRAINTS:
            options |= dict.fromkeys(_CONSTRAINTS)
        options |= ({"system": None} if messages[0]["role"] == "system" else {}) | row.options
        if (system := options.pop("system")) is not None:
            messages.insert(0, {"role": "system", "content": system})
        for completion, prompt in zip(completions, row.later_turns, strict=False):
            messages += [
                {"role": "assistant", "content": completion},
                {"role": "user", "content": prompt},
            ]
        try:
            chat = build_chat_prompt(messages, self.engine.target.tokenizer, options.pop("raw"))
            request = self.engine.prepare_request(chat, options)
        except InputError as error:
            yield row, {"error": str(error)}
        else:
            self._running[request] = row, completions
            self.engine.scheduler.submit_requests([request])


def _build_fields(request: Request) -> Json:
    if (result := request.result) is None:
        return {"error": f"{type(request.error).__name__}: {request.error}"}
    if message := request.truncated_json_message:
        return {"error": message}
    fields = {name: value for name, value in asdict(result).items() if name != "prompt_logprobs"}
    if request.context.options.json_schema is not None:
        try:
            fields["json"] = json.loads(result.text)
        except (ValueError, RecursionError) as error:
            return {"error": f"Cannot parse the completion as JSON ({error})."}
    return fields
