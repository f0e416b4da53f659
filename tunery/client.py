"""A job on a server, for `tunery tune --server`."""

import io
import time
import zipfile
from collections.abc import Iterator
from pathlib import PurePath

import httpx

from tunery.errors import TuneryError, summary_of
from tunery.jobs import Job, JobRequest
from tunery.problems import Problem

# A server that restarts takes its jobs up again, so following one outlasts a short outage.
OUTAGE_SECONDS = 60


class Client:
    def __init__(self, url: str, token: str | None) -> None:
        self._url = url if "://" in url else f"http://{url}"
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            self._http = httpx.Client(base_url=self._url, headers=headers, timeout=60)
        except httpx.InvalidURL as error:
            raise TuneryError(str(error), "--server") from None

    def close(self) -> None:
        self._http.close()

    def submit(self, request: JobRequest) -> Job:
        response = self._send("POST", "v1/jobs", request.model_dump(mode="json"))
        return Job.model_validate_json(response.content)

    def job(self, job_id: str) -> Job:
        return Job.model_validate_json(self._send("GET", f"v1/jobs/{job_id}").content)

    def follow(self, job_id: str) -> Iterator[Job]:
        """The job after each change, until it finishes."""
        last_heard = time.monotonic()
        while True:
            try:
                with self._http.stream("GET", f"v1/jobs/{job_id}/events") as response:
                    _raise_for_errors(response)
                    for line in response.iter_lines():
                        last_heard = time.monotonic()
                        if line.startswith("data:"):
                            yield (job := Job.model_validate_json(line.removeprefix("data:")))
                            if job.state.finished:
                                return
            except httpx.TransportError as error:
                if time.monotonic() - last_heard > OUTAGE_SECONDS:
                    raise self._unreachable(error) from None
            time.sleep(1)

    def log_files(self, job_id: str) -> dict[str, str]:
        response = self._send("GET", f"v1/jobs/{job_id}/log")
        with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
            return {PurePath(name).name: archive.read(name).decode() for name in archive.namelist()}

    def _send(self, method: str, path: str, body: object = None) -> httpx.Response:
        try:
            response = self._http.request(method, path, json=body)
        except httpx.TransportError as error:
            raise self._unreachable(error) from None
        _raise_for_errors(response)
        return response

    def _unreachable(self, error: Exception) -> TuneryError:
        return TuneryError(f"cannot reach {self._url}: {summary_of(error)}", "--server")


def _raise_for_errors(response: httpx.Response) -> None:
    if response.is_success:
        return
    response.read()
    try:
        problems = [Problem(**problem) for problem in response.json()["errors"]]
    except (ValueError, KeyError, TypeError):
        raise TuneryError(
            f"{response.url} answered {response.status_code}; is it a Tunery server?", "--server"
        ) from None
    raise TuneryError("\n".join(map(str, problems)))
