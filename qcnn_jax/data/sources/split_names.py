"""Recognizing splits in the names of directories and arrays."""

import re
from collections.abc import Iterable, Mapping

from qcnn_jax.runtime.console import log_info

# Format 1 reads this table, so add new words to `_ALL_SPLIT_WORDS`.
SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# A held-out split whose name does not say whether it is for validation or for testing.
HOLDOUT = "holdout"
_ALL_SPLIT_WORDS = {
    **SPLIT_WORDS,
    "trainval": "train",
    "validate": "validation",
    "tests": "test",
    **dict.fromkeys(("eval", "evaluate", "evaluation", "holdout", "heldout"), HOLDOUT),
}
_GENERIC_WORDS = (
    *("set", "sets", "data", "dataset", "split", "dir", "folder", "files", "samples"),
    *("image", "images", "img", "imgs", "photos", "pictures", "pics"),
)
_AFFIX = "|".join((*_GENERIC_WORDS, "x", "y", "label", "labels"))
# Matches "trainset" and "xtest", but not "contest" or "trainer".
_COMPOUND = re.compile(f"({_AFFIX})?({'|'.join(_ALL_SPLIT_WORDS)})({_AFFIX})?")


def split_words(name: str) -> list[str]:
    """Returns the lowercase words and numbers in `name`, such as "test", "set", "2"."""
    text = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    text = re.sub(r"(hold|held)[\W_]out", r"\1out", text)
    words: list[str] = []
    for word in re.findall(r"\d+|[^\W\d_]+", text):
        match = _COMPOUND.fullmatch(word)
        words += filter(None, match.groups()) if match else [word]
    return words


def find_split(words: Iterable[str]) -> str | None:
    """Returns "train", "validation", "test" or `HOLDOUT` if one of `words` names it."""
    splits = [_ALL_SPLIT_WORDS[word] for word in words if word in _ALL_SPLIT_WORDS]
    return min(splits, key=lambda split: split == HOLDOUT, default=None)


def names_only_split(words: Iterable[str]) -> bool:
    """Returns whether `words` name nothing but a split, as in "test set" but not "test tube"."""
    return all(word in _ALL_SPLIT_WORDS or word in _GENERIC_WORDS for word in words)


def assign_holdout[T](splits: Mapping[str, T], name: str) -> dict[str, T]:
    """Makes a `HOLDOUT` entry called `name` the test split, or validation if test is supplied.

    Raises `ValueError` if both are supplied.
    """
    assigned = dict(splits)
    if HOLDOUT in assigned:
        split = "validation" if "test" in assigned else "test"
        if split in assigned:
            raise ValueError(f"{name} is a fourth split beside train, validation and test")
        log_info(f"Using {name} as the {split} split.")
        assigned[split] = assigned.pop(HOLDOUT)
    return assigned
