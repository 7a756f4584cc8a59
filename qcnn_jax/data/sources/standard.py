"""The standard datasets: their URLs and checksums, and reading their official files."""

import dataclasses
import gzip
import hashlib
import io
import tarfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import IO, NamedTuple

from qcnn_jax.data.dataset import Dataset, Split
from qcnn_jax.data.sources.binary_formats import read_cifar, read_idx
from qcnn_jax.errors import UserError
from qcnn_jax.runtime.console import log_info

# The largest official file has 47 MB.
_MAX_FILE_BYTES = 2**30


class Archive(NamedTuple):
    """The size in bytes and the SHA-256 of a download."""

    size: int
    sha256: str


class Host(NamedTuple):
    """A base URL, and the archives under it by file name."""

    url: str
    archives: Mapping[str, Archive]


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """A dataset as its authors publish it.

    Attributes:
        name: Its `data.name`.
        class_names: The name of each label.
        image_shape: (height, width, channels).
        read_split: Parses a split from the contents of its files.
        split_files: The names of the unpacked files of "train" and "test".
        subdirectories: The usual locations of the files under `data.dir`.
        url: The official base URL of the archives.
        archives: The official archives, by file name.
        checksums: The first 128 bits of each unpacked file's SHA-256.
        mirrors: Faster hosts of the same unpacked files, which are tried first.
    """

    name: str
    class_names: tuple[str, ...]
    image_shape: tuple[int, int, int]
    read_split: Callable[[Mapping[str, bytes]], Split]
    split_files: Mapping[str, tuple[str, ...]]
    subdirectories: tuple[str, ...]
    url: str
    archives: Mapping[str, Archive]
    checksums: Mapping[str, str]
    mirrors: tuple[Host, ...] = ()


# Krizhevsky, 2009.
CIFAR10 = DatasetSpec(
    name="cifar10",
    class_names=(
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    ),
    image_shape=(32, 32, 3),
    read_split=read_cifar,
    split_files={
        "train": tuple(f"data_batch_{n}.bin" for n in range(1, 6)),
        "test": ("test_batch.bin",),
    },
    subdirectories=("cifar-10-batches-bin",),
    url="https://www.cs.toronto.edu/~kriz/",
    archives={
        "cifar-10-binary.tar.gz": Archive(
            170_052_171, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
        ),
    },
    checksums={
        "data_batch_1.bin": "cee916563c9f80d84e3cc88e17fdc094",
        "data_batch_2.bin": "a591ca11fa1708a91ee40f54b3da4784",
        "data_batch_3.bin": "bbe8596564c0f86427f876058170b84d",
        "data_batch_4.bin": "014e562d6e23c72197cc727519169a60",
        "data_batch_5.bin": "755304fc0b379caeae8c14f0dac912fb",
        "test_batch.bin": "8e2eb146ae340b09e24670f29cabc632",
    },
    # Apache MXNet's repackaging of the same six files. The official host serves about 75 kB/s.
    mirrors=(
        Host(
            "https://apache-mxnet.s3-accelerate.dualstack.amazonaws.com/gluon/dataset/cifar10/",
            {
                "cifar-10-binary.tar.gz": Archive(
                    169_570_669, "5c42663433fe855e7227a0c588428176a867e401971f6e0be5fc37ca1b885452"
                ),
            },
        ),
    ),
)

# LeCun, Cortes and Burges.
MNIST = DatasetSpec(
    name="mnist",
    class_names=tuple("0123456789"),
    image_shape=(28, 28, 1),
    read_split=read_idx,
    split_files={
        "train": ("train-images-idx3-ubyte", "train-labels-idx1-ubyte"),
        "test": ("t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"),
    },
    subdirectories=("mnist", "raw", "MNIST/raw"),
    url="https://storage.googleapis.com/cvdf-datasets/mnist/",
    archives={
        "t10k-images-idx3-ubyte.gz": Archive(
            1_648_877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
        ),
        "t10k-labels-idx1-ubyte.gz": Archive(
            4_542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
        ),
        "train-images-idx3-ubyte.gz": Archive(
            9_912_422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
        ),
        "train-labels-idx1-ubyte.gz": Archive(
            28_881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
        ),
    },
    checksums={
        "t10k-images-idx3-ubyte": "0fa7898d509279e482958e8ce81c8e77",
        "t10k-labels-idx1-ubyte": "ff7bcfd416de33731a308c3f266cc351",
        "train-images-idx3-ubyte": "ba891046e6505d7aadcbbe25680a0738",
        "train-labels-idx1-ubyte": "65a50cbbf4e906d70832878ad85ccda5",
    },
)

