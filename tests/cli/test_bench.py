import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tokentiming.bench.configurations import EngineConfiguration

EXAMPLES = Path(__file__).parents[2] / "examples"
MARKUP_TEXT = "<script>alert(1)</script> $x^$ [bold]"
LINES = [
    {"prompt": MARKUP_TEXT, "task": MARKUP_TEXT},
    {"turns": ["One", "Two"], "task": "chat"},
    {"messages": [{"role": "user", "content": "Three"}], "task": "chat"},
    {"prompt": "long " * 300, "task": "chat"},
]


@pytest.fixture
def prompts_path(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n".join(map(json.dumps, LINES)))
    return path


@pytest.fixture
def baseline_server():
    """An OpenAI-compatible server on loopback that fails on one prompt."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def send_text(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.send_text(200, json.dumps({"data": [{"id": "served"}]}))

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            events = [{"choices": [{"delta": {"content": word}}]} for word in ("a", " b")]
            events.append({"choices": [], "usage": {"completion_tokens": 3}})
            stream = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
            self.send_text(500 if "Three" in str(bodies[-1]) else 200, stream + "data: [DONE]\n\n")

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}", bodies
    server.shutdown()
    server.server_close()


def test_bench_times_every_configuration_and_counts_failures(
    run, model_directories, prompts_path, baseline_server, monkeypatch
):
    monkeypatch.syspath_prepend(EXAMPLES)
    arguments = [
        "bench",
        "-m",
        model_directories[0],
        "-d",
        model_directories[1],
        "--prompts",
        prompts_path,
        "-n",
        10,
    ]
    methods = [
        "tree",
        "paper",
        "slem",
        "tli",
        "own_guesser:Bigrams",
        "tree,aligner=own_guesser:by_bytes",
    ]
    arguments += [f"--method={method}" for method in methods]
    arguments += [
        "--peer",
        "transformers",
        "--peer",
        "assisted",
        "--peer",
        f"server={baseline_server[0]}",
    ]
    status, out, _ = run(*arguments, "-o", "out.json")
    assert status == 0
    report = json.loads(Path("out.json").read_text())
    assert (report["format"], report["complete"], len(report["samples"])) == (1, True, 10 * 5)
    assert report["machine"].keys() >= {"torch", "transformers", "processor"}
    *local_figures, _, server_figures = report["summary"]["overall"].values()
    assert [
        (figures["answers"], figures["same_text"], figures["too_long"], figures["errors"])
        for figures in local_figures
    ] == [(4, 4, 1, 0)] * 8
    assert (server_figures["answers"], server_figures["errors"], server_figures["tokens"]) == (
        4,
        1,
        12,
    )
    assert (
        baseline_server[1][-1].items()
        >= {"model": "served", "temperature": 0, "top_k": 0, "min_p": 0}.items()
    )
    assert MARKUP_TEXT[-6:] in out
    assert out.startswith(("The fastest, ", "Nothing was faster than plain decoding"))
    assert max(map(len, out.splitlines())) <= 100
    assert next(iter(report["summary"]["overall"])) == "plain decoding"
    html = Path("out.html").read_text()
    assert "<script" not in html
    assert "&lt;script&gt;alert(1)" in html
    assert html.count('src="data:image/svg+xml') == html.count("src=") == 2
    assert "exists" in run(*arguments, "-o", "out.json")[2]


def test_compared_methods_share_draft_precision_and_report_shows_it(
    run, model_directories, prompts_path
):
    arguments = [
        "-m",
        model_directories[0],
        "-d",
        model_directories[1],
        "--prompts",
        prompts_path,
        "-n",
        4,
        "-o",
        "out",
    ]
    methods = [f"--method={method}" for method in ("paper", "tli", "slem", "tree", "tli,int8=off")]
    _, out, _ = run("bench", *arguments, *methods)
    drafts = json.loads(Path("out.json").read_text())["drafts"]
    assert [text.split()[1] for text in drafts.values()] == ["int6,"] * 4 + ["float32,"]
    for report in (out, Path("out.html").read_text()):
        assert report.count("fused int6") == 4


def test_summary_reports_when_no_configuration_drafts_tokens(run, model_directories, prompts_path):
    _, out, _ = run(
        "bench", "-m", model_directories[0], "--prompts", prompts_path, "-n", 2, "--method", "none"
    )
    assert out.startswith("No arm made guesses")


def test_interrupted_benchmark_saves_completed_samples(
    run, model_directories, prompts_path, monkeypatch
):
    original_method = EngineConfiguration.generate_completion

    def generate_or_interrupt(configuration, prompt, options):
        if prompt[-1]["content"] == "One":
            raise KeyboardInterrupt
        return original_method(configuration, prompt, options)

    monkeypatch.setattr(EngineConfiguration, "generate_completion", generate_or_interrupt)
    assert (
        run("bench", "-m", model_directories[0], "--prompts", prompts_path, "-n", 5, "-o", "out")[0]
        == 130
    )
    report = json.loads(Path("out.json").read_text())
    assert (report["complete"], len(report["samples"])) == (False, 2)
    assert "interrupted" in Path("out.html").read_text()


def test_replay_command_reads_output_of_record_command(run, model_directories, prompts_path):
    status, _, err = run(
        "record", "-m", model_directories[0], "--prompts", prompts_path, "-n", 20, "-o", "r.json"
    )
    assert status == 0
    assert "Skipped line 4" in err
    status, out, _ = run(
        "replay", "r.json", "-d", model_directories[0], "--method", "slem,int8=off,depth=18"
    )
    assert status == 0
    assert "19.00" in out  # draft == target, so one pass yields all tokens after the first
    assert "fused float32" in out
    assert "not a recording" in run("replay", prompts_path)[2]
