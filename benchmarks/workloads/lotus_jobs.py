"""The LOTUS side of `benchmarks.models.versus_lotus`, which runs this file with LOTUS's own interpreter.

It reads the server's address, the jobs and the data as JSON from stdin, and writes each job's rows to `rows.json`.
"""

import json
import sys
from pathlib import Path

import litellm
import lotus
import numpy as np
import pandas as pd
from lotus.models import LM, SentenceTransformersRM
from lotus.nl_expression import nle2str
from lotus.types import CascadeArgs, ProxyModel
from lotus.vector_store import FaissVS

POSITIVE = "{text} is a positive review"
SAME = "{a} and {b} are the same product"
TARGETS = {"recall_target": 0.95, "precision_target": 0.95, "failure_probability": 0.05, "cascade_IS_random_seed": 0}


class NonNegativeEncoder(SentenceTransformersRM):
    """Maps a cosine `c` to `(1 + c) / 2`, because LOTUS's filter cascade fails on a negative score."""

    def _embed(self, docs: list[str]) -> np.ndarray:
        return np.pad(super()._embed(docs), ((0, 0), (0, 1)), constant_values=1) / 2**0.5


def run_filter(data: dict) -> pd.DataFrame:
    return pd.DataFrame({"text": data["texts"]}).sem_filter(POSITIVE)


def run_filter_cascade(data: dict) -> pd.DataFrame:
    reviews = pd.DataFrame({"text": data["texts"]}).sem_index("text", "index")
    # LOTUS lists the proxy's scores in descending order, so the rows are sorted to match them.
    reviews = reviews.sem_search("text", nle2str(POSITIVE, ["text"]), K=len(reviews)).reset_index(drop=True)
    # By default, LOTUS samples from only the first 200 rows.
    arguments = CascadeArgs(**TARGETS, proxy_model=ProxyModel.EMBEDDING_MODEL, cascade_IS_max_sample_range=len(reviews))
    return reviews.sem_index("text", "sorted_index").sem_filter(POSITIVE, cascade_args=arguments)[["text"]]


def run_join_cascade(data: dict) -> pd.DataFrame:
    left, right = pd.DataFrame({"a": data["left"]}), pd.DataFrame({"b": data["right"]})
    arguments = CascadeArgs(**TARGETS, cascade_IS_max_sample_range=len(left) * len(right))
    # This spares the calls that evaluate `map_search_filter`, whose generated text the mock server cannot supply.
    arguments.join_cascade_strategy = "search_filter"
    return left.sem_join(right, SAME, cascade_args=arguments)[["a", "b"]]


def run_similarity_join(data: dict) -> pd.DataFrame:
    left, right = pd.DataFrame({"a": data["left"]}), pd.DataFrame({"b": data["right"]}).sem_index("b", "index")
    pairs = left.sem_sim_join(right, left_on="a", right_on="b", K=data["neighbour_count"])
    return pairs[["a", "b"]].reset_index(drop=True).sem_filter(SAME)


def main() -> None:
    request, rows_by_job = json.load(sys.stdin), {}
    litellm.suppress_debug_info = True
    for name, (function_name, data) in request["jobs"].items():
        model = LM(f"openai/{name}", api_base=request["url"], api_key="unused", max_batch_size=8)
        encoder_class = NonNegativeEncoder if function_name == "run_filter_cascade" else SentenceTransformersRM
        lotus.settings.configure(lm=model, rm=encoder_class(request["encoder"]), vs=FaissVS())
        rows_by_job[name] = globals()[function_name](data).to_numpy().tolist()
    Path("rows.json").write_text(json.dumps(rows_by_job))


if __name__ == "__main__":
    main()
