"""Builds the engine of an embedding or a rerank model."""

from transformers import AutoModel, AutoModelForSequenceClassification

from bulkhead_kernels.reference import Capture, Kernels
from engine_proc.loading.self_check import SelfCheck
from engine_proc.pooling.encoders import Encoder, PackedEncoder
from engine_proc.pooling.engine import PoolingEngine
from engine_proc.pooling.graphs import EncoderGraphs
from engine_proc.pooling.heads import embedding_head, rerank_head
from engine_proc.pooling.intake import PoolingIntake
from engine_proc.protocol import Load, Ready
from engine_proc.runners.graphs import require_library_code
from engine_proc.text.vocabulary import Vocabulary
from engine_proc.weights.checkpoint import Checkpoint, Unsupported
from engine_proc.weights.hf_loader import load_model
from gpu_share.footprint import max_text_bytes


def load_pooling(
    command: Load,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    kernels: Kernels,
    check: SelfCheck,
) -> tuple[PoolingEngine, PoolingIntake, Ready]:
    spec = command.spec
    if checkpoint.config.is_encoder_decoder:
        raise Unsupported("an encoder-decoder checkpoint cannot embed or rerank here")
    if spec.kind == "rerank":
        head, auto_class = rerank_head(checkpoint), AutoModelForSequenceClassification
    else:
        head, auto_class = embedding_head(checkpoint, kernels.device), AutoModel
    checkpoint.config.use_cache = False
    model, _ = load_model(auto_class, checkpoint, kernels)
    tokenizer = vocabulary.tokenizer
    pad_token = getattr(checkpoint.config, "pad_token_id", None)
    if pad_token is None:  # a decoder's classifier needs it to find the last real token
        pad_token = checkpoint.config.pad_token_id = tokenizer.pad_token_id or 0

    longest = checkpoint.context_length()
    own = min(longest, tokenizer.model_max_length)
    if not spec.footprint.context_is_fixed:
        trained = checkpoint.sentence_options.get("max_seq_length")
        own = min(longest, trained or own)
    # RoBERTa's positions start past its padding.
    if (start := getattr(getattr(model, "embeddings", None), "padding_idx", None)) is not None:
        own = min(own, checkpoint.config.max_position_embeddings - start - 1)
    context = min(own, spec.footprint.fit(spec.budget)[1])
    notes = [f"context lowered from {own} to {context} to fit the share"] * (context < own)

    encoder = (PackedEncoder if PackedEncoder.takes(model) else Encoder)(model, pad_token)
    engine = PoolingEngine(encoder, head, kernels, spec.max_num_batched_tokens)
    if check.applies:
        with check.comparing_kernels():
            for count in (1, 12):  # the linear kernel has a variant for few rows and one for many
                engine.forward([[1, 2, 3]] * count)
    typed = "token_type_ids" in tokenizer.model_input_names

    def use_graphs(capture: Capture) -> None:
        require_library_code(model)
        engine.encode = EncoderGraphs(kernels, capture, encoder, context=context, typed=typed)

    check.try_graphs(use_graphs)
    engine.tune(command.tune)
    intake = PoolingIntake(
        checkpoint, vocabulary, model.get_input_embeddings().num_embeddings, context
    )
    intake.dimensions = engine.forward([vocabulary.encode("Hello")]).shape[1]  # the canary
    # No KV cache fills the rest of the share. On a GPU, the host's memory is outside the share.
    spare = spec.budget - (0 if spec.device.is_cuda else spec.footprint.share_for(context))
    ready = Ready("pooling", context, None, notes, max_text_bytes=max_text_bytes(context, spare))
    return engine, intake, ready
