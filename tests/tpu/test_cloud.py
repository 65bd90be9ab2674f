"""TensorFlow's real client, against a fake of the Cloud TPU API on the loopback interface."""

import http.server
import json
import math
import threading

import pytest
import tensorflow as tf

import budget
import tpu
from tests.simulation import At, summary
from tests.tpu.helpers import fit, make_model, mirrored
from tpu import cloud
from tpu.backends.tensorflow import strategy
from tpu.feed import Feed

pytest.importorskip("oauth2client")
READY = {"state": "READY", "health": "HEALTHY", "acceleratorType": "v4-8", "networkEndpoints": []}
GONE = ["PREEMPTED", "TERMINATED", "STOPPING", "STOPPED", "DELETING", "HIDING", "HIDDEN", "UNKNOWN"]
RETURNING = ["CREATING", "STARTING", "RESTARTING", "REIMAGING", "REPAIRING", "UNHIDING"]
MAINTAINED = {**READY, "health": "UNHEALTHY_MAINTENANCE"}


class Api(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        if self.path.startswith("/discovery"):  # Never a 404: the client would then ask Google.
            get = {
                "id": "tpu.projects.locations.nodes.get",
                "path": "v2/{+name}",
                "httpMethod": "GET",
                "parameters": {"name": {"location": "path", "required": True, "type": "string"}},
                "response": {"$ref": "Node"},
            }
            resource = {"methods": {"get": get}}
            for name in ("nodes", "locations", "projects"):
                resource = {"resources": {name: resource}}
            schemas = {"Node": {"id": "Node", "type": "object"}}
            answer = {"rootUrl": server.url, "servicePath": "", "schemas": schemas, **resource}
        else:
            server.paths.append(self.path)
            answer = server.answers.pop(0) if len(server.answers) > 1 else server.answers[0]
        if answer == "drop":
            return self.connection.close()
        self.send_response(answer if isinstance(answer, int) else 200)
        self.end_headers()
        self.wfile.write(json.dumps({} if isinstance(answer, int) else answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def api(monkeypatch, clock):
    from google.auth.credentials import AnonymousCredentials

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/"
        server.answers, server.paths = [READY], []
        monkeypatch.delenv("TPU_API_DISCOVERY_URL", raising=False)
        monkeypatch.setattr(cloud, "DISCOVERY_URL", server.url + "discovery")
        server.clock = clock
        server.credentials = AnonymousCredentials()
        server.tpu = cloud.CloudTpu("node", "zone", "project", server.credentials, clock)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_it_waits_through_passing_errors_until_the_tpu_is_ready(api):
    creating, unhealthy = {"state": "CREATING"}, {**READY, "health": "TIMEOUT"}
    api.answers = [503, 429, *["drop"] * 3, creating, creating, *[unhealthy] * 3, READY]
    assert api.tpu.wait_until_ready(math.inf, bool)
    assert (api.tpu.accelerator_type, api.answers) == ("v4-8", [READY])
    assert api.paths[0] == "/v2/projects/project/locations/zone/nodes/node?alt=json"


@pytest.mark.parametrize(
    ("answer", "secs", "message"),
    [
        (403, 60, r"Permission .* denied \(403\)"),
        (404, 60, r"not found \(404\)"),
        *(({"state": state}, 60, f"is {state}. Start it") for state in GONE),
        *(({"state": state}, 9, f"time limit: after 9.*s, state {state}") for state in RETURNING),
        (MAINTAINED, 90, "not ready within the time limit: after 90s"),
        (
            {**READY, "networkEndpoints": [{"ipAddress": "127.0.0.1", "port": 1}]},
            60,
            "No TPU answers at '127.0.0.1:1'",
        ),
    ],
)
def test_a_tpu_that_cannot_be_had_is_named_for_what_it_is(api, answer, secs, message):
    api.answers = [answer]
    with pytest.raises(budget.UsageError, match=message):
        tpu.connect(
            tpu="node",
            tpu_zone="zone",
            gcp_project="project",
            credentials=api.credentials,
            timeout=secs,
        )


def test_the_default_kind_of_credentials_serves_too(api):
    """TensorFlow's client gets those from oauth2client, which is older than the API's library."""
    from oauth2client.client import GoogleCredentials

    given = GoogleCredentials("token", *[None] * 6)
    api.answers = [{"state": "PREEMPTED"}]
    assert cloud.CloudTpu("node", "zone", "project", given, api.clock).ask_if_lost() == "PREEMPTED"


def test_the_resolver_finds_a_pods_hosts_through_the_same_api(api):
    api.answers = [
        {**READY, "networkEndpoints": [{"ipAddress": "127.0.0.1", "port": p} for p in (1, 2)]}
    ]
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(**api.tpu.arguments)
    assert resolver.cluster_spec().as_dict() == {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}


def test_a_named_tpu_without_the_extra_says_how_to_get_it(api, monkeypatch):
    monkeypatch.setattr(strategy.importlib.util, "find_spec", lambda name: None)
    with pytest.raises(budget.UsageError, match="`cloud` extra"):
        tpu.connect(tpu="node", tpu_zone="zone", gcp_project="project", credentials=api.credentials)


@pytest.fixture
def monitored_fit(api):
    """Trains on two CPUs, as if they were the fake's TPU."""
    api.tpu.wait_until_ready(math.inf, bool)
    cloud.attach(mirrored(), api.tpu)
    with mirrored().scope():
        model = make_model()
    yield lambda **options: fit(model, max_steps=30, steps_per_loop=10, **options)
    cloud.attach(mirrored(), None)


def answer(api, *answers):
    """A hook's action: changes the API's answers, and lets the monitor poll until it has all."""

    def act(engine):
        api.answers = list(answers)
        for _ in range(60):
            api.clock.advance(cloud.POLL_SECS)

    return act


def test_api_errors_never_stop_a_healthy_run(api, monitored_fit, caplog):
    result = monitored_fit(hooks=[At(10, answer(api, 429, 500, 403, READY))])
    assert (result.step, result.finished, summary()["accelerator_type"]) == (30, True, "v4-8")
    assert all(word in caplog.text for word in ("HTTP 429", "HTTP 500", "denied (403)"))


def test_each_state_but_ready_means_that_a_tpu_in_use_is_lost(api):
    def verdict(answer):
        api.answers = [answer]
        return api.tpu.ask_if_lost()

    assert [verdict({"state": state}) for state in GONE + RETURNING] == GONE + RETURNING
    assert [verdict(one) for one in (MAINTAINED, 404)] == ["under maintenance", "deleted"]
    assert not any(
        map(verdict, [READY, {**READY, "health": "TIMEOUT"}, {"state": "STATE_UNSPECIFIED"}])
    )


@pytest.mark.parametrize("said", [{"state": "PREEMPTED"}, MAINTAINED, 404])
def test_a_lost_tpu_ends_the_job_as_a_preemption(api, monitored_fit, said):
    with pytest.raises(budget.Stopped) as stopped:
        monitored_fit(hooks=[At(10, answer(api, said))])
    result = stopped.value.result
    assert (result.stop_reason, result.exit_status, result.saved_step) == ("preempted", 143, 10)


@pytest.mark.parametrize("lost", [True, False])
def test_an_unavailable_device_is_a_preemption_if_the_api_says_so(
    api, monitored_fit, monkeypatch, lost
):
    real = Feed.run

    def breaks(self, steps, count):
        if self.batches >= 20:
            api.answers = [{"state": "PREEMPTED"} if lost else READY]
            raise tf.errors.UnavailableError(None, None, "Socket closed")
        return real(self, steps, count)

    monkeypatch.setattr(Feed, "run", breaks)
    if lost:
        with pytest.raises(budget.Stopped) as stopped:
            monitored_fit(checkpoint_every="15steps")
        result = stopped.value.result
        assert (result.exit_status, result.step, result.saved_step) == (143, 25, 15)
    else:
        with pytest.raises(tf.errors.UnavailableError):
            monitored_fit()
