"""Classify a photograph with ViT, whose 197 tokens fill no tile, and compare with stock PyTorch.

python examples/classify_image.py [IMAGE]
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from comparison import OnlyKernels, relative_error, require
from PIL import Image, ImageOps
from transformers import AutoModelForImageClassification

import nki_kernels.torch as nkt

MODEL = "google/vit-base-patch16-224"


def read_pixels(path: Path | None) -> torch.Tensor:
    """The image as this model was trained on it: 224 x 224, from -1 to 1."""
    if path is None:
        import matplotlib

        path = Path(matplotlib.get_data_path(), "sample_data", "grace_hopper.jpg")
    try:
        image = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    except OSError as error:
        raise SystemExit(f"can't read an image from {path}: {error}") from None
    pixels = np.array(image.resize((224, 224), Image.Resampling.BILINEAR))
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1


@torch.no_grad()
def main(path: Path | None) -> None:
    pixels = read_pixels(path)
    model = AutoModelForImageClassification.from_pretrained(MODEL, dtype=torch.float32)
    stock = model(pixels).logits[0]
    nkt.use_kernels(model)
    with OnlyKernels(), nkt.profile() as launches:
        logits = model(pixels).logits[0]

    best = logits.softmax(0).topk(5)
    for share, label in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        print(f"{share:6.1%}  {model.config.id2label[label]}")
    print(launches)
    error = relative_error(logits, stock)
    require(error < 1e-3, f"the logits are within 1e-3 of stock PyTorch's ({error:.1e})")
    require(torch.equal(best.indices, stock.topk(5).indices), "the top five classes are the same")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, help="default: matplotlib's sample photo")
    main(parser.parse_args().image)
