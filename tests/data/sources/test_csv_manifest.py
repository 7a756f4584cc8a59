import numpy as np
import pytest

from qcnn_jax.data import DataRequest, TargetKind
from qcnn_jax.data.image_cache import preprocess_dataset
from qcnn_jax.data.sources.csv_manifest import read_manifest
from qcnn_jax.errors import UserError
from tests.data.images import create_data_config, read_split, save_image

CLEAN = """path,label,group,split
files/0.png,NA,007,train
files/1.png,007,7,train
files/2.png,café,NA,train
files/3.png,007,x,val
files/4.png,NA,y,test
"""


@pytest.fixture
def load(tmp_path):
    for index in range(5):
        save_image(tmp_path / f"files/{index}.png", np.full((6, 8), index, np.uint8))

    def load_manifest(content, kind=TargetKind.CLASS):
        path = tmp_path / "manifest.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        config, request = create_data_config(path, "csv"), DataRequest(kind)
        return preprocess_dataset(read_manifest(config, request), config, request)[0]

    return load_manifest


def create_manifest(*labels):
    return "path,label\n" + "".join(f"files/{n}.png,{label}\n" for n, label in enumerate(labels))


def get_ordered_targets(split):
    inputs, targets = read_split(split)
    return targets[np.argsort(inputs[:, 0, 0, 0])]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        "My images,,,\n\n" + CLEAN.replace("\n", ",,\n,,,\n"),
        "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
        "".join(f"{n or ''},{line}\n" for n, line in enumerate(CLEAN.splitlines())),
        CLEAN.replace("path,label", "Path,LABEL").replace("train", "Training"),
        CLEAN.replace("/", "\\").replace("é", "e\u0301"),
    ],
)
def test_saved_forms_give_the_same_dataset(load, content):
    dataset = load(content)
    assert dataset.class_names == ("007", "NA", "café")
    actual = {
        name: sorted(
            zip(read_split(split)[0][:, 0, 0, 0], split.labels, split.groups, strict=True),
        )
        for name, split in dataset.splits.items()
    }
    assert actual == {
        "train": [(0, 1, "007"), (1, 0, "7"), (2, 2, "NA")],
        "validation": [(3, 0, "x")],
        "test": [(4, 1, "y")],
    }


def test_regression_labels_are_numbers_or_missing(load):
    dataset = load(create_manifest("1.5", "", "-2e3", "NA", "007"), TargetKind.VALUES)
    assert (dataset.class_names, dataset.train.groups) == ((), None)
    np.testing.assert_array_equal(
        get_ordered_targets(dataset.train), [1.5, np.nan, -2e3, np.nan, 7]
    )


def test_unambiguous_decimal_commas_are_read(load):
    dataset = load("path;label\nfiles/0.png;1,250\nfiles/1.png;-0,5", TargetKind.VALUES)
    assert get_ordered_targets(dataset.train).tolist() == [1.25, -0.5]


def test_multilabel_names_become_indicators(load):
    dataset = load(create_manifest("b;NA", "", "007 | b;", "b"), TargetKind.INDICATORS)
    assert dataset.class_names == ("007", "NA", "b")
    expected = [[0, 1, 1], [0, 0, 0], [1, 0, 1], [0, 0, 1]]
    np.testing.assert_array_equal(get_ordered_targets(dataset.train), expected)


@pytest.mark.parametrize(("kind", "bands"), [(TargetKind.MASK, ()), (TargetKind.VALUES, (1,))])
def test_labels_may_be_image_paths(load, kind, bands):
    targets = get_ordered_targets(load(create_manifest("files/4.png", "files/2.png"), kind).train)
    np.testing.assert_array_equal(targets, [np.full((6, 8, *bands), n) for n in (4, 2)])


def test_unlabeled_task_needs_only_paths(load, tmp_path):
    assert len(load(f"path\nfiles/0.png\n{tmp_path}/files/1.png", TargetKind.NONE).train) == 2


@pytest.mark.parametrize(
    ("content", "kind", "message"),
    [
        ("", "CLASS", "needs a header with 'path' and 'label'"),
        ("file,class\nfiles/0.png,a", "CLASS", "needs a header.*begins with .'file,class'"),
        ("path,label\n", "CLASS", "lists no training image"),
        (CLEAN.encode("cp1252"), "CLASS", "not UTF-8"),
        (CLEAN.replace("group", "label"), "CLASS", "several columns named 'label'"),
        (CLEAN.replace("group", "groups"), "CLASS", "Rename the column 'groups'"),
        (CLEAN.replace("val", "fold2"), "CLASS", "line 5: split is 'fold2'"),
        (CLEAN.replace(",val", ""), "CLASS", "line 5: split is ''"),
        (CLEAN.replace("007,x", "dog,x"), "CLASS", "line 5: no training image has the label 'dog'"),
        (CLEAN.replace(",x,", ",,"), "CLASS", "line 5: group is empty"),
        (CLEAN.replace("3.png", "9.png"), "CLASS", "files/9.png: No such file"),
        (create_manifest("a", ""), "CLASS", "line 3: label is empty"),
        (create_manifest("a", "a"), "CLASS", "two or more classes"),
        (create_manifest("a", '"b', "c"), "CLASS", "Check its quotes"),
        (create_manifest("1", "2,5"), "VALUES", "line 3 has more cells than the header"),
        (create_manifest("1", '"2,500"'), "VALUES", "line 3: label is '2,500'"),
        (create_manifest("a", '"a, b"'), "INDICATORS", r"Separate names with ; or \|"),
        (create_manifest("1") + "Total,1", "VALUES", "line 3: path is 'Total'"),
        (create_manifest("a"), "MASK", "line 2: label is 'a', but must be an image file"),
        (create_manifest("1"), "ROTATION", "data.name=npz"),
    ],
)
def test_ambiguous_manifests_are_refused(load, content, kind, message):
    with pytest.raises(UserError, match=message):
        load(content, TargetKind[kind])