# Xiao, Rasul and Vollgraf, 2017.
FASHION_MNIST = dataclasses.replace(
    MNIST,
    name="fashion_mnist",
    class_names=(
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    subdirectories=("fashion-mnist", "fashion_mnist", "raw", "FashionMNIST/raw"),
    url="http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
    archives={
        "t10k-images-idx3-ubyte.gz": Archive(
            4_422_102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"
        ),
        "t10k-labels-idx1-ubyte.gz": Archive(
            5_148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"
        ),
        "train-images-idx3-ubyte.gz": Archive(
            26_421_880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"
        ),
        "train-labels-idx1-ubyte.gz": Archive(
            29_515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"
        ),
    },
    checksums={
        "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe0",
        "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494",
        "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f8388776",
        "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec29",
    },
)

STANDARD_DATASETS = (CIFAR10, MNIST, FASHION_MNIST)


def read_directory(spec: DatasetSpec, root: Path) -> Dataset:
    """Reads the files or archives of `spec` from `root` or one of its usual subdirectories."""
    paths = _find_files(spec, root)
    try:
        contents = unpack_files(spec, paths)
        dataset = parse_files(spec, contents)
        _verify_checksums(spec, contents)
    except ValueError as error:
        directory = next(iter(paths.values())).parent
        raise UserError(
            f"Cannot read {spec.name} from {directory}: {error}. Get the files again from "
            f"{spec.url}, or leave data.dir empty to download them."
        ) from error
    return dataset


def _find_files(spec: DatasetSpec, root: Path) -> dict[str, Path]:
    if not root.is_dir():
        raise UserError(
            f"{root} is not a directory. Set data.dir to the directory that holds {spec.name}."
        )
    directories = [root / subdirectory for subdirectory in ("", *spec.subdirectories)]
    for names in (spec.checksums, spec.archives):
        for directory in directories:
            if any((directory / name).is_file() for name in names):
                # A directory may mix unpacked files and archives. The former take precedence.
                paths = {name: directory / name for name in (*spec.checksums, *spec.archives)}
                return {name: path for name, path in paths.items() if path.is_file()}
    raise UserError(
        f"{root} holds no {spec.name} files such as {next(iter(spec.checksums))}. Put "
        f"{', '.join(spec.archives)} from {spec.url} there, or leave data.dir empty to download "
        "them."
    )


def unpack_files(spec: DatasetSpec, paths: Mapping[str, Path]) -> dict[str, bytes]:
    """Returns the content of each file of `spec`, from files and archives keyed by official name.

    Raises `ValueError` if one is missing or an archive is corrupt.
    """
    contents: dict[str, bytes] = {}
    for name, path in paths.items():
        if len(contents) < len(spec.checksums):
            contents = dict(_unpack_file(spec, name, path)) | contents
    if missing := [name for name in spec.checksums if name not in contents]:
        raise ValueError(f"missing {', '.join(missing)}")
    return contents


def _unpack_file(spec: DatasetSpec, name: str, path: Path) -> Iterator[tuple[str, bytes]]:
    """Yields the files of `spec` that `path` contains, without writing to disk."""

    def read_content(file: IO[bytes] | gzip.GzipFile) -> bytes:
        content = io.BytesIO()
        # A single read up to the limit would allocate that many bytes.
        while content.write(file.read(2**20)):
            if content.tell() > _MAX_FILE_BYTES:
                raise ValueError(f"{name} holds a file of more than {_MAX_FILE_BYTES:,} bytes")
        return content.getvalue()

    try:
        if name.endswith(".tar.gz"):
            with gzip.open(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
                for member in archive:
                    member_name = PurePosixPath(member.name).name
                    if member_name in spec.checksums and (file := archive.extractfile(member)):
                        yield member_name, read_content(file)
                read_content(stream)  # gzip verifies its CRC at the end of the stream.
        else:
            with gzip.open(path) if name.endswith(".gz") else path.open("rb") as single_file:
                yield name.removesuffix(".gz"), read_content(single_file)
    except (EOFError, gzip.BadGzipFile, tarfile.TarError, zlib.error) as error:
        raise ValueError(f"{name} is truncated or corrupt ({error})") from error


def parse_files(spec: DatasetSpec, contents: Mapping[str, bytes]) -> Dataset:
    """Parses the result of `unpack_files`. Raises `ValueError` if a file is malformed."""
    splits = {}
    for split_name, file_names in spec.split_files.items():
        split = splits[split_name] = spec.read_split({name: contents[name] for name in file_names})
        shape, max_label = split.inputs.shape[1:], split.labels.max()
        if shape != spec.image_shape or max_label >= len(spec.class_names):
            raise ValueError(
                f"the {split_name} files hold images of {shape} and labels up to {max_label}"
            )
    return Dataset(spec.class_names, splits["train"], test=splits["test"])


def compute_checksums(contents: Mapping[str, bytes]) -> dict[str, str]:
    """Returns the checksum of each file, in the form of `DatasetSpec.checksums`."""
    return {name: hashlib.sha256(content).hexdigest()[:32] for name, content in contents.items()}


def _verify_checksums(spec: DatasetSpec, contents: Mapping[str, bytes]) -> None:
    """Accepts the official files, or other data in their format, but not a mixture of the two."""
    checksums = compute_checksums(contents)
    altered = [name for name in checksums if checksums[name] != spec.checksums[name]]
    if not altered:
        return
    if len(altered) < len(checksums):
        raise ValueError(f"the checksum of {', '.join(altered)} shows a truncated or corrupt file")
    for other in STANDARD_DATASETS:
        if checksums == other.checksums:
            raise UserError(f"data.dir holds {other.name}, but data.name is {spec.name}.")
    log_info(f"These are not the official {spec.name} files, but other data in their format.")
