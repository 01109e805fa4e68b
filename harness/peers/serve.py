"""Prepares one measurement on the GPU, prints "ready", waits for a line of input, and prints its figures as JSON.

zoo minilm batch=3 seq=77    PyTorch's fixed-shape graph, at the optimal shape with these sizes changed
field sd15 height=128        the same for a model of the field suite
ceilings                     the card's best rates on a large fp16 product and on a large copy
"""

import argparse
import json
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch._inductor.async_compile import shutdown_compile_workers

from harness.models.field.architectures import BY_NAME
from harness.models.zoo import WORKLOADS

from . import clock
from .pytorch import Call, Replay, size, torch_peer

Measure = Callable[[], dict[str, Any]]
NAME = f"PyTorch {torch.__version__.partition('+')[0]}"


def warmed(call: Call, args: argparse.Namespace, compiled: bool = True) -> Measure:
    for _ in range(4):
        call()
    return lambda: {"peer": NAME, "peer_us": clock.median(call, args), "peer_compiled": compiled}


def zoo(args: argparse.Namespace) -> Measure:
    w = WORKLOADS[args.name]
    torch.backends.cudnn.allow_tf32 = False
    bind = torch_peer(w, "fixed", torch.float if args.fp32 else torch.half)
    # The seed of an export's first test set.
    return warmed(bind(w.draw({**w.at("opt"), **dict(args.sizes)}, seed=1)), args)


def for_cudnn(net: nn.Module) -> nn.Module:
    torch.backends.cudnn.benchmark = True
    for layer in net.half().modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            layer.to(memory_format=torch.channels_last)
        elif isinstance(layer, nn.Conv3d | nn.ConvTranspose3d):
            layer.to(memory_format=torch.channels_last_3d)
        elif isinstance(layer, nn.RNNBase):
            layer.flatten_parameters()
        elif type(layer).__name__ == "Detect":
            layer.dynamic, layer.shape = False, None  # YOLO's anchors are made once for a shape.
    return net


def field(args: argparse.Namespace) -> Measure:
    model = BY_NAME[args.name]
    net, drawn = for_cudnn(model.make("cuda")), model.draw(dict(args.sizes), "cuda", torch.half)
    torch.cuda.empty_cache()
    inputs = [x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 and x.shape[1] < 5 else x for x in drawn]
    torch._dynamo.config.recompile_limit = 256

    def recorded(compiled: bool) -> Measure:
        graph = Replay(torch.compile(net, dynamic=False, options={"freezing": True}) if compiled else net)
        return warmed(lambda: (graph(*inputs), torch.cuda.synchronize()), args, compiled)

    try:
        return recorded(model.compile)
    except torch._dynamo.exc.TorchDynamoException:
        traceback.print_exc()
        return recorded(compiled=False)


def ceilings(_args: argparse.Namespace) -> Measure:
    side, length, repeats = 8192, 2**30, 5
    a, b, c = (torch.randn(side, side).half().cuda() for _ in range(3))
    source, target = (torch.ones(length // 4).cuda() for _ in range(2))

    def best(work: Callable[[], object]) -> float:
        def several() -> None:
            for _ in range(repeats):
                work()
            torch.cuda.synchronize()

        return min(clock.microseconds(several) for _ in range(20)) / repeats

    return lambda: {
        "bandwidth": 2 * length / best(lambda: target.copy_(source)) / 1e3,
        "tflops": 2 * side**3 / best(lambda: torch.mm(a, b, out=c)) / 1e6,
    }


@torch.no_grad()
def main() -> None:
    kinds = {"zoo": zoo, "field": field, "ceilings": ceilings}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("name", nargs="?")
    parser.add_argument("sizes", nargs="*", type=size, metavar="NAME=SIZE")
    parser.add_argument("--fp32", action="store_true", help="exact fp32 instead of fp16, for the zoo")
    clock.add_flags(parser)
    args = parser.parse_args()
    measure = kinds[args.kind](args)
    torch.cuda.empty_cache()  # cuDNN's search leaves gigabytes behind.
    shutdown_compile_workers()
    print("\nready", flush=True)
    sys.stdin.readline()
    print(json.dumps(measure()), flush=True)
    os._exit(0)  # Every other command is paused until this one has ended.


if __name__ == "__main__":
    main()
