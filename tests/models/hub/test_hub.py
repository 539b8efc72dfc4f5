import logging
import os
import threading
import warnings

import pytest

from neurodl.errors import ModelError
from neurodl.gateway import RowFault
from neurodl.models import hub
from neurodl.runtime.reporting.log_suppression import suppress_library_logs
from neurodl.runtime.reporting.progress import Progress

QUIET = Progress(quiet=True)


def test_directory_revision_depends_on_content(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(b"one")
    first = hub.get_revision(str(tmp_path))
    os.utime(weights, (1, 1))
    (tmp_path / "README.md").write_text("Notes")
    assert hub.get_revision(str(tmp_path)) == first
    weights.write_bytes(b"two")
    assert hub.get_revision(str(tmp_path)) != first


def test_pickled_weights_are_rejected(tmp_path):
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(ModelError, match="only safetensors"):
        hub.fetch_model(str(tmp_path), QUIET)


def test_missing_directory_is_unknown_model():
    with pytest.raises(ModelError, match="unknown model"):
        hub.fetch_model("./models/absent", QUIET)


def test_threads_share_one_loaded_model():
    loads, models, key = [], [], object()

    def use_model():
        with hub.use_model(key, "tiny", lambda: loads.append(1) or object(), QUIET) as model:
            models.append(model)

    threads = [threading.Thread(target=use_model) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert loads == [1] and len(models) == 4 and len(set(models)) == 1


def test_load_error_message_is_one_line():
    def load_model():
        raise OSError("bad header\nand a long story")

    with (
        pytest.raises(ModelError, match=r"^cannot load the model tiny: bad header$"),
        hub.use_model(object(), "tiny", load_model, QUIET),
    ):
        pass


def test_log_suppression_affects_only_current_thread(caplog):
    with suppress_library_logs(), suppress_library_logs():
        logging.getLogger("library").warning("noise")
        other = threading.Thread(target=logging.getLogger("application").warning, args=("news",))
        other.start()
        other.join()
    logging.getLogger("library").warning("later")
    assert caplog.messages == ["news", "later"]


def test_other_threads_keep_their_warnings_and_filters():
    def run_application():
        warnings.filterwarnings("always", "news")
        warnings.warn("other news", stacklevel=1)

    with warnings.catch_warnings(record=True, action="always") as records:
        filter_count = len(warnings.filters)
        with suppress_library_logs():
            warnings.warn("noise", stacklevel=1)
            thread = threading.Thread(target=run_application)
            thread.start()
            thread.join()
        assert len(warnings.filters) == filter_count + 1
    assert [str(record.message) for record in records] == ["other news"]


@pytest.mark.parametrize(
    ("error", "expected_type"),
    [
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), RowFault),
        (RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 8 bytes."), RowFault),
        (RuntimeError("CUDA out of memory"), RowFault),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), ModelError),
        (KeyError("pixel_values"), ModelError),
    ],
)
def test_only_out_of_memory_is_row_error(error, expected_type):
    import torch

    original_threads = torch.get_num_threads()
    with pytest.raises(ModelError) as raised, hub.guard_inference(1):
        assert torch.get_num_threads() == 1
        raise error
    assert raised.type is expected_type and torch.get_num_threads() == original_threads
