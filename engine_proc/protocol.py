"""The messages between the router and an engine. This module must not import torch.

A frame is a 4-byte big-endian length, followed by the JSON array [message type, fields].
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar, get_args

import orjson
from pydantic import Discriminator, TypeAdapter

from gpu_share.devices import Device
from gpu_share.footprint import Footprint, Kind

MAX_FRAME_BYTES = 128 << 20
MAX_EVENT_FRAME_BYTES = 8 << 20
PART_BYTES = 128 << 10
"""An engine splits its events into frames of about this size, which the router decodes quickly."""


class RequestError(Exception):
    """A request that cannot be answered, in the terms of OpenAI's error object."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.status, self.code, self.param = message, status, code, param
        self.retry_after = retry_after  # seconds

    def fresh(self) -> "RequestError":
        """Returns a copy to raise, so that the stored error never holds a traceback."""
        fields = {name: getattr(self, name) for name in ("status", "code", "param", "retry_after")}
        return RequestError(self.message, **fields)


def wrong_kind(kind: Kind) -> RequestError:
    """Returns the error for a request that a model of this kind cannot answer."""
    what = {
        "generate": "generates text. Use /v1/chat/completions or /v1/completions",
        "embed": "makes embeddings. Use /v1/embeddings",
        "rerank": "ranks documents. Use /v1/rerank or /score",
        "classify": "classifies texts. Use /classify, whose input may also be pairs",
        "transcribe": "turns speech into text. Use /v1/audio/transcriptions",
    }
    return RequestError(f"This model only {what[kind]}.", param="model")


ADAPTER_CHANGED = "adapter_changed"
"""The code of an error after which the router reads the adapters' files again."""


def no_images() -> RequestError:
    return RequestError("This model cannot be given images here.", param="messages")


class ProtocolError(Exception):
    """A frame that is not a message, or a message that is not valid at this point."""


# Regions: the memory that outlives an engine. While it loads, an engine has a second socket. On
# it, a question is an action and a kind, and an answer is one byte. Both may carry descriptors.

MAX_DESCRIPTORS = 250  # Linux sends no more than 253 at once
YES, NO = b"y", b"n"


class RegionAction(IntEnum):
    GET, DROP, PUT = range(3)


class RegionKind(IntEnum):
    WEIGHTS, CACHE = range(2)


# What to load


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A checkpoint's folder, with the size and modification time of each file that matters."""

    folder: str
    stamps: dict[str, tuple[int, int]]
    hub_id: str | None = None  # if it is from the hub; the folder's name is then the commit
    is_gguf: bool = False  # the files are then the parts of one GGUF, in order
    adapter: "Snapshot | None" = None  # if the model is an adapter, and this is its base
    draft: "Snapshot | None" = None  # the model that guesses tokens for this one

    @property
    def folders(self) -> list["Snapshot"]:
        """The adapter's comes first."""
        return [self.adapter, self] if self.adapter else [self]

    @property
    def all_folders(self) -> list["Snapshot"]:
        """Includes those of the draft model."""
        return self.folders + (self.draft.folders if self.draft else [])

    def changed_files(self) -> list[str]:
        files = ((each.folder, *item) for each in self.all_folders for item in each.stamps.items())
        return [name for folder, name, was in files if stamp(Path(folder, name)) != was]


def stamp(path: Path) -> tuple[int, int]:
    try:
        status = path.stat()
    except OSError:
        return (-1, -1)
    return (status.st_size, status.st_mtime_ns)


Headers = dict[str, tuple[str, list[int]]]
"""Each tensor's safetensors type and shape, by name."""

ToolParser = Literal[
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "deepseek_v41",
    "gemma4",
    "glm45",
    "glm47",
    "granite",
    "hermes",
    "inkling",
    "kimi_k2",
    "kimi_k3",
    "lfm2",
    "llama3_json",
    "minimax_m2",
    "minimax_m3",
    "mistral",
    "muse",
    "nemotron_json",
    "olmo3",
    "openai",
    "phi4_mini_json",
    "pythonic",
    "qwen3_coder",
    "seed_oss",
]
"""The names of the forms in `chat/forms.py`. Most are vLLM's names for them."""


