"""The bodies of embedding and rerank requests."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from engine_proc.protocol import Cut, Embed, Rerank
from router.schemas.checking import Items, Strict
from router.schemas.inputs import InputBody

MAX_INPUTS = 2048


class _PoolingBody(InputBody):
    unsupported = {
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query", "max_chunks_per_doc"), (0,)),
        **dict.fromkeys(("normalize", "add_special_tokens", "use_activation"), (True,)),
        **dict.fromkeys(("rank_fields", "instruction", "messages"), ()),
        "chat_template_kwargs": ({},),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }

    truncate: bool = False
    prompt_name: str | None = None

    @property
    def cut(self) -> Cut | None:
        return super().cut or (Cut(side=self.truncation_side) if self.truncate else None)


class EmbeddingBody(_PoolingBody):
    input: Annotated[Items[str], Field(min_length=1, max_length=MAX_INPUTS)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1, lt=1 << 31)] | None = None
    input_type: str | None = None

    @field_validator("input", mode="before")
    @classmethod
    def _texts(cls, value: Any) -> Any:
        if isinstance(value, list) and value and isinstance(value[0], int | list):
            raise ValueError(
                "send text, not token ids, which may be another tokenizer's. With LangChain's "
                "OpenAIEmbeddings, set check_embedding_ctx_length=False."
            )
        return [value] if isinstance(value, str) else value

    def request(self) -> Embed:
        return Embed(
            self.input,
            self.cut,
            self.dimensions,
            prompt_name=self.prompt_name,
            input_type=self.input_type,
        )


class _Document(Strict):
    text: str


class RerankBody(_PoolingBody):
    query: str
    documents: Annotated[Items[str | _Document], Field(min_length=1, max_length=MAX_INPUTS)]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = True

    def request(self) -> Rerank:
        texts = [each if isinstance(each, str) else each.text for each in self.documents]
        return Rerank(self.query, texts, self.cut, prompt_name=self.prompt_name)
