import json
import os
import shutil
import sys

import numpy as np
import pytest
import tensorflow_datasets as tfds
from PIL import Image
from tensorboardX.record_writer import RecordWriter

from qcnn_jax.data.dataset import compute_digest
from qcnn_jax.errors import UserError
from tests.data.images import load_path
from tests.data.official_files import read_all


def create_tinted_image(index):
    color = tuple(index + 200 * (channel == index % 3) for channel in range(3))
    return Image.new("RGB", (9 + index, 14), color)


class TintedSquares(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(),
            "tint": tfds.features.ClassLabel(names=["red", "green", "blue"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples(0, 30), "test": self._generate_examples(30, 34)}

    def _generate_examples(self, start, stop):
        for n in range(start, stop):
            yield n, {"picture": create_tinted_image(n), "tint": n % 3 if n < 30 else -1}


@pytest.fixture(scope="module")
def tfds_root(tmp_path_factory):
    root = tmp_path_factory.mktemp("prepared")
    builder = TintedSquares(data_dir=root, file_format="array_record")
    builder.download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    return root


def test_withheld_test_labels_lead_to_new_test_split(tfds_root):
    dataset = load_path(tfds_root, "tinted_squares", image_size=(6, 8))
    assert (dataset.class_names, dataset.input_shape) == (("red", "green", "blue"), (6, 8, 3))
    assert [len(split) for split in dataset.splits.values()] == [24, 3, 3]
    batch = read_all(dataset.train)
    np.testing.assert_array_equal(batch["inputs"][:, 0, 0].argmax(1), batch["targets"])
    with pytest.raises(UserError, match="not prepared it in"):
        load_path(tfds_root, "tinted_squares:1.0.0")


def test_tfrecord_files_need_no_tensorflow(tfds_root, tmp_path):
    source = tfds_root / "tinted_squares/1.2.0"
    directory = shutil.copytree(source, tmp_path / "tinted_squares/1.2.0")
    builder = tfds.builder_from_directory(source)
    for split in ("train", "test"):
        writer = RecordWriter(str(directory / f"tinted_squares-{split}.tfrecord-00000-of-00001"))
        for record in builder.as_data_source(
            split, deserialize_method=tfds.decode.DeserializeMethod.RAW_BYTES
        ):
            writer.write(record)
        writer.close()
    info = json.loads((directory / "dataset_info.json").read_text())
    (directory / "dataset_info.json").write_text(json.dumps(info | {"fileFormat": "tfrecord"}))
    assert (
        load_path(tmp_path, "tfds:tinted_squares").compute_fingerprint()
        == load_path(tfds_root, "tinted_squares").compute_fingerprint()
    )
    assert "tensorflow" not in sys.modules

    (shard,) = directory.glob("*train.tfrecord*")
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(UserError, match="truncated or corrupt"):
        load_path(tmp_path, "tinted_squares")


def test_images_have_same_digests_as_arrays(tfds_root):
    dataset = load_path(tfds_root, "tinted_squares")
    images = (np.asarray(create_tinted_image(index)) for index in range(30))
    actual = np.concatenate([split.digests for split in dataset.splits.values()])
    assert set(actual.tolist()) == set(map(compute_digest, images))


def test_special_characters_in_path(tfds_root, tmp_path):
    root = shutil.copytree(tfds_root, tmp_path / os.fsdecode(b"a [1]*\xff"))
    assert len(load_path(root, "tinted_squares").train) == 24


@pytest.mark.parametrize("failure", ["truncated", "no array_record"])
def test_unreadable_array_record_file_raises(tfds_root, tmp_path, monkeypatch, failure):
    (shard,) = shutil.copytree(tfds_root, tmp_path / "copy").glob("**/*train.array_record*")
    if failure == "truncated":
        shard.write_bytes(shard.read_bytes()[:200])
    else:
        monkeypatch.setitem(sys.modules, "array_record.python.array_record_module", None)
    with pytest.raises(UserError, match=f"{shard.name}.*(again|Windows)"):
        load_path(tmp_path / "copy", "tinted_squares")


def test_foreign_feature_type_is_not_imported(tfds_root, tmp_path):
    path = shutil.copytree(tfds_root, tmp_path / "copy") / "tinted_squares/1.2.0/features.json"
    path.write_text(
        path.read_text().replace("tensorflow_datasets.core.features.image_feature", "mine")
    )
    with pytest.raises(UserError, match="mine.Image"):
        load_path(tmp_path / "copy", "tinted_squares")
