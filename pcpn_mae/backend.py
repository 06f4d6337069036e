"""Device selection, precision, CPU kernels, CUDA graphs and distributed training."""

import atexit
import ctypes
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from models import Config
from pcpn_mae.errors import UserError

RANK = int(os.environ.get("RANK", 0))  # torchrun sets both
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
GRAPH_WARMUP_STEPS = 2

type Kernel = Callable[..., Tensor]
type TrainStep = Callable[[Tensor], Tensor]  # the ids of a batch's clouds -> its loss

# Devices


def select_device(name: str) -> torch.device:
    """Return the named device after checking it. `auto` prefers CUDA, then MPS, then the CPU."""
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    elif name == "auto":
        name = "mps" if torch.mps.is_available() and WORLD_SIZE == 1 else "cpu"
    indexed_name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name
    try:
        torch.ones(1, device=indexed_name).item()
    except (RuntimeError, AssertionError, ImportError):
        raise UserError(f"--device {name} is not available; use cpu or auto") from None
    return torch.device(indexed_name)


def setup_process(device_name: str) -> torch.device:
    """Select the device, join torchrun's process group and tune malloc.

    These settings are process-wide, so the commands call this and the Python API does not.
    """
    device = select_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if WORLD_SIZE > 1 and not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(dist.destroy_process_group)
    tune_malloc()
    return device


def tune_malloc() -> None:
    """Make glibc reuse large freed blocks, which avoids page faults in every training step."""
    if platform.libc_ver()[0] == "glibc":
        M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # from malloc.h
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)  # allocate every block on the heap
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)  # keep up to 2 GB free at the top of the heap


def get_inference_batch_size(config: Config, device: torch.device) -> int:
    """Return 1 to 64 clouds. A CPU is fastest while the largest activation fits in its cache."""
    elements_per_cloud = config.patches * config.patch_size * 4 * config.point_width
    max_elements = 2**22 if device.type == "cpu" else 2**26
    return min(max(1, max_elements // elements_per_cloud), 64)


# Precision and kernels


def supports_bfloat16(device: torch.device) -> bool:
    """Check for hardware support. Emulated bfloat16 is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    cpu = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))


def resolve_precision(name: str, device: torch.device) -> str:
    """Replace "auto" by "bfloat16" if `device` supports it, and otherwise by "float32"."""
    if name != "auto":
        return name
    return "bfloat16" if supports_bfloat16(device) else "float32"


def is_convolution_faster() -> bool:
    """On AMD CPUs, MKL's `linear` leaves AVX-512 unused, while oneDNN's convolution uses it."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("avx512_f")) and "AMD" in cpu.get("cpu_name", "")


@contextmanager
def optimized_forward(
    device: torch.device, precision: str, compiled: bool = False
) -> Iterator[None]:
    """Run forward passes under autocast at `precision`, on the fastest kernels of `device`."""
    use_bfloat16 = resolve_precision(precision, device) == "bfloat16"
    with ExitStack() as stack:
        # A CUDA graph must not reuse weights that were cast in an earlier step.
        autocast = torch.autocast(device.type, torch.bfloat16, use_bfloat16, cache_enabled=False)
        stack.enter_context(autocast)
        override_kernels = device.type == "cpu" and not compiled  # the compiler selects its own
        if override_kernels and use_bfloat16:
            stack.enter_context(KernelOverride(F.scaled_dot_product_attention, attention_as_matmul))
        elif override_kernels and is_convolution_faster():
            stack.enter_context(KernelOverride(F.linear, linear_as_convolution))
        yield


class KernelOverride(TorchFunctionMode):
    """While active, dispatches calls of the torch function `original` to `replacement`."""

    def __init__(self, original: Kernel, replacement: Kernel):
        super().__init__()
        self.original, self.replacement = original, replacement

    def __torch_function__(
        self,
        function: Kernel,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        if function is self.original:
            function = self.replacement
        return function(*args, **(kwargs or {}))


def attention_as_matmul(
    query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Tensor:
    """Compute attention explicitly: the CPU's fused kernel has a slow bfloat16 backward pass."""
    if args or kwargs or not query.requires_grad:
        return F.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    return (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value


def linear_as_convolution(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` as a 1 by 1 convolution of a channels-last image, which oneDNN runs."""
    out_width, in_width = weight.shape
    if min(in_width, out_width) < 32 or x.numel() < 2**13:  # oneDNN's overhead would dominate
        return F.linear(x, weight, bias)
    image = x.reshape(1, -1, 1, in_width).permute(0, 3, 1, 2)
    y = F.conv2d(image, weight[:, :, None, None], bias)
    return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], out_width)


def capture_cuda_graph(step: TrainStep, device: torch.device) -> TrainStep:
    """Wrap `step` so that it replays as a CUDA graph. Returns it unchanged unless on one GPU.

    The first GRAPH_WARMUP_STEPS calls run eagerly, so that lazy initialisation is not captured.
    """
    if device.type != "cuda" or WORLD_SIZE > 1:
        return step
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    call_count = 0
    static_ids = static_loss = torch.empty(0)  # every replay reads and writes the same memory

    def replay_step(ids: Tensor) -> Tensor:
        nonlocal call_count, static_ids, static_loss
        call_count += 1
        if call_count <= GRAPH_WARMUP_STEPS:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                loss = step(ids)
            torch.cuda.current_stream().wait_stream(stream)
            return loss
        if call_count == GRAPH_WARMUP_STEPS + 1:
            static_ids = ids.clone()
            with torch.cuda.graph(graph, stream=stream):
                static_loss = step(static_ids)
        static_ids.copy_(ids)
        graph.replay()
        return static_loss

    return replay_step


# Distributed training. Each function also works in a single process.


def is_main_process() -> bool:
    return RANK == 0


def wrap_distributed(model: nn.Module) -> nn.Module:
    """Wrap `model` in DistributedDataParallel if there are several processes."""
    return nn.parallel.DistributedDataParallel(model) if WORLD_SIZE > 1 else model


def all_gather[Value](value: Value) -> list[Value]:
    """Return the picklable `value` of every process, in rank order."""
    values = [value] * WORLD_SIZE
    if WORLD_SIZE > 1:
        dist.all_gather_object(values, value)
    return values


def all_reduce_max(*values: int) -> list[int]:
    """Return each value's maximum over the processes, without synchronising with a GPU."""
    maxima = torch.tensor(values, dtype=torch.long)
    if WORLD_SIZE > 1:
        dist.all_reduce(maxima, dist.ReduceOp.MAX)
    return maxima.tolist()


def wait_for_processes() -> None:
    """A barrier that does not synchronise with a GPU."""
    all_reduce_max(0)


def distributed_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    """Apply `function` to `items`, sharded round-robin. Every process gets all results in order."""
    shards = all_gather([function(item) for item in items[RANK::WORLD_SIZE]])
    return [shards[i % WORLD_SIZE][i // WORLD_SIZE] for i in range(len(items))]
