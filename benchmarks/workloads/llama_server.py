"""The CPU baseline of `language_models`: llama.cpp's server on Q8_0 weights, with its prompt cache on."""

import json
import os
import socket
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import PYTHON


class ServerRun(NamedTuple):
    seconds: float
    megabytes: float
    texts: list[str]
    # The part of `seconds` before the first of the prompts.
    warm_up_seconds: float


def convert_model(directory: Path, source_directory: Path, output_path: Path) -> Path:
    """Convert the checkpoint in `directory` with the script in llama.cpp's source, unless `output_path` exists."""
    if not output_path.exists():
        output_path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path = output_path.with_suffix(".tmp")
        options = ["--outtype", "q8_0", "--outfile", temporary_path]
        command = [PYTHON, source_directory / "convert_hf_to_gguf.py", directory, *options]
        if (process := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            raise RuntimeError(f"{command} exited with status {process.returncode}:\n{process.stderr}")
        temporary_path.replace(output_path)
    return output_path


def run_server(
    model_path: Path,
    prompts: Sequence[list[int]],
    slot_count: int,
    warm_up_prompts: Sequence[list[int]] = (),
    **options: Any,
) -> ServerRun:
    """Start a server, complete the tokenized `prompts` greedily, and stop it. The time includes its start-up."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]

    def send_request(path: str, body: Any = None) -> Any:
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST" if body else "GET", path, body and json.dumps(body))
        with connection.getresponse() as response:
            if response.status != 200:
                raise ConnectionError(response.read())
            return json.load(response)

    def complete_prompt(prompt: list[int]) -> Any:
        return send_request("/completion", {"prompt": prompt, "temperature": 0, "cache_prompt": True, **options})

    context_length = slot_count * (max(map(len, [*prompts, *warm_up_prompts])) + 256)
    flags = {"--model": model_path, "--parallel": slot_count, "--ctx-size": context_length, "--threads": os.cpu_count()}
    flags |= {"--host": "127.0.0.1", "--port": port}
    start_time = time.perf_counter()
    command = ["llama-server", *(str(word) for flag in flags.items() for word in flag)]
    server = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        while server.poll() is None:
            try:
                send_request("/health")
                break
            except ConnectionError:
                time.sleep(0.02)
        else:
            raise RuntimeError(f"{command} exited with status {server.returncode}")
        with ThreadPoolExecutor(slot_count) as executor:
            list(executor.map(complete_prompt, warm_up_prompts))
            warm_up_seconds = time.perf_counter() - start_time
            replies = list(executor.map(complete_prompt, prompts))
        seconds = time.perf_counter() - start_time
    finally:
        server.kill()
    megabytes = os.wait4(server.pid, 0)[2].ru_maxrss / 1024
    server.returncode = 0
    texts = [reply["content"].strip() for reply in replies]
    return ServerRun(seconds, megabytes, texts, warm_up_seconds)
