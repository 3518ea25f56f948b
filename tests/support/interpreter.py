"""Adjusts Triton's interpreter for the tests."""

from dataclasses import replace
from functools import cache, partial

from triton.runtime import interpreter


def adjust():
    """Spares it two kinds of work that change no result, and that take half of its time."""
    builder = interpreter.interpreter_builder
    # It would test each integer operation for overflow, and then discard the answer.
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It would patch the whole language again at each call of a helper. Once a launch is enough.
    interpreter._patch_lang = cache(interpreter._patch_lang)
    launch = interpreter.GridExecutor.__call__

    def launch_afresh(*args, **kwargs):
        interpreter._patch_lang.cache_clear()
        return launch(*args, **kwargs)

    interpreter.GridExecutor.__call__ = launch_afresh
    interpreter._patch_lang_tensor = partial(_patch_index, interpreter._patch_lang_tensor)


def _patch_index(patch, tensor, scope):
    """Triton 3.6's interpreter makes a loop's bound an integer in a way that NumPy 2.5 refuses."""
    patch(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))
