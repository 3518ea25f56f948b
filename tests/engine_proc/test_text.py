import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from engine_proc.text.stream import Detokenizer, StopFilter
from engine_proc.text.vocabulary import Vocabulary
from tests.support.models import byte_tokenizer


def sentencepiece_tokenizer():
    """As Llama 2's: a mark for the space, dropped at the start of a text, and bytes otherwise."""
    pieces = ["▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


VOCABULARIES = pytest.mark.parametrize(
    "vocabulary", [Vocabulary(byte_tokenizer()), Vocabulary(sentencepiece_tokenizer())]
)
texts = st.text("ab é語🙂\n", max_size=30)


@VOCABULARIES
@given(text=texts, stops=st.lists(st.text("ab é🙂", min_size=1, max_size=3), max_size=3))
def test_streamed_text_is_the_text_up_to_its_first_stop(vocabulary, text, stops):
    prompt, needs_context = vocabulary.encode("b"), vocabulary.needs_context
    tokens = Detokenizer(vocabulary.decode, prompt, needs_context=needs_context)
    stream = StopFilter(stops)
    sent = ""
    for token in vocabulary.encode(text):
        sent += stream.push(tokens.push(token))
        if stream.stop:
            break
    else:
        sent += stream.push(tokens.flush(), last=True)
    heads = (text[:end] for end in range(len(text) + 1))
    head = next((head for head in heads if any(stop in head for stop in stops)), None)
    assert sent == (text if head is None else head[: min(head.find(s) for s in stops if s in head)])


@VOCABULARIES
@given(text=texts)
def test_the_bytes_of_the_tokens_spell_the_text(vocabulary, text):
    spelt = [byte for token in vocabulary.encode(text) for byte in vocabulary.spell(token)[1]]
    assert bytes(spelt).decode() == text
