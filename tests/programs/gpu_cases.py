"""Queues GPU work of many kinds, and reports how far each gets while the gate is shut, briefly open, and shut again.

Without FREERIDE_PAGE it only reports the results. Events show the progress, since they pass no gate.
"""

import ctypes
import json
import os
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import cupy
import cupyx
import numpy
import torch

from freeride.bus.page import Page
from freeride.system import cuda

CHUNKS = 24
page = Page(Path(os.environ["FREERIDE_PAGE"])) if "FREERIDE_PAGE" in os.environ else None


def set_gate(is_open):
    if page:
        page.close()
        if is_open:
            page.open(page.epoch, 10**12)
            page.announce()


def in_chunks(chunk, streams=(None,), external=False):
    events = []
    for index in range(CHUNKS):
        with torch.cuda.stream(streams[index % len(streams)]):
            chunk(index)
            events.append(torch.cuda.Event(external=external))
            events[-1].record()
    return events


def matrix_chunk(dtype, side):
    left = torch.randn(side, side, device="cuda", dtype=dtype)
    outs = torch.zeros(3, side, side, device="cuda", dtype=dtype)
    return lambda index: torch.mm(left, left, out=outs[index % 3]), outs


def cublas():
    chunk, outs = matrix_chunk(torch.bfloat16, 8192)
    return lambda: in_chunks(chunk), lambda: outs


def cudnn():
    images, weights = torch.randn(64, 256, 56, 56, device="cuda"), torch.randn(256, 256, 3, 3, device="cuda")
    outs = {}
    return lambda: in_chunks(lambda _: outs.update(last=torch.conv2d(images, weights))), lambda: outs["last"]


def streams():
    chunk, outs = matrix_chunk(torch.float32, 3072)
    several = [torch.cuda.Stream() for _ in range(3)]
    return lambda: in_chunks(chunk, several), lambda: outs


def graph():
    chunk, outs = matrix_chunk(torch.bfloat16, 8192)
    chunk(0)
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        events = in_chunks(chunk, external=True)
    return lambda: captured.replay() or events, lambda: outs


def updated_graph():
    """Captured again, with other memory, and updated, as XLA does. Its kernels report their progress themselves."""
    source = """extern "C" __global__ void spin(float *out, int *done) {
        float x = threadIdx.x;
        for (int i = 0; i < 400000; i++) x = x * 0.999f + 1;
        out[threadIdx.x] = x;
        *done = 1;
    }"""
    kernel, stream = cupy.RawKernel(source, "spin"), cupy.cuda.Stream(non_blocking=True)
    done, outs, graphs = cupyx.zeros_pinned(CHUNKS, "int32"), cupy.zeros((2, 64), "float32"), []
    for out in outs:
        with stream:
            stream.begin_capture()
            for index in range(CHUNKS):
                kernel((1,), (64,), (out, numpy.uint64(done[index:].ctypes.data)))
            graphs.append(stream.end_capture())
        for _ in range(4):  # between the captures, the gate learns the kernel's length
            kernel((1,), (64,), (outs[0], numpy.uint64(done.ctypes.data)))
            cupy.cuda.Device().synchronize()
    handles = ctypes.c_void_p(graphs[0].graphExec), ctypes.c_void_p(graphs[1].graph)
    cuda.call("cuGraphExecUpdate_v2", *handles, ctypes.create_string_buffer(64))

    def queue_work():
        done[:] = 0
        graphs[0].launch(stream)
        return [SimpleNamespace(query=lambda index=index: bool(done[index])) for index in range(CHUNKS)]

    return queue_work, lambda: torch.as_tensor(outs[1].get())


