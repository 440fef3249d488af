"""git's own HTTP backend for the repositories in /srv/git, with just enough of an LFS server
and, under /api, of GitHub's."""

import base64
import http.server
import io
import json
import os
import ssl
import subprocess
import tempfile

LFS_OBJECTS: dict[str, bytes] = {}


def call_api(owner: str, name: str, rest: str = "", *, body: bytes) -> tuple[int, object]:
    def git(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", "-C", f"/srv/git/{owner}/{name}.git", *arguments], capture_output=True, text=True)

    kind, _, subject = rest.partition("/")
    if kind == "pulls":
        with open("/srv/git/pulls", "ab") as pulls:
            pulls.write(body + b"\n")
        return 201, {"html_url": f"https://git.test/{owner}/{name}/pull/1"}
    if kind == "compare":
        base, head = subject.split("...")
        if git("rev-parse", base).stdout.strip() == head:
            return 200, {"status": "identical"}
        status = git("merge-base", "--is-ancestor", head, base).returncode
        return (200, {"status": ["behind", "diverged"][status]}) if status < 2 else (404, {})
    if kind == "git":
        found = git("rev-parse", "--verify", subject.replace("ref/", "refs/", 1)).stdout.strip()
        return (200, {"object": {"sha": found}}) if found else (404, {})
    return 200, {"default_branch": git("branch", "--show-current").stdout.strip()}


class Git(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_: object) -> None:
        pass

    def read_body(self) -> bytes:
        if not self.headers["transfer-encoding"]:
            return self.rfile.read(int(self.headers["content-length"] or 0))
        body = io.BytesIO()
        while size := int(self.rfile.readline(), 16):
            body.write(self.rfile.read(size))
            self.rfile.readline()
        self.rfile.readline()
        return body.getvalue()

    def answer(self) -> None:
        body, (path, _, query) = self.read_body(), self.path.partition("?")
        print(self.command, path.rsplit("/", 1)[-1], self.headers.get("content-encoding", "plain"))
        is_guarded = path.startswith(("/api/", "/private")) or query == "private" or path.endswith("receive-pack")
        if is_guarded and not self.is_authorised():
            self.send_whole(401, b'{"message": "Bad credentials"}')
        elif path.startswith("/api/repos/"):
            status, answer = call_api(*path.split("/", 5)[3:], body=body)
            self.send_whole(status, json.dumps(answer).encode())
        elif path.startswith("/lfs/") and self.command == "PUT":
            LFS_OBJECTS[path] = body
            self.send_whole(200, b"")
        elif path.startswith("/lfs/"):
            self.send_whole(200, LFS_OBJECTS[path])
        elif path.endswith("/objects/batch"):
            batch, mark = json.loads(body), "?private" if path.startswith("/private") else ""
            for one in batch["objects"]:
                # As GitLab and Gitea do, it has the client repeat its login.
                header = {"Authorization": login} if (login := self.headers["authorization"]) else {}
                one["actions"] = {batch["operation"]: {"href": f"https://git.test/lfs/{one['oid']}{mark}", "header": header}}
            self.send_whole(200, json.dumps({"objects": batch["objects"]}).encode())
        elif "/info/lfs/" in path:
            self.send_whole(404, b"{}")
        else:
            self.run_backend(path, query, body)

    def is_authorised(self) -> bool:
        """Where /srv/git/token exists, writes, and /private with its LFS objects, need what it holds."""
        if not os.path.exists("/srv/git/token"):
            return True
        with open("/srv/git/token", "rb") as file:
            token = file.read().strip()
        login = base64.b64encode(b"x-access-token:" + token)
        return self.headers["authorization"] in (f"Bearer {token.decode()}", f"Basic {login.decode()}")

    def send_whole(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-type", "application/vnd.git-lfs+json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def run_backend(self, path: str, query: str, body: bytes) -> None:
        variables = {
            "GIT_PROJECT_ROOT": "/srv/git",
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "anyone",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("content-type", ""),
            "HTTP_CONTENT_ENCODING": self.headers.get("content-encoding", ""),
            "GIT_PROTOCOL": self.headers.get("git-protocol", ""),
        }
        with tempfile.TemporaryFile() as request:
            request.write(body)
            request.seek(0)
            with subprocess.Popen(
                ["git", "http-backend"], env=os.environ | variables, stdin=request, stdout=subprocess.PIPE
            ) as backend:
                self.send_response(200)
                while line := backend.stdout.readline().strip():
                    self.send_header(*line.decode().split(": ", 1))
                self.send_header("transfer-encoding", "chunked")
                self.end_headers()
                while piece := backend.stdout.read1(1 << 20):
                    self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
                self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST = do_PUT = answer


server = http.server.ThreadingHTTPServer(("203.0.113.20", 443), Git)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain("/srv/pki/git.test.pem")
server.socket = context.wrap_socket(server.socket, server_side=True)
print("up")
server.serve_forever()
