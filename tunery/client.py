"""The Python client. It imports TVM only for calls that take or give TVM's objects."""

import contextlib
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypeGuard
from urllib.parse import quote

from tunery.backends.targets import named_target
from tunery.compiler.check.inputs import Files, paths_in
from tunery.core.comparison import Comparison
from tunery.core.compiled import REPORT_FILE, CompileReport
from tunery.core.connection import Connection
from tunery.core.errors import InvalidError, TuneryError
from tunery.core.jobs import Job, JobState
from tunery.core.problems import validated
from tunery.core.targets import HOST_CPU, TargetSpec, target_text
from tunery.custom_ops.folders import check_folder, side_files, write_folder
from tunery.imports.folder import read_folder
from tunery.imports.report import ImportReport
from tunery.job_request import Budget, JobRequest
from tunery.logs import log as logs
from tunery.logs.folder import check_log_folder, write_log
from tunery.logs.scripts import zipped
from tunery.models.options import ModelOptions, checked_dims
from tunery.models.torch_programs import is_program
from tunery.workloads.ranges import has_ranges

if TYPE_CHECKING:
    from tvm import IRModule
    from tvm.s_tir.meta_schedule import Database
    from tvm.tirx import PrimFunc

    from tunery.compiler.build.build_model import Built, Coverage

FilePath: TypeAlias = str | os.PathLike[str]
JobOrId: TypeAlias = Job | str
PAGE = 1000


