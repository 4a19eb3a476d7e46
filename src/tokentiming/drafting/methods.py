"""Parses method specs: `tree`, `paper,depth=6,band=none`, or a custom `module:object`."""

import pkgutil
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from tokentiming.alignment.warping import Aligner
from tokentiming.drafting.chains import Paper, Slem, Tli
from tokentiming.drafting.guesser import Guesser, Method
from tokentiming.drafting.pair import Pair
from tokentiming.drafting.tree import Tree
from tokentiming.errors import InputError
from tokentiming.options import Options

_METHODS: dict[str, Any] = {"tree": Tree, "paper": Paper, "slem": Slem, "tli": Tli}
METHOD_NAMES = (*_METHODS, "none")
_MAX_SETTING_VALUE = 1024  # for every integer setting


def parse_method(spec: str | Method) -> Method | None:
    """Return None for plain decoding. `spec` can import code, so it must come from the operator."""
    if not isinstance(spec, str):
        return spec
    name, *settings = (part.strip() for part in spec.split(","))
    if name in _METHODS:
        return _METHODS[name](  # type: ignore[no-any-return]
            **dict(_parse_setting(name, text) for text in settings)
        )
    if name != "none" and ":" not in name:
        raise InputError(
            f"Unknown method {name!r}; use {', '.join(METHOD_NAMES)} or module:object."
        )
    if settings:
        raise InputError(f"Method {name!r} takes no settings; leave out {settings[0]!r}.")
    return None if name == "none" else _import_callable(name)


class GuesserCache:
    """An LRU cache of one guesser for each method, so that requests share draft forward passes.

    Built-in guessers isolate the learned state of different callers. A custom one might not, so it
    is built for each `cache_salt`, or for each request if `cache_sharing` is not "tokens".
    """

    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._entries: deque[tuple[Method, str | None, Guesser]] = deque(maxlen=8)
        self._entries_lock, self._build_lock = threading.Lock(), threading.Lock()

    def get_guesser(self, method: Method, options: Options) -> Guesser:
        is_built_in = type(method) in _METHODS.values()
        if not is_built_in and options.cache_sharing != "tokens":
            return self._build_guesser(method)
        salt = None if is_built_in else options.cache_salt
        if guesser := self._find_guesser(method, salt):
            return guesser
        with self._build_lock:  # a build may take seconds; cache hits do not take this lock
            if (guesser := self._find_guesser(method, salt)) is None:
                guesser = self._build_guesser(method)
                with self._entries_lock:
                    self._entries.append((method, salt, guesser))
        return guesser

    def _find_guesser(self, method: Method, salt: str | None) -> Guesser | None:
        with self._entries_lock:
            for entry in self._entries:
                if entry[:2] == (method, salt):
                    self._entries.remove(entry)
                    self._entries.append(entry)
                    return entry[2]
        return None

    def _build_guesser(self, method: Method) -> Guesser:
        requirement = "a method takes a Pair and returns a tokentiming.Guesser"
        try:
            guesser = method(self._pair)
        except TypeError as error:
            raise InputError(f"Cannot call the method ({error}); {requirement}.") from error
        if not (hasattr(guesser, "guess") and hasattr(guesser, "learn")):
            raise InputError(f"The method returned a {type(guesser).__name__}; {requirement}.")
        return guesser


def uses_ratio_test(method: Method | None) -> bool:
    """Such a method uses other random numbers than `none`, so its seeded output differs."""
    return isinstance(method, Paper | Tli)


def _parse_setting(method: str, text: str) -> tuple[str, Any]:
    key, _, value = (part.strip() for part in text.partition("="))
    field_types: dict[str, Any] = {field.name: field.type for field in fields(_METHODS[method])}
    if (field_type := field_types.get(key)) is None:
        raise InputError(
            f"Method {method!r} has no setting {key!r}; it has {', '.join(field_types)}."
        )
    if field_type is Aligner:
        return key, _import_callable(value)
    keywords: dict[str, Any] = {"on": True, "off": False} if field_type is bool else {}
    if field_type == int | None:
        keywords["none"] = None
    if value in keywords:
        return key, keywords[value]
    if field_type is not bool and value.isdecimal() and int(value) <= _MAX_SETTING_VALUE:
        return key, int(value)
    choices = [
        *([] if field_type is bool else [f"an integer from 0 to {_MAX_SETTING_VALUE}"]),
        *keywords,
    ]
    raise InputError(f"Setting {key} is {value!r}; use {' or '.join(choices)}.")


def _import_callable(name: str) -> Callable[..., Any]:
    try:
        imported: Callable[..., Any] = pkgutil.resolve_name(name)
    except Exception as error:  # importing runs the module
        raise InputError(
            f"Cannot import {name!r} ({error}); give module:object, with the module on PYTHONPATH."
        ) from error
    if not callable(imported):
        raise InputError(f"{name!r} cannot be called; name a class or a function.")
    return imported
