import copy
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from torch.testing import assert_close

import pcpn
from models import MODELS, SIZES, Autoencoder
from pcpn_mae import backend
from pcpn_mae.errors import UserError

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "original, replacement",
    [
        (F.linear, backend.linear_as_convolution),
        (F.scaled_dot_product_attention, backend.attention_as_matmul),
    ],
)
def test_kernel_overrides_preserve_values_and_gradients(name, original, replacement):
    reference = Autoencoder(replace(SIZES["tiny"], depth=1, decoder_depth=1, **MODELS[name]))
    network, calls = copy.deepcopy(reference), []
    points, mask = pcpn.solids(torch.arange(2), points=256), torch.rand(2, 64).argsort(1) < 38
    with backend.KernelOverride(original, lambda *args: calls.append(1) or replacement(*args)):
        actual = network(points, mask=mask).prediction
    expected = reference(points, mask=mask).prediction
    assert calls
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    weight = torch.randn_like(expected) / expected.numel() ** 0.5
    assert_close(
        torch.autograd.grad(actual, list(network.parameters()), weight),
        torch.autograd.grad(expected, list(reference.parameters()), weight),
        atol=1e-4,
        rtol=1e-3,
    )


def test_attention_override_respects_further_arguments():
    x = torch.randn(1, 2, 5, 4, requires_grad=True)
    expected = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert_close(backend.attention_as_matmul(x, x, x, is_causal=True), expected)


@pytest.mark.parametrize(
    "cpu, precision, convolutions",
    [
        ({"cpu_name": "AMD EPYC", "avx2": True}, "float32", False),
        ({"cpu_name": "AMD EPYC", "avx512_f": True, "avx512_bf16": True}, "bfloat16", True),
        ({"cpu_name": "Intel Xeon", "avx512_f": True}, "float32", False),
        ({"cpu_name": "Intel Xeon", "avx512_f": True, "amx_bf16": True}, "bfloat16", False),
    ],
)
def test_precision_and_kernels_depend_on_cpu_capabilities(
    monkeypatch, cpu, precision, convolutions
):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu)
    device, layer, x = torch.device("cpu"), torch.nn.Linear(64, 64), torch.ones(1024, 64)
    with backend.optimized_forward(device, "auto"):
        assert layer(x).dtype == getattr(torch, precision)
    with backend.optimized_forward(device, "float32"), torch.profiler.profile() as profile:
        layer(x)
    assert any("convolution" in event.name for event in profile.events()) == convolutions


@pytest.mark.parametrize("name", ["cuda:99", "abacus"])
def test_an_unavailable_device_is_a_user_error(name):
    with pytest.raises(UserError, match=f"--device {name} is not available"):
        backend.select_device(name)


def test_inference_batch_size_is_between_1_and_64():
    sizes = [backend.get_inference_batch_size(SIZES[name], CPU) for name in ("tiny", "base")]
    assert sizes == [16, 4]
    assert backend.get_inference_batch_size(replace(SIZES["base"], patches=512), CPU) == 1
    assert backend.get_inference_batch_size(SIZES["tiny"], torch.device("cuda")) == 64


def test_a_single_process_needs_no_process_group():
    layer = torch.nn.Linear(1, 1)
    assert backend.is_main_process() and backend.wrap_distributed(layer) is layer
    assert backend.capture_cuda_graph(layer, CPU) is layer
    assert backend.all_gather("a") == ["a"] and backend.all_reduce_max(1, 2) == [1, 2]
    assert backend.distributed_map(str, range(3)) == ["0", "1", "2"]


def test_collectives_across_two_processes(tmp_path):
    code = f"""import torch
from pcpn_mae import backend
rank = backend.RANK
store = {(tmp_path / "store").as_uri()!r}
torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
backend.setup_process("cpu")
assert backend.is_main_process() == (rank == 0)
assert backend.all_gather(rank) == [0, 1] and backend.all_reduce_max(rank, -rank) == [1, 0]
assert backend.distributed_map(lambda item: (item, rank), "abc") == [("a", 0), ("b", 1), ("c", 0)]
layer = torch.nn.Linear(1, 1)
wrapped = backend.wrap_distributed(layer)
wrapped(torch.tensor([float(rank)])).backward()
assert layer.weight.grad == 0.5
torch.distributed.destroy_process_group()"""
    environments = [os.environ | {"RANK": rank, "WORLD_SIZE": "2"} for rank in "01"]
    command = [sys.executable, "-c", code]
    processes = [subprocess.Popen(command, cwd=ROOT, env=env) for env in environments]
    try:
        assert [process.wait(timeout=120) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
