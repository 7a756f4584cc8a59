"""The tables of `docs/speed.md`, from the benchmark's output."""

import functools
import json
from typing import Any

from benchmarks.measurement import COMPILED, EAGER, QCNN_JAX
from benchmarks.pages.tables import RESULTS, Table
from benchmarks.workloads import ABLATIONS, BFLOAT16_WORKLOAD, WORKLOADS, Workload

_IMPLEMENTATIONS = {"qcnn-jax": QCNN_JAX, "PyTorch, eager": EAGER, "`torch.compile`": COMPILED}
_LAYER_VARIANTS = {
    "In `jit`": "jit",
    "In `scan`": "scan",
    "`ops`, no `jit`": "ops",
    "`nn`, no `jit`": "nn",
}


@functools.cache
def _load_report() -> dict[str, Any]:
    return json.loads((RESULTS / "benchmark.json").read_bytes())


def _get_measured_workloads(suffix: str = "") -> dict[str, Workload]:
    """Returns the workloads that the report has, by the name of their suite with `suffix`."""
    suites = {suite + suffix: workload for suite, workload in WORKLOADS.items()}
    return {suite: workload for suite, workload in suites.items() if suite in _load_report()}


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _build_training_table() -> Table:
    names = {suite: f"`{workload.preset}`" for suite, workload in _get_measured_workloads().items()}
    names["qcnn_bfloat16"] = f"`{BFLOAT16_WORKLOAD.preset}` in bfloat16"
    return [
        {
            "Preset": name,
            "Batch": str(row["batch_size"]),
            **{
                heading: _format_number(row["images_per_second"][key])
                for heading, key in _IMPLEMENTATIONS.items()
            },
            "Speedup": f"**{row['ratio']:.2f}**",
            "Peak GB: qcnn-jax, eager": "{:.1f}, {:.1f}".format(*row["peak_gb"].values()),
            "Seconds to the first step": f"{row['first_step_seconds']:.0f}",
        }
        for suite, name in names.items()
        for row in _load_report()[suite]["training"]
    ]


def _build_inference_table() -> Table:
    suites = {
        workload.preset: _load_report()[suite]
        for suite, workload in _get_measured_workloads("_inference").items()
    }
    return [
        {
            "Preset": f"`{preset}`",
            "Batch": size,
            **{
                heading: _format_number(suite[key][size]["ms"])
                for heading, key in _IMPLEMENTATIONS.items()
            },
            "Speedup": f"**{ratio:.2f}**",
            "Seconds for the first call": f"{suite[QCNN_JAX][size]['first_call_seconds']:.1f}",
        }
        for preset, suite in suites.items()
        for size, ratio in suite["ratios"].items()
    ]


def _build_commands_table() -> Table:
    return [
        {
            "Command": name,
            "Seconds, cold cache": f"{row['seconds'][0]:.1f}",
            "Seconds, warm cache": f"{row['seconds'][1]:.1f}",
            "Peak GB": f"{max(row['peak_gb']):.1f}",
        }
        for name, row in _load_report()["commands"].items()
    ]


def _build_layers_table() -> Table:
    return [
        {
            "Layer, input to output channels": row["layer"],
            "PyTorch, ms": _format_number(min(row["torch_ms"].values())),
            **{
                heading: f"{row['ratios'][variant]:.2f}"
                for heading, variant in _LAYER_VARIANTS.items()
            },
            "Over the real layer": f"{row['ms']['real'] / row['ms']['jit']:.2f}",
        }
        for row in _load_report()["layers"]
    ]


def _build_attention_table() -> Table:
    return [
        {
            "Layer": row["layer"],
            "qcnn-jax, ms": _format_number(row["ms"]),
            "PyTorch, ms": _format_number(min(row["torch_ms"].values())),
            "Speedup": f"**{row['ratio']:.2f}**",
        }
        for row in _load_report().get("attention", [])
    ]


def _build_sweep_table() -> Table:
    sweep = _load_report()["sweep"]
    ratios = {name.capitalize(): f"{sweep[name]:.2f}" for name in ("median", "best", "worst")}
    sample = {"Seed": str(sweep["seed"]), "Shapes": str(len(sweep["shapes"]))}
    return [sample | ratios | {"Shapes under 0.5": str(sweep["under_half"])}]


def _build_ablations_table() -> Table:
    return [
        {
            "Preset": f"`{workload.preset}`",
            "Setting": f"`{key}={value}`",
            "Baseline": f"`{baseline}`",
        }
        | {"Relative step time": f"{_load_report()[suite]['cost'][value]:.2f}"}
        for suite, (workload, key, (baseline, *values)) in ABLATIONS.items()
        for value in values
    ]


def build_tables() -> dict[str, Table]:
    """Returns each table by its name."""
    return {
        "training": _build_training_table(),
        "inference": _build_inference_table(),
        "commands": _build_commands_table(),
        "layers": _build_layers_table(),
        "attention": _build_attention_table(),
        "sweep": _build_sweep_table(),
        "ablations": _build_ablations_table(),
    }


def get_training_speedups() -> dict[str, float]:
    """Returns each preset's training speed at its first batch size, as a multiple of PyTorch's."""
    return {
        workload.preset: _load_report()[suite]["training"][0]["ratio"]
        for suite, workload in _get_measured_workloads().items()
    }
