"""The split patterns of byte-level tokenizers, keyed by GGUF's `tokenizer.ggml.pre`.

The names and patterns are those of llama.cpp (`llama-vocab.cpp`) and of the models' own tokenizers.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # applied in order, each to the previous one's output
    ignore_merges: bool = False  # a word that is in the vocabulary skips BPE merging
    adds_bos: bool = False  # default of tokenizer.ggml.add_bos_token


_CONTRACTIONS = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])"
_WORD_PREFIX, _WHITESPACE = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _build_letter_pattern(digits: str, letters: str = r"\p{L}") -> tuple[str]:
    return (
        rf"{_CONTRACTIONS}|{_WORD_PREFIX}[{letters}]+|{digits}| "
        rf"?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITESPACE}",
    )


def _build_cased_pattern(digits: str, suffix: str) -> tuple[str]:
    words = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{suffix}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{suffix}"
    return (rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITESPACE}",)


_LLAMA3 = _build_letter_pattern(r"\p{N}{1,3}")
_GPT4O = _build_cased_pattern(r"\p{N}{1,3}", _CONTRACTIONS + "?")
_BLOOM = " ?[^(\\s|.,!?…。，、।۔،)]+"
_RIGHT_ALIGNED_DIGITS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"
_PRE_TOKENIZERS_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo jais gigachat mellum exaone4 trillion granite-docling a.x-4.0": (
        PreTokenizer((_GPT2,))
    ),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer(
        (r"\p{N}", _GPT2)
    ),
    "llama3 llama-v3 llama-bpe falcon3 falcon-h1 midm-2.0 lfm2": PreTokenizer(_LLAMA3, True, True),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer(_LLAMA3),
    "glm4 glm5": PreTokenizer(_LLAMA3, ignore_merges=True),
    "minicpm5": PreTokenizer(
        (r"\p{N}{1,3}", *_build_letter_pattern(r"\p{N}+")), ignore_merges=True
    ),
    "qwen2 deepseek-r1-qwen stablelm2 megrez hunyuan kormo f2llmv2 domyn-edge solar-open grok-2 "
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer(_build_letter_pattern(r"\p{N}")),
    "qwen35": PreTokenizer(_build_letter_pattern(r"\p{N}", r"\p{L}\p{M}")),
    "qwen4": PreTokenizer(_build_letter_pattern(r"\p{N}", r"\p{L}\p{M}"), ignore_merges=True),
    "tekken pixtral": PreTokenizer(_build_cased_pattern(r"\p{N}", ""), True, True),
    "tekken-num3": PreTokenizer(_build_cased_pattern(_RIGHT_ALIGNED_DIGITS, ""), True, True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer(_GPT4O),
    "inkling2": PreTokenizer(_GPT4O, ignore_merges=True),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM,)),
    "viking": PreTokenizer((_BLOOM, r"\p{N}")),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9][0-9][0-9]")),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9][0-9][0-9]")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+\z",
            _CJK,
            r"\p{N}+",
        )
    ),
}
PRE_TOKENIZERS = {
    name: pre_tokenizer
    for names, pre_tokenizer in _PRE_TOKENIZERS_BY_NAMES.items()
    for name in names.split()
}
