"""The figures of `docs/results.md`, from `results/index.toml` and the runs that it lists."""

import csv
import json
import statistics
import tomllib
from pathlib import Path
from typing import Any

from benchmarks.pages.tables import RESULTS, Table
from qcnn_jax.config import load_config, validate_config
from qcnn_jax.config.command_line import format_overrides

# The other sources of data need no `data.dir`.
_OWN_DATA = ("auto", "csv", "folder", "npz")
_METRIC_FORMATS = {
    "mean_iou": "{:.2%} mean IoU",
    "angle_degrees": "{:.2f}°",
    "accuracy": "{:.2%}",
    "psnr": "{:.2f} dB",
}


def _index() -> dict[str, Any]:
    return tomllib.loads((RESULTS / "index.toml").read_text(encoding="utf-8"))


def _read_csv(path: Path) -> Table:
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def _command(preset: str, saved: dict[str, Any]) -> str:
    """Names every setting in which the run differs from the preset as it is today."""
    config = validate_config(saved)
    free = {"seed"} | ({"data.dir"} if config.data.name not in _OWN_DATA else set())
    flags = format_overrides(config, load_config(preset))
    return " ".join([f"qcnn train --config={preset}", *(flags[k] for k in flags if k not in free)])


def _mean(results: list[dict[str, Any]], split: str) -> str:
    for metric, form in _METRIC_FORMATS.items():
        if (key := f"{split}_{metric}") in results[0]:
            return form.format(statistics.fmean(result[key] for result in results))
    return ""


def _run_row(entry: dict[str, Any]) -> dict[str, str]:
    preset = entry["preset"]
    folder = RESULTS / entry.get("folder", preset.replace(":", "_"))
    paths = sorted(folder.rglob("result.json"))
    results = [json.loads(path.read_bytes()) for path in paths]
    command = _command(preset, json.loads(paths[0].with_name("config.json").read_bytes()))
    # Rows of one preset would otherwise share its default workdir.
    command += f" --workdir=runs/{folder.name}" * ("folder" in entry)
    minutes, is_timed = results[0]["wall_seconds"] / 60, entry.get("timed", True)
    return {
        "Network": entry["name"],
        "Parameters": f"{results[0]['parameters']:,}",
        "Published": entry.get("published", ""),
        "Ours": f"**{_mean(results, 'test')}**",
        "Validation": _mean(results, "validation"),
        "Epochs": str(results[0]["epochs"]),
        "Seeds": str(len(results)),
        "Minutes": f"{minutes:.{int(minutes < 10)}f}" if is_timed else "",
        "Hardware": entry.get("hardware", _index()["hardware"]) if is_timed else "",
        "Command": f"`{command}`",
    }


def _interval(row: dict[str, str], column: str, sign: str = "") -> str:
    if not row[f"{column}_mean"]:
        return ""
    mean, high = (100 * float(row[f"{column}_{end}"]) for end in ("mean", "high"))
    return f"{mean:{sign}.2f} ± {high - mean:.2f}"


def _study_rows(entry: dict[str, Any]) -> Table:
    rows = _read_csv(RESULTS / entry["folder"] / "comparison.csv")
    return [
        {
            "Variant": name,
            "Parameters": f"{int(row['parameters']):,}",
            "Million multiply-adds": f"{int(row['multiply_adds']) / 1e6:.1f}",
            "Test accuracy, %": _interval(row, "test"),
            "Difference": _interval(row, "difference", "+"),
            "Verdict": row["verdict"],
        }
        for name, row in zip(entry["names"], rows, strict=True)
        if name
    ]


def tables() -> dict[str, Table]:
    """Returns each table by its name in the index, without the columns that it leaves empty."""
    index = _index()
    found = {name: [*map(_run_row, entries)] for name, entries in index["runs"].items()}
    for name, entries in index["studies"].items():
        found[name] = [row for entry in entries for row in _study_rows(entry)]
    return {
        name: [{key: row[key] for key in row if any(r[key] for r in rows)} for row in rows]
        for name, rows in found.items()
    }


def curves() -> dict[str, Any]:
    """Returns the arguments of `charts.draw_learning_curves` for the run named in the index."""
    entry = _index()["curve"]
    rows = _read_csv(RESULTS / entry.pop("file"))
    for split in ("train", "test"):
        scores = ((int(row["epoch"]), row[f"{split}_accuracy"]) for row in rows)
        entry[split] = [(epoch, 100 * float(score)) for epoch, score in scores if score]
    return entry
