"""What the loader refuses before it asks the store, and which settings share weights."""

import subprocess
import sys

import pytest
from vllm.config import LoadConfig, WeightTransferConfig
from vllm.engine.arg_utils import EngineArgs

import spinlane.vllm
from spinlane.vllm.loader._key import differences, settings_key
from spinlane.vllm.loader._settings import check_supported


def config_of(model, **arguments):
    usual = {"max_model_len": 1024, "enforce_eager": True, "skip_tokenizer_init": True}
    return EngineArgs(str(model), **usual | arguments).create_engine_config()


@pytest.mark.parametrize(
    ("extra", "error"),
    [
        ({}, "needs the store's socket"),
        ({"socket": 7}, "needs the store's socket"),
        ({"socket_path": "x"}, "has no setting 'socket_path'; it has socket, timeout_seconds"),
        ({"socket": "x", "timeout_seconds": -1}, "timeout_seconds is -1"),
        ({"socket": "x", "timeout_seconds": True}, "timeout_seconds is True"),
    ],
)
def test_bad_settings_are_named(extra, error):
    from vllm.model_executor.model_loader import get_model_loader

    spinlane.vllm.register()
    with pytest.raises(ValueError, match=error):
        get_model_loader(LoadConfig(load_format="Spinlane", model_loader_extra_config=extra))


def test_registering_imports_no_loader_and_another_version_is_refused_only_where_it_is_chosen():
    program = """
import sys, pytest, vllm, spinlane.vllm
vllm.__version__ = "0.31.0"
spinlane.vllm.register()
assert not {"vllm.model_executor.model_loader", "spinlane.vllm.connector"} & set(sys.modules)
from vllm.config import LoadConfig
from vllm.model_executor.model_loader import get_model_loader
get_model_loader(LoadConfig(load_format="auto"))
with pytest.raises(RuntimeError, match="0.35 only, and this is vLLM 0.31.0"):
    get_model_loader(LoadConfig(load_format="spinlane"))
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_writes_to_the_weights_or_moves_them_is_refused(model):
    config = config_of(model, cpu_offload_gb=1)
    config.weight_transfer_config, config.parallel_config.enable_eplb = WeightTransferConfig(), True
    with pytest.raises(ValueError, match="weight updates .*; expert rebalancing .*; offloading weights"):
        check_supported(config)


@pytest.mark.parametrize(
    ("arguments", "differing"),
    [
        ({"max_model_len": 512, "max_num_seqs": 2, "served_model_name": "other", "seed": 1}, None),
        ({"quantization": "fp8_per_tensor"}, "quantization"),
        ({"pipeline_parallel_size": 2}, "pp_size"),
        ({"hf_overrides": {"rms_norm_eps": 1e-3}}, "model_config"),
        ({"runner": "pooling", "convert": "embed"}, "model_class"),
    ],
)
def test_only_what_can_change_the_weights_changes_the_key(model, arguments, differing):
    found = differences(*(settings_key(config) for config in (config_of(model), config_of(model, **arguments))))
    assert differing in found if differing else not found


def test_a_variable_that_chooses_kernels_changes_the_key_and_a_port_does_not(model, monkeypatch):
    config = config_of(model)
    before = settings_key(config)
    monkeypatch.setenv("VLLM_NIXL_SIDE_CHANNEL_PORT", "5601")
    monkeypatch.setenv("VLLM_DISABLED_KERNELS", "CutlassFP8ScaledMMLinearKernel")
    assert differences(settings_key(config), before) == ["VLLM_DISABLED_KERNELS"]
