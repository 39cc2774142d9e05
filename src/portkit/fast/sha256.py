"""sha256 of large data: hashlib's, except on the processors where sha256.c is faster."""

import ctypes
import hashlib
import platform
import random
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import zip_longest

from portkit.fast.compiler import compiled

BLOCK = 64
LANES = 2
LARGE = 2**26  # bytes; below this, the kernel doesn't repay loading it
INITIAL = (0x6A09E667, 0xBB67AE85, 0x3C6EF372, 0xA54FF53A, 0x510E527F, 0x9B05688C, 0x1F83D9AB, 0x5BE0CD19)
Chunks = Iterable[memoryview]  # writable, and each valid only until the next is asked for


def lanes(size: int) -> int:
    """How many messages of this size one thread hashes in about the time of one."""
    return LANES if _kernel(size) else 1


def hexdigests(messages: Sequence[Chunks], size: int) -> list[str]:
    """Of at most `lanes(size)` messages."""
    if library := _kernel(size):
        return side_by_side(messages, library)
    digests = [hashlib.sha256() for _ in messages]
    for digest, chunks in zip(digests, messages, strict=True):
        for chunk in chunks:
            digest.update(chunk)
    return [digest.hexdigest() for digest in digests]


def _kernel(size: int) -> ctypes.CDLL | None:
    library = compiled("sha256") if size >= LARGE and platform.machine() == "x86_64" else None
    usable = library and library.sha256_can_run() and not library.sha256_in_hardware()
    return library if usable and _agrees(library) else None


@cache
def _agrees(library: ctypes.CDLL) -> bool:
    """A compiler that we have never met might get it wrong."""
    samples = [memoryview(bytearray(random.Random(count).randbytes(count))) for count in (1500, 3000)]
    expected = [hashlib.sha256(sample).hexdigest() for sample in samples]
    return side_by_side([[sample] for sample in samples], library) == expected


def side_by_side(messages: Sequence[Chunks], library: ctypes.CDLL) -> list[str]:
    if len(messages) > LANES:
        raise ValueError(f"the kernel takes {LANES} messages at most")
    states = [(ctypes.c_uint32 * 8)(*INITIAL) for _ in messages]
    for runs in zip_longest(*map(_padded_blocks, messages), fillvalue=memoryview(b"")):
        pending = list(zip(states, runs, strict=True))
        while pending := [(state, run) for state, run in pending if run]:
            count, pointers = min(len(run) for _, run in pending), ctypes.c_void_p * len(pending)
            library.sha256_blocks(
                pointers(*(ctypes.addressof(state) for state, _ in pending)),
                pointers(*(ctypes.addressof(ctypes.c_char.from_buffer(run)) for _, run in pending)),
                ctypes.c_size_t(len(pending)),
                ctypes.c_size_t(count // BLOCK),
            )
            pending = [(state, run[count:]) for state, run in pending]
    return [struct.pack(">8I", *state).hex() for state in states]


def _padded_blocks(chunks: Chunks) -> Iterator[memoryview]:
    """The message and its padding, in runs of whole blocks."""
    rest, length = bytearray(), 0
    for chunk in chunks:
        length += len(chunk)
        missing = -len(rest) % BLOCK
        rest += chunk[:missing]
        if len(rest) == BLOCK:
            yield memoryview(rest)
            rest = bytearray()
        whole = missing + max(0, len(chunk) - missing) // BLOCK * BLOCK
        yield chunk[missing:whole]
        rest += chunk[whole:]
    yield memoryview(rest + b"\x80" + bytes(-(length + 9) % BLOCK) + struct.pack(">Q", 8 * length))
