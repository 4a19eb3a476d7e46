"""Interleaves configurations on SmolLM2-1.7B token by token, so that drift affects all equally."""

import copy
import time
from collections import Counter

from benchmarks.setup import SMOLLM2, SMOLLM2_135M, build_messages
from tokentiming import Engine


class InterleavedComparison:
    def __init__(self, setup):
        self._warm_engine = Engine(setup.find_gguf(SMOLLM2), SMOLLM2_135M)
        self._warm_engine.generate(
            build_messages("Name three rivers, and say a few words on each."), max_tokens=100
        )
        self.streams, self.results = {}, {}
        self._tokens, self._seconds = Counter(), Counter()

    def create_engine(self):
        """Create an engine with the warmed-up cost model, and no earlier completions to recycle."""
        engine = Engine.from_parts(self._warm_engine.target, self._warm_engine.draft)
        engine.scheduler.loop.cost_model = copy.deepcopy(
            self._warm_engine.scheduler.loop.cost_model
        )
        return engine

    def start_streams(self, prompt, configurations):
        for name, options in configurations.items():
            self.streams[name] = self.create_engine().stream(build_messages(prompt), **options)
            next(self.streams[name])

    def advance_streams(self):
        for name, stream in list(self.streams.items()):
            start, chunk = time.perf_counter(), next(stream)
            self.record_token(name, start)
            if chunk.result:
                self.results[name] = chunk.result
                del self.streams[name]

    def finish_streams(self):
        while self.streams:
            self.advance_streams()

    def record_token(self, name, start):
        self._tokens[name] += 1
        self._seconds[name] += time.perf_counter() - start

    def print_speedups(self, baseline):
        """Print each speed relative to `baseline`, over the tokens since the last call."""
        speeds = {name: self._tokens[name] / self._seconds[name] for name in self._tokens}
        for name, speed in speeds.items():
            print(f"  {name}: {speed / speeds[baseline]:.2f}x the speed of {baseline}", flush=True)
        self._tokens, self._seconds = Counter(), Counter()
