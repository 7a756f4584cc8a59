"""The subcommands. Each imports what it needs when it runs, so that help needs no JAX."""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path

from absl import flags

import qcnn_jax
from qcnn_jax.cli.distributed_flags import define_distributed_flags, get_distributed_options
from qcnn_jax.cli.flags import (
    define_run_flags,
    get_run_options,
    load_config_with_overrides,
    parse_grid_flags,
    parse_paths,
    parse_values,
    parse_variant_flags,
    reject_unknown_arguments,
)
from qcnn_jax.config import list_presets
from qcnn_jax.config.presets import read_preset_summary, split_variant
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import log_info
from qcnn_jax.runtime.files import expand_path


@dataclasses.dataclass(frozen=True)
class Subcommand:
    """`define_flags` adds the flags, and `run` takes them and the unparsed arguments."""

    summary: str
    example: str
    define_flags: Callable[[flags.FlagValues], None]
    run: Callable[[flags.FlagValues, list[str]], None]


def _define_train_flags(flag_values: flags.FlagValues) -> None:
    help_text = "FILE_OR_PRESET[:VARIANT], by default demo. `qcnn list` shows the presets."
    flags.DEFINE_string("config", "demo", help_text, flag_values)
    help_text = "The run directory, by default runs/<config>."
    flags.DEFINE_string("workdir", None, help_text, flag_values)
    define_distributed_flags(flag_values)


def _run_train(flag_values: flags.FlagValues, arguments: list[str]) -> None:
    config = load_config_with_overrides(flag_values.config, arguments, flag_values)
    name, variant = split_variant(flag_values.config)
    default_name = f"{Path(name).stem}_{variant}" if variant else Path(name).stem
    workdir = expand_path(flag_values.workdir or Path("runs", default_name))
    from qcnn_jax.runtime import distributed

    if options := get_distributed_options(flag_values):
        distributed.initialize_distributed(**options)
    result = qcnn_jax.train(config, workdir)
    if not distributed.is_primary_process():
        return
    print(json.dumps(result), flush=True)
    log_info(f"The report is {workdir / 'report.html'}")
    if config.logging.closing_note:
        log_info(config.logging.closing_note)


def _define_eval_flags(flag_values: flags.FlagValues) -> None:
    define_run_flags(flag_values, checkpoint=True, data_dir=True)
    help_text = "The batch size over all devices, by default that of training."
    flags.DEFINE_integer("batch_size", None, help_text, flag_values=flag_values)


def _run_eval(flag_values: flags.FlagValues, arguments: list[str]) -> None:
    options = get_run_options(flag_values, arguments)
    print(json.dumps(qcnn_jax.evaluate(**options)))


def _define_predict_flags(flag_values: flags.FlagValues) -> None:
    define_run_flags(flag_values, checkpoint=True, model_file=True)
    help_text = "The directory in which to save masks, images, values or features."
    flags.DEFINE_string("output", None, help_text, flag_values)
    help_text = "Gives the activations before the head, instead of predictions."
    flags.DEFINE_bool("features", False, help_text, flag_values)


def _run_predict(flag_values: flags.FlagValues, arguments: list[str]) -> None:
    from qcnn_jax.inference.input_files import find_input_files

    options = get_run_options(flag_values)
    output_directory, features = options.pop("output"), options.pop("features")
    files = find_input_files(parse_paths(arguments, flag_values))
    records = qcnn_jax.load(**options).predict_files(files, output_directory, features=features)
    failure_count = 0
    for record in records:
        if isinstance(record, Exception):
            failure_count += 1
            log_info(str(record))
        else:
            # A system call for each row of an array would take longer than its prediction.
            print(json.dumps(record), flush="index" not in record)
    if failure_count:
        raise UserError(f"{failure_count:,} of {len(files):,} images could not be read.")


def _define_compare_flags(flag_values: flags.FlagValues) -> None:
    help_text = "FILE_OR_PRESET[:VARIANT], the settings that the variants share."
    flags.DEFINE_string("config", None, help_text, flag_values)
    for name, help_text in {
        "vary": "KEY=A,B[,...], the values of one key. Repeat it for a grid. Parenthesize tuples.",
        "variant": "NAME:KEY=VALUE+KEY=VALUE, a named variant. Repeat it for each.",
        "tune": "KEY=A,B[,...], candidates that each variant selects from on validation data. "
        "Repeat it for a grid.",
    }.items():
        flags.DEFINE_multi_string(name, [], help_text, flag_values)
    for name, default, help_text in [
        ("seeds", 3, "The number of reported runs of each variant, by default 3."),
        ("tune_seeds", None, "The number of runs of each candidate of --tune, by default 1."),
        ("folds", None, "The number of cross-validation folds, by group where there are groups."),
        ("jobs", None, "The number of concurrent runs. The default fills the machine."),
    ]:
        flags.DEFINE_integer(name, default, help_text, flag_values=flag_values)
    help_text = "A,B[,...], the widths of the first variant at which to repeat the comparison."
    flags.DEFINE_string("sizes", None, help_text, flag_values)
    help_text = "parameters or multiply_adds: scales each width to that count of the first variant."
    flags.DEFINE_enum("match", None, ["parameters", "multiply_adds"], help_text, flag_values)
    help_text = "The directory for the runs and the table, by default runs/comparison."
    flags.DEFINE_string("workdir", "runs/comparison", help_text, flag_values)


