"""Requests and answers, generated from $SEED. All text is Latin-1, and stands for those bytes."""

import gzip, os, random, string

SEED = int(os.environ["SEED"])
TOKEN = string.ascii_letters + string.digits + "!#$%&'*+-.^_`|~"
VISIBLE = [chr(byte) for byte in [*range(0x21, 0x7F), *range(0x80, 0x100)]]
UNICODE = [text.encode().decode("latin-1") for text in ["é", "漢", "😀"]]


def words(pick, alphabet, most):
    return "".join(pick.choices(alphabet, k=pick.randint(1, most)))


def requests():
    """`refused` marks those that egress must not pass on."""
    pick = random.Random(SEED)
    plain = {"method": "GET", "target": "/", "headers": [], "body": "", "chunked": False, "refused": False}
    for byte in [*VISIBLE[:94], "\x7f", *pick.sample(VISIBLE[94:], 8), *UNICODE]:
        yield plain | {"target": f"/a{byte}b?c{byte}d"}
    yield plain | {"target": '/query?q=up{job="x"}>1'}
    yield plain | {"target": "/?" + "<a>" * 1500}
    yield plain | {"headers": [[f"X-{number}", "many"] for number in range(120)]}
    for _ in range(60):
        parts = VISIBLE[:94] * 2 + VISIBLE + UNICODE + ["/", "%", "%2F", "%22", "/../", "//", "?", "&"] * 9
        names = ["X-" + words(pick, TOKEN, 8) for _ in range(3)]
        values = lambda: pick.choice(["", " ", "\t", "\r\n ", "\r\n\t"]).join(words(pick, VISIBLE, 20) for _ in range(2))
        method = pick.choice(["GET", "POST", "PUT", "DELETE", "PATCH", "OPTIONS", "PROPFIND", "QUERY"])
        size = pick.choice([0, 1, 900, 70_000]) * (method != "GET")
        yield plain | {
            "method": method,
            "target": "/" + words(pick, parts, 30),
            "headers": [[pick.choice(names), values()] for _ in range(pick.randint(0, 4))],
            "body": pick.randbytes(size).decode("latin-1"),
            "chunked": size > 0 and pick.random() < 0.5,
        }
    for header in [["X-A", "a\x01b"], ["X-A", "a\x1b[0m"], ["X-A", "a\x7f"], ["X(A)", "b"], ["X A", "b"], ["X-A ", "b"]]:
        yield plain | {"target": "/refused", "headers": [header], "refused": True}
    yield plain | {"target": "/refused/a\x01b", "refused": True}


STATUS_LINES = [
    "HTTP/1.1 {}", "HTTP/1.1 {} ", "HTTP/1.0 {} OK", "HTTP/1.1  {}  Spaced", "HTTP/1.1 {}\tTab", "HTTP/1.1 {}Joined",
    "HTTP/1.1 {} Tr\xe8s bien", "HTTP/1.1 {} a\x01b\x7f", "HTTP/2 {} OK", "HTTP/1.1 {} " + "long " * 400,
]
INTERIM = ["HTTP/1.1 100 Continue\r\n\r\n", "HTTP/1.1 102\n\n", "HTTP/1.1 103 Early Hints\r\nLink : </a>\r\n b\r\n\r\n"]
ODD_LINES = [
    "Odd Name: a", "Odd(name): a", "Odd\xe9: a", ": no name", "Spaced : a", "Empty:", "X-Kept: a\x01b\x7fc", "X-Kept:tight",
    "X-Kept: \t padded \t", "X-Kept: one\r\n two\r\n\tthree", "X-Kept:\r\n late", "Keep-Alive: timeout=5", "No colon",
    "X-Kept: " + "long" * 4000, "\r\n".join(["Many: x"] * 400), "Set-Cookie: a=1\r\nSet-Cookie: b=2",
]
LENGTHS = [
    "Content-Length: {0}", "content-length:{0}", "Content-Length: {0}\r\nContent-Length: {0}", "Content-Length: {0}, {0}",
    "Content-Length: 00{0}", "Content-Length: +{0}", "Content-Length: {0} bytes", "Content-Length: {0};",
    "Content-Length: 1\r\nContent-Length: {0}", "Transfer-Encoding: identity\r\nContent-Length: {0}",
]
CHUNKED = [
    "Transfer-Encoding: chunked", "Transfer-Encoding: Chunked", "Transfer-Encoding: chunked, chunked",
    "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked", "Transfer-Encoding: identity, chunked",
    "Transfer-Encoding: chunked\r\nContent-Length: 1", "Content-Length: {0}\r\nTransfer-Encoding: chunked",
    "Transfer-Encoding: chunked,", "Transfer-Encoding: gzip, chunked",
]
SIZES = ["{:x}\r\n", "{:X}\r\n", "{:08x}\r\n", "{:x}\n", "{:x} \r\n", '{:x};a="b"\r\n', "{:x} junk\r\n"]
TRAILERS = ["", "Sum: 1\r\n", "Sum: 1\n", "Odd Name: 1\r\n"]


