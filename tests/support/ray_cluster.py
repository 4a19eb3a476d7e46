"""Starts the sample config with `serve run`, kills one replica, and prints the responses."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

os.environ |= {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
    "TOKENTIMING_API_KEY": "secret",
}

import anthropic
import httpx
import ray
import yaml

from tests.support.serving import create_openai_client, wait_until

sample_config = yaml.safe_load((Path(__file__).parents[2] / "examples/ray_serve.yaml").read_text())
(application,) = sample_config["applications"]
application["args"] |= {"model": sys.argv[1], "draft": sys.argv[2], "served_model_name": "m"}
application["deployments"][0]["ray_actor_options"] = {"num_cpus": 1}
with socket.create_server(("127.0.0.1", 0)) as free_socket:
    port = sample_config["http_options"]["port"] = free_socket.getsockname()[1]
(config := Path(tempfile.mkdtemp(), "ray_serve.yaml")).write_text(yaml.safe_dump(sample_config))

cluster = ray.init(
    "local",
    num_cpus=2,
    include_dashboard=False,
    object_store_memory=100 << 20,
    _node_ip_address="127.0.0.1",
)
serve_process = subprocess.Popen(
    [Path(sys.executable).with_name("serve"), "run", config],
    env=os.environ | {"RAY_ADDRESS": cluster.address_info["gcs_address"]},
)
try:
    base_url = f"http://127.0.0.1:{port}"
    url, auth_headers = f"{base_url}/v1", {"x-api-key": "secret"}
    client, texts = create_openai_client(url, "secret").with_options(max_retries=2), []
    anthropic_client = anthropic.Anthropic(base_url=base_url, api_key="secret")

    def is_healthy():
        assert serve_process.poll() is None
        with suppress(httpx.TransportError):
            return httpx.get(f"{base_url}/health", timeout=60).is_success

    def send_requests():
        chat = [{"role": "user", "content": "Hi"}]
        fields = {"model": "m", "messages": chat, "max_tokens": 12}
        texts.append(client.chat.completions.create(**fields).choices[0].message.content)
        chunks = client.chat.completions.create(**fields, stream=True)
        texts.append("".join(chunk.choices[0].delta.content or "" for chunk in chunks))
        texts.append(
            client.responses.create(model="m", input=chat, max_output_tokens=12).output_text
        )
        with anthropic_client.messages.stream(**fields) as stream:
            texts.append(stream.get_final_text())

    wait_until(is_healthy, 200)
    ids = httpx.post(f"{base_url}/tokenize", json={"prompt": "Hi"}, headers=auth_headers).json()[
        "tokens"
    ]
    assert (
        httpx.post(f"{base_url}/detokenize", json={"tokens": ids}, headers=auth_headers).json()[
            "prompt"
        ]
        == "Hi"
    )
    assert (
        httpx.post(f"{url}/messages", content=" " * (5 << 20), headers=auth_headers).status_code
        == 413
    )
    active_replicas = set()

    def poll_both_replicas():
        """Each scrape reaches one replica, identified by the creation time of its counters."""
        send_requests()
        metrics = httpx.get(url[:-2] + "metrics", headers={"Authorization": "Bearer secret"}).text
        if 'generation_tokens_total{model_name="m"} 0.0' not in metrics:
            active_replicas.add(re.search(r"generation_tokens_created{.*", metrics)[0])
        return len(active_replicas) == 2

    wait_until(poll_both_replicas, 60)
    actors = [a for a in ray.util.list_named_actors(True) if "SERVE_REPLICA" in a["name"]]
    ray.kill(ray.get_actor(**actors[0]))
    for _ in range(10):
        send_requests()
    unauthenticated_status = httpx.get(f"{url}/models").status_code
    print(
        json.dumps(
            {"replicas": len(actors), "texts": list(set(texts)), "keyless": unauthenticated_status}
        )
    )
finally:
    serve_process.kill()
    serve_process.wait()
    ray.shutdown()
