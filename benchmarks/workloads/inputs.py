"""Generates the seeded datasets of the Datalog workloads, as CSV files that every engine reads."""

import gzip
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

Tables = dict[str, Sequence[np.ndarray]]


class Dataset(NamedTuple):
    """`schema` has a letter for each column of a relation: `i` for an integer, `s` for a string.

    `sizes` has the arguments of `generate` for "large" and for "tenth", which derives a tenth of the rows.
    Public data has `sources` instead, and only one size.
    """

    name: str
    schema: Mapping[str, str]
    generate: Callable[[np.random.Generator, int], Tables] | None = None
    sizes: tuple[int, int] = (0, 0)
    sources: Sequence[str] = ()


def shuffle_distinct_pairs(first: np.ndarray, second: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    packed = rng.permutation(np.unique(first << 32 | second))
    return [packed >> 32, packed & 0xFFFFFFFF]


def generate_edges(rng: np.random.Generator, node_count: int, edge_count: int) -> list[np.ndarray]:
    return shuffle_distinct_pairs(
        rng.integers(node_count, size=edge_count), rng.integers(node_count, size=edge_count), rng
    )


def generate_dense_graph(rng: np.random.Generator, node_count: int) -> Tables:
    return {"edge": generate_edges(rng, node_count, 5 * node_count)}


def generate_scattered_graph(rng: np.random.Generator, node_count: int) -> Tables:
    """Return a dense graph whose ids have up to ten digits."""
    ids = rng.choice(2**31, size=node_count, replace=False)
    return {"edge": [ids[column] for column in generate_dense_graph(rng, node_count)["edge"]]}


def generate_sparse_graph(rng: np.random.Generator, node_count: int) -> Tables:
    """Return a graph just below the threshold for a giant component. A node reaches about 24 others."""
    return {"edge": generate_edges(rng, node_count, int(0.96 * node_count))}


def generate_chain(rng: np.random.Generator, node_count: int) -> Tables:
    """Return one path from node 0, numbered and listed in random order."""
    names = np.concatenate([[0], 1 + rng.permutation(node_count - 1)])
    order = rng.permutation(node_count - 1)
    return {"edge": [names[order], names[order + 1]]}


def generate_rooted_graph(rng: np.random.Generator, node_count: int) -> Tables:
    """Return a dense graph in which node 0 has enough edges to reach most other nodes."""
    sources, targets = rng.integers(node_count, size=(2, 5 * node_count))
    sources[:8] = 0
    return {"edge": shuffle_distinct_pairs(sources, targets, rng)}


def generate_weighted_graph(rng: np.random.Generator, node_count: int) -> Tables:
    sources, targets = generate_rooted_graph(rng, node_count)["edge"]
    return {"edge": [sources, targets, rng.integers(1, 101, size=len(sources))]}


def generate_skewed_graph(rng: np.random.Generator, edge_count: int) -> Tables:
    """Return an undirected graph with power-law degrees. Each edge is listed once, from its lower node."""
    node_count = edge_count // 15
    ends = rng.permutation(node_count)[(node_count * rng.random((2, edge_count)) ** 2.5).astype(np.int64)]
    ends = ends[:, ends[0] != ends[1]]
    return {"edge": shuffle_distinct_pairs(ends.min(axis=0), ends.max(axis=0), rng)}


def generate_tree(rng: np.random.Generator, node_count: int) -> Tables:
    children = np.arange(1, node_count)
    return {"parent": [children, rng.integers(children)]}


def generate_pointer_statements(rng: np.random.Generator, module_count: int, variable_count: int) -> Tables:
    """Return the four kinds of statement of a points-to analysis, each between two variables of one module."""
    tables: Tables = {}
    for kind, ratio in {"address": 0.5, "assign": 0.8, "load": 0.2, "store": 0.2}.items():
        count = int(ratio * variable_count * module_count)
        base = rng.integers(module_count, size=count) * variable_count
        left, right = base + rng.integers(variable_count, size=(2, count))
        tables[kind] = shuffle_distinct_pairs(left, right, rng)
    return tables


def generate_one_module(rng: np.random.Generator, variable_count: int) -> Tables:
    return generate_pointer_statements(rng, 1, variable_count)


def generate_small_modules(rng: np.random.Generator, module_count: int) -> Tables:
    return generate_pointer_statements(rng, module_count, 50)


def generate_sales(rng: np.random.Generator, row_count: int) -> Tables:
    customers = row_count // 20
    names = np.strings.add(b"customer-", rng.permutation(10 * customers)[:customers].astype("S9"))
    regions = np.strings.add(b"region-", rng.integers(200, size=customers).astype("S3"))
    buyers = names[rng.integers(customers, size=row_count)]
    return {
        "sale": [rng.permutation(row_count), buyers, rng.integers(1, 200, size=row_count)],
        "customer": [names, regions],
        "blocked": [names[rng.random(customers) < 0.3]],
    }


def generate_visits(rng: np.random.Generator, row_count: int) -> Tables:
    """Return timestamps and a quarter as many intervals. Each timestamp lies in about five intervals."""
    starts = rng.integers(500 * row_count, size=row_count // 4)
    return {
        "visit": [np.arange(row_count), rng.integers(500 * row_count, size=row_count)],
        "period": [np.arange(len(starts)), starts, starts + rng.integers(20_000, size=len(starts))],
    }


EDGES = {"edge": "ii"}
WEIGHTED_EDGES = {"edge": "iii"}
STATEMENTS = {"address": "ii", "assign": "ii", "load": "ii", "store": "ii"}

DENSE = Dataset("dense", EDGES, generate_dense_graph, (4000, 1265))
SCATTERED = Dataset("scattered", EDGES, generate_scattered_graph, DENSE.sizes)
SPARSE = Dataset("sparse", EDGES, generate_sparse_graph, (1_200_000, 120_000))
CHAIN = Dataset("chain", EDGES, generate_chain, (8000, 2530))
FACEBOOK = Dataset("facebook", EDGES, sources=["graphs/facebook.tsv"])
ROADS = Dataset("roads", EDGES, sources=["graphs/sf_roads.tsv"])
LONG_CHAIN = Dataset("long-chain", EDGES, generate_chain, (100_001, 10_001))
ROOTED = Dataset("rooted", EDGES, generate_rooted_graph, (4_000_000, 400_000))
WEIGHTED = Dataset("weighted", WEIGHTED_EDGES, generate_weighted_graph, (1_000_000, 100_000))
SMALL_WEIGHTED = Dataset("small-weighted", WEIGHTED_EDGES, generate_weighted_graph, (1400, 440))
SKEWED = Dataset("skewed", EDGES, generate_skewed_graph, (1_600_000, 160_000))
TREE = Dataset("tree", {"parent": "ii"}, generate_tree, (17_500, 5500))
ONE_MODULE = Dataset("one-module", STATEMENTS, generate_one_module, (2000, 700))
SMALL_MODULES = Dataset("small-modules", STATEMENTS, generate_small_modules, (7000, 700))
SALES = Dataset("sales", {"sale": "isi", "customer": "ss", "blocked": "s"}, generate_sales, (10_000_000, 1_000_000))
VISITS = Dataset("visits", {"visit": "ii", "period": "iii"}, generate_visits, (4_000_000, 400_000))
GALEN = Dataset(
    "galen",
    {"named": "s", "premise": "s", "conjunction": "sss", "restriction": "sss", "told": "ss", "role": "ss"},
    sources=[
        f"galen/{name}.csv.gz" for name in ["isMainClass", "isSubClass", "conj", "exists", "subClassOf", "subProp"]
    ],
)


def write_generated(dataset: Dataset, size: int, seed: int, directory: Path) -> None:
    import pyarrow
    import pyarrow.csv

    assert dataset.generate is not None
    options = pyarrow.csv.WriteOptions(include_header=False, quoting_style="none")
    for relation, columns in dataset.generate(np.random.default_rng(seed), size).items():
        table = pyarrow.table({f"c{index}": column for index, column in enumerate(columns)})
        pyarrow.csv.write_csv(table, directory / f"{relation}.csv", options)


def copy_public_files(dataset: Dataset, data: Path, directory: Path) -> None:
    for relation, name in zip(dataset.schema, dataset.sources, strict=True):
        content = (data / name).read_bytes()
        content = gzip.decompress(content) if name.endswith(".gz") else content.replace(b"\t", b",")
        (directory / f"{relation}.csv").write_bytes(content)


def prepare_dataset(
    dataset: Dataset, root: Path, *, tenth: bool = False, seed: int = 1, data: Path | None = None
) -> Path:
    """Return a directory under `root` with one CSV file per relation. An existing one is reused."""
    size = dataset.sizes[tenth]
    directory = root / (dataset.name if dataset.sources else f"{dataset.name}-{size}-seed{seed}")
    if not directory.exists():
        temp_path = directory.with_suffix(".partial")
        temp_path.mkdir(parents=True, exist_ok=True)
        if dataset.sources:
            assert data is not None
            copy_public_files(dataset, data, temp_path)
        else:
            # A child's peak memory starts from its parent's, so this process has to stay small.
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                pool.apply(write_generated, (dataset, size, seed, temp_path))
        temp_path.rename(directory)
    return directory
