"""Only an `os.PathLike` names a file."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from PIL import Image

import neurodl
from neurodl import scallopy


@pytest.fixture(autouse=True)
def private_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("private.csv").write_text("tag\nsecret\n")
    Image.new("RGB", (2, 2)).save("private.png")


@pytest.mark.parametrize("facts", ["private.csv", np.str_("private.csv"), neurodl.Facts("private.csv"), "-"])
def test_a_str_is_rejected_as_rows(facts):
    with pytest.raises(neurodl.DataError, match=r"pathlib\.Path"):
        neurodl.compile("type tag(tag: String)").run({"tag": facts})


def test_a_path_and_the_input_option_name_files():
    program = neurodl.compile("type tag(tag: String)", no_files=True)
    assert list(program.run({"tag": Path("private.csv")})["tag"]) == [("secret",)]
    assert list(program.run(input={"tag": "private.csv"})["tag"]) == [("secret",)]


@pytest.mark.parametrize("convert", [list, np.array, pd.Series, pl.Series, lambda rows: {"image": rows}])
def test_a_str_is_rejected_in_a_tensor_column(convert):
    with pytest.raises(neurodl.DataError, match="Tensor"):
        neurodl.compile("type photo(image: Tensor)").run({"photo": convert(["private.png"])})


def test_a_str_is_rejected_as_an_extension_tensor():
    @neurodl.function
    def load(name: str, as_path: bool) -> np.ndarray:
        return Path(name) if as_path else name

    assert len(neurodl.compile('rel a($load("private.png", true))', extensions=[load]).run()["a"]) == 1
    with pytest.raises(neurodl.DataError, match=r"pathlib\.Path"):
        neurodl.compile('rel a($load("private.png", false))', extensions=[load]).run()


def test_a_str_is_rejected_as_a_scallopy_tensor():
    context = scallopy.Context()
    context.add_program("type photo(Tensor)")
    with pytest.raises(neurodl.DataError, match=r"pathlib\.Path"):
        context.add_facts("photo", [("private.png",)])


def test_a_table_cannot_name_an_image_under_no_files():
    Path("upload.csv").write_text("image\nprivate.png\n")
    program, facts = neurodl.compile("type photo(image: Tensor)"), {"photo": Path("upload.csv")}
    assert len(program.run(facts)["photo"]) == 1
    with pytest.raises(neurodl.DataError, match="file access is switched off"):
        program.run(facts, no_files=True)
