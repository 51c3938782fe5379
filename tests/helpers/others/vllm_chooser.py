"""Asks vLLM's own code which quantized linears it would run, with no GPU and none of its dependencies.

python vllm_chooser.py FOLDER < cases.json

FOLDER holds the `vllm` package. The modules that choose a scheme and a kernel are the real ones, and the rest
of vLLM is replaced by stubs. Each case has a `quantization_config`, a matrix's `shape`, a `dtype` and a GPU's
`capability`. The answer for each is null, or the error that vLLM raised.
"""

import enum
import importlib.abc
import importlib.machinery
import json
import sys
import types
from pathlib import Path
from unittest.mock import MagicMock

import torch

QUANTIZATION = "vllm.model_executor.layers.quantization"
KERNELS = "vllm.model_executor.kernels.linear"
REAL = (
    "vllm.envs",
    "vllm.scalar_type",
    f"{KERNELS}.base",
    f"{KERNELS}.mixed_precision",
    f"{QUANTIZATION}.base_config",
    f"{QUANTIZATION}.auto_gptq",
    f"{QUANTIZATION}.auto_awq",
    f"{QUANTIZATION}.modelopt",
    f"{QUANTIZATION}.compressed_tensors.compressed_tensors",
    f"{QUANTIZATION}.compressed_tensors.schemes",
    f"{QUANTIZATION}.compressed_tensors.utils",
    f"{QUANTIZATION}.utils.config_utils",
    f"{QUANTIZATION}.utils.gptq_utils",
    f"{QUANTIZATION}.utils.machete_utils",
    f"{QUANTIZATION}.utils.marlin_utils",
    f"{QUANTIZATION}.utils.quant_utils",
)
# These schemes choose among their kernels whatever the matrix's shape.
BY_GPU_ALONE = ("W8A", "W4A4")
PlatformEnum = enum.Enum("PlatformEnum", "CUDA ROCM TPU XPU CPU OOT UNSPECIFIED")


class Capability(tuple):
    def to_int(self):
        return 10 * self[0] + self[1]


class Platform:
    """An NVIDIA GPU, which answers no to every question that is not listed."""

    _enum = PlatformEnum.CUDA
    capability = 80

    def __getattr__(self, name):
        return lambda *arguments, **keywords: name in ("is_cuda", "is_cuda_alike")

    def fp8_dtype(self):
        return torch.float8_e4m3fn

    def get_device_capability(self):
        return Capability(divmod(self.capability, 10))

    def is_device_capability(self, capability):
        return self.capability == capability

    def has_device_capability(self, capability):
        return self.capability >= capability


class StubClass(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class Stub(metaclass=StubClass):
    """It can be a base class, and what is made from it stands for a parameter."""

    device = "meta"

    def __init__(self, *arguments, **keywords):
        pass


class StubModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        qualified = f"{self.__name__}.{name}"
        if is_real(qualified):
            return importlib.import_module(qualified)
        value = StubClass(name, (Stub,), {}) if name[0].isupper() and not name.isupper() else MagicMock()
        setattr(self, name, value)
        return value


def is_real(name):
    return name == KERNELS or any(name == real or name.startswith(f"{real}.") for real in REAL)


class StubFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, folder):
        self.folder = folder

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] != "vllm" or is_real(name):
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        spec.submodule_search_locations = [str(self.folder.joinpath(*name.split(".")))]
        return spec

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


def main(folder):
    sys.meta_path.insert(0, StubFinder(Path(folder)))
    platform = Platform()
    platforms = importlib.import_module("vllm.platforms")
    platforms.current_platform = platform
    platforms.PlatformEnum = PlatformEnum
    importlib.import_module("vllm.config").get_current_vllm_config_or_none = lambda: None
    importlib.import_module(KERNELS).prioritize_humming = lambda kernels, capability: kernels
    for grid in ("nvfp4", "mxfp4"):  # Marlin takes these on any GPU that has no kernel of its own for them.
        setattr(importlib.import_module(KERNELS), f"init_{grid}_linear_kernel", MagicMock())

    from vllm.model_executor.layers.linear import LinearBase
    from vllm.model_executor.layers.quantization.auto_awq import AutoAWQConfig
    from vllm.model_executor.layers.quantization.auto_gptq import AutoGPTQConfig, AutoGPTQLinearMethod
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
        CompressedTensorsConfig,
    )
    from vllm.model_executor.layers.quantization.modelopt import ModelOptFp8Config, ModelOptNvFp4Config

    class Linear(LinearBase):
        has_bias = False

        def register_parameter(self, name, parameter):
            setattr(self, name, parameter)

    def build(case):
        """Do what vLLM does as it makes a linear layer, up to the choice of its kernel."""
        settings = case["quantization_config"]
        rows, width = case["shape"]
        layer = Linear()
        layer.input_size = width
        layer.output_size = rows
        match settings["quant_method"]:
            case "compressed-tensors":
                config = CompressedTensorsConfig.from_config(settings)
                config.packed_modules_mapping = {"qkv_proj": ["q_proj", "k_proj", "v_proj"]}
                method = config.get_scheme(layer, "model.layers.0.self_attn.qkv_proj")
            case "gptq":
                method = AutoGPTQLinearMethod(AutoGPTQConfig.from_config(settings))
            case "awq":
                method = AutoAWQConfig.from_config(settings).get_quant_method(layer, "qkv_proj")
            case "modelopt":
                is_fp4 = ModelOptNvFp4Config.override_quantization_method(settings, None)
                (ModelOptNvFp4Config if is_fp4 else ModelOptFp8Config).from_config(settings)
                return
        if method is None:
            raise ValueError("No scheme matches the layer, so vLLM would take it for floats.")
        if not any(kind in type(method).__name__ for kind in BY_GPU_ALONE):
            method.create_weights(
                layer=layer,
                input_size=width,
                input_size_per_partition=width,
                output_size=rows,
                output_partition_sizes=[rows],
                params_dtype=getattr(torch, case["dtype"]),
                weight_loader=None,
            )

    answers = []
    for case in json.load(sys.stdin):
        platform.capability = case["capability"]
        try:
            with torch.device("meta"):
                build(case)
            answers.append(None)
        except (ValueError, NotImplementedError, AssertionError, RuntimeError) as error:
            answers.append(f"{type(error).__name__}: {error}")
    print(json.dumps(answers))


if __name__ == "__main__":
    main(sys.argv[1])
