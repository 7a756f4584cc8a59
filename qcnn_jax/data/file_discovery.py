"""Finding the image files in a directory tree."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from qcnn_jax.errors import UserError, format_truncated_list
from qcnn_jax.runtime.console import log_info

_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif"),
    *(".pbm", ".pgm", ".ppm", ".pnm", ".heic", ".heif", ".hif"),
}
_SYSTEM_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "lost+found"}


def has_image_suffix(name: str) -> bool:
    """Returns whether a file name ends like that of an image, in any letter case."""
    return os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES


def _is_run_directory(path: Path) -> bool:
    return (path / "run.json").is_file() and (path / ".lock").is_file()


def _contains_only_runs(directory: Path) -> bool:
    """Returns whether `directory` is a run directory, or contains nothing but run directories."""
    if _is_run_directory(directory):
        return True
    return any(directory.iterdir()) and all(map(_is_run_directory, directory.iterdir()))


class Listing(NamedTuple):
    """The sorted paths of the images and subdirectories directly in a directory."""

    images: list[str]
    subdirectories: list[str]


class Scanner:
    """Lists each directory once, and records the hidden and non-image entries in `skipped`."""

    def __init__(self) -> None:
        self.skipped: set[str] = set()
        self._listings: dict[str, Listing] = {}

    def list_directory(self, directory: str) -> Listing:
        """Returns the images and subdirectories directly in `directory`."""
        if directory not in self._listings:
            self._listings[directory] = self._scan_directory(directory)
        return self._listings[directory]

    def _scan_directory(self, directory: str) -> Listing:
        images, subdirectories = [], []
        with os.scandir(directory) as entries:
            for entry in entries:
                is_broken_link = entry.is_symlink() and not os.path.exists(entry.path)
                if entry.name.startswith(".") or entry.name in _SYSTEM_NAMES:
                    self.skipped.add(entry.path)
                elif has_image_suffix(entry.name) and (is_broken_link or entry.is_file()):
                    images.append(entry.path)
                elif is_broken_link:
                    # Its target may have been a directory of images.
                    raise UserError(f"{entry.path} is a broken link. Repair or remove it.")
                elif entry.is_dir() and not _contains_only_runs(Path(entry.path)):
                    subdirectories.append(entry.path)
                else:
                    self.skipped.add(entry.path)
        return Listing(sorted(images), sorted(subdirectories))

    def list_image_subdirectories(self, directory: str) -> list[str]:
        """Returns the subdirectories that contain images, except links to an ancestor."""
        return [
            path
            for path in self.list_directory(directory).subdirectories
            if not Path(directory).resolve().is_relative_to(Path(path).resolve())
            and any(self.walk_images(path))
        ]

    def walk_directories(self, root: str) -> Iterator[str]:
        """Yields `root` and its descendants, following links except those to an ancestor."""
        pending, visited = [root], set(Path(root).resolve().parents)
        while pending:
            directory = pending.pop()
            resolved = Path(directory).resolve()
            if resolved not in visited:
                visited.add(resolved)
                yield directory
                pending += reversed(self.list_directory(directory).subdirectories)

    def walk_images(self, root: str) -> Iterator[str]:
        """Yields the images at any depth under `root`."""
        for directory in self.walk_directories(root):
            yield from self.list_directory(directory).images

    def log_skipped(self) -> None:
        """Logs the number of skipped entries, and the first few paths."""
        if self.skipped:
            paths = format_truncated_list(sorted(self.skipped))
            log_info(f"Skipped {len(self.skipped):,} hidden or non-image entries: {paths}")


def find_images(paths: Sequence[str]) -> list[tuple[str, Path]]:
    """Returns the files in `paths`, with any suffix, and the images under its directories.

    Each result is a path, and that path relative to the directory that it was found under.
    """
    scanner = Scanner()
    images = []
    for path in paths:
        if os.path.isdir(path):
            images += [(file, Path(file).relative_to(path)) for file in scanner.walk_images(path)]
        else:
            images.append((path, Path(Path(path).name or "unnamed")))
    scanner.log_skipped()
    if not images:
        raise UserError(
            "Name image files, or directories that contain images. Got: "
            f"{format_truncated_list(paths) or 'none'}."
        )
    return images