@dataclass(frozen=True)
class ModelSpec:
    """A checkpoint, with the settings that decide what it needs."""

    snapshot: Snapshot
    device: Device
    dtype: str
    weight_format: Literal["float", "int8", "int4"]
    max_model_len: int | None
    max_num_seqs: int
    max_num_batched_tokens: int
    trust_remote_code: bool
    chat_template: str | None
    tool_parser: ToolParser | None = field(default=None, kw_only=True)
    speculation: bool = field(default=True, kw_only=True)


@dataclass(frozen=True)
class EngineSpec(ModelSpec):
    """Adds the model's share, and what its dry run found."""

    budget: int
    kind: Kind
    footprint: Footprint
    unbatched: str | None = None
    has_chat_template: bool = False


# What to do


@dataclass(frozen=True, slots=True)
class Sampling:
    """How to choose tokens. A setting left at None takes the checkpoint's default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: list[tuple[int, float]] = field(default_factory=list)
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    ignore_eos: bool = False
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    logprobs: int | None = None  # how many alternatives to report with each token
    prompt_logprobs: int | None = None  # the same for the prompt's tokens, with their ranks
    thinking_budget: int | None = None  # after this many tokens of reasoning, the answer begins


@dataclass(frozen=True, slots=True)
class Conversation:
    """`messages` and `tools` are in the form that transformers' chat templates take."""

    messages: list[dict[str, Any]]
    template_options: dict[str, Any] = field(default_factory=dict)
    images: list[str] = field(default_factory=list)  # files in base64, one for each image part
    tools: list[dict[str, Any]] = field(default_factory=list)
    callable_tools: list[str] = field(default_factory=list)
    must_call: bool = False
    parallel_calls: bool = True
    strict_tools: list[str] = field(default_factory=list)  # their schemas are always enforced
    tool_aliases: dict[str, str] = field(default_factory=dict)  # other names that a model may write
    shows_reasoning: bool = True


@dataclass(frozen=True, slots=True)
class Constraint:
    """What the whole answer must match. A `grammar` is in Lark or in GBNF."""

    syntax: Literal["json_schema", "regex", "choice", "grammar"]
    definition: Any
    param: str = "response_format"  # the field that it came from, for errors
    strict: bool = False  # if not, a schema's keywords that cannot be enforced are left out


@dataclass(frozen=True, slots=True)
class Cut:
    """Shortens an input to so many tokens, or by default to what fits. `side` loses tokens."""

    tokens: int | None = None
    side: Literal["left", "right"] | None = None


@dataclass(frozen=True, slots=True)
class Generate:
    prompt: str | list[int] | Conversation
    sampling: Sampling = field(default_factory=Sampling)
    n: int = 1
    echo: bool = False
    constraint: Constraint | None = None
    cache_salt: str = ""
    cut: Cut | None = None
    truncate: bool = False  # drop a chat's oldest turns, or a prompt's start, if it does not fit
    lowers_max_tokens: bool = False  # to what the context has room for, in place of an error
    kind: Literal["generate"] = "generate"

    @property
    def scores_prompt(self) -> bool:
        echoes_scores = self.echo and self.sampling.logprobs is not None
        return echoes_scores or self.sampling.prompt_logprobs is not None


@dataclass(frozen=True, slots=True)
class Validate:
    """Asks whether a request would be accepted, without running it."""

    request: Generate
    kind: Literal["validate"] = "validate"


@dataclass(frozen=True, slots=True)
class Embed:
    inputs: list[str]
    cut: Cut | None = None
    dimensions: int | None = None
    kind: Literal["embed"] = "embed"
    prompt_name: str | None = None
    input_type: str | None = None


@dataclass(frozen=True, slots=True)
class Rerank:
    query: str
    documents: list[str]
    cut: Cut | None = None
    kind: Literal["rerank"] = "rerank"
    prompt_name: str | None = None


@dataclass(frozen=True, slots=True)
class Classify:
    inputs: list[str]
    seconds: list[str] | None = None  # with these, each input is the first text of a pair
    cut: Cut | None = None
    kind: Literal["classify"] = "classify"
    prompt_name: str | None = None


