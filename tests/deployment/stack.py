"""docker-compose.yml without Docker: its own commands and environment, as plain processes on loopback.

A volume becomes a folder, a host name 127.0.0.1, and a port a free one. A service is led only to the
volumes that it mounts. Stood in for: each image's entry point, and the network's walls.
"""

import graphlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from tests.servers import Server, free_ports, program
from tests.support import CNNREG, ROOT

PORTS = (5432, 8333, 18333, 50051, 8000, 9464, 9090)
# They are private to SeaweedFS's container, but not here.
WEED_PORTS = [f"-{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")]


def services(home, *options, **variables):
    """As Compose itself reads the file, which takes no engine."""
    environment = {"HOME": str(home), "DOCKER_HOST": f"unix://{home}/none", **variables}
    command = [program("docker-compose"), "--env-file", os.devnull, *options, "config", "--format", "json"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["services"]


class Stack:
    def __init__(self, folder, **variables):
        self.folder, self.services = folder, services(folder, **variables)
        ports = free_ports(len(PORTS) + len(WEED_PORTS))
        self.ports, self._weed_ports = dict(zip(PORTS, ports, strict=False)), ports[len(PORTS) :]
        self.output, self._running = {}, ExitStack()

    def volume(self, name):
        (self.folder / name).mkdir(exist_ok=True)
        return self.folder / name

    def up(self):
        order = {name: service.get("depends_on", ()) for name, service in self.services.items()}
        for name in graphlib.TopologicalSorter(order).static_order():
            service = self.services[name]
            command, settings = self._process(name)
            if "healthcheck" in service:
                self._start(name, command, settings)
            else:
                self.output[name] = self.run(name, *command).stdout

    def down(self):
        self._running.close()
        for port in [*self.ports.values(), *self._weed_ports]:  # SeaweedFS always puts these in /tmp
            for leftover in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                leftover.unlink(missing_ok=True)

    def run(self, name, *command):
        """As `docker compose exec` would."""
        done = subprocess.run(command, env=self._environment(name), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    def is_healthy(self, name):
        _, executable, *arguments = self.services[name]["healthcheck"]["test"]
        local = {"python": sys.executable}.get(executable) or _program(executable)
        command = [local, *(self._local(name, argument) for argument in arguments)]
        return subprocess.run(command, env=self._environment(name), capture_output=True).returncode == 0

    def _start(self, name, command, settings):
        def probe():
            assert self.is_healthy(name)

        server = Server(self.volume(f"{name}-home"), command, env=self._environment(name), **settings)
        server.probe = probe
        server.stop_signal = {"database": signal.SIGINT, "s3": signal.SIGKILL}.get(name, signal.SIGTERM)
        self._running.callback(server.stop)
        server.start()

    def _process(self, name):
        service = self.services[name]
        words = [self._local(name, word) for key in ("entrypoint", "command") for word in service[key] or ()]
        match service.get("image", "").partition(":")[0]:
            case "":
                return (words if service["entrypoint"] else [*CNNREG, *words]), {}
            case "postgres":
                return self._postgres(name)
            case "chrislusf/seaweedfs":
                ports = [f"{flag}={port}" for flag, port in zip(WEED_PORTS, self._weed_ports, strict=True)]
                return [program("weed"), *words, *ports], {}
            case "prom/prometheus":
                return [program("prometheus"), *words], {}

    def _postgres(self, name):
        """What the image's entry point does with its variables."""
        variables, data = self._environment(name), self._local(name, "/var/lib/postgresql/data")
        user = "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        if not Path(data, "PG_VERSION").exists():
            password = shutil.copy(variables["POSTGRES_PASSWORD_FILE"], self.folder)
            for path in (data, password) if user else ():
                shutil.chown(path, user)
            settings = {"user": user, "cwd": data, "check": True, "text": True, "capture_output": True}
            options = ["-U", variables["POSTGRES_USER"], "--pwfile", password, "--auth=scram-sha-256"]
            subprocess.run([_program("initdb"), "-D", data, "-N", "-E", "UTF8", *options], **settings)
            create = f"CREATE DATABASE {variables['POSTGRES_DB']}"
            subprocess.run(
                [_program("postgres"), "--single", "-D", data, "postgres"], input=create, **settings
            )
        options = ["-h", "127.0.0.1", "-p", str(self.ports[5432]), "-k", "", "-F"]
        return [_program("postgres"), "-D", data, *options], {"user": user}

    def _environment(self, name):
        own = self.services[name].get("environment", {})
        variables = {key: self._local(name, value) for key, value in own.items() if value is not None}
        if "AWS_ENDPOINT_URL" in variables:
            assert variables["AWS_ENDPOINT_URL"].startswith("http://127.0.0.1:")
            assert variables["AWS_EC2_METADATA_DISABLED"] == "true"
            variables["XDG_CACHE_HOME"] = self._local(name, "/cache")  # as in the Dockerfile
        return {"PATH": os.environ["PATH"], "HOME": str(self.volume(f"{name}-home")), **variables}

    def _local(self, name, text):
        places = {"/opt/cnnreg": ROOT / "deploy"}
        for mount in self.services[name]["volumes"]:
            if mount["type"] == "volume":
                places[mount["target"]] = self.volume(mount["source"])
            else:
                places[mount["target"]] = copy = self.folder / Path(mount["source"]).name
                copy.write_text(self._on_loopback(Path(mount["source"]).read_text()))
        targets = "|".join(map(re.escape, places))
        return re.sub(rf"(?<![\w/])({targets})", lambda found: str(places[found[0]]), self._on_loopback(text))

    def _on_loopback(self, text):
        text = re.sub(rf"0\.0\.0\.0|\b({'|'.join(self.services)})(?=:\d)", "127.0.0.1", text)
        return re.sub(r"(?<=[:=])\d+\b", lambda port: str(self.ports.get(int(port[0]), port[0])), text)


def _program(name):
    """Debian keeps most of PostgreSQL's programs off the PATH."""
    beside_initdb = Path(program("initdb")).resolve().with_name(name)
    return beside_initdb if beside_initdb.exists() else program(name)
