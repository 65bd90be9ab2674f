"""The example Job on a real API server and Job controller. The test plays the part of the node."""

import json
import shutil
import subprocess
import time

import pytest

from tests.processes import ROOT, wait_until
from tests.test_supervisors import FAULTS, FINAL, FROM_OUTSIDE

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kubectl")
pytestmark = pytest.mark.skipif(not all(map(shutil.which, PROGRAMS)), reason=f"needs {PROGRAMS}")
LONG_AGO = "2020-01-01T00:00:00Z"  # So that the controller's pauses between pods are over.


def kubectl(*arguments, given=None, check=True):
    done = subprocess.run(["kubectl", *arguments], input=given, capture_output=True, text=True)
    assert not (check and done.returncode), done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def cluster(serve, tmp_path_factory):
    root = tmp_path_factory.mktemp("cluster")
    subprocess.run(["openssl", "genrsa", "-out", root / "key"], check=True)
    (root / "tokens").write_text("secret,test,test,system:masters\n")
    server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "test", "user": {"token": "secret"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (root / "config").write_text(json.dumps(config))
    serve("etcd", f"--data-dir={root}/etcd")
    api = serve(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--disable-admission-plugins=ServiceAccount",
        "--service-account-issuer=test",
        f"--service-account-key-file={root}/key",
        f"--service-account-signing-key-file={root}/key",
        f"--token-auth-file={root}/tokens",
        f"--cert-dir={root}/certificates",
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(root / "config"))
        patch.setenv("KUBECACHEDIR", str(root / "cache"))
        wait_until(lambda: kubectl("get", "--raw=/readyz", check=False) == "ok", api)
        flags = ["--controllers=job", "--leader-elect=false", "--secure-port=0"]
        yield serve("kube-controller-manager", f"--kubeconfig={root}/config", *flags)


def end_pods(controller, name, status, conditions=()):
    """Ends each new pod so, twelve at most. Returns how many there were, and the Job's verdict."""

    def get(kind, *flags):
        return json.loads(kubectl("get", kind, "-n", name, "-o", "json", *flags))["items"]

    def verdicts():
        found = {one["type"] for one in get("jobs")[0]["status"].get("conditions", [])}
        return found & {"Complete", "Failed"}

    def new_pods():
        return get("pods", "--field-selector=status.phase=Pending")

    kubectl("create", "namespace", name)
    kubectl("apply", "-n", name, "--validate=strict", "-f", ROOT / "examples/kubernetes-job.yaml")
    state = {"terminated": {"exitCode": status, "finishedAt": LONG_AGO}}
    ended = {
        "phase": "Failed" if status else "Succeeded",
        "conditions": list(conditions),
        "containerStatuses": [{"name": "trainer", "state": state}],
    }
    for count in range(12):
        wait_until(lambda: time.sleep(0.3) or verdicts() or new_pods(), controller)
        if verdicts():
            return count, *verdicts()
        pod, change = new_pods()[0]["metadata"]["name"], json.dumps({"status": ended})
        kubectl("patch", "pod", pod, "-n", name, "--subresource=status", "-p", change)
    return 12, None


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        *((status, (12, None)) for status in FROM_OUTSIDE),
        *((status, (1, "Failed" if status else "Complete")) for status in FINAL),
        *((status, (11, "Failed")) for status in FAULTS),
    ],
)
def test_each_status_gets_its_restarts(cluster, status, expected):
    assert end_pods(cluster, f"status-{status}", status) == expected


def test_an_eviction_is_restarted_whatever_its_status(cluster):
    evicted = [{"type": "DisruptionTarget", "status": "True"}]
    assert end_pods(cluster, "evicted", 137, evicted) == (12, None)
