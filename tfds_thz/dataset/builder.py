"""The TFDS builder of the dataset `thz`."""

import dataclasses
import importlib.util
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import tensorflow_datasets as tfds

from tfds_thz.classes import CLASSES
from tfds_thz.dataset import examples
from tfds_thz.dataset.merged_source import MergedSource, open_source
from tfds_thz.dataset.public import is_public_dataset
from tfds_thz.errors import InputError
from tfds_thz.files import remote
from tfds_thz.files.sources import SourcePaths, compute_digest
from tfds_thz.files.threads import thread_map
from tfds_thz.limits import MAX_IMAGE_BYTES
from tfds_thz.logs import get_logger
from tfds_thz.migrations.prepared_datasets import LEGACY_MISREAD_SUFFIXES, may_have_legacy_cache_key, upgrade_metadata
from tfds_thz.options import LATEST_SPLIT_RULE, ReadOptions, ResizedLabels, SplitRule
from tfds_thz.records import ScanRecord
from tfds_thz.scans.images import encode_png
from tfds_thz.scans.intensity import LATEST_INTENSITY_RULE, IntensityRule
from tfds_thz.source import AnnotatedSource, read_pixels
from tfds_thz.splits.assignment import PAPERS_SPLIT_INSTRUCTIONS, SPLITS

logger = get_logger(__name__)

HOMEPAGE = "https://github.com/LingLIx/THz_Dataset"
PUBLIC_NAME = "THZ_dataset_det_VOC"
SCANS_PER_SHARD = 1024
"""Preparation keeps one shard in memory. TFDS's default builder keeps a split, and needs TensorFlow above 1 GB."""
READER_VERSION = 3
"""Part of the cache key. Increment it whenever the same source would yield different examples than before."""
_DATASET_INFO_FILE = "dataset_info.json"
"""A prepared directory is complete once it contains this file."""
_DEFAULT_FILE_FORMAT = "array_record"
_CITATION = """@misc{liang2021active,
  title={Active Terahertz Imaging Dataset for Concealed Object Detection},
  author={Dong Liang and Fei Xue and Ling Li}, year={2021}, eprint={2105.03677}, archivePrefix={arXiv}}"""

_ShardGenerator = Callable[[], Iterator[tuple[int, dict[str, Any]]]]