@dataclass(frozen=True, slots=True)
class Score:
    """Asks for one number for each pair. An embedding model gives the cosine of its vectors."""

    queries: list[str]  # one for all the documents, or one for each
    documents: list[str]
    cut: Cut | None = None
    kind: Literal["score"] = "score"
    prompt_name: str | None = None


Task = Literal["transcribe", "translate"]


@dataclass(frozen=True, slots=True)
class Transcribe:
    audio: str  # a file in base64
    task: Task = "transcribe"
    language: str | None = None  # that is spoken; by default it is detected
    prompt: str = ""
    temperature: float = 0.0
    seed: int | None = None
    timestamps: bool = False  # of segments. A recording of several windows always has them.
    words: bool = False
    logprobs: bool = False
    kind: Literal["transcribe"] = "transcribe"


@dataclass(frozen=True, slots=True)
class Bookmark:
    """All that an engine needs in order to go on with a transcription."""

    seconds: float  # of the whole recording
    frames: int  # of its spectrogram
    peak: float  # the largest value in that
    seek: int = 0  # the frame at which the next window begins
    language: str | None = None  # its code
    language_name: str = ""


@dataclass(frozen=True, slots=True)
class Tokenize:
    prompt: str | Conversation
    add_special_tokens: bool = True  # to a plain text; a chat template writes its own
    kind: Literal["tokenize"] = "tokenize"


@dataclass(frozen=True, slots=True)
class Detokenize:
    ids: list[int]
    kind: Literal["detokenize"] = "detokenize"


@dataclass(frozen=True, slots=True)
class DescribeTokenizer:
    """The answer's text is a JSON object."""

    kind: Literal["describe_tokenizer"] = "describe_tokenizer"


@dataclass(frozen=True, slots=True)
class Upload:
    """A multipart body, as the bytes before and after the model's name, in base64."""

    content_type: str
    before: str
    after: str


@dataclass(frozen=True, slots=True)
class Forward:
    """An HTTP request for an external server. Only a model with a `command` takes it."""

    path: str
    body: dict[str, Any]
    kind: Literal["forward"] = "forward"
    upload: Upload | None = None  # is sent in place of `body`
    query: str = ""  # as it was encoded

    @property
    def generates(self) -> bool:
        return self.path.endswith(("completions", "messages", "responses"))


TokenizerRequest = Tokenize | Detokenize | DescribeTokenizer
PoolingRequest = Embed | Rerank | Classify | Score
Request = Generate | Validate | PoolingRequest | Transcribe | TokenizerRequest | Forward


# Router to engine


@dataclass(frozen=True, slots=True)
class Tune:
    """The settings that can change while an engine runs."""

    threads: int
    max_sequences: int
    watchdog_timeout: float


@dataclass(frozen=True, slots=True)
class Inspect:
    """Asks for a dry run, in place of `Load`. The child answers and exits."""

    spec: ModelSpec
    headers: Headers | None = None  # from the hub, if the weights have not been downloaded
    adapters: dict[str, Snapshot] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class WeightCache:
    folder: str
    size: int


Source = Literal["regions", "files", "private"]
"""Where the weights and the KV cache come from.

`regions` takes what is kept in memory or on disk. `files` trusts none of that, and replaces it.
`private` also makes no region, for a model that writes to its own weights.
"""


@dataclass(frozen=True, slots=True)
class Load:
    spec: EngineSpec
    tune: Tune
    kv_tokens: int | None  # the cache size that the first engine with this spec measured
    fatal_parts: dict[str, str] = field(default_factory=dict)  # see `loading.self_check`
    slots: int | None = None  # measured with `kv_tokens`
    failed_parts: dict[str, str] | None = None  # as the first engine's `Ready` gave them
    source: Source = "regions"
    is_spare: bool = False  # it loads as far as it can beside a live engine, and waits
    weight_cache: WeightCache | None = None  # set by the machine that it runs on
    adapter_bytes: int | None = None  # measured with `kv_tokens`


@dataclass(frozen=True, slots=True)
class TakeOver:
    """Tells a spare that the engine before it is gone. It answers as it would to `Load`."""

    tune: Tune


class Priority(IntEnum):
    """That of a request's key. The lowest value goes first."""

    HIGH, NORMAL, LOW = range(3)


