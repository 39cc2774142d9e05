"""A Hugging Face hub on loopback, speaking the requests that huggingface_hub's client makes."""

import base64
import hashlib
import json
import math
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote, unquote, urlparse

LARGE = (".gguf", ".safetensors")
LICENSES = ("apache-2.0", "mit", "gpl-3.0", "other")  # a few of the hub's fixed list


class Hub:
    def __init__(self):
        self.commits, self.refs, self.gated, self.blobs, self.served, self.tampered = {}, {}, set(), {}, {}, {}
        self.url, self.etags, self.asked = None, {}, []
        self.private, self.sent, self.spoilt = {}, [], set()
        self.busy = {}  # by a pattern for "METHOD path": the statuses and headers that the next requests get
        self.ranges, self.drop_after, self.rate = True, None, None  # the last two are bytes, and bytes a second
        self.storage_url, self.signature, self.tokens_at_storage = None, 0, set()  # a new signature expires the old
        self.quota_full = False
        self.line, self.free_at = threading.Lock(), 0

    def etag(self, name, data):
        if id(data) not in self.etags:
            found = hashlib.sha256(data) if name.endswith(LARGE) else hashlib.sha1(b"blob %d\0" % len(data) + data)
            self.etags[id(data)] = found.hexdigest(), data
        return self.etags[id(data)][0]

    def carry(self, name, count):
        """All connections share one line."""
        with self.line:
            self.served[name] = self.served.get(name, 0) + count
            self.free_at = due = max(self.free_at, time.monotonic() - 0.02) + count / (self.rate or math.inf)
        time.sleep(max(0, due - time.monotonic()))

    def commit(self, repo, files, branch="main"):
        """A file whose content is None is removed."""
        files = self.commits.get((repo, self.refs.get((repo, branch))), {}) | files
        files = {name: data for name, data in files.items() if data is not None}
        sha = hashlib.sha1(
            repr(sorted((n, hashlib.sha256(d).hexdigest()) for n, d in files.items())).encode()
        ).hexdigest()
        self.commits[repo, sha], self.refs[repo, branch] = files, sha
        return sha

    def listed(self, repo, revision):
        """A repository's branches, or a revision's files."""
        if not revision:
            branches = [{"name": name, "targetCommit": sha} for (of, name), sha in self.refs.items() if of == repo]
            return {"branches": branches}
        files = self.commits[repo, self.refs.get((repo, revision), revision)]
        return [
            {"type": "file", "path": name, "size": len(data), "oid": self.etag(name, data)}
            for name, data in files.items()
        ]

    def add_folder(self, repo, folder, **more):
        files = (path for path in folder.rglob("*") if path.is_file())
        return self.commit(repo, {path.relative_to(folder).as_posix(): path.read_bytes() for path in files} | more)


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", file=None, **headers):
        hub = self.server.hub
        body = body if isinstance(body, (bytes, memoryview)) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        body = b"" if self.command == "HEAD" else body[: hub.drop_after if file else None]
        with suppress(ConnectionError):
            for start in range(0, len(body), 2**18):
                if file:
                    hub.carry(file, len(body[start : start + 2**18]))
                self.wfile.write(body[start : start + 2**18])

    def is_busy(self):
        self.server.hub.asked.append((time.monotonic(), request := f"{self.command} {self.path}"))
        for pattern, answers in self.server.hub.busy.items():
            if answers and re.search(pattern, request):
                status, headers = answers.pop(0)
                self.reply(status, b"<html>Busy</html>", Content_Type="text/html", **headers)
                return True
        return False

    def do_GET(self):
        hub, path = self.server.hub, unquote(urlparse(self.path).path)
        if self.is_busy():
            return None
        if listing := re.fullmatch(r"/api/models/([^/]+/[^/]+)/(?:refs|tree/(\w+))", path):
            return (
                self.reply(200, hub.listed(*listing.groups())) if (listing[1], "main") in hub.refs else self.reply(404)
            )
        info = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/revision/(.+))?", path)
        stored = re.fullmatch(r"/([^/]+/[^/]+)/stored/([^/]+)/(.+)", path)
        if not (match := info or stored or re.fullmatch(r"/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", path)):
            return self.reply(404)
        if stored:
            hub.tokens_at_storage.add(self.headers.get("Authorization"))
            if urlparse(self.path).query != f"signature={hub.signature}":
                return self.reply(403, b"Request has expired")
        repo, revision = match[1], match[2] or "main"
        sha = hub.refs.get((repo, revision), revision)
        if (repo, "main") not in hub.refs:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if (files := hub.commits.get((repo, sha))) is None:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if info:
            siblings = [{"rfilename": name} for name in files]
            return self.reply(
                200, {"id": repo, "sha": sha, "private": bool(hub.private.get(repo)), "siblings": siblings}
            )
        if repo in hub.gated:
            return self.reply(401, X_Error_Code="GatedRepo")
        if (data := files.get(name := match[3])) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha)
        headers = {"X_Repo_Commit": sha, "ETag": f'"{hub.etag(name, data)}"'}
        if name.endswith(LARGE) and not stored:  # as the hub does, send the client on to a signed address elsewhere
            address = f"{hub.storage_url}/{repo}/stored/{sha}/{quote(name)}?signature={hub.signature}"
            linked = {"X_Linked_Etag": headers["ETag"], "X_Linked_Size": len(data)}
            return self.reply(302, X_Repo_Commit=sha, Location=address, **linked)
        data, status = hub.tampered.get(name, data), 200
        data = memoryview(data() if callable(data) else data)
        if hub.ranges and (span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            first, last = int(span[1]), min(int(span[2] or len(data)), len(data) - 1)
            headers["Content_Range"] = f"bytes {first}-{last}/{len(data)}"
            data, status = data[first : last + 1], 206
        return self.reply(status, data, name, **headers)

    do_HEAD = do_GET

    def do_PUT(self):
        self.server.hub.blobs[self.path.rpartition("/")[2]] = self.rfile.read(int(self.headers["Content-Length"]))
        self.reply(200)

    def do_POST(self):
        hub, body = self.server.hub, self.rfile.read(int(self.headers["Content-Length"]))
        if self.is_busy():
            return None
        if self.path == "/api/validate-yaml":
            stated = re.search(r"^license: (\S+)$", json.loads(body)["content"], re.MULTILINE)
            if stated and stated[1] not in LICENSES:
                return self.reply(400, {"errors": [{"message": f'"license" must be one of [{", ".join(LICENSES)}]'}]})
            return self.reply(200, {})
        if self.headers.get("Authorization") != "Bearer writer":
            return self.reply(403, {"error": "You must use a write token to upload to a repository."})
        if hub.quota_full and self.path.endswith("/info/lfs/objects/batch"):
            return self.reply(403, X_Error_Message="Private repository storage limit reached")
        if self.path == "/api/repos/create":
            known = (repo := "{organization}/{name}".format(**(asked := json.loads(body))), "main") in hub.refs
            if not known:
                hub.commit(repo, {})
                hub.private[repo] = asked.get("private") or asked.get("visibility") == "private"
            return self.reply(409 if known else 200, {"url": f"{hub.url}/{repo}"})
        if match := re.fullmatch(r"/api/models/(.+)/branch/(.+)", self.path):
            known = (match[1], unquote(match[2])) in hub.refs
            hub.refs.setdefault((match[1], unquote(match[2])), hub.refs[match[1], "main"])
            return self.reply(409 if known else 200, {})
        if "/preupload/" in self.path:
            modes = {f["path"]: "lfs" if f["path"].endswith(LARGE) else "regular" for f in json.loads(body)["files"]}
            return self.reply(
                200, {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        if self.path.endswith("/info/lfs/objects/batch"):
            objects = [
                o | {"actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}}
                for o in json.loads(body)["objects"]
            ]
            return self.reply(200, {"transfer": "basic", "objects": objects})
        if match := re.fullmatch(r"/api/models/(.+)/commit/([^?]+).*", self.path):
            lines = list(map(json.loads, body.splitlines()))
            entries = [line["value"] for line in lines if line["key"] in ("file", "lfsFile")]
            removed = {line["value"]["path"]: None for line in lines if line["key"] == "deletedFile"}
            files = {e["path"]: hub.blobs[e["oid"]] if "oid" in e else base64.b64decode(e["content"]) for e in entries}
            hub.sent.append(sorted(files))
            sha = hub.commit(
                match[1], removed | files | dict.fromkeys(hub.spoilt & files.keys(), b"lost"), unquote(match[2])
            )
            return self.reply(200, {"commitOid": sha, "commitUrl": f"{hub.url}/{match[1]}/commit/{sha}"})
        return self.reply(200, {})


@contextmanager
def serving():
    address = ("127.0.0.1", 0)
    with ThreadingHTTPServer(address, Handler) as server, ThreadingHTTPServer(address, Handler) as storage:
        hub = server.hub = storage.hub = Hub()
        hub.url, hub.storage_url = f"http://127.0.0.1:{server.server_port}", f"http://localhost:{storage.server_port}"
        for each in (server, storage):
            threading.Thread(target=each.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        server.shutdown()
        storage.shutdown()
