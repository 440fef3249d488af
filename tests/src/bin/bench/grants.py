"""Prints how soon a grant takes effect. The arguments are a cgroup, a count of runs, and numbers of sandboxes."""

import http.client
import json
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

WORKER = """
import http.client, sys
origin = http.client.HTTPConnection("a.test")
for path in sys.stdin:
    origin.request("GET", path.strip())
    response = origin.getresponse()
    response.read()
    print(response.status, flush=True)
"""

parent, runs, sizes = sys.argv[1], int(sys.argv[2]), map(int, sys.argv[3:])
api = http.client.HTTPConnection("egress")
api.sock = socket.socket(socket.AF_UNIX)
api.sock.connect("/run/egress/api.sock")


def call(method: str, path: str, body: dict[str, list[str]]) -> None:
    api.request(method, f"/v1/sandboxes/{path}", json.dumps(body))
    response = api.getresponse()
    assert response.read() and response.status == 200


def milliseconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1e3


def status(worker: subprocess.Popen[str], path: str) -> str:
    print(path, file=worker.stdin, flush=True)
    return worker.stdout.readline().strip()


def time_grants(name: str, grant: Callable[[str], object]) -> str:
    enter = f'echo $$ > {parent}/{name}/cgroup.procs; exec python3 -c "$0"'
    times = []
    with subprocess.Popen(["sh", "-c", enter, WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        for _ in range(runs):
            path = f"/{time.monotonic_ns()}"
            assert status(worker, path) == "403"
            times.append(milliseconds(lambda: (grant(f"a.test{path}"), statuses.append(status(worker, path)))))
            assert statuses.pop() == "200"
    return f"{statistics.median(times):.2f} | {max(times):.2f}"


made, statuses = 0, []
for size in sizes:
    puts = [milliseconds(lambda: call("PUT", f"s{n}", {"cgroups": [f"{parent}/s{n}"]})) for n in range(made, size)]
    made, name = size, f"s{size - 1}"
    by_api = time_grants(name, lambda rule: call("POST", f"{name}/grants", {"read": [rule]}))
    command = ["egress", "allow", name, "--read"]
    by_command = time_grants(name, lambda rule: subprocess.run([*command, rule], check=True, capture_output=True))
    print(f"{size} | {by_api} | {by_command} | {statistics.median(puts[-9:]):.2f}")