class Client:
    """Talks to `tunery serve`. Whatever goes wrong there is raised as a `TuneryError`."""

    _URL_FIELD = "url"

    def __init__(self, url: str = "http://127.0.0.1:8000", token: str | None = None) -> None:
        """`token` defaults to the variable TUNERY_TOKEN."""
        self._server = Connection(url, token or os.environ.get("TUNERY_TOKEN"), self._URL_FIELD)
        self._unchecked: dict[str, tuple[IRModule | FilePath, Sequence[Path]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._server.close()

    def submit(
        self,
        workload: "Mapping[str, Any] | PrimFunc | IRModule | FilePath | JobRequest",
        *,
        target: TargetSpec = HOST_CPU,
        trials: int | None = None,
        seconds: float | None = None,
        seed: int = 0,
        priority: int = 0,
        strict: bool = False,
        idempotency_key: str | None = None,
        dims: Mapping[str, int | str] | None = None,
        prepack: bool = True,
        retune: bool = False,
        inputs: Files = None,
        max_error: float | None = None,
        check: bool = True,
    ) -> Job:
        """Queue a catalog operator, a PrimFunc, a Relax module, an ExportedProgram or an ONNX file.

        A model's functions are extracted in this process, and its weights stay here. So it is
        `wait` that compares the built model with it, on the .npz file or files `inputs` if given.
        With those, `max_error` lets the layers of an ONNX file take lower precisions.
        """
        source: Any = None
        own_inputs, sizes = paths_in(inputs), checked_dims(dims or {}, "dims")
        options = ModelOptions(sizes, prepack, retune, own_inputs, max_error=max_error)
        options.check_max_error("max_error", _is_path(workload))
        if not isinstance(workload, JobRequest):
            if isinstance(workload, Mapping) and has_ranges(workload):
                from tunery.models.extraction import from_varying_operator

                source = workload = from_varying_operator(workload, named_target(target))
            elif _is_path(workload) and max_error and check:
                from tunery.core.settings import Settings
                from tunery.workers.tvm_tasks import TvmTasks

                source = Path(workload).absolute()
                limits = validated(Budget, {"trials": trials, "seconds": seconds})
                read = TvmTasks(Settings()).read_onnx
                workload = read(source, source.name, named_target(target), options, True, limits)
            elif not isinstance(workload, Mapping):
                from tunery.models.extraction import as_workload

                source = Path(workload).absolute() if _is_path(workload) else workload
                workload = as_workload(workload, named_target(target), options)
                source = workload if getattr(workload, "varying_function", None) else source
            budget = {"trials": trials, "seconds": seconds, "seed": seed, "priority": priority}
            budget["strict"] = strict
            workload = validated(JobRequest, {"workload": workload, "target": target, **budget})
        will_check = check and source is not None and workload.workload.op == "model"
        if inputs and not will_check:
            raise InvalidError(
                "this argument is only used to check a model, so it needs a model and check=True",
                "inputs",
            )
        headers = {"Idempotency-Key": quote(idempotency_key)} if idempotency_key else {}
        body = workload.model_dump(mode="json")
        answer = self._server.send("POST", "v1/jobs", json=body, headers=headers)
        job = Job.model_validate_json(answer)
        if will_check:
            self._unchecked[job.id] = source, own_inputs
        return job

    def job(self, job: JobOrId) -> Job:
        return Job.model_validate_json(self._server.send("GET", _path_of(job)))

    def jobs(self, state: str | None = None, limit: int = 50) -> list[Job]:
        """The newest first."""
        found: list[Job] = []
        query: dict[str, Any] = {"state": state}
        while len(found) < limit and query.get("before", True):
            query["limit"] = min(PAGE, limit - len(found))
            page = json.loads(self._server.send("GET", "v1/jobs", query))
            found += map(Job.model_validate, page["jobs"])
            query["before"] = page["next"]
        return found

    def cancel(self, job: JobOrId) -> Job:
        return Job.model_validate_json(self._server.send("POST", f"{_path_of(job)}/cancel"))

    def follow(self, job: JobOrId) -> Iterator[Job]:
        """The job now and after each change, until it finishes."""
        for data in self._server.events(f"{_path_of(job)}/events"):
            yield (update := Job.model_validate_json(data))
            if update.state.finished:
                return

    def wait(self, job: JobOrId) -> Job:
        """The finished job. It raises if the job has failed.

        A model that this client submitted is first compared with its build.
        """
        for job in self.follow(job):  # noqa: B020
            _raise_if_failed(job)
        assert isinstance(job, Job)
        if job.id in self._unchecked and job.state == JobState.SUCCEEDED:
            model, inputs = self._unchecked[job.id]
            return self._check(model, job, inputs)
        return job

    def check(self, model: "IRModule | FilePath", job: JobOrId, inputs: Files = None) -> Job:
        """Wait for the job, build the model with its log here, and compare the two.

        The result is stored as the job's `comparison`. It raises if they disagree, or cannot
        be compared.
        """
        self._unchecked.pop(_id_of(job), None)
        return self._check(model, self.wait(job), paths_in(inputs))

    def download(self, job: JobOrId, folder: FilePath, top: int = 1) -> None:
        """Write the job's log so far, with up to `top` records for each function."""
        check_log_folder(Path(folder), "folder")
        write_log(Path(folder), self._log_files([job], top), "folder")

    def database(self, job: JobOrId, top: int = 1) -> "Database":
        """Wait for the job, and give its records as a `meta_schedule.Database` in memory."""
        from tvm.s_tir.meta_schedule.database import MemoryDatabase

        from tunery.compiler.build.build_model import read_log

        database = MemoryDatabase()
        with self._finished_log(job, top) as folder:
            for record in read_log(folder)[0].get_all_tuning_records():
                database.commit_workload(record.workload.mod)
                database.commit_tuning_record(record)
        return database

    def compile(
        self,
        model: "IRModule | FilePath",
        job: JobOrId,
        *,
        check: bool = True,
        inputs: Files = None,
    ) -> "Built":
        """Wait for the job, and compile a Relax module or an ONNX file with its log.

        Gives the executable and the log's coverage, and warns if that is not whole. A build that
        the job has not checked is compared with its source first, on `inputs` if that is given.
        """
        from tunery.compiler.build.build_model import CheckError, build

        with self._finished_log(job) as folder:
            try:
                return build(self._module_of(model, job), folder, check=check, inputs=inputs)
            except (CheckError, ValueError) as error:
                raise error if isinstance(error, TuneryError) else TuneryError(str(error)) from None

    def compile_onnx(
        self,
        model: FilePath,
        folder: FilePath,
        job: JobOrId | None = None,
        *,
        dims: Mapping[str, int | str] | None = None,
        inputs: Files = None,
        trials: int | None = None,
        seconds: float | None = None,
    ) -> CompileReport:
        """Upload an ONNX file, and write the folder that `tunery compile` would.

        The kernels are those of `job`. Without one, the server tunes within the budget, if any.
        """
        check_folder(folder := Path(folder), "folder")
        sizes = [f"{name}={size}" for name, size in checked_dims(dims or {}, "dims").items()]
        query: dict[str, Any] = {"dim": sizes, "name": Path(model).name}
        uploads = (self._upload("v1/inputs", each) for each in paths_in(inputs))
        query |= {"inputs": [json.loads(each)["id"] for each in uploads]}
        query |= {"job": job and self.wait(job).id, "trials": trials, "seconds": seconds}
        files = unzipped(self._upload("v1/compile", Path(model), query))
        write_folder(folder, {**side_files(Path(model)), **files}, "folder")
        return CompileReport.model_validate_json(files[REPORT_FILE])

    def _upload(self, route: str, path: Path, query: dict[str, Any] | None = None) -> bytes:
        try:
            with path.open("rb") as file:
                return self._server.send("POST", route, query, content=file)
        except OSError as error:
            raise InvalidError(f"cannot be read: {error.strerror}", str(path)) from None

    def coverage(self, model: "IRModule | FilePath", job: JobOrId) -> "Coverage":
        """Which functions the job has a record for, under the passes that it was tuned for."""
        from tunery.compiler.build.build_model import coverage

        with self._finished_log(job) as folder:
            return coverage(self._module_of(model, job), folder)

    def import_folder(self, folder: FilePath, target: TargetSpec | None = None) -> ImportReport:
        """Send the records of a MetaSchedule work folder."""
        files = zip((logs.WORKLOAD_FILE, logs.RECORD_FILE), read_folder(Path(folder)), strict=True)
        query = {"target": target and target_text(target)}
        answer = self._server.send("POST", "v1/imports", query, content=zipped(dict(files)))
        return ImportReport.model_validate_json(answer)

    def _check(self, model: "IRModule | FilePath", job: Job, inputs: Sequence[Path]) -> Job:
        from tunery.core.settings import Settings
        from tunery.models.extraction import source_file_of
        from tunery.workers.comparing import Options
        from tunery.workers.tvm_tasks import TvmTasks

        job.check_comparable()
        with tempfile.TemporaryDirectory() as folder:
            source = source_file_of(model, job.workload["dims"], Path(folder))
            log = self._log_files([job], 1)
            comparison = TvmTasks(Settings()).compare(source, log, Options(inputs))
        _raise_if_failed(job := self._add_comparison(job.id, comparison))
        if comparison.error:
            raise TuneryError(comparison.error)
        return job

    def _add_comparison(self, job: str, comparison: Comparison) -> Job:
        body = comparison.model_dump(mode="json")
        answer = self._server.send("PUT", f"{job_path(job)}/comparison", json=body)
        self._unchecked.pop(job, None)
        return Job.model_validate_json(answer).model_copy(update={"comparison": comparison})

    def _log_files(self, jobs: Sequence[JobOrId], top: int) -> dict[str, bytes]:
        return unzipped(
            self._server.send("GET", "v1/logs", {"job": list(map(_id_of, jobs)), "top": top})
        )

    @contextlib.contextmanager
    def _finished_log(self, job: JobOrId, top: int = 1) -> Iterator[str]:
        with tempfile.TemporaryDirectory() as folder:
            write_log(Path(folder), logs.with_own_scripts(self._log_files([self.wait(job)], top)))
            yield folder

    def _module_of(self, model: "IRModule | FilePath", job: JobOrId) -> "IRModule":
        if is_program(model):
            from tunery.models.torch_source import TorchSource

            return TorchSource(model, self.job(job).workload["dims"]).as_relax()
        if not _is_path(model):
            return model
        from tunery.models.onnx_files import as_relax

        path, workload = Path(model), self.job(job).workload
        return as_relax(path, path.name, workload.get("dims", {}))


def _is_path(value: object) -> TypeGuard[FilePath]:
    return isinstance(value, str | os.PathLike)


def _raise_if_failed(job: Job) -> None:
    if job.state == JobState.FAILED:
        raise TuneryError(f"job {job.id} failed: {job.error}")


def unzipped(content: bytes) -> dict[str, bytes]:
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {PurePath(name).name: archive.read(name) for name in archive.namelist()}


def _id_of(job: JobOrId) -> str:
    return job if isinstance(job, str) else job.id


def _path_of(job: JobOrId) -> str:
    return job_path(_id_of(job))


def job_path(job_id: str) -> str:
    return f"v1/jobs/{quote(job_id.strip() or '-', safe='').replace('.', '%2E')}"
