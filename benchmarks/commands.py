"""Times whole `qcnn` processes, on the deep quaternion CNN and a directory of JPEG files."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.image_directory import write_image_directory
from benchmarks.measurement import format_config_flags, run_module

_IMAGE_COUNT = 2000


def measure_commands() -> dict[str, Any]:
    """Returns each command's seconds and peak memory, with a cold and then a warm cache."""
    with tempfile.TemporaryDirectory() as root:
        image_directory, workdir_flag = Path(root, "images"), f"--workdir={root}/run"
        write_image_directory(image_directory, _IMAGE_COUNT)

        def run_command(subcommand: str, *arguments: str) -> dict[str, Any]:
            cache = {"XDG_CACHE_HOME": f"{root}/cache"}
            return run_module("qcnn_jax", subcommand, workdir_flag, *arguments, environment=cache)

        overrides = {
            "data.name": "folder",
            "data.dir": image_directory,
            "data.test_fraction": 0.5,
            "data.validation_fraction": 0,
            "data.train_limit": 64,
            "train.epochs": 1,
        }
        run_command("train", "--config=qcnn_cifar10", *format_config_flags(overrides))
        commands = {
            "predict, one image": ("predict", str(image_directory / "0" / "0.jpg")),
            f"predict, {_IMAGE_COUNT} images": ("predict", str(image_directory)),
            f"eval, {_IMAGE_COUNT // 2} images": ("eval",),
        }
        report = {}
        for name, command in commands.items():
            runs = [run_command(*command) for _ in range(2)]
            report[name] = {key: [run[key] for run in runs] for key in ("seconds", "peak_gb")}
            print(f"{name}:", *(f"{run['seconds']:.1f} s" for run in runs), file=sys.stderr)
    return report
