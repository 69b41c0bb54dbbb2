"""The GPU's kernel: what its PTX holds, what it promises about alignment, and what only a GPU can show."""

import re

import pytest
import torch
from torch.testing import assert_close

from torchhw import InputError
from torchhw.optim import GD, Adam, AdamW, RuleOptimizer
from torchhw.optim.engine.tensors import Precision

tl = pytest.importorskip("triton.language")
gpu_step = pytest.importorskip("torchhw.optim.engine.gpu")
TILE = gpu_step.TILE
DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64)


def backend_of(optimizer):
    ((bucket, _),) = optimizer._stepper.plans[0].buckets
    return bucket.backend


def ptx(source, architecture):
    from triton.backends.compiler import GPUTarget

    return gpu_step.compile_kernel(source, GPUTarget("cuda", architecture, 32)).asm["ptx"]


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize(
    ("dtype", "options"), [(torch.float32, {}), (torch.bfloat16, {"max_grad_norm": 1.0, "ema": 0.9})]
)
def test_it_compiles_to_wide_rounded_code_without_local_memory(make, drive, architecture, dtype, options):
    optimizer = make([x := torch.ones(1, dtype=dtype)], lr=0.1, backend="triton", **options)
    drive(optimizer, steps=1)
    program = backend_of(optimizer).program
    code = ptx(gpu_step.step_source(program, Precision.of(x, x)), architecture)
    # A thread takes eight numbers of each tensor in its block, which are 128 bits in half precision.
    words = {
        node: 2 if x.itemsize == 4 or (node.op == "state" and node.bits == 32) else 1
        for node in program.tensors
    }
    assert len(re.findall(r"ld\.global\S*\.v4\.b32", code)) == sum(words.values())
    assert len(re.findall(r"st\.global\S*\.v4\.b32", code)) == sum(words[node] for node in program.changes)
    assert not re.search(r"\.local|\.approx|div\.full|\.ftz", code)
    assert ".v4.b32" in ptx(gpu_step.squares_source(program, Precision.of(x, x)), architecture)


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("bits", [16, 8])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_fewer_bits_compile_without_local_memory(drive, architecture, bits, dtype):
    optimizer = AdamW([x := torch.ones(1, dtype=dtype)], backend="triton", state_bits=bits)
    drive(optimizer, steps=1)
    code = ptx(gpu_step.step_source(backend_of(optimizer).program, Precision.of(x, x)), architecture)
    assert re.search(r"ld\.global\S*\.v[24]\.b32", code)
    assert not re.search(r"\.local|\.approx|div\.full|\.ftz", code)


@pytest.mark.parametrize("misaligned", ["parameter", "gradient", "state", None])
def test_alignment_is_promised_only_where_it_holds(monkeypatch, misaligned):
    """The interpreter ignores the hint, so this listens for it."""
    promised = []

    def tensor(name):
        return torch.ones(TILE + 9)[1:] if name == misaligned else torch.ones(TILE + 8)

    def promise(pointer, multiple):
        promised.append(int(pointer.handle.data.item()) % multiple)
        return pointer

    x = tensor("parameter")
    x.grad = tensor("gradient")
    optimizer = Adam([x], backend="triton")
    optimizer.state[x]["exp_avg"] = tensor("state")
    optimizer.step()
    kernel = gpu_step._kernel(
        gpu_step.step_source, backend_of(optimizer).program, Precision.of(x, x), x.device
    )
    listening = type("Listening", (), {"__getattr__": lambda _, name: getattr(tl, name)})()
    listening.multiple_of = promise
    monkeypatch.setitem(kernel.fn.__globals__, "language", tl)  # the interpreter looks for it
    monkeypatch.setitem(kernel.fn.__globals__, "tl", listening)
    optimizer.step()
    assert promised == ([] if misaligned else [0] * 7)  # Adam's four loads and three stores


