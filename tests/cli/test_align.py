import json

import pytest

from tests.support.tokenizers import get_cached_vocabulary, load_real_tokenizer
from tokentiming.alignment.explanation import explain_alignment
from tokentiming.alignment.warping import compute_cost_matrix

MODEL_FLAGS = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-d", "openai-community/gpt2"]
TEXTS = ["Unbelievably simple tokenizers", "It ended in 1945.", "東京は晴れです", "Party 🎉👍🏽!"]


def explain_pair(text, draft, target, band=8):
    return explain_alignment(
        text,
        get_cached_vocabulary(load_real_tokenizer(draft)),
        get_cached_vocabulary(load_real_tokenizer(target)),
        band,
    )


@pytest.mark.parametrize("text", TEXTS, ids=["english", "digits", "japanese", "emoji"])
@pytest.mark.parametrize("draft", ["gpt2", "sentencepiece", "bert"])
@pytest.mark.parametrize("target", ["smollm2", "sentencepiece"])
def test_tokens_match_tokenizers_and_path_covers_them(text, draft, target):
    explanation = explain_pair(text, draft, target)
    assert len(explanation.draft) == len(load_real_tokenizer(draft).tokenize(text))
    assert len(explanation.proxy) == len(load_real_tokenizer(target).tokenize(explanation.text))
    if draft != "bert":  # BERT lowercases text and lacks some characters
        assert explanation.text == text
    rows, columns = map(list, zip(*explanation.path, strict=True))
    assert (rows, set(rows)) == (sorted(rows), set(range(len(explanation.draft))))
    assert (columns, set(columns)) == (sorted(columns), set(range(len(explanation.proxy))))
    assert "\ufffd" not in "".join(explanation.draft + explanation.proxy)


def test_wordpiece_explanation_shows_unknown_token_and_lossy_text():
    explanation = explain_pair("Tokenizers 🎉", "bert", "smollm2")
    assert (explanation.draft, explanation.text) == (["␣token", "izer", "s", "[UNK]"], "tokenizers")


def test_align_prints_tokens_cost_matrix_and_transfers(run):
    status, out, _ = run("align", *MODEL_FLAGS, "1945 ended", "--band", 0)
    assert status == 0
    assert "Draft   1945 | ␣ended\nTarget  1 | 9 | 4 | 5 | ␣ended\n" in out
    assert "1945    [3]  [6]  [9] [12]   .\n" in out
    assert out.endswith("  4  5       <-  1945  (a copy)\n  5  ␣ended  <-  ␣ended\n")
    explanation = json.loads(run("align", *MODEL_FLAGS, "\x1b[2Jin 1945", "--json")[1])
    assert explanation["draft"][0] == "\\x1b"
    assert explanation["origins"][-1] == len(explanation["draft"]) - 1


def test_plot_has_no_missing_glyph_and_does_not_overwrite(run, tmp_path, recwarn):
    arguments = ["align", *MODEL_FLAGS, "$a^$ 東京 🎉", "--plot", "a.png"]
    assert run(*arguments)[0] == 0
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert not [warning for warning in recwarn if "Glyph" in str(warning.message)]
    assert "change --plot" in run(*arguments)[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*MODEL_FLAGS, " "], "empty"),
        ([*MODEL_FLAGS, "\udcff"], "UTF-8"),
        ([*MODEL_FLAGS, "a " * 200], "shorten"),
        ([*MODEL_FLAGS, "a", "--plot", "a.txt"], ".png"),
        ([*MODEL_FLAGS[:2], "a"], "-d"),
    ],
)
def test_invalid_align_input_exits_with_its_cause(run, arguments, cause):
    status, _, err = run("align", *arguments)
    assert (status, cause in err) == (2, True)


def test_digits_align_to_later_character_by_strictly_lower_cost(run):
    text = "Speculative decoding since 2022 日本"
    explanation = explain_pair(text, "gpt2", "smollm2")
    digit_indices = [j for j, label in enumerate(explanation.proxy) if label.isdigit()]
    assert set(digit_indices[1:]) <= set(explanation.strays)
    draft, proxy = (
        list(map(get_cached_vocabulary(tokenizer).get_token_bytes, tokenizer.encode(text)))
        for tokenizer in map(load_real_tokenizer, ("gpt2", "smollm2"))
    )
    year_index, last_digit_index = draft.index(b" 2022"), digit_indices[-1]
    prefix_cost = compute_cost_matrix(draft[: year_index + 1], proxy[: last_digit_index + 1])[
        year_index, last_digit_index
    ]
    suffix_costs = compute_cost_matrix(draft[year_index + 1 :], proxy[last_digit_index + 1 :])
    assert explanation.costs[explanation.path[-1]] < prefix_cost + suffix_costs[max(suffix_costs)]
    assert "lies elsewhere in the text" in run("align", *MODEL_FLAGS, text)[1]