def answer(pick, status_line=None, interim="", odd=(), framing=None, size_line=SIZES[0], trailer="", end="\r\n", status=200):
    body = words(pick, VISIBLE + ["\r\n", "0\r\n\r\n"], pick.choice([9, 3000])) * pick.choice([1, 1, 30]) + "."
    if "gzip" in (framing or ""):
        body = gzip.compress(body.encode("latin-1"), mtime=0).decode("latin-1")
    lines = [(status_line or "HTTP/1.1 {} OK").format(status), *odd, "X-Kept: " + words(pick, VISIBLE, 20)]
    head = "\r\n".join(lines + [(framing or "Other: a").format(len(body))] + ["", ""]).replace("\r\n", end)
    if framing in CHUNKED:
        step = len(body) // 3 + 1
        pieces = [body[at:at + step] for at in range(0, len(body), step)]
        body = "".join(size_line.format(len(piece)) + piece + end for piece in pieces) + size_line.format(0) + trailer + end
    return {"text": interim + head + body * (status not in (204, 304)), "closes": not framing or "identity\r" in framing or "/1.0" in lines[0], "broken": False}


def answers():
    """Each oddity alone, and then mixed. `broken` marks those that no client may take for whole."""
    pick = random.Random(SEED)
    for name, choices in [("status_line", STATUS_LINES), ("interim", INTERIM), ("odd", [[line] for line in ODD_LINES]), ("status", [204, 304, 299, 404, 599, 999]), ("end", ["\n"])]:
        for choice in choices:
            yield answer(pick, framing=LENGTHS[0], **{name: choice})
    for framing in [None, *LENGTHS, *CHUNKED]:
        yield answer(pick, framing=framing)
    for options in [{"size_line": one} for one in SIZES] + [{"trailer": one} for one in TRAILERS] + [{"end": "\n"}]:
        yield answer(pick, framing=CHUNKED[0], **options)
    for _ in range(60):
        yield answer(
            pick, pick.choice(STATUS_LINES), "".join(pick.sample(INTERIM, pick.choice([0, 0, 1, 2]))), pick.sample(ODD_LINES, pick.randint(0, 3)),
            pick.choice([None, *LENGTHS, *CHUNKED]), pick.choice(SIZES), pick.choice(TRAILERS), pick.choice(["\r\n", "\n"]), pick.choice([200, 201, 404, 500]),
        )
    for rest in ["Content-Length: 9\r\n\r\nshort", "Content-Length: 9, 9\n\nshort", "Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n",
            "Transfer-Encoding: chunked, chunked\n\n9\nshort", "Transfer-Encoding: chunked\r\n\r\nzz\r\n", "Transfer-Encoding: chunked\r\n\r\n1\r\nlong\r\n0\r\n\r\n"]:
        yield {"text": "HTTP/1.1 200 OK\r\n" + rest, "closes": True, "broken": True}