def test_a_step_is_one_launch_and_nothing_new_is_compiled(monkeypatch, drive):
    launches = []
    drive(Adam([torch.ones(3)], backend="triton"), steps=1)
    monkeypatch.setattr(
        gpu_step.triton_private.InterpretedFunction, "run", lambda *_, **__: launches.append(1)
    )
    compiled = gpu_step._kernel.cache_info().misses
    optimizer = Adam([torch.ones(size) for size in (5, 3 * TILE, 1)], lr=0.5, backend="triton")
    drive(optimizer, steps=2)
    assert (len(launches), gpu_step._kernel.cache_info().misses) == (2, compiled)


def on_both(cuda, make, **options):
    sizes = (3 * TILE + 3, 2 * TILE, 7)
    return [
        make(
            [torch.ones(n + 1, dtype=dtype, device=at)[n % 2 :] for dtype in DTYPES for n in sizes], **options
        )
        for at in ("cpu", cuda)
    ]


def test_a_gpu_equals_the_cpu_bit_for_bit(cuda, make, drive):
    on_cpu, on_gpu = on_both(cuda, make, lr=0.1, weight_decay=0.1, ema=0.9)
    assert_close(drive(on_gpu, 8), drive(on_cpu, 8), check_device=False, rtol=0, atol=0)


class Signed(RuleOptimizer):
    @staticmethod
    def rule(x, g, *, lr):
        return x - lr * torch.where(g > 0, 1.0, -1.0)


@pytest.mark.parametrize("kind", [AdamW, Signed])
@pytest.mark.parametrize("backend", ["auto", "tensor"])
def test_only_the_first_step_waits(cuda, kind, backend):
    with torch.device(cuda):
        params = [torch.ones(5, 3, dtype=dtype) for dtype in DTYPES]
        optimizer = kind(params, lr=torch.tensor(0.1), max_grad_norm=1.0, ema=0.9, backend=backend)
        sparse = torch.ones(5, 3).to_sparse(1)
        try:
            for step in range(3):
                torch.cuda.set_sync_debug_mode("error" if step else "default")  # the first checks the kernel
                for param in params:
                    param.grad = sparse if param.dtype == torch.float32 else torch.ones_like(param)
                optimizer.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(param.real.max() < 1 for param in params)


def test_an_adam_step_is_one_kernel_and_allocates_nothing(cuda, drive):
    optimizer = Adam([torch.ones(size, device=cuda) for size in range(1, 5000, 10)])
    drive(optimizer, steps=1)
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        optimizer.step()
        torch.cuda.synchronize()
    assert [each.name for each in profile.events() if each.device_type.name == "CUDA"] == ["torchhw_kernel"]
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations


@pytest.mark.parametrize("others", [0, 2000], ids=["a small table", "a pinned one"])
def test_the_host_may_run_far_ahead_on_any_stream(cuda, others):
    """Each step has other addresses, and all are queued before the first can start."""
    x = torch.zeros(TILE + 1, device=cuda)
    gradients = [torch.full_like(x, size) for size in range(50)]
    params = [x, *(torch.zeros(1, device=cuda) for _ in range(others))]
    for param in params:
        param.grad = torch.zeros_like(param)
    optimizer = GD(params, lr=1.0)
    optimizer.step()
    for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            optimizer.step()
            x.zero_()
            torch.cuda._sleep(4_000_000_000)  # cycles
            for x.grad in gradients:
                optimizer.step()
        assert not stream.query()
        stream.synchronize()
        assert (x == -sum(range(50))).all()


def test_more_elements_than_an_int32_counts(cuda):
    if torch.cuda.mem_get_info()[0] < 20e9:
        pytest.skip("needs 20 GB")
    x = torch.zeros(2**31 + 5, device=cuda)
    x.grad = torch.ones_like(x)
    GD([x], lr=1.0).step()
    assert tuple(map(float, x.aminmax())) == (-1, -1)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_graph_capture_is_refused(cuda, drive):
    optimizer = Adam([torch.ones(3, device=cuda)])
    drive(optimizer)
    with pytest.raises(InputError, match="CUDA graph"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
