"""OpenAI's request bodies, checked and turned into the engine's requests."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from engine_proc.protocol import Conversation, Generate, Sampling

MAX_CHOICES = 128
MAX_PROMPTS = 256

Count = Annotated[int, Field(ge=0, lt=1 << 63)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
TokenIds = Annotated[list[TokenId], Field(fail_fast=True)]
Stop = Annotated[str, Field(max_length=1000)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

_TEMPLATE_ARGUMENTS = {  # of apply_chat_template itself: a client may only set variables
    *("conversation", "messages", "chat_template", "tokenize", "tools", "padding", "truncation"),
    *("max_length", "return_tensors", "return_dict", "return_assistant_tokens_mask", "self"),
    "tokenizer_kwargs",
}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(Strict):
    include_usage: bool | None = None


class SamplingBody(Strict):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "typical_p": (1,),
        "mirostat": (0,),
        "skip_special_tokens": (True,),
        "include_stop_str_in_output": (False,),
        "response_format": ({"type": "text"},),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar"), ()),
        **dict.fromkeys(("structured_outputs", "grammar", "json_schema"), ()),
        **dict.fromkeys(("bad_words", "allowed_token_ids", "truncate_prompt_tokens"), ([],)),
    }
    """Fields that would change the result, each with the values at which it changes nothing."""

    model: str
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Count | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=1 << 63)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[
        Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = Field(default={}, max_length=4096)
    seed: Annotated[int, Field(ge=-(1 << 63), lt=1 << 64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] = []
    stop_token_ids: Annotated[TokenIds, Field(max_length=1024)] = []
    ignore_eos: bool = False

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, fields: dict[str, Any]) -> dict[str, Any]:
        for name, harmless in cls.unsupported.items():
            if name in fields and fields[name] not in harmless:
                raise ValueError(f"{name} is not supported")
        return fields

    def _sampling(self, max_tokens: int | None, logprobs: int | None) -> Sampling:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        return Sampling(
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=None if self.top_k is None else max(0, self.top_k),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=sorted({int(key): bias for key, bias in self.logit_bias.items()}.items()),
            seed=self.seed,
            max_tokens=max_tokens,
            min_tokens=self.min_tokens,
            ignore_eos=self.ignore_eos,
            stop=[stop for stop in stops if stop],
            stop_token_ids=self.stop_token_ids,
            logprobs=logprobs,
        )

    def _check_lengths(self, max_tokens: int | None, least: int) -> None:
        if max_tokens is not None and max_tokens < max(least, self.min_tokens):
            raise ValueError(f"max_tokens must be at least {least}, and no less than min_tokens")


class CompletionBody(SamplingBody):
    unsupported = SamplingBody.unsupported | {"suffix": ("",), "best_of": (1,)}

    prompt: (
        str
        | TokenIds
        | Annotated[list[str], Field(max_length=MAX_PROMPTS, fail_fast=True)]
        | Annotated[list[TokenIds], Field(max_length=MAX_PROMPTS, fail_fast=True)]
    )
    echo: bool = False
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_lengths(self.max_tokens, least=0 if self.echo else 1)
        return self

    def requests(self) -> list[Generate]:
        prompts: Any = self.prompt
        if isinstance(prompts, str) or not prompts or isinstance(prompts[0], int):
            prompts = [prompts]
        sampling = self._sampling(self.max_tokens, self.logprobs)
        return [Generate(prompt, sampling, self.n, self.echo) for prompt in prompts]


class TextPart(Strict):
    type: Literal["text"]
    text: str


class Message(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)] | None = None
    name: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        content = self.content or ""
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": content if isinstance(content, str) else "\n".join(p.text for p in content),
        }
        return message | ({"name": self.name} if self.name else {})


class ChatBody(SamplingBody):
    unsupported = SamplingBody.unsupported | {
        **dict.fromkeys(("tools", "functions"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("audio", "web_search_options", "chat_template"), ()),
        "modalities": (["text"],),
        "echo": (False,),
    }

    messages: Annotated[list[Message], Field(min_length=1, max_length=16384, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    @field_validator("chat_template_kwargs")
    @classmethod
    def _only_variables(cls, options: dict[str, Any]) -> dict[str, Any]:
        if reserved := _TEMPLATE_ARGUMENTS & set(options):
            raise ValueError(f"{min(reserved)} cannot be set by a request")
        return options

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        self._check_lengths(self.max_tokens, least=1)
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs: true")
        return self

    def requests(self) -> list[Generate]:
        options = dict(self.chat_template_kwargs)
        if self.continue_final_message:
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        elif self.add_generation_prompt is not None:
            options["add_generation_prompt"] = self.add_generation_prompt
        conversation = Conversation([message.for_template() for message in self.messages], options)
        sampling = self._sampling(self.max_tokens, self.top_logprobs if self.logprobs else None)
        return [Generate(conversation, sampling, self.n)]
