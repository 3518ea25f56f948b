"""Tokenizing in windows gives the tokenizer's own ids, for each family of tokenizers."""

import random

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from engine_proc.protocol import RequestError
from engine_proc.text.pieces import finish
from engine_proc.text.special_tokens import SpecialTokens
from engine_proc.text.tokenizing import LONGEST_RUN, WINDOW
from engine_proc.text.vocabulary import COUNT_LIMIT, Vocabulary
from tests.support.models import EMBEDDER, GPT2, SMOL

UNITS = ["the ", "ferry", " ", "\n", "1", "234", "🙂", "語", "e\u0301", "!", "a", "<s>", "\x00"]
LLAMA_3 = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def mixed_text(seed, length, runs=(1, 1, 1, 2, 3, 7, 40, 300, 2500)):
    chance, text = random.Random(seed), ""
    while len(text) < length:
        text += chance.choice(UNITS) * chance.choice(runs)
    return text


def trained(model, trainer, pre_tokenizer=None, normalizer=None):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    texts = [mixed_text(seed, 60, runs=(1, 2, 3, 8)) for seed in range(200)]
    tokenizer.train_from_iterator(texts, trainer(vocab_size=150, special_tokens=["<s>", "</s>"]))
    tokenizer.post_processor = processors.RobertaProcessing(("</s>", 1), ("<s>", 0))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def split_bpe(pattern):
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    steps = [split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    return trained(models.BPE(), trainers.BpeTrainer, pre_tokenizers.Sequence(steps))


MARK_SPACES = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
TOKENIZERS = {
    "smol": lambda: AutoTokenizer.from_pretrained(SMOL),
    "gpt2": lambda: AutoTokenizer.from_pretrained(GPT2),
    "wordpiece": lambda: AutoTokenizer.from_pretrained(EMBEDDER),
    "digits in threes": lambda: split_bpe(LLAMA_3),
    "digits from the right": lambda: split_bpe(r"\d{1,3}(?=(?:\d{3})*\b)"),
    "no words": lambda: trained(models.BPE(), trainers.BpeTrainer, normalizer=MARK_SPACES),
    "unigram": lambda: trained(
        models.Unigram(),
        lambda **options: trainers.UnigramTrainer(unk_token="</s>", **options),
        pre_tokenizers.Metaspace(),
    ),
    "python": ByT5Tokenizer,
}


@pytest.fixture(scope="module", params=TOKENIZERS)
def tokenizer(request):
    return TOKENIZERS[request.param]()


def test_a_long_text_gets_the_ids_of_one_call(tokenizer):
    texts = [mixed_text(seed, 4 * WINDOW) for seed in range(3)]
    texts += [f"a\n{unit * (2 * WINDOW + 5)}\nb" for unit in ("1", " ", "a", "🙂")]
    for text in texts:
        ids = finish(Vocabulary(tokenizer).encode_within(text, COUNT_LIMIT))
        assert ids == tokenizer.encode(text, verbose=False), text[:20]


def test_special_tokens_go_where_the_tokenizer_puts_them(tokenizer):
    for texts in (["the ferry"], ["the ferry", "1 a!"]):
        parts = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        expected = tokenizer(*texts, return_token_type_ids=True)
        added = SpecialTokens(tokenizer, len(texts)).add(*parts)
        assert added == (expected["input_ids"], expected["token_type_ids"])


def test_a_text_past_the_limit_is_refused_after_a_few_pieces(tokenizer):
    pieces = Vocabulary(tokenizer).encode_within("the ferry " * 300_000, 100)
    with pytest.raises(RequestError, match="maximum context length is 100 tokens"):
        list(zip(range(3), pieces, strict=False))


def test_a_run_that_cannot_be_split_is_refused_only_past_the_stated_length():
    vocabulary = Vocabulary(TOKENIZERS["smol"]())
    longest = "word " * 1500 + " " * LONGEST_RUN + "word " * 4000
    assert finish(vocabulary.encode_within(longest, COUNT_LIMIT)) == vocabulary.encode(longest)
    with pytest.raises(RequestError, match="more than 56,000 characters"):
        finish(vocabulary.encode_within(" " * 2 * LONGEST_RUN, COUNT_LIMIT))
