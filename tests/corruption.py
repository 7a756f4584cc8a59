"""Seeded corruption of files."""

import contextlib
import random
import tracemalloc

from qcnn_jax.errors import UserError


def generate_mutations(content, count, seed=0):
    """Yields corrupt copies of `content`, mostly altered near the ends, where headers are."""
    rng = random.Random(seed)
    for _ in range(count):
        distance = int(len(content) * rng.random() ** 4)
        offset = rng.choice([distance, len(content) - 1 - distance])
        flipped = bytes([content[offset] ^ 1 << rng.randrange(8)])
        replacement = rng.choice([flipped, flipped, b"", b"\xff" * 4, b"\0" * 4, rng.randbytes(9)])
        end = rng.choice(
            [offset + len(replacement), offset + len(replacement), offset + 1, len(content)]
        )
        yield content[:offset] + replacement + content[end:]


@contextlib.contextmanager
def _limit_peak_memory():
    """Fails if a corrupt header causes a large allocation."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def count_rejections(path, count, check, seed=0):
    """Runs `check` on the intact file and on `count` corrupt copies, and counts its `UserError`s.

    The intact file must pass, so a reader that rejects every input fails the test.
    """
    content, rejection_count = path.read_bytes(), 0
    check()
    with _limit_peak_memory():
        for mutation in generate_mutations(content, count, seed):
            path.write_bytes(mutation)
            try:
                check()
            except UserError:
                rejection_count += 1
    path.write_bytes(content)
    return rejection_count
