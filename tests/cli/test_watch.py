"""`neurodl run --watch` runs again after each change to a file that the program uses."""

import signal
import subprocess
import sys
import threading

import pytest


@pytest.fixture
def watch(tmp_path):
    """Start watching `p.ndl`, and return a function that waits for the output of the next run."""
    processes = []

    def start_watching(*flags):
        process = subprocess.Popen(
            [sys.executable, "-m", "neurodl", "run", "p.ndl", "--watch", *flags],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        )
        processes.append((process, watchdog := threading.Timer(120, process.kill)))
        watchdog.start()

        def read_next_run():
            lines = ""
            while "watching for changes" not in lines:
                line = process.stdout.readline()
                assert line, lines
                lines += line
            return lines

        return read_next_run

    yield start_watching
    for process, watchdog in processes:
        process.send_signal(signal.SIGINT)
        remaining_output = process.communicate()[0]
        watchdog.cancel()
        assert (process.returncode, remaining_output) == (130, "interrupted\n")


@pytest.fixture
def save_atomically(tmp_path):
    def replace_file(name, text):
        (tmp_path / "temporary").write_text(text)
        (tmp_path / "temporary").replace(tmp_path / name)

    return replace_file


def test_the_program_its_imports_and_its_inputs_are_watched(watch, save_atomically):
    program = 'import "more.ndl" @file("n.csv") type n(i32) rel big(x) = n(x), limit(l), x > l query big'
    save_atomically("p.ndl", program)
    read_next_run = watch()
    assert "more.ndl" in read_next_run()
    save_atomically("more.ndl", "rel limit(1)")
    assert "cannot find 'n.csv'" in read_next_run()
    save_atomically("n.csv", "1\n2\n3\n")
    assert "big: {(2), (3)}\n" in read_next_run()
    save_atomically("more.ndl", "rel limit(2)")
    assert "big: {(3)}\n" in (output := read_next_run()) and "computed limit, big in" in output
    save_atomically("p.ndl", program + " rel")
    assert "error[" in read_next_run()
    save_atomically("p.ndl", program.replace(">", "<"))
    assert "big: {(1)}\n" in (output := read_next_run()) and "computed big in" in output


def test_a_new_file_in_an_input_directory_triggers_a_run(watch, save_atomically, tmp_path):
    (tmp_path / "in").mkdir()
    save_atomically("in/a.csv", "1\n")
    save_atomically("p.ndl", "type n(i32) query n")
    read_next_run = watch("--input", "n=in", "--output", "n.txt")
    read_next_run()
    save_atomically("in/b.csv", "5\n")
    read_next_run()
    assert (tmp_path / "n.txt").read_text() == "n: {(1), (5)}\n"


@pytest.mark.parametrize("flags", [["-"], ["p.ndl", "--input", "n=-"], ["p.ndl", "--seed", "x"]])
def test_a_usage_error_exits(cli, save_atomically, flags):
    save_atomically("p.ndl", "type n(i32)")
    assert cli("run", "--watch", *flags).status == 2
