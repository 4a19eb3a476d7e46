"""Finds stop strings in streamed text, and buffers any suffix that partially matches one."""

from collections.abc import Iterable, Iterator, Sequence

_SURROGATES = range(0xD800, 0xE000)  # never in decoded text, so usable as placeholders


class StopMatcher:
    def __init__(self, stops: Sequence[str], control_names: Iterable[str]) -> None:
        self.matched_stop: str | None = None
        self._pending_text = ""  # a partial match of a stop string
        # A control token has no text, so a placeholder character represents each control token
        # whose name occurs in `stops`.
        joined = "\0".join(stops)
        used_names = sorted(
            [name for name in control_names if name in joined], key=len, reverse=True
        )
        self._placeholders = dict(zip(used_names, map(chr, _SURROGATES), strict=False))
        self._deletion_table = dict.fromkeys(map(ord, self._placeholders.values()))
        self._stops_by_form = {
            form: stop for stop in stops for form in (stop, self._insert_placeholders(stop))
        }

    def push_text(
        self, new_text: str, control_name: str = "", may_stop: bool = True, is_last: bool = False
    ) -> str:
        """Return the text that is safe to emit. The token `control_name` follows `new_text`."""
        text = self._pending_text + new_text + self._placeholders.get(control_name, "")
        views = list(self._iterate_views(text))
        matches = [
            (offsets[view.find(form)], stop)
            for view, offsets in views
            for form, stop in self._stops_by_form.items()
            if form in view
        ]
        if may_stop and matches:
            safe_length, self.matched_stop = min(matches)
        elif is_last:
            safe_length = len(text)
        else:
            safe_length = min(offsets[self._find_partial_stop(view)] for view, offsets in views)
        self._pending_text = text[safe_length:]
        return text[:safe_length].translate(self._deletion_table)

    def _iterate_views(self, text: str) -> Iterator[tuple[str, Sequence[int]]]:
        """Yield `text` with and without placeholders, each with its offsets into `text`."""
        yield text, range(len(text) + 1)
        if self._deletion_table:
            offsets = [
                index
                for index, character in enumerate(text)
                if ord(character) not in self._deletion_table
            ]
            yield text.translate(self._deletion_table), [*offsets, len(text)]

    def _find_partial_stop(self, text: str) -> int:
        for start in range(len(text)):
            suffix = text[start:]
            if any(stop.startswith(suffix) and stop != suffix for stop in self._stops_by_form):
                return start
        return len(text)

    def _insert_placeholders(self, stop: str) -> str:
        for name, placeholder in self._placeholders.items():
            stop = stop.replace(name, placeholder)
        return stop
