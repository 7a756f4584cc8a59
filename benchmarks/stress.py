"""Runs `qcnn train` under SIGKILL, a full disk and corrupted checkpoints, and counts the outcomes.

python -m benchmarks.stress [--kills=30] [--damages=10] [--seed=0] [--small_disk=DIRECTORY]
"""

import argparse
import collections
import functools
import json
import os
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from orbax.checkpoint import v1 as ocp
from PIL import Image

from benchmarks.measurement import format_config_flags

_TIMEOUT_SECONDS = 300
_EPOCHS = 12
_OVERRIDES = {
    "model.name": "shallow_cnn",
    "model.width": 0.125,
    "model.norm": "batch",
    "data.name": "folder",
    "data.image_size": 16,
    "train.epochs": _EPOCHS,
    "train.batch_size": 32,
    "logging.checkpoint_seconds": 0,
}


def check_condition(condition: object, failure_message: str) -> None:
    if not condition:
        raise SystemExit(f"FAILED: {failure_message}")


def read_files(directory: Path) -> list[bytes]:
    return sorted(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def list_checkpoint_steps(workdir: Path) -> list[int]:
    return sorted(int(path.name) for path in workdir.glob("checkpoints/*") if path.name.isdecimal())


def find_latest_checkpoint(workdir: Path) -> Path:
    return workdir / "checkpoints" / str(list_checkpoint_steps(workdir)[-1])


def read_final_state(workdir: Path) -> tuple[list[bytes], bytes]:
    """Returns the bytes of the last checkpoint's arrays and of `metrics.jsonl`."""
    arrays = jax.tree.leaves(ocp.load(find_latest_checkpoint(workdir)))
    return [array.tobytes() for array in arrays], (workdir / "metrics.jsonl").read_bytes()


def wait_for_exit(process: subprocess.Popen[str], status: int = 0, message: str = "") -> str:
    """Checks that `process` exits with `status` and `message` and no traceback. Returns stderr."""
    try:
        stderr = process.communicate(timeout=_TIMEOUT_SECONDS)[1]
    finally:
        process.kill()
    check_condition(
        process.returncode == status and message in stderr and "Traceback" not in stderr,
        f"status {process.returncode}\n{stderr}",
    )
    return stderr


class Harness:
    """A directory of images, and the final state of an uninterrupted reference run on them."""

    def __init__(self, root: Path, seed: int) -> None:
        self.root, self.rng = root, random.Random(seed)
        pixels = np.random.default_rng(seed).integers(256, size=(1000, 96, 96, 3), dtype=np.uint8)
        for index, image in enumerate(pixels):
            class_directory = root / "images" / f"class{index % 3}"
            class_directory.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(class_directory / f"{index}.png")
        wait_for_exit(self.start_training(root / "reference"))
        self.expected_state = read_final_state(root / "reference")

    def start_training(
        self, workdir: Path, overrides: dict[str, Any] | None = None, **popen_options: Any
    ) -> subprocess.Popen[str]:
        paths = {"data.dir": self.root / "images", "data.cache_dir": self.root / "cache"}
        flags = format_config_flags(_OVERRIDES | paths | (overrides or {}))
        return subprocess.Popen(
            [sys.executable, "-m", "qcnn_jax", "train", f"--workdir={workdir}", *flags],
            env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(self.root / "programs")},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            **popen_options,
        )

    def resume_and_verify(self, workdir: Path, overrides: dict[str, Any] | None = None) -> str:
        """Finishes a run, checks that it equals the reference bitwise, and returns its stderr."""
        stderr = wait_for_exit(self.start_training(workdir, overrides))
        check_condition(
            read_final_state(workdir) == self.expected_state,
            f"{workdir} differs from the reference run",
        )
        return stderr


def inject_kills(harness: Harness, count: int) -> dict[str, int]:
    """Sends SIGKILL during image decoding, during a checkpoint save, and at random times."""
    workdir, cache = harness.root / "killed", harness.root / "killed_cache"
    overrides, kill_counts = {"data.cache_dir": cache}, collections.Counter[str]()

    def stat_files(directory: Path, pattern: str) -> set[tuple[Path, int]]:
        try:
            return {(path, path.stat().st_mtime_ns) for path in directory.glob(pattern)}
        except FileNotFoundError:
            return set()

    # A phase -> a set that gains an element when the phase starts, and the kill's maximum delay.
    phases: dict[str, tuple[Callable[[], set[Any]], float]] = {
        "decoding": (functools.partial(stat_files, cache, "decoded/*/*.pixels"), 0.2),
        "saving": (functools.partial(stat_files, workdir, "checkpoints/*tmp"), 0.06),
        "any": (lambda: {time.monotonic()}, 10.0),
    }
    while kill_counts.total() < count:
        is_early = kill_counts.total() < count // 4
        phase = "decoding" if is_early else harness.rng.choice(["saving", "any"])
        if phase == "decoding" and list(cache.glob("decoded/*/*.npz")):
            shutil.rmtree(cache)  # Decoding finished before the previous kill.
        get_markers, max_delay = phases[phase]
        initial_markers, latest_step = get_markers(), list_checkpoint_steps(workdir)[-1:]
        process = harness.start_training(workdir, overrides)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            if get_markers() - initial_markers:
                break
            time.sleep(0.002)
        time.sleep(harness.rng.uniform(0, max_delay))
        process.kill()
        killed = process.wait() == -signal.SIGKILL
        stderr = wait_for_exit(process, -signal.SIGKILL if killed else 0)
        check_condition(not re.search("damaged|corrupt", stderr), "a kill corrupted a checkpoint")
        check_condition(
            list_checkpoint_steps(workdir)[-1:] >= latest_step, "a kill lost a checkpoint"
        )
        kill_counts[phase] += killed
        if (workdir / "result.json").exists():
            harness.resume_and_verify(workdir, overrides)
            shutil.rmtree(workdir)
    harness.resume_and_verify(workdir, overrides)
    return dict(kill_counts)


