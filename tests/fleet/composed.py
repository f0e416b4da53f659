"""The fleet of docker-compose.yml, with its own commands and settings, as plain processes."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx

from tests.fleet.servers import Part, Redis, free_port, program
from tests.support import PATIENCE_SECONDS, TUNERY, Server

ROOT = Path(__file__).parents[2]
SECRETS = {
    "POSTGRES_PASSWORD": "password",
    "TUNERY_MEASURER_KEY": "a-key-of-enough-length",
    "TUNERY_TOKEN": "writer",
    "TUNERY_READ_TOKEN": "reader",
}
QUICK = {"TUNERY_LEASE_SECONDS": "3", "TUNERY_SLICE_SECONDS": "0.7"}
READY = {
    "api": "startup complete",
    "worker": "is ready",
    "tracker": "Tracking",
    "measurer-cpu": "listed on",
}


def services(*options):
    compose = program("docker-compose", Path(sys.prefix, "compose", "bin"))
    command = [compose, "--env-file", os.devnull, *options, "config", "--format", "json"]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | SECRETS))[
        "services"
    ]


class Fleet(Server):
    """Only hosts, ports and folders are changed, to loopback and to the test's own."""

    def __init__(self, folder, postgres):
        self.stack, self.postgres, self.services = contextlib.ExitStack(), postgres, services()
        self.redis = self.stack.enter_context(contextlib.closing(Redis(folder)))
        self.folder, self._database = folder, postgres.new_database()
        self._ports = {"6379": self.redis.port} | {p: free_port() for p in ("8000", "9190", "9191")}
        self.url = f"http://127.0.0.1:{self._ports['8000']}"
        headers = {"Authorization": f"Bearer {SECRETS['TUNERY_TOKEN']}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=PATIENCE_SECONDS)

    def __enter__(self):
        with self.stack:
            self.run("migrate", *TUNERY, *self.services["migrate"]["command"]).check_returncode()
            self.parts = {name: self.start(name) for name in READY}
            for part in self.parts.values():
                part.await_ready()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_):
        self.http.close()
        self.stack.close()

    def start(self, name):
        command = [*TUNERY, *map(self._here, self.services[name]["command"])]
        output = self.folder / f"{name}-{free_port()}.txt"
        part = Part(command, output, READY[name], env=self.environment(name))
        return self.stack.enter_context(contextlib.closing(part))

    def run(self, name, *command):
        """A command in the environment of a service."""
        words = [sys.executable if word == "python" else self._here(word) for word in command]
        return subprocess.run(words, env=self.environment(name), capture_output=True, text=True)

    def environment(self, name):
        own = {k: self._here(v) for k, v in self.services[name].get("environment", {}).items()}
        return os.environ | {"TUNERY_HOME": str(self.folder / name)} | QUICK | own

    def _here(self, text):
        if text.startswith("postgresql://"):
            return self._database
        text = re.sub(r"0\.0\.0\.0|\b(redis|tracker)(?=:\d)", "127.0.0.1", text)
        text = re.sub(
            rf"\b({'|'.join(self._ports)})\b", lambda port: str(self._ports[port[0]]), text
        )
        return text.replace("/var/lib/tunery", str(self.folder))
