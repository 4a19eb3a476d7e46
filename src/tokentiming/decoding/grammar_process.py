"""The worker processes that run llguidance.

A schema of a few hundred bytes can overflow llguidance's stack, or take hours to compile. So a fork
server loads the vocabulary, and forks a worker with time and memory limits for each grammar.
"""

import json
import os
import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from tokentiming.alignment.vocabulary import Vocabulary
from tokentiming.errors import summarize_error

COMPILE_SECONDS, MASK_SECONDS = 10, 1  # of CPU time
MEMORY_BYTES = 2 << 30


class _TokenizerAdapter:
    """Adapts a `Vocabulary` to llguidance. One extra id represents all of a request's end ids."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        token_bytes, self._vocabulary = [*vocabulary.token_bytes, b""], vocabulary
        self.tokens = [byte_string or b"<control>" for byte_string in token_bytes]
        self.special_token_ids = [
            token for token, byte_string in enumerate(token_bytes) if not byte_string
        ]
        self.bos_token_id, self.eos_token_id = None, len(vocabulary)

    def __call__(self, text: bytes) -> list[int]:
        """Encode `text` that the grammar forces. The ids must decode to exactly those bytes."""
        vocabulary = self._vocabulary
        ids = vocabulary.encode(text, context=b"\x02").ids  # a byte that never merges
        return (
            ids if vocabulary.decode_bytes(ids) == text else vocabulary.encode_longest_match(text)
        )


def create_llguidance_tokenizer(vocabulary: Vocabulary) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_TokenizerAdapter(vocabulary)))


def serve_grammar(
    connection: Connection, tokenizer: LLTokenizer, set_timeout: Callable[[float], object]
) -> None:
    """Compile one grammar, then serve mask and validation requests. A response is (error, bytes).

    `set_timeout` is called with the time limit of the next operation, in seconds.
    """
    with connection, suppress(EOFError, OSError):
        set_timeout(COMPILE_SECONDS)
        initial_matcher = LLMatcher(
            tokenizer, LLMatcher.grammar_from_lark(connection.recv()), log_level=0
        )
        initial_matcher.compute_bitmask()  # some grammars defer their compilation to the first mask
        connection.send((initial_matcher.get_error(), b""))
        matchers: dict[int, LLMatcher] = {}  # one for each request
        while True:
            match connection.recv():
                case "check", schema, text:
                    set_timeout(COMPILE_SECONDS)
                    connection.send(_validate_json(schema, text))
                case "mask", key, new_ids, finished_keys:
                    set_timeout(MASK_SECONDS)
                    for finished_key in finished_keys:
                        matchers.pop(finished_key, None)
                    matcher = matchers[key] = matchers.get(key) or initial_matcher.deep_copy()
                    matcher.consume_tokens(new_ids)
                    mask = matcher.compute_bitmask()
                    connection.send((matcher.get_error(), mask))


def _validate_json(schema: dict[str, Any], text: str) -> tuple[str, bytes]:
    """Describe the first violation of `schema`. Runs in the worker, as a regex can be slow."""
    from jsonschema import Draft202012Validator as Validator
    from referencing import Registry

    # With an empty registry, the validator fetches no `$ref` from the network.
    validator = Validator(schema, registry=Registry(), format_checker=Validator.FORMAT_CHECKER)
    try:
        violation = next(validator.iter_errors(json.loads(text)), None)
    except Exception as error:  # a malformed schema may raise anything
        return summarize_error(error), b""
    description = f"{violation.validator} at {violation.json_path[:100]}" if violation else ""
    return "", description.encode(errors="replace")


def _serve_within_limits(descriptor: int, tokenizer: LLTokenizer) -> None:
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # the limit is already lower, or this is not Linux
        Path("/proc/self/oom_score_adj").write_text("1000")
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
    serve_grammar(
        Connection(descriptor), tokenizer, lambda s: signal.setitimer(signal.ITIMER_PROF, s)
    )


def main() -> None:
    """Run the fork server. stdin is a socket that delivers the vocabulary, then worker sockets."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reap exited workers automatically
    engine_socket = socket.socket(fileno=0)
    with Connection(os.dup(0)) as connection:
        tokenizer = create_llguidance_tokenizer(connection.recv())
    while descriptors := socket.recv_fds(engine_socket, 1, 1)[1]:
        if os.fork() == 0:
            try:
                engine_socket.close()
                _serve_within_limits(descriptors[0], tokenizer)
            finally:
                os._exit(0)
        os.close(descriptors[0])


if __name__ == "__main__":
    main()