def inject_full_disk(harness: Harness, small_disk: Path | None) -> str:
    """Fills `small_disk` after the first epoch, or limits the file size. Returns the error."""
    with tempfile.TemporaryDirectory(dir=small_disk or harness.root) as directory:
        workdir, filler = Path(directory, "run"), Path(directory, "filler")
        wait_for_exit(harness.start_training(workdir, {"train.epochs": 1}))
        expected_files, set_limit = read_files(workdir / "checkpoints"), None
        if small_disk:
            free_bytes = shutil.disk_usage(directory).free
            check_condition(free_bytes < 2**28, "--small_disk has 256 MiB or more free")
            filler.write_bytes(bytes(free_bytes - 2**15))
        else:
            set_limit = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, (2**14, 2**14))
        process = harness.start_training(workdir, preexec_fn=set_limit)
        stderr = wait_for_exit(process, status=1, message="Could not save")
        check_condition(
            read_files(workdir / "checkpoints") == expected_files,
            "a failed save changed a checkpoint",
        )
        filler.unlink(missing_ok=True)
        harness.resume_and_verify(workdir)
    return stderr.splitlines()[-2].replace(directory, "")


def inject_corruption(harness: Harness, count: int) -> dict[str, int]:
    """Flips a bit in, truncates or deletes one file of the latest checkpoint, `count` times."""
    source, outcome_counts = harness.root / "unfinished", collections.Counter[str]()
    wait_for_exit(harness.start_training(source, {"train.epochs": _EPOCHS - 1}))
    for index in range(count):
        workdir = shutil.copytree(source, harness.root / f"corrupted{index}")
        latest = find_latest_checkpoint(workdir)
        files = sorted(path for path in latest.rglob("*") if path.is_file() and path.stat().st_size)
        path = harness.rng.choice(files)
        content = bytearray(path.read_bytes())
        offset = harness.rng.randrange(len(content))
        content[offset] ^= 1 << harness.rng.randrange(8)
        path.write_bytes(content[:offset] if index % 3 == 1 else content)
        if index % 3 == 2:
            path.unlink()
        expected_files = read_files(latest)
        if fell_back := "Falling back" in harness.resume_and_verify(workdir):
            check_condition(
                read_files(latest.with_suffix(".damaged")) == expected_files,
                "a corrupt checkpoint was not preserved",
            )
        outcome_counts["fell back" if fell_back else "harmless"] += 1
    return dict(outcome_counts)


def run_cache_race(harness: Harness, count: int = 3) -> int:
    """Starts `count` concurrent runs on an empty cache. Returns how many decoded the images."""
    workdirs = [harness.root / f"race{index}" for index in range(count)]
    overrides = {"data.cache_dir": harness.root / "race_cache"}
    processes = [harness.start_training(workdir, overrides) for workdir in workdirs]
    decoder_count = sum("Decoding" in wait_for_exit(process) for process in processes)
    check_condition(
        all(read_final_state(workdir) == harness.expected_state for workdir in workdirs),
        "a concurrent run differs from the reference run",
    )
    return decoder_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="number of SIGKILL signals")
    parser.add_argument("--damages", type=int, default=10, help="number of corrupted checkpoints")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small_disk", type=Path, help="a file system of a few MB, to be filled")
    options, start = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as root:
        harness = Harness(Path(root), options.seed)
        scenarios = {
            "full_disk": lambda: inject_full_disk(harness, options.small_disk),
            "decoders_in_a_race_of_3": lambda: run_cache_race(harness),
            "damages": lambda: inject_corruption(harness, options.damages),
            "kills": lambda: inject_kills(harness, options.kills),
            "seconds": lambda: round(time.monotonic() - start),
        }
        for name, scenario in scenarios.items():
            print(json.dumps({name: scenario()}), flush=True)


if __name__ == "__main__":
    main()
