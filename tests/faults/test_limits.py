"""Programs that do not terminate, or that exceed a documented limit."""

import signal
import tracemalloc

import pytest

import neurodl
from neurodl.runtime import memory

NONTERMINATING_PROGRAMS = {
    "numbers": "type grows(i64) rel grows(1) rel grows(2 * n + k) = grows(n) and k in 0..2",
    "text": 'rel grows("ab") rel grows(s + s) = grows(s)',
    "blocks": "type grows(i64, i64) rel grows(a, 0) = a in 0..50000 rel grows(a, n + 1) = grows(a, n)",
}
# Executes the statement `{}` in the middle of deriving the relation `slow`.
HOOK_TEMPLATE = """
import hashlib, signal, sys
from neurodl.runtime.execution import Execution
def check_limits(execution, operation_name):
    execution.operation_name = operation_name
    if "`slow`" in operation_name:
        {}
Execution.check_limits = check_limits
"""
# Simulates a sort that takes minutes: a native call that releases the GIL and ignores signals.
UNINTERRUPTIBLE_SETUP = HOOK_TEMPLATE.format(
    'print("stuck", file=sys.stderr, flush=True); hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)'
)


@pytest.mark.parametrize("kind", NONTERMINATING_PROGRAMS)
def test_a_memory_limit_names_the_growing_relation(cli, kind):
    outcome = cli("run", "-", "--max-memory", "150M", stdin=NONTERMINATING_PROGRAMS[kind])
    assert outcome.status == 3 and "memory limit of 150 MiB, while deriving `grows`" in outcome.stderr


def test_a_time_limit_names_the_growing_relation(cli):
    outcome = cli("run", "-", "--timeout", "0.3", stdin=NONTERMINATING_PROGRAMS["blocks"])
    assert outcome.status == 3 and "time limit of 0.3 s, while deriving `grows`" in outcome.stderr


def test_by_default_a_run_stops_before_memory_is_exhausted(monkeypatch):
    monkeypatch.setattr(memory, "_get_available_memory", lambda: 2**20)
    with pytest.raises(neurodl.LimitError, match="memory runs out, while deriving `grows`"):
        neurodl.compile(NONTERMINATING_PROGRAMS["blocks"]).run(timeout=30)


@pytest.mark.parametrize(
    "expression",
    [
        '$string_replace(s, "a", s)',
        f"$string_concat({', '.join('s' * 500)})",
        f'$format("{"{}" * 500}", {", ".join("s" * 500)})',
    ],
    ids=lambda expression: expression[:10],
)
def test_a_large_string_allocation_is_rejected_in_advance(monkeypatch, expression):
    monkeypatch.setattr(memory, "_get_available_memory", lambda: 2**27)
    program = neurodl.compile(f"type seed(String) rel grows(s) = seed(s) rel grows({expression}) = grows(s)")
    length = 20_000 if "replace" in expression else 500_000
    tracemalloc.start()
    try:
        with pytest.raises(neurodl.LimitError, match="memory runs out, while deriving `grows`"):
            program.run({"seed": ["a" * length]})
        with pytest.raises(neurodl.LimitError, match="while deriving `grows`; the limit is 1,000,000,000"):
            program.run({"seed": ["a" * length * 5]})
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()


def test_neither_a_model_nor_the_application_counts_as_growth(monkeypatch):
    resident_bytes = [8 << 30]
    monkeypatch.setattr(memory, "_get_process_memory", lambda: (resident_bytes[0], resident_bytes[0]))
    monkeypatch.setattr(memory, "_get_available_memory", lambda: 1 << 30)
    monkeypatch.setattr(memory, "_model_bytes", 0)
    guard = memory.MemoryGuard(None)
    guard.check_usage("starting")
    with memory.exclude_from_growth():
        resident_bytes[0] += 7 << 30
        guard.check_usage("loading")
    guard.check_usage("asking")
    resident_bytes[0] += 2 << 30
    with pytest.raises(neurodl.LimitError):
        guard.check_usage("deriving")