class Thz(tfds.core.ShardBasedBuilder):
    """Active terahertz body scans with bounding boxes of concealed objects.

    The cache key of a prepared dataset covers the source's content and the options, so a changed source is prepared
    again.

    Example:
      import tensorflow_datasets as tfds
      import tfds_thz

      scans = tfds.data_source("thz", split="test", builder_kwargs={"source": "synthetic"})
      scans[0]["image"]  # uint8 [H, W, 1]

    Args:
      source: a directory or zip with Pascal VOC, COCO or YOLO annotations, or "synthetic". Several are given as a list
        or a comma-separated string, oldest first. Defaults to the public dataset in `manual_dir`, or else to the most
        recent dataset that was prepared from it, there or as `source`.
      classes: the class names in label order. Defaults to the public dataset's, or to those that the source declares.
      unannotated_is_clean: whether an image without annotations is a clean scan, instead of an error.
      resized_labels: whether to "refuse", "scale" or "keep" boxes that were annotated at another image size.
      people: a CSV file of each scan's person and view. Defaults to the source's `people.csv`, if it has one.
      intensity_rule: how pixel values are normalized to 8 bits. See `tfds_thz.scans.intensity`.
      split_rule: 1 and 2 reproduce the splits of earlier releases. See `tfds_thz.migrations.split_rules`.
      manual_dir: the directory that contains the public dataset. TFDS's `DownloadConfig` can also set it.
      data_dir: the root directory of prepared datasets. A remote one is cached on the local disk.
      file_format: "array_record" (the default) or "tfrecord".
      config: must be None. TFDS passes this argument to every builder.
      version: the dataset version, as in TFDS.
    """

    VERSION = tfds.core.Version("1.0.0")
    MANUAL_DOWNLOAD_INSTRUCTIONS = f"Download it from {HOMEPAGE} and unpack it as manual_dir/{PUBLIC_NAME}"

    def __init__(
        self,
        *,
        source: SourcePaths | None = None,
        classes: Sequence[str] | None = None,
        unannotated_is_clean: bool = False,
        resized_labels: ResizedLabels = "refuse",
        people: remote.AnyPath | None = None,
        intensity_rule: IntensityRule = LATEST_INTENSITY_RULE,
        split_rule: SplitRule = LATEST_SPLIT_RULE,
        manual_dir: remote.AnyPath | None = None,
        data_dir: remote.AnyPath | None = None,
        file_format: str | tfds.core.FileFormat | None = None,
        config: None = None,
        version: str | tfds.core.Version | None = None,
    ) -> None:
        # Must be the first statement, while the only local variables are the arguments.
        self._init_kwargs: dict[str, Any] = {
            name: value for name, value in locals().items() if name not in ("self", "__class__")
        }
        if config:  # `tfds build` passes None
            raise InputError(f"the dataset thz has no config {config!r}; select the data with source=DIR")
        self._options = ReadOptions(
            classes=classes,
            unannotated_is_clean=unannotated_is_clean,
            resized_labels=resized_labels,
            intensity_rule=intensity_rule,
            split_rule=split_rule,
        )

        data_root = remote.as_path(data_dir or tfds.core.constants.DATA_DIR)
        self._remote_root: Path | None = None
        self._local_root = data_root
        if remote.is_remote_path(data_root):
            self._remote_root = data_root
            self._local_root = remote.get_cache_directory() / "tfds" / compute_digest(str(data_root))
        self._manual_dir = remote.as_path(manual_dir or data_root / "downloads" / "manual")

        source_path = source or _find_public_download(self._manual_dir)
        if people and not source_path:
            raise InputError(f"people={people} requires the original scans; pass their directory as the source")
        self._source = open_source(source_path, people) if source_path else None
        self.classes = self._source.resolve_classes(classes) if self._source else tuple(classes or CLASSES)

        config_name = self._resolve_config_name(origin="folder" if source else "public")
        file_format = tfds.core.FileFormat.from_value(file_format or self._infer_file_format(config_name)).value
        if file_format != _DEFAULT_FILE_FORMAT:
            config_name += f".{file_format}"
        self._download_prepared(config_name)
        super().__init__(
            data_dir=self._local_root,
            config=tfds.core.BuilderConfig(name=config_name),
            file_format=file_format,
            version=version,
        )

    @property
    def source(self) -> AnnotatedSource | MergedSource | None:
        """The original files. None if the public dataset was prepared and its download was then deleted."""
        return self._source

    def __getstate__(self) -> dict[str, Any]:
        return self._init_kwargs

    def __setstate__(self, init_kwargs: dict[str, Any]) -> None:
        self.__dict__ = {}
        Thz.__init__(self, **init_kwargs)

    def has_colour_scans(self) -> bool:
        """Returns True if the source is in colour. Only the public dataset, which is greyscale, has no source."""
        return self._source is not None and self._source.has_colour_scans()

    def get_metadata(self) -> dict[str, Any]:
        """Returns the metadata of the prepared dataset, with defaults for keys that earlier releases did not write.

        The keys include "intensity_rule", "split_rule", "split_kind", "unlisted", "notes" and "boxed_sessions".
        """
        return upgrade_metadata(self.info.metadata)

    def _resolve_config_name(self, origin: str) -> str:
        """Returns the name of the prepared dataset's directory, which is its cache key."""
        options = self._options
        prefix = f"{origin}_{compute_digest(json.dumps([self.classes, options.unannotated_is_clean]))[:8]}"
        if self._source is None:
            pattern = f"{prefix}_{'?' * 16}"
            directories = self._find_prepared(pattern) or self._find_prepared(f"{pattern}.tfrecord")
            directories = directories or self._find_public_prepared_as_source()
            if not directories:
                return f"{prefix}_missing"
            return _select_latest_prepared(directories, options).parent.name.removesuffix(".tfrecord")
        has_legacy_rules = may_have_legacy_cache_key(options.intensity_rule, options.split_rule)
        if (
            has_legacy_rules
            and isinstance(self._source, AnnotatedSource)
            and not self._source.has_scan_with_suffix(LEGACY_MISREAD_SUFFIXES)
        ):
            legacy_name = f"{prefix}_{self._source.compute_legacy_digest()}"
            if self._find_prepared(legacy_name):
                return legacy_name
        # `options.classes` is part of the key, since class indices without names are accepted only if it is set.
        options_key = json.dumps([READER_VERSION, dataclasses.astuple(options)])
        return f"{prefix}_{compute_digest(options_key, self._source.compute_content_digest())}"

    def _find_public_prepared_as_source(self) -> list[Path]:
        """Returns the local directories of the prepared datasets whose `source` was a copy of the public dataset."""
        if self.classes != CLASSES:
            return []
        config_names = {
            directory.parent.name
            for root in filter(None, (self._local_root, self._remote_root))
            for directory in self._glob_prepared(root, "folder_*")
            if _read_metadata(directory).get("is_public")
        }
        return [directory for config_name in config_names for directory in self._find_prepared(config_name)]

    def _infer_file_format(self, config_name: str) -> str:
        """Returns the default format, unless only the output of `tfds build --file_format=tfrecord` is available."""
        if self._source or self._find_prepared(config_name):
            return _DEFAULT_FILE_FORMAT
        return "tfrecord" if self._find_prepared(f"{config_name}.tfrecord") else _DEFAULT_FILE_FORMAT

    def _glob_prepared(self, root: Path, name_pattern: str) -> list[Path]:
        """Returns the complete version directories under `root` whose config name matches `name_pattern`."""
        return [path.parent for path in root.glob(f"thz/{name_pattern}/{self.VERSION}/{_DATASET_INFO_FILE}")]

    def _download_prepared(self, name_pattern: str) -> None:
        """Copies the matching prepared datasets from a remote `data_dir` to the local cache."""
        if self._remote_root is None:
            return
        for remote_directory in self._glob_prepared(self._remote_root, name_pattern):
            remote.download_directory(remote_directory, _rebase_version_directory(remote_directory, self._local_root))

    def _find_prepared(self, name_pattern: str) -> list[Path]:
        """Returns the local directories of the matching prepared datasets, after downloading remote ones."""
        self._download_prepared(name_pattern)
        return self._glob_prepared(self._local_root, name_pattern)

    def download_and_prepare(self, **kwargs: Any) -> None:
        """Prepares the dataset on the local disk under a file lock, and uploads it if a remote `data_dir` lacks it.

        Args:
          **kwargs: the arguments of `tfds.core.DatasetBuilder.download_and_prepare`.

        Raises:
          InputError: if the source is missing or invalid.
        """
        self._prepare_locally(**kwargs)
        if self._remote_root is None:
            return
        local_directory = Path(self.data_dir)
        remote_directory = _rebase_version_directory(local_directory, self._remote_root)
        if not (remote_directory / _DATASET_INFO_FILE).exists():
            data_files = set(remote.list_relative_paths(local_directory)) - {_DATASET_INFO_FILE}
            remote.copy_files(data_files, local_directory, remote_directory)
            remote.copy_files([_DATASET_INFO_FILE], local_directory, remote_directory)  # last: it marks completion

    def _prepare_locally(self, **kwargs: Any) -> None:
        download_config = kwargs.get("download_config") or tfds.download.DownloadConfig()
        manual_dir = download_config.manual_dir
        if not manual_dir and kwargs.get("download_dir"):
            default_manual_dir = remote.as_path(kwargs["download_dir"]) / "manual"
            if _find_public_download(default_manual_dir):
                manual_dir = default_manual_dir
        if manual_dir and not self._init_kwargs["source"]:  # the cache key depends on the contents of `manual_dir`
            self.__setstate__(self._init_kwargs | {"manual_dir": manual_dir})
        if self.is_prepared() and not kwargs:
            return

        reuses_prepared = self.is_prepared() and not download_config.download_mode.overwrite_dataset
        base_config_name, _, format_suffix = self.builder_config.name.partition(".")
        if not (self._source or reuses_prepared or (format_suffix and self._find_prepared(base_config_name))):
            raise InputError(
                f"the public dataset is missing. Download it from {HOMEPAGE} and unpack it as "
                f"{self._manual_dir / PUBLIC_NAME}, or pass your own directory as the source. "
                f"{PAPERS_SPLIT_INSTRUCTIONS}"
            )
        if not format_suffix and not importlib.util.find_spec("array_record"):
            raise InputError(
                "preparing a dataset requires array-record, which is not available on Windows. "
                "Train and evaluate in WSL."
            )

        config_directory = Path(self.data_dir).parent
        config_directory.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(config_directory / "preparing.lock"):
            if self.is_prepared():  # possibly by the process that held the lock
                self.info.read_from_directory(self.data_dir)
            for incomplete_directory in self.data_path.parent.glob("incomplete.*"):
                incomplete_directory.rmtree()
            super().download_and_prepare(**kwargs)

    def _log_download_bytes(self) -> None:
        """Overrides the TFDS method that prints to stdout before preparation."""
        logger.info("Preparing the dataset in %s", self.data_dir)

    def _log_download_done(self) -> None:
        """Overrides the TFDS method that prints to stdout after preparation."""
        logger.info("The dataset is prepared. Later calls will reuse it.")

    def as_dataset(self, *args: Any, **kwargs: Any) -> Any:
        """Returns a `tf.data.Dataset`. It reads a TFRecord copy, since `tf.data` cannot read ArrayRecord files."""
        if self.info.file_format != tfds.core.FileFormat.ARRAY_RECORD:
            return super().as_dataset(*args, **kwargs)
        return self._prepare_in_format("tfrecord").as_dataset(*args, **kwargs)

    def _prepare_in_format(self, file_format: str) -> "Thz":
        """Returns a prepared builder of the same dataset in `file_format`."""
        init_kwargs: dict[str, Any] = self._init_kwargs | {"file_format": file_format}
        builder = Thz(**init_kwargs)
        builder.download_and_prepare()
        return builder

    def _info(self) -> tfds.core.DatasetInfo:
        return tfds.core.DatasetInfo(
            builder=self,
            description="Active terahertz body scans with the boxes of objects hidden under clothing.",
            features=examples.build_features(self.classes),
            homepage=HOMEPAGE,
            citation=_CITATION,
            metadata=tfds.core.MetadataDict(),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: tfds.download.DownloadManager) -> dict[str, list[_ShardGenerator]]:
        if self._source is None:  # the download was deleted, so convert the prepared dataset to the requested format
            original = self._prepare_in_format(_DEFAULT_FILE_FORMAT)
            self.info.metadata.update(original.info.metadata)
            return {
                split: _build_shard_generators(data_source, examples.copy_example)
                for split, data_source in examples.open_encoded_splits(original).items()
            }

        catalog = self._source.build_catalog(self._options)
        if not catalog.split_by_id:
            raise InputError(f"the split lists of {self._source.source} are empty. Add scans to them, or remove them.")
        unlisted_records = catalog.get_split_records(None)
        self.info.metadata.update(
            intensity_rule=self._options.intensity_rule,
            split_rule=self._options.split_rule,
            split_kind=catalog.split_kind,
            is_public=is_public_dataset(catalog),
            unlisted=[record.id for record in unlisted_records],
            notes=catalog.notes,
            **examples.build_name_metadata(catalog.records, unlisted_records),
        )

        def build_example(record: ScanRecord) -> dict[str, Any]:
            file = catalog.image_files[record.id]
            if record.id in catalog.plain_png_ids:
                png = file.read(MAX_IMAGE_BYTES)
            else:
                png = encode_png(read_pixels(file, self._options.intensity_rule))
            return examples.record_to_example(record, png)

        return {
            split: _build_shard_generators(records, build_example)
            for split in SPLITS
            if (records := catalog.get_split_records(split))
        }


