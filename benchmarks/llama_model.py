"""llama.cpp in this process, through llama-cpp-python, so that passes can be interleaved."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

import numpy as np

from tokentiming.runtime.threads import get_thread_count

MAX_BATCH_TOKENS = 512


@cache
def _load_bindings(setup):
    """Import llama_cpp: the installed package, or else the source package that has the build."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(Path(setup.find_program("quantize")).parent)
    sys.path.append(str(setup.llama_cpp.parents[1]))
    import llama_cpp

    null_log_callback = llama_cpp.llama_log_callback(lambda *_: None)
    llama_cpp.llama_log_set(null_log_callback, ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return llama_cpp, null_log_callback


class LlamaModel:
    """A llama.cpp model with a single sequence. Use it as a context manager."""

    def __init__(self, setup, file, context_length, repacks=True, float32_cache=False):
        self._api = api = _load_bindings(setup)[0]
        model_params = api.llama_model_default_params()
        model_params.use_extra_bufts = repacks
        self._model = api.llama_model_load_from_file(str(file).encode(), model_params)
        self._vocab_size = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._batch, self._contexts = api.llama_batch_init(MAX_BATCH_TOKENS, 0, 1), {}
        for flash_attention in (False, True):
            context_params = api.llama_context_default_params()
            context_params.n_ctx = context_length
            context_params.flash_attn_type = int(flash_attention)
            if float32_cache:
                context_params.type_k = context_params.type_v = api.GGML_TYPE_F32
            context_params.n_threads = context_params.n_threads_batch = get_thread_count()
            self._contexts[flash_attention] = api.llama_init_from_model(self._model, context_params)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for context in self._contexts.values():
            self._api.llama_free(context)
        self._api.llama_batch_free(self._batch)
        self._api.llama_model_free(self._model)

    def compute_logits(self, tokens, start, output_count, flash_attention=False):
        """Append `tokens` at position `start`; return the last `output_count` tokens' logits."""
        api, batch, context = self._api, self._batch, self._contexts[flash_attention]
        if not start:
            api.llama_memory_clear(api.llama_get_memory(context), False)
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index], batch.n_seq_id[index] = token, start + index, 1
            batch.seq_id[index][0], batch.logits[index] = 0, index >= len(tokens) - output_count
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        return np.ctypeslib.as_array(
            api.llama_get_logits(context), (output_count, self._vocab_size)
        )
