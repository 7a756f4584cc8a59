"""The runs of a tuned comparison of `signals` in PyTorch, one after another. Prints their scores.

It gets standardized splits, compiles each variant once, and writes no checkpoint or report.
"""

import argparse
import json
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.measurement import COMPILED, EAGER
from benchmarks.torch_signals import SignalResNet

_EVALUATION_BATCH_SIZE = 256

# The inputs and the labels of "train", "validation" and "test".
type _Splits = dict[str, tuple[Tensor, Tensor]]


class QuaternionNetwork(SignalResNet):
    """`signals` for any input shape and any number of classes."""

    def __init__(self, input_shape: tuple[int, ...], class_count: int) -> None:
        self.image_shape, self.class_count = input_shape, class_count
        super().__init__()

    def dense(self, x: Tensor, width: int, name: str) -> Tensor:
        return super().dense(x, self.class_count, name)


class RealNetwork(QuaternionNetwork):
    """The same with `model.algebra=real`, whose inputs are not padded to quaternions."""

    def apply_block(self, x: Tensor, width: int, size: int, stride: int, name: str) -> Tensor:
        if name == "stem":
            copies = x.permute(0, 2, 3, 1).unflatten(-1, (2, -1))
            x = copies[..., : self.image_shape[-1]].flatten(-2).permute(0, 3, 1, 2)
        if name not in self.kernel:
            self.kernel[name] = torch.randn(width, 1, size, x.shape[1]) * 0.1
        kernel, padding = self.kernel[name].permute(0, 3, 1, 2), (0, (size - stride) // 2)
        return self.norm(functional.conv2d(x, kernel, stride=(1, stride), padding=padding)).relu_()


class Trainer:
    """Trains one network again and again, so that its compiled step serves every run."""

    def __init__(
        self, network_type: type[QuaternionNetwork], splits: _Splits, settings: Any, mode: str
    ) -> None:
        self._splits, self._settings = splits, settings
        input_shape = tuple(splits["train"][0].shape[1:])
        self._create_network = lambda: network_type(input_shape, settings["class_count"])
        self.network = self._create_network()
        loss = self.network.compute_loss
        self._compute_loss = loss if mode == EAGER else torch.compile(loss, dynamic=False)

    def train(self, seed: int, learning_rate: float) -> float:
        """Trains from new weights, validates after each epoch, and returns the last accuracy."""
        torch.manual_seed(seed)
        network, settings = self.network, self._settings
        new_network = self._create_network()
        network.load_state_dict(new_network.state_dict())
        for buffer, new_buffer in zip(network.buffers(), new_network.buffers(), strict=True):
            buffer.copy_(new_buffer)
        others = [x for name, x in network.named_parameters() if not name.startswith("kernel")]
        groups = [{"params": network.kernel.values()}, {"params": others, "weight_decay": 0}]
        optimizer = torch.optim.AdamW(groups, weight_decay=settings["weight_decay"], fused=True)

        total_steps = settings["epochs"] * settings["steps_per_epoch"]
        warmup_steps, step = int(settings["warmup_fraction"] * total_steps), 0
        for _ in range(settings["epochs"]):
            network.train()
            for inputs, labels in zip(*self._draw_epoch(), strict=True):
                decay = (total_steps - step) / (total_steps - warmup_steps)
                for group in optimizer.param_groups:
                    group["lr"] = learning_rate * min((step + 1) / (warmup_steps + 1), decay)
                optimizer.zero_grad()
                self._compute_loss(inputs, labels).backward()
                optimizer.step()
                step += 1
            accuracy = self.evaluate("validation")
        return accuracy

    @torch.no_grad()
    def evaluate(self, split_name: str) -> float:
        """Returns the accuracy on a split."""
        inputs, labels = self._splits[split_name]
        self.network.eval()
        logits = torch.cat([self.network(x) for x in inputs.split(_EVALUATION_BATCH_SIZE)])
        return (logits.argmax(1) == labels).float().mean().item()

    def _draw_epoch(self) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
        """Returns the shuffled and shifted batches of an epoch, all of one size."""
        (inputs, labels), settings = self._splits["train"], self._settings
        size, shift = settings["batch_size"], settings["shift"]
        count = settings["steps_per_epoch"] * size
        order = torch.randperm(len(inputs)).repeat(math.ceil(count / len(inputs)))[:count]
        padded = functional.pad(inputs.mT, (shift, shift), "reflect").mT.contiguous()
        windows = padded.unfold(1, inputs.shape[1], 1).mT
        shifted = windows[order, torch.randint(2 * shift + 1, (count,))].contiguous()
        return shifted.split(size), labels[order].split(size)


def run_comparison(directory: Path, mode: str) -> dict[str, Any]:
    """Tunes each variant on one seed, then trains and tests it on the reported seeds."""
    settings = json.loads((directory / "settings.json").read_text())
    arrays = np.load(directory / "splits.npz")
    splits = {
        name: (torch.from_numpy(arrays[f"x_{name}"]), torch.from_numpy(arrays[f"y_{name}"]).long())
        for name in ("train", "validation", "test")
    }
    results, seed_count = {}, settings["seed_count"]
    for algebra, network_type in (("real", RealNetwork), ("quaternion", QuaternionNetwork)):
        trainer = Trainer(network_type, splits, settings, mode)
        scores = {rate: trainer.train(seed_count, rate) for rate in settings["learning_rates"]}
        accuracies = []
        for seed in range(seed_count):
            trainer.train(seed, max(scores, key=scores.get))
            accuracies.append(trainer.evaluate("test"))
        results[algebra] = {
            "parameters": sum(x.numel() for x in trainer.network.parameters()),
            "test_accuracy": statistics.fmean(accuracies),
        }
    return results


if __name__ == "__main__":
    from qcnn_jax.runtime.allocator import keep_freed_memory

    keep_freed_memory()  # The `qcnn` command uses the same allocator setting.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="contains settings.json and splits.npz")
    parser.add_argument("mode", choices=[EAGER, COMPILED])
    options = parser.parse_args()
    print(json.dumps(run_comparison(options.directory, options.mode)))
