"""Saved trees of arrays: the names of their leaves, their checksums and their structure."""

import json
import zlib
from pathlib import Path
from typing import Any

import jax

from qcnn_jax.errors import UserError


def flatten_with_names(tree: Any) -> dict[str, Any]:
    """Returns each leaf under its path, such as "params/head/kernel"."""
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def match_structure[T](tree: Any, abstract_tree: T, source: Path) -> T:
    """Returns the leaves of `tree` in the structure of `abstract_tree`, matched by name.

    Saving turns integer keys into strings, and loading does not check shapes.
    """
    leaves, abstract_leaves = flatten_with_names(tree), flatten_with_names(abstract_tree)
    for name in leaves.keys() - abstract_leaves.keys():
        # Format version 1 saved a partitioned parameter with its box.
        if (unboxed_name := name.removesuffix("/value")) in abstract_leaves:
            leaves[unboxed_name] = leaves.pop(name)
    actual = {name: leaf.shape for name, leaf in leaves.items()}
    expected = {name: leaf.shape for name, leaf in abstract_leaves.items()}
    for name in expected | actual:
        if actual.get(name) != expected.get(name):
            raise UserError(
                f"The weights of {source} do not fit this model: {name} is "
                f"{actual.get(name, 'absent')} there and {expected.get(name, 'absent')} here."
            )
    structure = jax.tree.structure(abstract_tree)
    return jax.tree.unflatten(structure, [leaves[name] for name in expected])


def compute_json_checksum(content: Any) -> int:
    """Returns the CRC-32 of JSON values, whatever the order of their keys."""
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def compute_array_checksum(tree: Any) -> int:
    """Returns the CRC-32 of the names, shapes and bytes of a tree of NumPy arrays."""
    leaves = flatten_with_names(tree).items()
    return compute_json_checksum(
        {name: [leaf.shape, zlib.crc32(leaf.tobytes())] for name, leaf in leaves}
    )
