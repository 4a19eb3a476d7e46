"""JSON-schema and regex constraints. llguidance computes their masks, in `grammar_process.py`."""

import itertools
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from llguidance import LLTokenizer
from numpy.typing import NDArray

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.arrays import Floats
from tokentiming.decoding import grammar_process
from tokentiming.errors import InputError, SchemaViolationError

_LIMIT_EXCEEDED_MESSAGE = (
    f"it needs over {grammar_process.COMPILE_SECONDS} s to compile, {grammar_process.MASK_SECONDS} "
    f"s for a token, or {grammar_process.MEMORY_BYTES >> 30} GiB"
)


class GrammarCompiler:
    """Compiles a target's grammars. Requests with the same grammar share its process."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._grammars_by_source = weakref.WeakValueDictionary[str, Grammar]()
        self._start_lock = threading.Lock()
        self._fork_server: _ForkServer | None = None

    def compile_grammar(self, option_name: str, source: str) -> "Grammar":
        """`source` is from `LarkBuilder`. Error messages refer to it as `option_name`."""
        grammar = self._grammars_by_source.get(source)
        if grammar is None or grammar.is_closed:
            grammar = Grammar(self._start_worker(), option_name, source, len(self._vocabulary))
            self._grammars_by_source[source] = grammar
        return grammar

    def _start_worker(self) -> Connection:
        client_end, worker_end = Pipe()
        if not hasattr(os, "fork"):  # Windows uses a thread, without resource limits
            threading.Thread(
                target=grammar_process.serve_grammar,
                args=(worker_end, self._tokenizer, lambda seconds: None),
                daemon=True,
            ).start()
            return client_end
        with self._start_lock, worker_end:
            if self._fork_server is None or self._fork_server.is_closed:
                self._fork_server = _ForkServer(self._vocabulary)
            self._fork_server.fork_worker(worker_end)
        return client_end

    @cached_property
    def _tokenizer(self) -> LLTokenizer:
        return grammar_process.create_llguidance_tokenizer(self._vocabulary)


class _ForkServer:
    """The process that forks each grammar's worker. It is killed when this object is collected."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._socket, worker_end = socket.socketpair()
        for endpoint in (self._socket, worker_end):
            endpoint.setblocking(True)  # override any `socket.setdefaulttimeout`
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        with worker_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", grammar_process.__name__],
                stdin=worker_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": paths, "TOKENIZERS_PARALLELISM": "false"},
                start_new_session=True,  # so that the child does not receive Ctrl-C
            )
        weakref.finalize(self, _terminate_process, self._process, self._socket)
        with Connection(os.dup(self._socket.fileno())) as connection:
            connection.send(vocabulary)

    @property
    def is_closed(self) -> bool:
        return self._process.poll() is not None

    def fork_worker(self, connection: Connection) -> None:
        socket.send_fds(self._socket, [b"."], [connection.fileno()])


def _terminate_process(process: subprocess.Popen[bytes], channel: socket.socket) -> None:
    channel.close()
    process.kill()
    process.wait()


class Grammar:
    """A compiled grammar. Its worker process exits when this object is collected."""

    def __init__(self, connection: Connection, option_name: str, source: str, end_id: int) -> None:
        self._connection, self._option_name, self._end_id = connection, option_name, end_id
        self._keys, self._finished_keys = itertools.count(), list[int]()
        self._send_request(source)

    @property
    def is_closed(self) -> bool:
        return self._connection.closed

    def create_constraint(self, end_token_ids: Sequence[int], prompt_tokens: int) -> "Constraint":
        if not end_token_ids:
            raise InputError("A constraint needs an end token; set end_token_ids.")
        key = next(self._keys)
        constraint = Constraint(self, key, end_token_ids, prompt_tokens)
        weakref.finalize(constraint, self._finished_keys.append, key)
        return constraint

    def compute_token_mask(
        self, key: int, new_ids: list[int], vocab_size: int
    ) -> tuple[NDArray[np.uint8], bool]:
        """Consume `new_ids`, and return the mask of allowed tokens and whether the text may end."""
        finished_keys = [self._finished_keys.pop() for _ in range(len(self._finished_keys))]
        mask = np.frombuffer(self._send_request(("mask", key, new_ids, finished_keys)), np.uint8)
        allowed = np.unpackbits(mask, count=max(vocab_size, self._end_id + 1), bitorder="little")
        may_end, allowed[self._end_id] = bool(allowed[self._end_id]), False
        return allowed[:vocab_size], may_end

    def validate_json(self, schema: Mapping[str, Any], text: str) -> None:
        """Raise unless `text` satisfies all of `schema`, including what no grammar can enforce."""
        if violation := self._send_request(("check", dict(schema), text)).decode():
            raise SchemaViolationError(
                f"The model's output breaks {violation}, which no grammar can enforce; ask again "
                "with another seed or prompt, or loosen the schema."
            )

    def _send_request(self, request: object) -> bytes:
        try:
            self._connection.send(request)
            error, response = self._connection.recv()
        except (EOFError, OSError):
            self._connection.close()
            error = _LIMIT_EXCEEDED_MESSAGE
        except BaseException:  # Ctrl-C: a later request would receive this one's response
            self._connection.close()
            raise
        if error:
            cause = " ".join(error.split())[:200]
            raise InputError(
                f"{self._option_name} cannot be used ({cause}); correct or simplify it."
            )
        return bytes(response)


class Constraint:
    """A logits processor that masks every token that would violate the grammar."""

    def __init__(
        self, grammar: Grammar, key: int, end_token_ids: Sequence[int], prompt_tokens: int
    ) -> None:
        self._grammar, self._key, self._end_token_ids = grammar, key, list(end_token_ids)
        self._consumed_count = prompt_tokens

    def __call__(self, token_ids: list[int], logits: Floats) -> Floats:
        new_ids, self._consumed_count = token_ids[self._consumed_count :], len(token_ids)
        allowed, may_end = self._grammar.compute_token_mask(self._key, new_ids, len(logits))
        allowed[self._end_token_ids] = may_end
        return np.where(allowed, logits, np.float32(-np.inf))
