"""Selects one model among the GGUF files of a repository or a directory.

The rules are those of `find_best_model` in llama.cpp's `common/download.cpp`.
"""

import logging
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from tokentiming.checkpoints.gguf.reader import SHARD_SUFFIX_PATTERN, list_shard_names
from tokentiming.errors import InputError

logger = logging.getLogger(__name__)

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# Projectors, trained drafters and importance matrices. Case-sensitive: "MTP-" marks a full model.
_SIDECAR = re.compile("mmproj|mtp-|dflash-|eagle3-|dspark-|imatrix")
_VARIANT = re.compile(r"(?<![A-Za-z0-9])(UD|i1)[-_]")  # other recipes for one quantization type


def find_matching_files(files: Sequence[str], tag: str) -> list[str]:
    """Return the first shard of each model that `tag` matches, in the order of `files`."""
    shards = _list_first_shards(files)
    if named_files := [file for file in shards if PurePosixPath(file).name == tag]:
        return named_files
    models = [file for file in shards if not _SIDECAR.search(_get_stem(file))]
    if tag:  # the second pattern also accepts the separators that llama.cpp rejects, such as "_"
        patterns = [_build_tag_pattern(tag), rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])"]
    else:
        patterns = [*map(_build_tag_pattern, _DEFAULT_TAGS), ""]
    for pattern in patterns:
        if matches := [file for file in models if re.search(pattern, file, re.IGNORECASE)]:
            return matches
    return []


def select_repository_file(name: str, files: Sequence[str], tag: str) -> str:
    """Return the first match, as llama.cpp does."""
    first_match, *other_matches = _require_matches(name, files, tag)
    if other_matches:
        logger.warning(
            "%r matches %d GGUF files; using %s.", name, 1 + len(other_matches), first_match
        )
    return first_match


def select_directory_file(name: str, files: Sequence[str], tag: str) -> str:
    """A directory can hold unrelated models, so all matches must be variants of one."""
    matches = _require_matches(name, files, tag)
    shortest_match = min(matches, key=len)
    base_stem = _VARIANT.sub("", _get_stem(shortest_match))
    if all(_VARIANT.sub("", _get_stem(file)).startswith(base_stem) for file in matches):
        return shortest_match
    raise _build_selection_error(name, "several GGUF files", matches)


def _require_matches(name: str, files: Sequence[str], tag: str) -> list[str]:
    if matches := find_matching_files(files, tag):
        return matches
    problem = "no such GGUF file" if tag else "no model"
    raise _build_selection_error(name, problem, _list_first_shards(files))


def _build_selection_error(name: str, problem: str, files: Sequence[str]) -> InputError:
    stems = ", ".join(map(_get_stem, files)) or "none"
    return InputError(f"{name!r} has {problem} (it has: {stems}); name one as in NAME:Q4_K_M.")


def _build_tag_pattern(tag: str) -> str:
    """Match `tag` as a whole token, so that F16 does not match a BF16 file."""
    return rf"(^|[-./]){re.escape(tag)}[.-]"


def _list_first_shards(files: Sequence[str]) -> list[str]:
    gguf_files = (file for file in files if file.lower().endswith(".gguf"))
    return list(dict.fromkeys(list_shard_names(file)[0] for file in gguf_files))


def _get_stem(file: str) -> str:
    return PurePosixPath(SHARD_SUFFIX_PATTERN.sub(".gguf", file)).stem
