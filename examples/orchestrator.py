#!/usr/bin/env python3
"""Confines many jobs through egress's API, answers what one of them asks for, and ends them all.

Usage, as root with the agent running: orchestrator.py PARENT_CGROUP COUNT URL
"""

import http.client
import json
import os
import socket
import subprocess
import sys
from typing import Any


class Api(http.client.HTTPConnection):
    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect("/run/egress/api.sock")

    def call(self, method: str, path: str, body: dict[str, Any] | None = None) -> Any:
        self.request(method, f"/v1{path}", json.dumps(body) if body else None)
        response = self.getresponse()
        reply = json.load(response)
        if response.status != 200:
            sys.exit(f"{method} {path}: {reply['error']['message']}")
        return reply


parent, count, url = sys.argv[1:]
api, names = Api("egress"), [f"job-{number}" for number in range(int(count))]
for name in names:
    sandbox = api.call("PUT", f"/sandboxes/{name}", {"cgroups": [f"{parent}/{name}"], "ask": True})

# Follow the log from its end, and start a job in the last sandbox.
log = Api("egress")
log.request("GET", f"/v1/records?sandbox={name}&follow=true&tail_bytes=0")
records = map(json.loads, log.getresponse())
enter = f'echo $$ > {parent}/{name}/cgroup.procs && exec setpriv --reuid 65534 "$@"'
job = subprocess.Popen(["sh", "-c", enter, "sh", "curl", "-sS", url], env=os.environ | sandbox["variables"])

# A chat bot would show this to a person first.
question = next(record for record in records if record.get("event") == "asked")
print(f"approving {question['list']} {question['rule']} for {name}", flush=True)
api.call("POST", f"/pending/{question['id']}/approve", {"for": "10m"})
job.wait()

ended = [api.call("POST", f"/sandboxes/{name}/teardown")["ok"] for name in names]
print(f"tore down {sum(ended)} of {count}")