@dataclass(frozen=True, slots=True)
class Submit:
    """Starts a request or resumes it. A ticket is never used twice."""

    ticket: int
    request: Annotated[Request, Discriminator("kind")]
    seed: int
    prompt_ids: list[int] | None
    generated: list[tuple[int, list[int]]]  # each unfinished choice and its tokens so far
    scored: bool  # whether the prompt's logprobs have been delivered
    request_id: str = ""  # for the log
    recompute: bool = False  # use no cached block, since the request is on trial
    delivered: list[str] = field(default_factory=list)  # the events of a relayed stream so far
    weights: str | None = None  # as `Relayed` gave them
    priority: Priority = Priority.NORMAL
    adapter: Snapshot | None = None  # the engine loads it when it is first named
    bookmark: Bookmark | None = None  # of a transcription that has begun


@dataclass(frozen=True, slots=True)
class Abort:
    """The engine answers with `Released`, unless the request has already ended."""

    ticket: int


@dataclass(frozen=True, slots=True)
class Ping:
    pass


# Engine to router


@dataclass(frozen=True, slots=True)
class Inspected:
    kind: Kind
    footprint: Footprint
    runner: str | None  # None for a model with its own code, which a dry run does not run
    unbatched: str | None  # why it must run one sequence at a time
    notes: list[str]
    has_chat_template: bool = False


@dataclass(frozen=True, slots=True)
class Checking:
    """Names the kernel or other part that a loading engine is testing; None once it has passed."""

    part: str | None


PrefillForm = Literal["plain", "flagged"]
"""A last turn of the assistant, or that with `continue_final_message`. A prompt is just longer."""


@dataclass(frozen=True, slots=True)
class Abilities:
    """What an external server has shown that it can do on one route."""

    takes_seed: bool = False
    takes_options: bool = False  # `stream_options`
    prefill: PrefillForm | None = None  # how it is asked to continue an answer, if it can
    echoes: bool = False  # its answer begins with the prefill
    trims: bool = False  # it drops the white space at the prefill's end
    counts_prefill: bool = False  # its usage tells how many tokens the prefill has
    keeps_reasoning: bool = False  # a prefill may have reasoning before its text


@dataclass(frozen=True, slots=True)
class Probed:
    weights: str  # changes with the files of weights that its arguments name
    routes: dict[str, Abilities]

    def continuing(self) -> list[str]:
        return [path for path, can in self.routes.items() if can.prefill]


@dataclass(frozen=True, slots=True)
class Ready:
    runner: str
    max_model_len: int | None  # None for an external server
    kv_tokens: int | None  # None for a model with no cache of ours
    notes: list[str]
    kind: Kind | None = None  # for an external server, the kind that was detected
    max_text_bytes: int = MAX_FRAME_BYTES  # the largest request that it has the memory to decode
    takes_images: bool = False  # if so, a request's images do not count towards that size
    slots: int | None = None  # see `Footprint.bytes_per_slot`
    failed_parts: dict[str, str] = field(default_factory=dict)  # in its self-check, and how
    shared_bytes: int = 0  # of the weights, if they are in a region
    keeps_cache: bool = False  # whether the next engine will find this one's KV cache
    probed: Probed | None = None  # for an external server
    memory: list[int] = field(default_factory=list)  # that server's, on each of its devices
    adapter_bytes: int = 0  # the part of its share that holds adapters
    takes_audio: bool = False  # as `takes_images`


@dataclass(frozen=True, slots=True)
class Refused:
    """The model cannot be loaded, and another try would end the same way."""

    message: str
    files_changed: bool = False
    needs_own_weights: bool = False  # it can load once a copy of its own has been reserved


@dataclass(frozen=True, slots=True)
class Crashed:
    """An engine sends this when it meets an exception, and then exits."""

    message: str
    traceback: str


@dataclass(frozen=True, slots=True)
class Accepted:
    ticket: int
    prompt_tokens: int
    prompt_ids: list[int]  # empty unless the request is to generate from text
    prompt_text: str  # empty unless the request has `echo`


@dataclass(frozen=True, slots=True)
class Answered:
    """The whole result of a request that generates nothing."""

    ticket: int
    prompt_tokens: int
    vectors: list[str] = field(default_factory=list)  # little-endian float32 in base64
    ids: list[int] = field(default_factory=list)
    text: str = ""  # for a classifier, its labels as a JSON array


