"""The switches of the GPU path's optimizations."""

import pytest

from qtool.errors import InputError
from qtool.kernels.gpu import optimizations


def switched_off():
    return {name for name in optimizations.NAMES if not optimizations.enabled(name)}


def test_the_variable_and_the_context_switch_off_only_what_they_name(monkeypatch):
    monkeypatch.delenv("QTOOL_GPU_DISABLE", raising=False)
    assert switched_off() == set()
    monkeypatch.setenv("QTOOL_GPU_DISABLE", "fused-norm, whole-depth")
    with optimizations.disabled("fused-rope"), optimizations.disabled("fused-merge"):
        assert switched_off() == {"fused-norm", "whole-depth", "fused-rope", "fused-merge"}
    assert switched_off() == {"fused-norm", "whole-depth"}


def test_an_unknown_name_is_a_usage_error(monkeypatch):
    with pytest.raises(InputError, match="'fusion'"), optimizations.disabled("fusion"):
        pass
    monkeypatch.setenv("QTOOL_GPU_DISABLE", "fused-nrom")
    with pytest.raises(InputError, match=r"QTOOL_GPU_DISABLE names 'fused-nrom'.*Did you mean 'fused-norm'"):
        optimizations.enabled("fused-gate")
