"""What a model keeps for each sequence, in the terms that the scheduler needs."""

from collections.abc import Callable
from dataclasses import dataclass

from engine_proc.cache.sequence import Sequence


@dataclass(frozen=True, order=True)
class Window:
    """How far back some of the attention layers see."""

    length: int
    chunked: bool = False

    def first_seen(self, position: int) -> int:
        if self.chunked:
            return position // self.length * self.length
        return max(0, position + 1 - self.length)


@dataclass(frozen=True)
class PoolSizes:
    blocks: int  # of the layers that see the whole context
    window_blocks: tuple[int, ...] = ()
    slots: int = 1  # recurrent states, or images for cross-attention

    @property
    def counts(self) -> tuple[int, ...]:
        return (self.blocks, *self.window_blocks, self.slots)


@dataclass(frozen=True)
class CacheLayout:
    block_size: int
    windows: tuple[Window, ...] = ()
    recurrent: bool = False
    image_tokens: int = 0  # the longest bidirectional image, which must fit in one step
    keeps_images: bool = False  # whether a sequence holds its images' features until it ends
    batches: bool = True  # if not, the model keeps its own cache, for one sequence
    variant: Callable[[Sequence], int] | None = None
    """Set if the keys depend on the sequence's length, as with LongRoPE.

    Sequences share cached blocks only if this function gives them the same value.
    """
    variant_length: int = 0  # the length past which `variant` may change

    @property
    def can_repeat_step(self) -> bool:
        """Whether a step that failed halfway has left its sequences' state as it was."""
        return self.batches and not self.recurrent

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def window_blocks(self, window: Window) -> int:
        """The blocks that one sequence needs in order to make progress."""
        return self.blocks_for(window.length + self.image_tokens) + 2

    def sizes(self, tokens: int, slots: int) -> PoolSizes:
        blocks = tokens // self.block_size
        windows = (min(blocks, slots * self.window_blocks(window)) for window in self.windows)
        return PoolSizes(blocks, tuple(windows), slots)

    def trial_sizes(self, blocks: int, slots: int = 1) -> PoolSizes:
        """For dummy steps, which use the same blocks in every pool."""
        return PoolSizes(blocks, (blocks,) * len(self.windows), slots)