def _build_shard_generators(
    scans: Sequence[Any], build_example: Callable[[Any], dict[str, Any]]
) -> list[_ShardGenerator]:
    """Returns a function for each shard, which yields the index and example of each of its `scans`."""

    def generate_shard(start: int) -> Iterator[tuple[int, dict[str, Any]]]:
        indices = range(start, min(start + SCANS_PER_SHARD, len(scans)))
        return enumerate(thread_map(build_example, (scans[index] for index in indices)), start)

    return [partial(generate_shard, start) for start in range(0, len(scans), SCANS_PER_SHARD)]


def _rebase_version_directory(directory: Path, root: Path) -> Path:
    """Returns `root/thz/CONFIG/VERSION` for a `directory` that ends in those three components."""
    return root.joinpath(*directory.parts[-3:])


def _find_public_download(manual_dir: Path) -> Path | None:
    """Returns the public dataset's directory or zip in `manual_dir`, or `manual_dir` if it is the dataset itself."""
    if (manual_dir / "JPEGImages").is_dir():
        return manual_dir
    for path in (manual_dir / PUBLIC_NAME, manual_dir / f"{PUBLIC_NAME}.zip"):
        if path.exists():
            return path
    return None


def _read_metadata(directory: Path) -> dict[str, Any]:
    return upgrade_metadata(json.loads((directory / "metadata.json").read_bytes()))


def _select_latest_prepared(directories: Sequence[Path], options: ReadOptions) -> Path:
    """Returns the most recent directory, preferring those that were prepared with the rules in `options`.

    Other rules are acceptable because the public scans have the same pixels under every rule.
    """

    def get_priority(directory: Path) -> tuple[bool, float]:
        metadata = _read_metadata(directory)
        has_same_rules = (
            metadata["intensity_rule"] == options.intensity_rule and metadata["split_rule"] == options.split_rule
        )
        return has_same_rules, (directory / _DATASET_INFO_FILE).stat().st_mtime

    return max(directories, key=get_priority)
