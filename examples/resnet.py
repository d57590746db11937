"""ResNet-18 in plain Flax, and its weights from timm. Nothing here knows of quantization."""

import functools
import json
import pathlib
import re
from typing import Any

import flax.linen as nn
import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import traverse_util
from jax import Array
from jax.typing import ArrayLike

DEFAULT_MODEL = "timm/resnet18.a1_in1k"
FILES = ("config.json", "model.safetensors")
IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)
IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)
Variables = dict[str, Any]


def normalize(images: ArrayLike) -> Array:
    """The model's input, from RGB images `[..., 3]` with values from 0 to 255."""
    return (jnp.asarray(images, jnp.float32) / 255 - IMAGENET_MEAN) / IMAGENET_STD


def conv(name: str, features: int, size: int, stride: int = 1) -> nn.Conv:
    # With a stride, "SAME" pads only one side. PyTorch pads both.
    return nn.Conv(features, (size, size), stride, padding=size // 2, use_bias=False, name=name)


def batch_norm(name: str, train: bool) -> nn.BatchNorm:
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, name=name)


class Block(nn.Module):
    """Two 3×3 convolutions beside a shortcut, which is a 1×1 one if the shape changes."""

    features: int
    stride: int

    @nn.compact
    def __call__(self, x: Array, train: bool) -> Array:
        norm = functools.partial(batch_norm, train=train)
        y = nn.relu(norm("bn1")(conv("conv1", self.features, 3, self.stride)(x)))
        y = norm("bn2")(conv("conv2", self.features, 3)(y))
        if self.stride > 1:
            x = norm("downsample_1")(conv("downsample_0", self.features, 1, self.stride)(x))
        return nn.relu(x + y)


class ResNet18(nn.Module):
    """Logits `[batch, classes]` for normalized images `[batch, height, width, 3]`."""

    classes: int = 1000
    width: int = 64

    @nn.compact
    def __call__(self, x: Array, train: bool = False) -> Array:
        x = nn.relu(batch_norm("bn1", train)(conv("conv1", self.width, 7, stride=2)(x)))
        x = nn.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for stage, stride in enumerate((1, 2, 2, 2)):
            features = self.width * 2**stage
            x = Block(features, stride, name=f"layer{stage + 1}_0")(x, train)
            x = Block(features, 1, name=f"layer{stage + 1}_1")(x, train)
        return nn.Dense(self.classes, name="fc")(x.mean(axis=(1, 2)))


_TORCH_NAMES = {
    "kernel": "weight",
    "scale": "weight",
    "bias": "bias",
    "mean": "running_mean",
    "var": "running_var",
}
_KERNEL_AXES = {2: (1, 0), 4: (2, 3, 1, 0)}  # PyTorch's kernels start with [outputs, inputs].


def to_variables(model: ResNet18, tensors: dict[str, np.ndarray]) -> Variables:
    """The model's float32 variables, from tensors with the names and layouts of timm."""

    def find(path: tuple[str, ...], like: jax.ShapeDtypeStruct) -> Array:
        _, *modules, leaf = path
        key = ".".join([*modules, _TORCH_NAMES[leaf]])
        key = re.sub(r"_(\d)", r".\1", key)
        if key not in tensors:
            raise ValueError(f"The checkpoint has no tensor {key}.")
        tensor = tensors[key].transpose(_KERNEL_AXES.get(tensors[key].ndim))
        if tensor.shape != like.shape:
            raise ValueError(f"{key} has the shape {tensors[key].shape}, unlike a ResNet-18's.")
        return jnp.asarray(tensor, jnp.float32)

    shapes = jax.eval_shape(model.init, jax.random.key(0), jnp.zeros((1, 32, 32, 3)))
    return traverse_util.path_aware_map(find, shapes)


def load(name: str = DEFAULT_MODEL) -> tuple[ResNet18, Variables]:
    """The model and its variables, from a folder or by a name on Hugging Face."""
    folder = pathlib.Path(name)
    if not folder.is_dir():
        folder = pathlib.Path(huggingface_hub.snapshot_download(name, allow_patterns=list(FILES)))
    if missing := [file for file in FILES if not (folder / file).is_file()]:
        raise ValueError(f"{name} has no {' and no '.join(missing)}.")
    config = json.loads((folder / "config.json").read_bytes())
    if (architecture := config.get("architecture")) != "resnet18":
        raise ValueError(f"{name} has architecture={architecture!r}; this needs timm's 'resnet18'.")
    # The last of the four stages is eight times as wide as the first.
    model = ResNet18(config.get("num_classes", 1000), config.get("num_features", 512) // 8)
    return model, to_variables(model, safetensors.numpy.load_file(folder / "model.safetensors"))
