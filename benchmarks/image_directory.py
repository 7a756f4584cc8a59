"""Times training from a directory of JPEG files against arrays in memory. Requires Linux."""

import argparse
import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.measurement import format_config_flags, run_module

_IMAGE_SHAPE = (64, 64, 3)


def write_image_directory(root: Path, image_count: int) -> None:
    """Writes random JPEG images to ten class directories under `root`."""
    rng = np.random.default_rng(0)
    for index in range(image_count):
        class_directory = root / str(index % 10)
        class_directory.mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=_IMAGE_SHAPE, dtype=np.uint8)
        Image.fromarray(pixels).save(class_directory / f"{index}.jpg")


@contextlib.contextmanager
def _evict_page_cache(cache_directory: Path) -> Iterator[None]:
    """Evicts the decoded images from the page cache every 0.2 s, as if they exceeded memory."""
    done = threading.Event()

    def evict_pages() -> None:
        while not done.wait(0.2):
            for path in cache_directory.glob("**/*.pixels"):
                with path.open("rb") as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    thread = threading.Thread(target=evict_pages)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _measure_source(root: Path, source: str, path: str, image_count: int) -> dict[str, float]:
    """Trains `photos` at a quarter of its width, which makes data loading a larger share."""
    overrides = {
        "data.name": source,
        "data.dir": root / path,
        "data.cache_dir": root / "cache",
        "data.train_limit": image_count,
        "data.test_limit": 32,
        "model.width": 0.25,
        "train.epochs": 1,
    }
    flags = format_config_flags(overrides)
    flags += ["--config=photos", f"--workdir={tempfile.mkdtemp(dir=root)}"]
    result = run_module("qcnn_jax", "train", *flags)
    return {key: result[key] for key in ("images_per_second", "peak_gb", "first_step_seconds")}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.image_directory", description=__doc__
    )
    parser.add_argument("--images", type=int, default=10_000, help="size of the small dataset")
    count = parser.parse_args().images
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        write_image_directory(root / "small", count)
        write_image_directory(root / "large", 10 * count)
        pixels = np.random.default_rng(0).integers(256, size=(count, *_IMAGE_SHAPE), dtype=np.uint8)
        np.savez(root / "arrays.npz", x=pixels, y=np.arange(count) % 10)
        report = {
            f"{count} in memory": _measure_source(root, "npz", "arrays.npz", count),
            f"{count} in a directory": _measure_source(root, "folder", "small", count),
            f"{10 * count} in a directory": _measure_source(root, "folder", "large", count),
        }
        with _evict_page_cache(root / "cache"):
            report[f"{10 * count} read from disk"] = _measure_source(root, "folder", "large", count)
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
