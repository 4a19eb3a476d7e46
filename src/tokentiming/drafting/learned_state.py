"""State that is learned from texts. Accepted draft tokens reveal it, so callers do not share it."""

from collections.abc import Callable
from functools import lru_cache
from weakref import WeakKeyDictionary

from tokentiming.drafting.guesser import Context, Scope

_MAX_SALTS = 8


class LearnedStates[State]:
    """One `State` for each salt if `cache_sharing` is "tokens", and else for each conversation."""

    def __init__(self, create_state: Callable[[], State]) -> None:
        self._create_state = create_state
        self._get_salt_state = lru_cache(_MAX_SALTS)(lambda salt: create_state())
        self._states = WeakKeyDictionary[Scope, State]()

    def get_state(self, context: Context) -> State:
        """A request retains its salt's state, even if that is evicted while the request runs."""
        salt, is_shared = context.options.cache_salt, context.options.cache_sharing == "tokens"
        scope = context.request_scope if is_shared else context.conversation_scope
        if scope not in self._states:
            self._states[scope] = self._get_salt_state(salt) if is_shared else self._create_state()
        return self._states[scope]
