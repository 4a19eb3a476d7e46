import json
import shutil
import subprocess
import sys

import pytest

from tokentiming import Engine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.version_info >= (3, 15), reason="Ray has no build for Python 3.15 yet"),
]

# Runs a command in a separate network namespace with only a loopback interface.
NETWORK_NAMESPACE_PREFIX = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]


def can_isolate_network():
    return (
        shutil.which("unshare")
        and subprocess.run([*NETWORK_NAMESPACE_PREFIX, "true"]).returncode == 0
    )


def test_two_replicas_serve_requests_and_one_replica_suffices(model_directories):
    command = [sys.executable, "-m", "tests.support.ray_cluster", *model_directories]
    process = subprocess.run(
        [*NETWORK_NAMESPACE_PREFIX, *command] if can_isolate_network() else command,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert process.returncode == 0, process.stderr[-4000:]
    (report,) = [line for line in process.stdout.splitlines() if line.startswith('{"replicas"')]
    expected = Engine(model_directories[0]).generate(
        [{"role": "user", "content": "Hi"}], max_tokens=12
    )
    assert json.loads(report) == {"replicas": 2, "texts": [expected.text], "keyless": 401}


def test_replica_requires_api_key(monkeypatch):
    from tokentiming.server.ray import Arguments, Replica

    monkeypatch.delenv("TOKENTIMING_API_KEY", raising=False)
    with pytest.raises(ValueError, match="allow_no_key"):
        Replica(Arguments(model="any"))
