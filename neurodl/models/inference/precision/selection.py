"""`Target`: the device and the precision in which a model runs, and the rules that select them."""

import os
import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from neurodl.models import hub
from neurodl.runtime import memory

_DTYPE_NAMES = {"BF16": "bfloat16", "F16": "float16"}
_MAX_HEADER_BYTES = 100 << 20
# On a GPU, a float32 language model of up to this size is not rounded to 16 bits. GPT-2 would lose its probabilities.
_MAX_GPU_FLOAT32_BYTES = 2e9


class Target(msgspec.Struct, frozen=True):
    device: str = "cpu"
    # int8, bfloat16, float16 or float32.
    precision: str = "float32"


def select_target(directory: Path, device: str | None, precision: str, half_precision: str | None = None) -> Target:
    """Resolve the options `device` and `precision` for the checkpoint in `directory`.

    `half_precision` is the 16-bit type in which a float32 checkpoint of this kind is known to be accurate on a GPU.
    """
    device = hub.select_device(device)
    if precision == "auto":
        is_int8 = has_int8_kernels(device)
        precision = "int8" if is_int8 else select_float_precision(directory, device, half_precision)
    return Target(device, precision)


def has_int8_kernels(device: str) -> bool:
    """Whether `device` is an x86 processor with at least AVX2, on which int8 is faster than any float type."""
    import torch

    from neurodl.models.inference.precision.int8_linear import is_product_exact

    isa_limit = os.environ.get("ONEDNN_MAX_CPU_ISA") or os.environ.get("DNNL_MAX_CPU_ISA", "")
    return (
        device == "cpu"
        and platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
        and isa_limit.upper() not in ("SSE41", "AVX")
        and is_product_exact(64)
    )


def select_float_precision(directory: Path, device: str, half_precision: str | None = None) -> str:
    """Most processors only emulate 16-bit products, so a CPU uses float32 if the model fits in memory."""
    import torch

    stored_precision = read_stored_precision(directory)
    stored_bytes = sum((directory / file).stat().st_size for file in hub.list_weight_files(directory))
    if device == "cpu":
        return "float32" if fits_in_memory(stored_bytes * (1 if stored_precision == "float32" else 2)) else "bfloat16"
    precision = half_precision if stored_precision == "float32" else stored_precision
    precision = precision or ("float32" if stored_bytes < _MAX_GPU_FLOAT32_BYTES else "bfloat16")
    if precision == "bfloat16" and device.startswith("cuda"):
        # GPUs before Ampere only emulate bfloat16. float16 can overflow, so it is the last resort.
        with torch.cuda.device(device):
            if not torch.cuda.is_bf16_supported(including_emulation=False):
                return "float32" if 2 * stored_bytes < _MAX_GPU_FLOAT32_BYTES else "float16"
    return precision


def fits_in_memory(byte_count: int) -> bool:
    return byte_count < 0.7 * memory.get_total_memory()


def read_stored_precision(directory: Path) -> str:
    """Return the float type of the largest tensor in the first safetensors file, or else float32."""
    # The loader reports a missing or invalid file.
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError):
        with min(directory.glob("*.safetensors")).open("rb") as file:
            header_size = int.from_bytes(file.read(8), "little")
            header: dict[str, Any] = msgspec.json.decode(file.read(min(header_size, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        largest = max(header.values(), key=lambda entry: entry["data_offsets"][1] - entry["data_offsets"][0])
        # 8-bit checkpoints are dequantized as they load, and bfloat16 holds their values.
        return "float32" if largest["dtype"] in ("F32", "F64") else _DTYPE_NAMES.get(largest["dtype"], "bfloat16")
    return "float32"
