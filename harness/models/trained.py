"""Exports a trained model with real inputs and onnxruntime's outputs, in ONNX's test layout. It needs Hugging Face.

trained.py NAME DIR

resnet50   timm's, as int8 QDQ, on the photographs that come with scikit-image and ultralytics
minilm     all-MiniLM-L6-v2, on passages of Python's language reference
smollm2    SmolLM2-135M-Instruct on the same text; its output is the loss of each next token
"""

import argparse
import shutil
import tempfile
from collections.abc import Callable
from importlib.resources import files
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import onnx
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.layout import write_profile, write_set

from .field.quantise import Feed, int8, reference
from .field.spec import Call
from .generation import CHAT
from .real import SOURCES, download

PHOTOGRAPHS = {
    "skimage": [
        f"data/{name}" for name in ("astronaut.png", "chelsea.png", "coffee.png", "motorcycle_left.png", "rocket.jpg")
    ],
    "ultralytics": ["assets/bus.jpg", "assets/zidane.jpg"],
}


def passages(tokenizer: str, rows: int, length: int) -> Any:
    """The starts of the longest topics."""
    texts = sorted({" ".join(text.split()) for text in topics.values()}, key=lambda text: (-len(text), text))
    encode: Any = AutoTokenizer.from_pretrained(tokenizer)
    return encode(texts[:rows], max_length=length, truncation=True, padding=True, return_tensors="np")


def resnet50(model: Path) -> Feed:
    import timm
    from PIL import Image

    net = timm.create_model("resnet50", checkpoint_path=download("resnet50")).eval()
    prepare = timm.data.create_transform(224, interpolation="bicubic", crop_pct=0.95)
    paths = [str(files(package) / name) for package, names in PHOTOGRAPHS.items() for name in names]
    images = torch.stack([prepare(Image.open(path).convert("RGB")) for path in paths])
    with tempfile.TemporaryDirectory() as folder:
        torch.onnx.export(net, (images,), plain := Path(folder, "model.onnx"), dynamo=False, input_names=["image"])
        int8(plain, model, feed := {"image": images.numpy()})
    return feed


def minilm(model: Path) -> Feed:
    shutil.copyfile(download("minilm"), model)
    encoded = passages(SOURCES["minilm"][0], 64, 128)
    return {port.name: encoded[port.name] for port in onnx.load(model).graph.input}


def smollm2(model: Path) -> Feed:
    def losses(net: Any, ids: torch.Tensor) -> torch.Tensor:
        scores = net(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[:, :-1].log_softmax(-1)
        return -scores.gather(-1, ids[:, 1:, None])[..., 0]

    ids, net = passages(CHAT, 8, 512)["input_ids"], Call(AutoModelForCausalLM.from_pretrained(CHAT).float(), losses)
    ports: Any = {"input_names": ["ids"], "dynamic_axes": {"ids": {0: "batch", 1: "seq"}}}
    torch.onnx.export(net.eval(), (torch.tensor(ids[:2, :19]),), model, dynamo=False, **ports)
    return {"ids": ids}


MODELS: dict[str, Callable[[Path], Feed]] = {export.__name__: export for export in (resnet50, minilm, smollm2)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("dir", type=Path)
    args = parser.parse_args()
    args.dir.mkdir(parents=True, exist_ok=True)
    feed = MODELS[args.name](model := args.dir / "model.onnx")
    write_set(args.dir, 0, feed, {onnx.load(model).graph.output[0].name: reference(model, feed)[0]})
    shapes = {name: dict.fromkeys(("min", "opt", "max"), array.shape) for name, array in feed.items()}
    write_profile(args.dir, {"shapes": shapes})