@dataclass(frozen=True, slots=True)
class Fragment:
    """A part of a long field of the `Accepted` or `Answered` that follows it on the pipe.

    The router's channel joins the parts, so the rest of the router never sees one.
    """

    ids: list[int] = field(default_factory=list)
    vectors: list[str] = field(default_factory=list)
    text: str = ""


@dataclass(frozen=True, slots=True)
class Rejected:
    ticket: int
    message: str
    status: int
    code: str | None
    param: str | None

    @staticmethod
    def of(ticket: int, error: RequestError) -> "Rejected":
        return Rejected(ticket, error.message, error.status, error.code, error.param)


@dataclass(frozen=True, slots=True)
class Released:
    ticket: int


@dataclass(frozen=True, slots=True)
class Candidate:
    text: str
    utf8: list[int]
    logprob: float | None  # None for a prompt's first token
    id: int | None = None  # None if another server sent it


@dataclass(frozen=True, slots=True)
class Logprob:
    """The chosen token's text is what it adds to the whole text, which may be nothing."""

    chosen: Candidate
    top: list[Candidate]
    rank: int | None = None  # of the chosen token, from 1; only for `Sampling.prompt_logprobs`
    withheld: int = 0  # the characters up to here that may yet be cut off by a stop string


@dataclass(frozen=True, slots=True)
class Scored:
    """A part of a prompt's logprobs. The parts come in order, before the first token."""

    ticket: int
    prompt_logprobs: list[Logprob]
    is_last: bool = True


@dataclass(frozen=True, slots=True)
class Preparing:
    """The engine has finished one more piece of work on a request, so it is slow, not hung."""

    ticket: int


@dataclass(frozen=True, slots=True)
class Scheduled:
    """Comes before a step, if requests have entered the batch or have been put out of it."""

    started: list[int]  # tickets. One that is in both lists has had some choices preempted.
    preempted: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class CallPiece:
    """A part of a tool call. The `arguments` of a call's pieces join to a JSON object.

    If the model breaks off or leaves its form, the last piece has `as_text`, which is all that the
    model wrote of the call, and the arguments stay incomplete.
    """

    name: str  # only in the first piece
    arguments: str
    is_last: bool = True
    as_text: str = ""


class Delta(NamedTuple):
    """One token and its new text. The text may lag, because a character can span tokens.

    It is a tuple, and an array on the pipe, because a step sends hundreds of them.
    """

    ticket: int
    choice: int
    index: int  # type: ignore[assignment]  # among the choice's tokens
    token: int | None  # None when no token was asked for
    text: str
    finish_reason: Literal["stop", "length", "tool_calls"] | None = None
    logprob: Logprob | None = None
    cached_tokens: int = 0  # of the prompt; set on a choice's first token
    reasoning: str = ""
    calls: tuple[CallPiece, ...] = ()
    stop_string: str | None = None  # the one that ended the choice


@dataclass(slots=True)
class Stepped:
    deltas: list[Delta]
    guessed: int = 0  # tokens, in speculative decoding
    accepted: int = 0  # how many of those were right


@dataclass(frozen=True, slots=True)
class Word:
    word: str
    start: float  # seconds
    end: float


@dataclass(frozen=True, slots=True)
class Segment:
    """A stretch of speech. The last three fields measure the whole window that it is in."""

    seek: int  # the frame at which that window begins
    start: float  # seconds
    end: float
    text: str
    tokens: list[int]
    words: list[Word]
    logprobs: list[Candidate] = field(default_factory=list)
    avg_logprob: float | None = None
    compression_ratio: float | None = None
    no_speech_prob: float | None = None


@dataclass(frozen=True, slots=True)
class Transcribed:
    """Comes once when a window has been encoded, and again with its text."""

    ticket: int
    bookmark: Bookmark
    segments: list[Segment] = field(default_factory=list)
    tokens: int = 0  # that were generated
    is_last: bool = False


