"""The memory figures of the docs. Models are compiled, not run."""

import flax.linen as nn
import jax
from absl.testing import parameterized

import qscale
from benchmarks.models import backward_reads, blocks, stack, temporaries
from tests.ops.test_product import matmul
from tests.reference import normal

IMAGES = 64, 32, 32, 64


class MemoryTest(parameterized.TestCase):
    @parameterized.parameters(("w8a8", 45), ("w4a4", 26), ("binary", 12))
    def test_an_mlps_backward_pass_reads_codes(self, config, limit):
        self.assertLessEqual(backward_reads(stack(config, 1024, 8), (4096, 1024)), limit)

    def test_a_conv_nets_backward_pass_reads_codes(self):
        self.assertLessEqual(backward_reads(stack("w8a8", 64, 6, conv=True), IMAGES), 28)

    @parameterized.parameters(
        ("w8a8g8", 8),
        ("w4a8", 8),
        ("fp8", 8),
        ("fp8_static", 9),
        ("mxfp8", 8.25),
        ("mxfp4", 4.25),
        ("nvfp4", 4.5),
        ("bitnet", 8),
    )
    def test_every_preset_saves_its_formats_bits(self, config, bits):
        x, w = normal(512, 512), normal(512, 512)
        saved = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(matmul(config), x, w)[1]))
        size = sum(leaf.size * leaf.dtype.itemsize for leaf in saved)
        self.assertLessEqual(8 * size / (x.size + w.size), bits + 0.1)

    @parameterized.parameters(
        ((2048, 512), 8, 0.3),
        (IMAGES, 6, 0.4),
    )
    def test_a_compiled_step_really_drops_the_floats(self, shape, depth, share):
        measure = lambda config: temporaries(stack(config, shape[-1], depth, len(shape) > 2), shape)
        self.assertLessEqual(max(measure("w8a8"), measure("w8a8g8")), share * measure(None))

    def test_checkpoint_takes_under_half_of_remats_memory(self):
        ours, remat = (temporaries(blocks(f), (2048, 256)) for f in (qscale.checkpoint, nn.remat))
        self.assertLessEqual(ours, 0.45 * remat)
