import pytest

from tests.support import tiny
from tests.support.tokenizers import train_tokenizer


@pytest.fixture
def nonterminating_model(tmp_path):
    """The directory of a model that never samples EOS, so generation runs until interrupted."""
    model = tiny.create_model(max_position_embeddings=10**5)
    model.generation_config.min_new_tokens = 10**5
    model.save_pretrained(tmp_path)
    train_tokenizer(tiny.VOCAB_SIZE).save_pretrained(tmp_path)
    return tmp_path
