"""GGUF files for tests: the samples that llama.cpp's converter made, and edits of them."""

import json
import lzma
from pathlib import Path

import gguf

_SAMPLES = Path(__file__).parents[1] / "samples/gguf"
_EXPECTED = json.loads((_SAMPLES / "expected.json").read_text())
PROMPT, LOGPROBS = _EXPECTED["prompt"], _EXPECTED["logprobs"]


def sample(folder, name="llama"):
    path = folder / f"{name}.gguf"
    path.write_bytes(lzma.decompress((_SAMPLES / f"{name}.gguf.xz").read_bytes()))
    return path


def rewrite(source, path, metadata=(), tensors=(), **options):
    """Copies a file with other `metadata` and `tensors`, which are (array, type). None removes."""
    reader = gguf.GGUFReader(source)
    stated = {key: field.contents() for key, field in reader.fields.items() if key[:5] != "GGUF."}
    stated |= metadata
    writer = gguf.GGUFWriter(path, stated.pop("general.architecture"), **options)
    for key, value in stated.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = {each.name: (each.data, each.tensor_type) for each in reader.tensors} | dict(tensors)
    for name, tensor in stored.items():
        if tensor is not None:
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