def conditional_graph():
    """Each chunk is the body of an `if` node."""
    from cuda.bindings import driver

    def checked(error, *results):
        assert not error, error
        return results

    chunk, outs = matrix_chunk(torch.bfloat16, 8192)
    body_stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(body_stream):
        chunk(0)
    (context,) = checked(*driver.cuCtxGetCurrent())

    def if_true(index):
        stream = torch.cuda.current_stream().cuda_stream
        _, _, graph, earlier, _, count = checked(*driver.cuStreamGetCaptureInfo(stream))
        node = driver.CUgraphNodeParams()
        node.type = driver.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        (node.conditional.handle,) = checked(*driver.cuGraphConditionalHandleCreate(graph, context, 1, 1))
        node.conditional.type = driver.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_IF
        node.conditional.size, node.conditional.ctx = 1, context
        (added,) = checked(*driver.cuGraphAddNode(graph, earlier, None, count, node))
        checked(*driver.cuStreamUpdateCaptureDependencies(stream, [added], None, 1, 1))
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        body = node.conditional.phGraph_out[0]
        checked(*driver.cuStreamBeginCaptureToGraph(body_stream.cuda_stream, body, None, None, 0, relaxed))
        with torch.cuda.stream(body_stream):
            chunk(index)
        checked(*driver.cuStreamEndCapture(body_stream.cuda_stream))

    with torch.cuda.graph(captured):
        events = in_chunks(if_true, external=True)
    outs.zero_()
    return lambda: captured.replay() or events, lambda: outs


def peer_copies():
    source = cupy.arange(2**29, dtype="int32")
    target, stream = cupy.zeros_like(source), 0
    chunk = lambda _: cupy.cuda.runtime.memcpyPeerAsync(target.data.ptr, 0, source.data.ptr, 0, source.nbytes, stream)  # noqa: E731
    return lambda: in_chunks(chunk), lambda: torch.as_tensor(int(target.sum(dtype="int64")))


def compiled():
    values, outs = torch.randn(2**28, device="cuda"), {}
    function = torch.compile(lambda x: (x.sin() * x.cos()).tanh() + 1)
    return lambda: in_chunks(lambda _: outs.update(last=function(values))), lambda: outs["last"]


def cupy_kernel(cooperative=False):
    source = """extern "C" __global__ void spin(float *out) {
        float x = threadIdx.x;
        for (int i = 0; i < 400000; i++) x = x * 0.999f + 1;
        out[threadIdx.x] = x;
    }"""
    kernel, out = cupy.RawKernel(source, "spin", enable_cooperative_groups=cooperative), cupy.zeros(64, "float32")
    return lambda: in_chunks(lambda _: kernel((1,), (64,), (out,))), lambda: torch.as_tensor(out.get())


def cooperative():
    return cupy_kernel(cooperative=True)


def copies():
    on_host = torch.arange(2**24 + 3, dtype=torch.float32).pin_memory()
    on_gpu = torch.zeros_like(on_host, device="cuda")
    return lambda: in_chunks(lambda _: on_gpu.copy_(on_host, non_blocking=True)), lambda: on_gpu


def fills():
    memory = cupy.zeros(2**31 + 5, "uint8")
    chunk = lambda index: memory.data.memset_async(index, memory.nbytes)  # noqa: E731
    return lambda: in_chunks(chunk), lambda: torch.as_tensor(int(memory.sum(dtype="int64")))


def observe(case):
    torch.manual_seed(0)
    set_gate(True)
    queue_work, result = case()
    whole_s = float("inf")
    for _ in range(4):
        torch.cuda.synchronize()
        start_s = time.perf_counter()
        queue_work()
        torch.cuda.synchronize()
        whole_s = min(whole_s, time.perf_counter() - start_s)
    set_gate(False)
    events, finished = queue_work(), []
    for open_s in (0, whole_s / 3, 0) if page else ():
        set_gate(bool(open_s))
        time.sleep(open_s)
        set_gate(False)
        time.sleep(0.1)
        finished.append(sum(event.query() for event in events))
    set_gate(True)
    torch.cuda.synchronize()
    return {"finished": finished, "chunks": CHUNKS, "result": result().double().abs().sum().item()}


for name in sys.argv[1:]:
    try:
        print(json.dumps({name: observe(globals()[name])}), flush=True)
    except Exception:
        print(json.dumps({name: {"error": traceback.format_exc()}}), flush=True)