@dataclass(frozen=True, slots=True)
class Relayed:
    """An external server's whole answer, or some events of its stream, ready to be sent on."""

    ticket: int
    data: str
    streamed: bool
    tokens: int = 0  # how many it adds to the answer
    prompt_tokens: int = 0  # 0 until the server reports them
    finish_reason: str | None = None  # set on the last part
    status: int = 200
    media_type: str | None = None  # of a whole answer that is not JSON; `data` is then in base64
    weights: str | None = None  # see `Probed`
    can_continue: bool = False  # if the stream stopped here, it would not have to be written again


@dataclass(frozen=True, slots=True)
class Pong:
    memory_used: int
    cache_used: float | None = None  # the part of the KV cache that open requests hold
    further_memory: list[int] = field(default_factory=list)  # on an external server's other GPUs


Command = Inspect | Load | TakeOver | Tune | Submit | Abort | Ping
_Progress = Preparing | Accepted | Scheduled | Rejected | Released
_Output = Answered | Scored | Stepped | Transcribed | Relayed
Event = Inspected | Checking | Ready | Refused | Crashed | Pong | _Progress | _Output

Message = TypeVar("Message")


def encode(message: Command | Event | Fragment) -> bytes:
    return orjson.dumps([type(message).__name__, message], default=tuple)


def encode_in_parts(event: Event) -> Iterator[bytes]:
    """Yields an event's frames. Most events have one."""
    most_ids = PART_BYTES // 8
    if isinstance(event, Answered):
        if len(event.ids) > most_ids or sum(map(len, (event.text, *event.vectors))) > PART_BYTES:
            yield from _fragments(event.ids, event.vectors, event.text)
            event = replace(event, ids=[], vectors=[], text="")
    elif isinstance(event, Accepted) and (
        len(event.prompt_ids) > most_ids or len(event.prompt_text) > PART_BYTES
    ):
        yield from _fragments(event.prompt_ids, [], event.prompt_text)
        event = replace(event, prompt_ids=[], prompt_text="")
    frame = encode(event)
    halves = _halves(event) if len(frame) > PART_BYTES else ()
    if not halves:
        yield frame
    for half in halves:
        yield from encode_in_parts(half)


def _fragments(ids: list[int], vectors: list[str], text: str) -> Iterator[bytes]:
    vector_bytes = max(map(len, vectors), default=1)
    fields: list[tuple[str, Any, int]] = [
        ("ids", ids, 8),
        ("vectors", vectors, vector_bytes),
        ("text", text, 4),
    ]
    for name, items, item_bytes in fields:
        count = max(1, PART_BYTES // item_bytes)
        for start in range(0, len(items), count):
            yield encode(Fragment(**{name: items[start : start + count]}))


def _halves(event: Event) -> tuple[Event, ...]:
    match event:
        case Stepped(deltas) if middle := len(deltas) // 2:
            return replace(event, deltas=deltas[:middle]), Stepped(deltas[middle:])
        case Scored(ticket, scores, is_last) if middle := len(scores) // 2:
            return Scored(ticket, scores[:middle], False), Scored(ticket, scores[middle:], is_last)
    return ()


def join_fragments(fragments: list[Fragment], event: Event) -> Event:
    """Restores the event that `encode_in_parts` split. Raises `ProtocolError`."""
    ids: list[int] = []
    for fragment in fragments:
        ids += fragment.ids
    text = "".join(fragment.text for fragment in fragments)
    if isinstance(event, Accepted):
        return replace(event, prompt_ids=ids, prompt_text=text)
    if isinstance(event, Answered):
        return replace(event, ids=ids, vectors=[v for f in fragments for v in f.vectors], text=text)
    raise ProtocolError(f"fragments before {type(event).__name__}")


class Decoder(Generic[Message]):
    def __init__(self, union: object) -> None:
        self._types = {kind.__name__: TypeAdapter(kind) for kind in get_args(union)}

    def __call__(self, frame: bytes | bytearray) -> Message:
        """Raises `ProtocolError`, whose text never quotes the frame: it may hold a prompt."""
        try:
            name, fields = orjson.loads(frame)
            message: Message = self._types[name].validate_python(fields)
        except (ValueError, TypeError, KeyError):
            raise ProtocolError(f"a malformed frame of {len(frame)} bytes") from None
        return message


decode_command = Decoder[Command](Command)
decode_event = Decoder[Event | Fragment](Event | Fragment)
