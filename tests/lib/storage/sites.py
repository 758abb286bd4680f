"""A web server and a model hub on loopback, each serving a dictionary of files."""

import hashlib
import json
import re
from urllib.parse import parse_qs, unquote, urlsplit

from tests.proxy import Reply, Server


def digest(data):
    return hashlib.sha1(data).hexdigest()


def ranged(request, data, headers):
    wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", ""))
    if not wanted:
        return Reply(200, headers, data)
    start, end = int(wanted[1]), min(int(wanted[2]) + 1, len(data))
    if start >= end:
        return Reply(416)
    where = {"Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}
    return Reply(206, headers | where, data[start:end])


class Site(Server):
    def __init__(self, files, *, validator="ETag", ranges=True, head=True):
        super().__init__(self._answer)
        self.files = files
        self._validator, self._ranges, self._head = validator, ranges, head

    def _answer(self, request):
        data = self.files.get(unquote(urlsplit(request.target).path)[1:])
        if request.method == "HEAD" and not self._head:
            return Reply(403)
        if data is None:
            return Reply(404)
        headers = {
            "ETag": {"ETag": f'"{digest(data)}"'},
            "Last-Modified": {"Last-Modified": f"Mon, 01 Jan 2024 00:00:{data[0] % 60:02} GMT"}
            if data
            else {},
            None: {},
        }[self._validator]
        return ranged(request, data, headers) if self._ranges else Reply(200, headers, data)


class Hub(Server):
    """The repository owner/name, which only `TOKEN` opens. Files come from another host."""

    TOKEN = "hf_onlyThisOne"
    _API = re.compile(r"/api/models/([^/]+/[^/]+)/(revision|tree|paths-info)/([^/]+)/?(.*)")

    def __init__(self, files):
        super().__init__(self._answer)
        self.cdn = Server(self._deliver)
        self.commits = {}
        self.push(files)

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.cdn.__exit__()
        super().__exit__()

    def push(self, files):
        self.main = digest(repr(files).encode())
        self.commits[self.main] = files

    def _deliver(self, request):
        if "Authorization" in request.headers:  # the token is for the hub alone
            return Reply(400)
        _, commit, name = urlsplit(request.target).path.split("/", 2)
        return ranged(request, self.commits[commit][unquote(name)], {})

    def _answer(self, request):
        url = urlsplit(request.target)
        api = self._API.fullmatch(url.path)
        authorised = request.headers.get("Authorization") == f"Bearer {self.TOKEN}"
        if not authorised or (api and api[1] != "owner/name"):
            return Reply(401, {"X-Error-Code": "RepoNotFound"})
        if not api:
            rest = url.path.removeprefix("/owner/name/resolve/")
            commit, _, name = rest.partition("/")
            if unquote(name) not in self.commits[commit]:
                return Reply(404, {"X-Error-Code": "EntryNotFound"})
            return Reply(302, {"Location": f"{self.cdn.endpoint}/{rest}?Signature=signed"})
        commit = self.main if api[3] == "main" else api[3]
        if commit not in self.commits:
            return Reply(404, {"X-Error-Code": "RevisionNotFound"})
        if api[2] == "revision":
            return _json({"id": api[1], "sha": commit})
        entries = _entries(self.commits[commit])
        if api[2] == "paths-info":
            paths = parse_qs(request.body.decode())["paths"]
            return _json([entries[path] for path in paths if path in entries])
        inside = [
            each for path, each in entries.items() if path.rpartition("/")[0] == unquote(api[4])
        ]
        if not inside:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        inside.reverse()  # in no useful order, and two to a page
        at = int(parse_qs(url.query).get("cursor", [0])[0])
        link = f'<http://{request.headers["Host"]}{url.path}?cursor={at + 2}>; rel="next"'
        return _json(inside[at : at + 2], {"Link": link} if inside[at + 2 :] else {})


def _entries(files):
    entries = {}
    for path, data in files.items():
        entries[path] = {"type": "file", "path": path, "size": len(data), "oid": digest(data)}
        while path := path.rpartition("/")[0]:
            entries[path] = {"type": "directory", "path": path, "oid": digest(path.encode())}
    return entries


def _json(value, headers=None):
    headers = {"Content-Type": "application/json", **(headers or {})}
    return Reply(200, headers, json.dumps(value).encode())
