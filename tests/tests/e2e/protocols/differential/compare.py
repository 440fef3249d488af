"""Compares `direct.json` with `confined.json`. It prints each difference that the manual does not list."""

import cases, collections, json, re, sys

direct, confined = (json.load(open(f"{name}.json")) for name in ["direct", "confined"])
counts = collections.Counter()


def escaped(target):
    text = target.split("#")[0].encode("latin-1").decode(errors="surrogateescape")
    path, mark, query = text.partition("?")
    escape = lambda own, part: re.sub(f"[<>\x7f\udc80-\udcff{own}]", lambda found: f"%{ord(found[0]) & 255:02X}", part)
    return (escape("`", path) + mark + escape('"', query)).encode().decode("latin-1")


def seen_by_origin(got, change=lambda target: target):
    if not got or got["status"] != 200:
        return got
    seen = json.loads(got["body"].encode("latin-1"))
    for_hop = lambda name, value: name in ("connection", "transfer-encoding") or (name, value) == ("content-length", "0")
    headers = sorted((header for header in seen["headers"] if not for_hop(*header)), key=lambda header: header[0])
    return seen | {"target": change(seen["target"]), "headers": headers}


def seen_by_client(got):
    tidy = lambda value: re.sub(r"[\x00-\x20\x7f]+", " ", value).strip(" ")
    return got and (got["status"], [tidy(value) for name, value in got["headers"] if name.lower() == "x-kept"], got["body"])


def judge_request(case, client, before, after, _):
    if case["refused"]:
        reasons = after and [value.strip() for name, value in after["headers"] if name == "egress-reason"]
        counts["explained"] += reasons == ["bad-request"]
        # The client itself refuses it, or HTTP/2's library does.
        return reasons == ["bad-request"] if after else not before or "h2" in client
    counts["compared"] += bool(before)
    return not before or seen_by_origin(before, escaped) == seen_by_origin(after)


def judge_answer(case, client, before, after, by_curl):
    if case["broken"]:
        return not after or after["status"] == 502
    # Python takes no more than 100 headers, whoever sends them.
    if client == "python" and "Many: x" in case["text"]:
        return not after
    if not by_curl:
        return not before or bool(after) and before["status"] in (after["status"], 102, 103)
    counts["compared"] += 1
    return seen_by_client(after) == seen_by_client(by_curl)


judge, all_cases = (judge_request, cases.requests()) if sys.argv[1] == "requests" else (judge_answer, cases.answers())
for number, case in enumerate(all_cases):
    for client in direct:
        before, after = direct[client][number], confined[client][number]
        if not judge(case, client, before, after, direct["curl"][number]):
            print(f"{client}, case {number} of seed {cases.SEED}: {case!a:.400}\n  direct: {before!a:.400}\n  confined: {after!a:.400}", file=sys.stderr)
print(json.dumps(counts))
