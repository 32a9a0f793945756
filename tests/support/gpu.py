"""Watching and delaying the work that a call puts on the GPU."""

import ctypes

import torch

_KERNEL_NODE = 0


class _KernelNodeParams(ctypes.Structure):
    """The driver's CUDA_KERNEL_NODE_PARAMS_v2."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("other_pointers", ctypes.c_void_p * 4),
    )


def captured(call):
    """A CUDA graph of the call. Capture fails if the call synchronises."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call()
    return graph


def launches(call):
    """The number of thread blocks in each kernel that the call would launch, and None for a copy or a fill.

    This reads a graph while it is being captured. A profiler starts slowly, and cannot run under compute-sanitizer.
    """
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        call()
        graph, count = _graph_under_capture(), ctypes.c_size_t()
        driver("cuGraphGetNodes", graph, None, ctypes.byref(count))
        nodes = (ctypes.c_void_p * count.value)()
        if count.value:
            driver("cuGraphGetNodes", graph, nodes, ctypes.byref(count))
        return [_thread_blocks(ctypes.c_void_p(node)) for node in nodes]


def programmatic_edges(call):
    """For each edge of the call's graph, whether the later kernel may start before the earlier one has ended."""
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        call()
        graph, count = _graph_under_capture(), ctypes.c_size_t(64)
        sources, targets, data = (ctypes.c_void_p * 64)(), (ctypes.c_void_p * 64)(), (ctypes.c_uint8 * 8 * 64)()
        driver("cuGraphGetEdges_v2", graph, sources, targets, data, ctypes.byref(count))
        return [edge[2] != 0 for edge in data[: count.value]]  # The `type` of a CUgraphEdgeData.


def allocations(call):
    """How many times the call asks torch for GPU memory."""
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    call()
    return torch.cuda.memory_stats()["allocation.all.allocated"] - before


def stall():
    """Hold the current stream for about two milliseconds, so that the next few launches run back to back."""
    torch.cuda._sleep(3_000_000)


def poison_shared_memory():
    """Leave NaNs in every SM's shared memory, for the next kernel: a large GEMM stages its operands there."""
    nans = torch.full((4096, 4096), -1, dtype=torch.int16, device="cuda").view(torch.bfloat16)
    torch.mm(nans, nans)


def _graph_under_capture():
    stream, status, graph = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream), ctypes.c_int(), ctypes.c_void_p()
    driver("cuStreamGetCaptureInfo_v3", stream, ctypes.byref(status), None, ctypes.byref(graph), None, None, None)
    return graph


def _thread_blocks(node):
    kind, params = ctypes.c_int(), _KernelNodeParams()
    driver("cuGraphNodeGetType", node, ctypes.byref(kind))
    if kind.value != _KERNEL_NODE:
        return None
    driver("cuGraphKernelNodeGetParams_v2", node, ctypes.byref(params))
    return params.grid[0] * params.grid[1] * params.grid[2]


def driver(name, *arguments):
    status = getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments)
    assert status == 0, f"{name} returned CUDA error {status}"
