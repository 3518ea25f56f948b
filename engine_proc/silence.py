"""A recording for canaries and drills. The router uses it too, so it imports no tensor library."""

import io
import wave


def silent_wav(seconds: int = 1) -> bytes:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(bytes(32000 * seconds))
    return file.getvalue()
