"""Counts the model calls of neurodl and LOTUS at one mock OpenAI-compatible server, which knows the true labels.

A request that a system repeats is counted once. Both systems embed texts locally with the same model, which must have
been downloaded. LOTUS needs its own environment: `pip install lotus-ai`, and pass that interpreter as `--lotus-python`.
"""

import argparse
import json
import os
import re
import subprocess
import tempfile
import threading
from collections import defaultdict
from collections.abc import Iterable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import neurodl
from benchmarks.models import model_calls, semantic_join
from benchmarks.timing import print_header, print_row
from neurodl.models.attributes.embed import DEFAULT_MODEL

CASCADE = """
    @gpt("Review: {{text}}\\nIs it positive?", decide = true, min_recall = 0.95, min_precision = 0.95)
    type positive(bound text: String)
    type review(text: String)
    rel out(text) = review(text) and positive(text)
    query out
"""
# They keep litellm and the encoder from fetching anything.
OFFLINE_VARIABLES = {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
CASCADE_STRIDE = 4

type Row = tuple[str, ...]


class LabelServer(ThreadingHTTPServer):
    """Answers yes if the texts that a prompt quotes in guillemets are one of `true_rows`."""

    request_queue_size = 256

    def __init__(self, true_rows: set[Row]) -> None:
        super().__init__(("127.0.0.1", 0), LabelHandler)
        self.true_rows, self.url = set(map(frozenset, true_rows)), f"http://127.0.0.1:{self.server_port}/v1"
        # Each job uses its own name as the model's name.
        self.inputs_by_job: dict[str, set[frozenset[str]]] = defaultdict(set)


class LabelHandler(BaseHTTPRequestHandler):
    server: LabelServer

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        job, content = body["model"], body["messages"][-1]["content"]
        prompt = content if isinstance(content, str) else "".join(part["text"] for part in content)
        # LOTUS quotes the columns in any order.
        row = frozenset(re.findall(r"(?s)«(.*?)»\n", prompt))
        self.server.inputs_by_job[job].add(row)
        labels = ("negative", "positive") if "»\nIts sentiment" in prompt else ("no", "yes")
        label = (("False", "True") if job.startswith("LOTUS") else labels)[row in self.server.true_rows]
        choice = {"index": 0, "message": {"role": "assistant", "content": label}, "finish_reason": "stop"}
        usage = {"prompt_tokens": len(prompt) // 3, "completion_tokens": 1, "total_tokens": len(prompt) // 3 + 1}
        data = json.dumps({"id": "mock", "model": job, "choices": [choice], "usage": usage}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *arguments: Any) -> None:
        pass


def run_neurodl(job: str, source: str, facts: dict[str, Any]) -> Iterable[Row]:
    source = re.sub(r"\{\{(text|a|b)\}\}", r"«\g<0>»", source)
    program = neurodl.compile(source, model=f"openai:{job}", seed=model_calls.SEED, no_cache=True, quiet=True)
    return program.run(facts)["out"]


def run_lotus(python: Path, url: str, jobs: dict[str, Any]) -> dict[str, list[list[str]]]:
    command = [python.absolute(), Path(__file__).parents[1] / "workloads" / "lotus_jobs.py"]
    request = json.dumps({"url": url, "encoder": DEFAULT_MODEL, "jobs": jobs})
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(command, input=request, text=True, cwd=directory, env=os.environ | OFFLINE_VARIABLES, check=True)
        return json.loads(Path(directory, "rows.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory that has movies/ and products/")
    parser.add_argument("--lotus-python", type=Path, help="an interpreter that has LOTUS; without it, LOTUS is skipped")
    parser.add_argument("--jobs", default="", metavar="REGEX", help="run only the jobs whose names match")
    parser.add_argument("--stride", type=int, default=40, help="join only one in so many rows of the catalogues")
    arguments = parser.parse_args()
    reviews, labels = model_calls.read_reviews(arguments.data)
    positives: set[Row] = {(text,) for text, label in labels.items() if label == "positive"}
    subset = semantic_join.read_catalogues(arguments.data, arguments.stride)
    texts, sample = sorted(labels), sorted(labels)[::CASCADE_STRIDE]
    sample_positives = positives.intersection(zip(sample))
    sides = {"left": subset.left, "right": subset.right}

    # By name: the program or LOTUS function, its data, and the expected rows if the job is approximate.
    jobs: dict[str, tuple[str, dict[str, Any], set[Any] | None]] = {
        f"neurodl, {name}": (model_calls.DECLARATIONS + rules, {"review": reviews}, None)
        for name, (rules, _) in model_calls.JOBS.items()
    } | {
        "LOTUS, filter for any search": ("run_filter", {"texts": texts}, positives),
        "neurodl, cascade": (CASCADE, {"review": sample}, sample_positives),
        "LOTUS, cascade": ("run_filter_cascade", {"texts": sample}, sample_positives),
        "neurodl, join": (semantic_join.PROGRAM % 1, sides, subset.matches),
        "LOTUS, join by cascade": ("run_join_cascade", sides, subset.matches),
        "LOTUS, join by similarity": ("run_similarity_join", sides | {"neighbour_count": 2}, subset.matches),
    }
    jobs = {name: job for name, job in jobs.items() if re.search(arguments.jobs, name)}
    with LabelServer(positives | subset.matches) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "unused"}
        rows_by_job: dict[str, Iterable[Iterable[str]]] = {
            name: run_neurodl(name, *job[:2]) for name, job in jobs.items() if name.startswith("neurodl")
        }
        lotus_jobs = {name: job[:2] for name, job in jobs.items() if name.startswith("LOTUS")}
        if arguments.lotus_python and lotus_jobs:
            rows_by_job |= run_lotus(arguments.lotus_python, server.url, lotus_jobs)
        server.shutdown()
    print(f"The cascade has {len(sample)} texts, and the join {len(subset.left)} x {len(subset.right)}\n")
    print_header("job", "calls", "recall", "precision")
    for name in filter(rows_by_job.__contains__, jobs):
        rows, scores = set(map(tuple, rows_by_job[name])), ["", ""]
        if expected := jobs[name][2]:
            scores = [f"{len(rows & expected) / max(len(reference), 1):.3f}" for reference in (expected, rows)]
        print_row(name, f"{len(server.inputs_by_job[name]):,}", *scores)


if __name__ == "__main__":
    main()
