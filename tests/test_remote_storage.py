"""gs:// paths, tested against an in-memory file system."""

import io
import json
import os
import pickle
import shutil
from pathlib import Path

import fsspec
import pytest
from etils import epath
from fsspec.implementations.memory import MemoryFileSystem

import thz_jax
from tests.support import make_tiny_settings, train_tiny_model, write_files
from tests.training.test_distillation import make_student_settings, teacher_path  # noqa: F401 (a fixture)
from tfds_thz import InputError
from tfds_thz.dataset.builder import Thz
from tfds_thz.files import remote
from tfds_thz.source import AnnotatedSource
from tfds_thz.synthetic import SIZE_HW, SYNTHETIC_CLASSES
from thz_jax import predict, train
from thz_jax.data.dataset import open_dataset
from thz_jax.inference.model_file import read_model
from thz_jax.training.remote_sync import RemoteSync, open_remote_sync
from thz_jax.training.run_directory import RunDirectory
from thz_jax.training.teacher import load_teacher

BUCKET = epath.Path("gs://bucket")
FIRST_CHECKPOINT = {"run.json": "run", "save/1": "first"}
SECOND_CHECKPOINT = {"run.json": "run", "save/2": "second", "save/3": "third"}


class HttpError(Exception):
    """Like gcsfs's `HttpError`, it is not an `OSError`."""


@pytest.fixture(autouse=True)
def bucket(monkeypatch, tmp_path):
    class FakeGcsFileSystem(MemoryFileSystem):
        cachable = False
        store = {}  # noqa: RUF012 (each test has its own class)
        pseudo_dirs = [""]  # noqa: RUF012
        has_directory_placeholders = False
        should_fail_write = staticmethod(lambda path: False)

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(os.fspath(path).removeprefix("gs://"))

        def glob(self, path, **kwargs):
            return [match.lstrip("/") for match in super().glob(path, **kwargs)]

        def listdir(self, path, **kwargs):
            """Optionally includes the object `dir/` that the Cloud console creates, as gcsfs does."""
            placeholders = [self._strip_protocol(path)] if self.has_directory_placeholders else []
            return super().listdir(path, **kwargs) + placeholders

        def _open(self, path, mode="rb", **kwargs):
            if "w" in mode and self.should_fail_write(path):
                raise HttpError("503")
            return super()._open(path, mode, **kwargs)

    file_systems = {"gcs": FakeGcsFileSystem(), "file": fsspec.filesystem("file")}
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(epath.backend.fsspec_backend, "_get_filesystem", file_systems.__getitem__)
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    yield file_systems["gcs"]
    assert not os.listdir(), "a remote path was treated as a local path"


def upload_directory(directory, remote_name):
    remote.copy_files(remote.list_relative_paths(directory), directory, BUCKET / remote_name)
    return f"gs://bucket/{remote_name}"


def read_files(directory):
    """Returns {relative path: text}, without the sync's own `files.json`."""
    names = [name for name in remote.list_relative_paths(directory) if name != "files.json"]
    return {name: (directory / name).read_text() for name in names}


def fail_upload_of_second_checkpoint(bucket):
    with pytest.raises(InputError, match=r"gs://bucket/run \(HttpError: 503"), open_remote_sync(BUCKET / "run") as sync:
        write_files(sync.local, FIRST_CHECKPOINT)
        sync.upload()
        shutil.rmtree(sync.local / "save")
        write_files(sync.local, SECOND_CHECKPOINT)
        bucket.should_fail_write = lambda path: path.endswith("save/3")
    bucket.should_fail_write = lambda path: False


def test_remote_directory_and_zip_give_the_same_dataset_as_a_local_source(voc, tmp_path):
    (tmp_path / "zips").mkdir()
    shutil.make_archive(tmp_path / "zips/voc", "zip", voc)
    sources = [voc, upload_directory(voc, "voc"), upload_directory(tmp_path / "zips", "zips") + "/voc.zip"]
    assert len({open_dataset(make_tiny_settings(source).data).fingerprint for source in sources}) == 1
    with pytest.raises(InputError, match="gs://bucket/none does not exist"):
        open_dataset(make_tiny_settings("gs://bucket/none").data)


def test_remote_zip_is_downloaded_once_without_seeking(voc, tmp_path, bucket, monkeypatch):
    class UnseekableStream(io.BytesIO):
        """Like TensorFlow's remote files."""

        seek = seekable = tell = None

    def open_unseekable(path, *args, **kwargs):
        opened_paths.append(path)
        return UnseekableStream(content)

    opened_paths = []
    content = Path(shutil.make_archive(tmp_path / "voc", "zip", voc)).read_bytes()
    (BUCKET / "voc.zip").write_bytes(content)
    monkeypatch.setattr(bucket, "open", open_unseekable)
    expected_digest = AnnotatedSource(voc).compute_content_digest()
    assert AnnotatedSource("gs://bucket/voc.zip").compute_content_digest() == expected_digest
    assert len(opened_paths) == 1


def test_prepared_dataset_loads_on_another_machine_without_the_source(voc, tmp_path):
    upload_directory(voc, "tfds/downloads/manual/THZ_dataset_det_VOC")
    Thz(data_dir="gs://bucket/tfds", classes=SYNTHETIC_CLASSES).download_and_prepare()
    (BUCKET / "tfds/downloads").rmtree()
    shutil.rmtree(tmp_path / "cache")
    builder = Thz(data_dir="gs://bucket/tfds", classes=SYNTHETIC_CLASSES)
    builder.download_and_prepare()
    assert len(builder.as_data_source("train")) == 36


