"""Gets a request's images, from data URLs or from the hosts that the config allows."""

import binascii
from base64 import b64decode, b64encode
from collections.abc import Sequence
from urllib.parse import unquote

import aiohttp
from yarl import URL

from engine_proc.protocol import RequestError

MAX_IMAGES = 16
MAX_IMAGE_BYTES = 20 << 20
_MAX_TOTAL_BYTES = 40 << 20
_MAX_REDIRECTS = 3
_FETCH_SECONDS = 20


async def load_images(urls: Sequence[str], allowed_hosts: Sequence[str]) -> list[str]:
    """Each file in base64. Raises `RequestError`."""
    if len(urls) > MAX_IMAGES:
        raise _refusal(f"A request may have {MAX_IMAGES} images, and this one has {len(urls)}.")
    images, total = [], 0
    for url in urls:
        data = _decode(url) if url[:5].lower() == "data:" else await _fetch(url, allowed_hosts)
        total += len(data)
        if len(data) > MAX_IMAGE_BYTES or total > _MAX_TOTAL_BYTES:
            raise _too_large()
        images.append(b64encode(data).decode())
    return images


def _decode(url: str) -> bytes:
    header, _, payload = url.partition(",")
    if not header.endswith(";base64"):
        raise _refusal("An image's data URL must start like data:image/png;base64,")
    try:
        return b64decode(unquote(payload) + "==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise _refusal("An image's data URL is not valid base64.") from None


async def _fetch(text: str, allowed_hosts: Sequence[str]) -> bytes:
    timeout = aiohttp.ClientTimeout(total=_FETCH_SECONDS)
    try:
        url = URL(text)
        for _ in range(1 + _MAX_REDIRECTS):
            _check_host(url, allowed_hosts)
            async with aiohttp.request("GET", url, allow_redirects=False, timeout=timeout) as reply:
                if reply.status in (301, 302, 303, 307, 308):
                    url = url.join(URL(reply.headers.get("Location", "")))
                    continue
                if reply.status != 200:
                    raise _refusal(f"An image's URL answered with the status {reply.status}.")
                return await _read(reply)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise _refusal(f"An image could not be fetched: {type(error).__name__}.") from None
    raise _refusal(f"An image's URL redirects more than {_MAX_REDIRECTS} times.")


async def _read(reply: aiohttp.ClientResponse) -> bytes:
    data = bytearray()
    async for chunk in reply.content.iter_chunked(1 << 16):
        data += chunk
        if max(len(data), reply.content_length or 0) > MAX_IMAGE_BYTES:
            raise _too_large()
    return bytes(data)


def _check_host(url: URL, allowed_hosts: Sequence[str]) -> None:
    if url.scheme not in ("http", "https") or not url.host:
        raise _refusal("An image must be given as a data:, http: or https: URL.")
    host = url.host.lower()
    for allowed in (each.lower() for each in allowed_hosts):
        subdomain = allowed.startswith("*.") and host.endswith(allowed[1:])
        if subdomain or allowed in (host, f"{host}:{url.port}"):
            return
    raise _refusal(
        f"Images are not fetched from {host[:200]!r}. Send a data URL, or add the host to "
        "allowed_media_domains."
    )


def _too_large() -> RequestError:
    each, together = MAX_IMAGE_BYTES >> 20, _MAX_TOTAL_BYTES >> 20
    return _refusal(f"An image may have {each} MiB, and a request's images {together} MiB.")


def _refusal(message: str) -> RequestError:
    return RequestError(message, param="messages")