@pytest.mark.parametrize(
    ("membership", "root", "files", "unlimited"),
    [
        ("0::/jobs/night", "", memory._CGROUP_V2_FILES, "max"),
        ("4:memory:/jobs/night", "memory", memory._CGROUP_V1_FILES, 2**63 - 4096),
    ],
)
def test_available_memory_follows_the_lowest_cgroup_limit(monkeypatch, tmp_path, membership, root, files, unlimited):
    limit_file, usage_file, cache_counters = files
    for group, size in (("jobs", 9000), ("jobs/night", unlimited)):
        (directory := tmp_path / root / group).mkdir(parents=True)
        (directory / limit_file).write_text(f"{size}\n")
        (directory / usage_file).write_text("7000\n")
        (directory / "memory.stat").write_text("".join(f"{name} 500\n" for name in cache_counters))
    (tmp_path / "membership").write_text(f"2:cpu:/other\n{membership}\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_PROC_CGROUP_PATH", tmp_path / "membership")
    monkeypatch.setattr(memory, "_find_limited_cgroups", memory._find_limited_cgroups.__wrapped__)
    assert memory._get_available_memory() == 3000


def test_sigint_and_timeouts_end_an_uninterruptible_call(start, tmp_path):
    (tmp_path / "p.ndl").write_text("rel slow(1)")
    timed_out, interrupted = (
        start("run", "p.ndl", "--timeout", 2, setup=UNINTERRUPTIBLE_SETUP),
        start("run", "p.ndl", setup=UNINTERRUPTIBLE_SETUP),
    )
    assert interrupted.stderr.readline() == "stuck\n"
    interrupted.send_signal(signal.SIGINT)
    assert (interrupted.wait(30), interrupted.stderr.read()) == (130, "interrupted\n")
    assert timed_out.wait(30) == 3 and "time limit of 2 s, while deriving `slow`" in timed_out.stderr.read()


def test_the_watchdog_skips_its_grace_period_when_memory_is_nearly_full(start, tmp_path):
    (tmp_path / "p.ndl").write_text("rel slow(1)")
    low_memory_setup = """
from neurodl.cli import watchdog
from neurodl.runtime import memory
watchdog._GRACE_PERIOD_SECONDS, memory._MIN_GROWTH_BYTES, memory._get_available_memory = 600, -1, lambda: -1
"""
    process = start("run", "p.ndl", setup=UNINTERRUPTIBLE_SETUP + low_memory_setup)
    assert process.wait(30) == 3 and "memory runs out, while deriving `slow`" in process.stderr.read()


def test_a_large_range_is_rejected_before_allocation(monkeypatch):
    monkeypatch.setattr(memory, "_get_available_memory", lambda: 2**28)
    monkeypatch.setattr("neurodl.library.builtins.numeric.concatenate_ranges", None)
    with pytest.raises(neurodl.LimitError, match="memory runs out, while deriving `wide`"):
        neurodl.compile("rel wide(x) = range<i64>(0, 20000000, x)").run()


def test_sigint_converted_to_another_exception_prints_no_traceback(start, tmp_path):
    (tmp_path / "p.ndl").write_text("rel slow(1)")
    setup = """
def convert_interrupt():
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        raise ImportError from None
"""
    process = start("run", "p.ndl", setup=setup + HOOK_TEMPLATE.format("convert_interrupt()"))
    assert (process.wait(30), process.stderr.read()) == (130, "interrupted\n")


@pytest.mark.parametrize(
    "nested", ["(" * 10**6, "-" * 10**6, "$abs(" * 10**6, "1 + " * 10**6, "1" + " as i8" * 10**6], ids=lambda s: s[:5]
)
def test_deep_nesting_is_rejected_before_the_rest_is_parsed(nested):
    with pytest.raises(neurodl.CompileError, match="128") as raised:
        neurodl.compile(f"rel a({nested}\nrel broken(")
    [diagnostic] = raised.value.diagnostics
    assert diagnostic.span.start < len(nested) // 10


def test_long_flat_items_are_not_nesting():
    numbers = range(6000)
    source = f"""
        rel listed = {{{", ".join(f"({n + 1})" for n in numbers)}}}
        rel bounded(x) = listed(x) and {" and ".join(["x" + " " * 100 + "> 5"] * 300)}
        query bounded
    """
    assert len(neurodl.compile(source).run()["bounded"]) == 5995