def test_uploaded_run_rejects_a_different_config(run, voc):
    with pytest.raises(InputError, match="gs://bucket/copy holds a run with another config"):
        train_tiny_model(voc, upload_directory(run, "copy"), train__learning_rate=0.5)


def test_remote_output_directory_is_rejected(voc):
    with pytest.raises(InputError, match="the output path must be local"):
        predict.main(["--out=gs://bucket/results", str(voc)])


def test_run_resumes_from_remote_config_and_survives_a_failed_upload(run, bucket, tmp_path, capsys):
    unfinished_run = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("eval"))
    shutil.rmtree(max(unfinished_run.glob("checkpoints/latest/*")))
    upload_directory(unfinished_run, "tiny")
    failures = iter([True])
    bucket.has_directory_placeholders = True
    bucket.should_fail_write = lambda path: "history" in path and next(failures, False)

    train.main(["--config=gs://bucket/tiny/config.json"])
    captured = capsys.readouterr()
    assert "Resuming gs://bucket/tiny at step 92" in captured.err
    assert "gs://bucket/tiny/eval/val/report.html" in captured.out
    assert "(HttpError: 503). The work is kept" in captured.err
    for name in ("history.csv", "eval/val/detections.json"):
        assert (BUCKET / "tiny" / name).read_bytes() == (run / name).read_bytes()
    uploaded_names = json.loads((BUCKET / "tiny/files.json").read_text())["files"]
    assert len({name.split("/")[2] for name in uploaded_names if name.startswith("checkpoints/latest")}) == 2
    model = thz_jax.load("gs://bucket/tiny")
    assert (model.name, model.card) == ("tiny", thz_jax.load(run).card)
    assert not list((tmp_path / "cache").rglob("*.safetensors")), "the local copy must be deleted"


def test_same_machine_completes_a_failed_upload(bucket, capsys):
    fail_upload_of_second_checkpoint(bucket)
    assert "The same command on this machine sends it" in capsys.readouterr().err
    with open_remote_sync(BUCKET / "run") as sync:
        assert read_files(sync.local) == SECOND_CHECKPOINT
    assert read_files(BUCKET / "run") == SECOND_CHECKPOINT
    assert not sync.local.exists()


def test_other_machine_resumes_from_last_complete_upload_and_supersedes_the_failed_one(bucket, tmp_path):
    fail_upload_of_second_checkpoint(bucket)
    other_sync = RemoteSync(BUCKET / "run", tmp_path / "other")
    other_sync.download()
    assert read_files(other_sync.local) == FIRST_CHECKPOINT
    write_files(other_sync.local, {"save/1": "from the other machine"})
    other_sync.upload()
    with open_remote_sync(BUCKET / "run") as sync:
        assert read_files(sync.local) == FIRST_CHECKPOINT | {"save/1": "from the other machine"}


def test_read_only_bucket_fails_before_the_dataset_is_opened(voc, bucket, monkeypatch):
    bucket.should_fail_write = lambda path: True
    monkeypatch.delattr("thz_jax.experiments.run.open_dataset")
    with pytest.raises(InputError, match="cannot read or write gs://bucket/run"):
        train_tiny_model(voc, "gs://bucket/run")


def test_directory_placeholders_are_not_listed_as_files(bucket):
    (BUCKET / "empty").mkdir(parents=True)
    (BUCKET / "full/save/save").write_text("a file with the name of its directory")
    bucket.has_directory_placeholders = True
    assert list(remote.list_relative_paths(BUCKET / "full")) == ["save/save"]
    with open_remote_sync(BUCKET / "empty") as sync:
        assert read_files(sync.local) == {}


def test_unrelated_files_and_concurrent_jobs_are_not_overwritten(voc, tmp_path):
    with pytest.raises(InputError, match="gs://bucket/voc holds other files"):
        train_tiny_model(voc, upload_directory(voc, "voc"))
    other_sync = RemoteSync(BUCKET / "run", tmp_path / "other")
    other_sync.download()
    with open_remote_sync(BUCKET / "run") as sync:
        write_files(sync.local, FIRST_CHECKPOINT)
        with pytest.raises(InputError, match="another process"):
            train_tiny_model(voc, "gs://bucket/run")
    with pytest.raises(InputError, match="another job"):
        other_sync.upload()
    assert read_files(BUCKET / "run") == FIRST_CHECKPOINT


def test_remote_run_resumes_with_its_copy_of_a_deleted_remote_teacher(voc, teacher_path, monkeypatch):  # noqa: F811
    # The other processes of a job receive the teacher as a pickle.
    monkeypatch.setattr(
        "thz_jax.devices.distributed.all_gather_object", lambda value: [pickle.loads(pickle.dumps(value))]
    )
    remote_teacher = BUCKET / "models/teacher.safetensors"
    remote_teacher.write_bytes(teacher_path.read_bytes())
    settings = make_student_settings(voc, str(remote_teacher))
    expected_card, _ = read_model(teacher_path)
    for is_resumed in (False, True):
        with open_remote_sync(BUCKET / "run") as sync:
            copy_path = RunDirectory(sync.local, sync).teacher_file
            assert load_teacher(settings, SIZE_HW, copy_path, is_resumed).card == expected_card
        remote_teacher.unlink(missing_ok=True)