def _run_compare(flag_values: flags.FlagValues, arguments: list[str]) -> None:
    from qcnn_jax.comparison.tables import format_text

    has_sweep_flags = any(flag_values[name].present for name in flag_values if name != "workdir")
    if flag_values.config:
        sizes = flag_values.sizes
        comparison = qcnn_jax.compare(
            load_config_with_overrides(flag_values.config, arguments, flag_values),
            flag_values.workdir,
            parse_grid_flags(flag_values.vary, "--vary"),
            variants=parse_variant_flags(flag_values.variant),
            tune=parse_grid_flags(flag_values.tune, "--tune"),
            seeds=flag_values.seeds,
            tune_seeds=flag_values.tune_seeds,
            sizes=None if sizes is None else parse_values("model.width", sizes),
            match=flag_values.match,
            folds=flag_values.folds,
            jobs=flag_values.jobs,
        )
    elif arguments and not has_sweep_flags:
        comparison = qcnn_jax.compare_runs(parse_paths(arguments, flag_values), flag_values.workdir)
    else:
        raise UserError("Give --config=PRESET and --vary=KEY=A,B, or else only finished runs.")
    print(format_text(comparison))


def _run_report(flag_values: flags.FlagValues, arguments: list[str]) -> None:
    options = get_run_options(flag_values, arguments)
    print(json.dumps({"report": str(qcnn_jax.report(**options))}))


def _define_export_flags(flag_values: flags.FlagValues) -> None:
    define_run_flags(flag_values, checkpoint=True, model_file=True)
    help_text = "The file to write: NAME.safetensors, or NAME.jax for jax.export. Required."
    flags.DEFINE_string("output", None, help_text, flag_values)


def _run_export(flag_values: flags.FlagValues, arguments: list[str]) -> None:
    options = get_run_options(flag_values, arguments)
    if not flag_values.output:
        raise UserError("Name the file to write with --output=FILE.")
    print(json.dumps(qcnn_jax.export(**options)))


def _run_list(flag_values: flags.FlagValues, arguments: list[str]) -> None:
    reject_unknown_arguments(arguments, flag_values)
    width = max(map(len, list_presets()))
    for name in list_presets():
        print(f"{name:{width}}  {read_preset_summary(name)}")


SUBCOMMANDS = {
    "train": Subcommand(
        "Trains a model, then tests it. The same command again resumes.",
        "--config.KEY=VALUE changes a setting. For example:\n"
        "  qcnn train --config=qcnn_cifar10 --workdir=runs/qcnn --config.train.epochs=5",
        _define_train_flags,
        _run_train,
    ),
    "eval": Subcommand(
        "Evaluates a saved run on its test split.",
        "For example:\n  qcnn eval --workdir=runs/qcnn --checkpoint=last",
        _define_eval_flags,
        _run_eval,
    ),
    "predict": Subcommand(
        "Prints a JSON line for each image file, or for each row of a .npy or .npz file.",
        "For example:\n  qcnn predict --workdir=runs/photos photo.jpg more_photos/\n"
        "  qcnn predict --workdir=runs/signals windows.npy recordings.npz:x_test\n"
        "  qcnn predict --workdir=model.safetensors --features photo.jpg\n"
        "  qcnn predict --workdir=runs/denoiser --output=cleaned noisy.png",
        _define_predict_flags,
        _run_predict,
    ),
    "compare": Subcommand(
        "Trains variants over several seeds, or reads finished runs, and compares them.",
        "--config.KEY=VALUE changes a setting of all variants. For example:\n"
        "  qcnn compare --config=demo --vary=model.algebra=real,quaternion --match=parameters\n"
        "  qcnn compare --config=demo --variant=plain --variant=wide:model.width=2+model.norm=batch"
        " \\\n    --tune=optimizer.learning_rate=0.001,0.003,0.01\n"
        "  qcnn compare runs/real_* runs/quaternion_*",
        _define_compare_flags,
        _run_compare,
    ),
    "report": Subcommand(
        "Writes a run's report.html again.",
        "For example:\n  qcnn report --workdir=runs/qcnn",
        functools.partial(define_run_flags, data_dir=True),
        _run_report,
    ),
    "export": Subcommand(
        "Writes a run's model as one .safetensors file, or as a jax.export artifact.",
        "predict, export and train.init_from open the first. The second needs only JAX. "
        "For example:\n  qcnn export --workdir=runs/qcnn --output=model.safetensors\n"
        "  qcnn export --workdir=runs/qcnn --output=qcnn.jax",
        _define_export_flags,
        _run_export,
    ),
    "list": Subcommand(
        "Lists the presets.", "For example:\n  qcnn list", lambda _: None, _run_list
    ),
}
