"""The ResNet-18 against timm."""

import json
import pathlib
import tempfile

import jax
import numpy as np
import safetensors.numpy
from absl.testing import parameterized

from examples import resnet

TINY = pathlib.Path(__file__).parents[1] / "data" / "tiny_resnet.safetensors"
CONFIG = {"architecture": "resnet18", "num_classes": 5, "num_features": 16}


class ResNetTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        self.folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        tensors = safetensors.numpy.load_file(TINY)
        self.images, self.logits = tensors.pop("check.images"), tensors.pop("check.logits")
        safetensors.numpy.save_file(tensors, self.folder / "model.safetensors")

    def load(self, config):
        (self.folder / "config.json").write_text(json.dumps(config))
        return resnet.load(str(self.folder))

    def test_the_logits_are_those_of_timm(self):
        model, variables = self.load(CONFIG)
        logits = jax.jit(model.apply)(variables, resnet.normalize(self.images))
        np.testing.assert_allclose(logits, self.logits, atol=1e-5)

    @parameterized.parameters(
        ({"architecture": "resnet50"}, "architecture='resnet50'"),
        ({"num_classes": 6}, r"fc\.bias has the shape \(5,\)"),
    )
    def test_another_model_is_refused_by_cause(self, change, message):
        with self.assertRaisesRegex(ValueError, message):
            self.load(CONFIG | change)
