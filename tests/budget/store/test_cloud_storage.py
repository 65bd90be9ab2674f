"""The real gcsfs, against as much of Cloud Storage's JSON API as it calls, on the loopback."""

import collections
import http.server
import itertools
import json
import threading
import urllib.parse
from pathlib import Path

import fsspec
import pytest

from budget.store.files import Location
from budget.store.mailbox import Action, Mailbox, Request
from tests.simulation import At, Device, Simulation

gcsfs = pytest.importorskip("gcsfs.core")
RUN = "gs://bucket/run"


class Api(http.server.BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def serve(self):
        url, objects = urllib.parse.urlsplit(self.path), self.server.objects
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        query = dict(urllib.parse.parse_qsl(url.query))
        name, *rest = map(urllib.parse.unquote, url.path.partition("/o/")[2].split("/"))
        if "uploadType" in query:
            _, head, content = body.split(b"\n\n", 2)
            answer = self.put(
                json.loads(head.split(b"\n")[0])["name"], content.rpartition(b"\n")[0]
            )
        elif not name:
            answer = self.listing(query.get("prefix", ""))
        elif name not in objects:
            answer = None
        elif rest:
            answer = {"done": True, "resource": self.put(rest[-1], objects[name])}
        elif self.command == "DELETE":
            answer = objects.pop(name)
        else:
            answer = objects[name] if query.get("alt") == "media" else self.describe(name)
        content = answer if isinstance(answer, bytes) else json.dumps(answer).encode()
        self.send_response(404 if answer is None else 200)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = serve

    def put(self, name, content):
        self.server.objects[name] = content
        self.server.written_at[name].append(self.server.now())
        return self.describe(name)

    def describe(self, name):
        return {"bucket": "bucket", "name": name, "size": len(self.server.objects.get(name, b""))}

    def listing(self, prefix):
        below = [
            one[len(prefix) :] for one in sorted(self.server.objects) if one.startswith(prefix)
        ]
        return {
            "items": [self.describe(prefix + one) for one in below if "/" not in one],
            "prefixes": sorted({f"{prefix}{one.split('/')[0]}/" for one in below if "/" in one}),
        }

    def log_message(self, *_):
        pass


@pytest.fixture
def store(monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.objects, server.now = {}, float
        server.written_at = collections.defaultdict(list)
        given = {"token": "anon", "project": "test", "skip_instance_cache": True}
        given["endpoint_url"] = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(
            fsspec, "filesystem", lambda _, **ours: gcsfs.GCSFileSystem(**given, **ours)
        )
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Exports(Device):
    def export(self, folder):
        Path(folder, "model").write_text(str(self.step))


def test_a_marker_is_no_child_and_goes_with_its_folder(store):
    store.objects = {"run/": b"", "run/empty/": b"", "run/run/": b"", "run/run/file": b"text"}
    root = Location.at(RUN)
    assert (root.names(), (root / "empty").names()) == (["empty", "run"], [])
    root.download("copy")
    assert root.files() == Location.at("copy").files() == ["run/file"]
    (root / "run").remove()
    assert sorted(store.objects) == ["run/", "run/empty/"]
    root.remove()
    assert store.objects == {}


def test_with_markers_a_run_resumes_and_a_prune_does_not_grow(store):
    class Marks(Exports):
        """As TensorFlow does."""

        def reaches(self, url):
            return True

        def save(self, folder):
            to_prune.append(len(Location.at(folder).beside("").names()))
            name = folder.removeprefix("gs://bucket/")
            store.objects |= {f"{name}/": b"", f"{name}/weight": b"%d" % self.step}

        def restore(self, folder):
            self.step = int((Location.at(folder) / "weight").read())

    store.objects = {"run/": b"", "run/checkpoints/": b"", "run/checkpoints/parts/": b""}
    options = {"device": Marks, "checkpoint_every": "1steps", "keep_checkpoints": 1}
    for steps in (1, 7):
        to_prune = []
        run = Simulation(model_dir=RUN, max_steps=steps, step_secs=0, **options).run()
    assert (run.result.step, sum(run.loop_sizes)) == (7, 6)
    assert to_prune[-6:] == [2] * 6
    assert (Location.at(RUN) / "checkpoints").names() == [f"{7:08}-step-{7:012}", "parts"]


def stored_summary(store):
    return json.loads(store.objects["run/summary.json"])


@pytest.mark.parametrize("secs", [14.0, 14.5])
def test_no_object_is_written_twice_in_a_second_and_the_job_is_on_time(store, secs):
    def ask(engine):
        request = Request(stored_summary(store)["live"]["job"], Action.CHECKPOINT)
        Mailbox(Location.at(RUN)).ask(request, 0)

    options = {"eval_every": "7steps", "checkpoint_every": "7steps", "keep_best": "val_accuracy"}
    options |= {"step_secs": 0.1, "eval_secs": 0.01, "hooks": [At(1, ask)]}
    run = Simulation(device=Exports, model_dir=RUN, time_budget=secs, **options)
    store.now = run.clock.now
    assert run.run().ended_at <= secs
    assert stored_summary(store)["saved_step"] == run.result.step
    assert stored_summary(store)["finished"]
    rewritten = {name: times for name, times in store.written_at.items() if times[1:]}
    assert {"run/summary.json", "run/.lease", "run/best/model"} < rewritten.keys()
    assert any(name.startswith("run/.answer") for name in rewritten)
    for name, times in rewritten.items():
        assert all(b - a > 0.999 for a, b in itertools.pairwise(times)), name


def test_a_summary_that_comes_too_soon_holds_no_step_up_and_is_written_later(store):
    def look(engine):
        seen.append((round(run.clock.now() - began[0], 6), stored_summary(store)["saved_step"]))

    began, seen = [], []
    hooks = [
        At(1, lambda _: began.append(run.clock.now())),
        At(2, lambda e: e.request_checkpoint()),
    ]
    hooks += [At(4, look), At(30, look)]
    run = Simulation(model_dir=RUN, max_steps=30, step_secs=0.1, hooks=hooks)
    run.run()
    assert seen == [(0.3, None), (2.9, 2)]
