"""The parts of `xformers.components` and `xformers.sparse` that users also take one by one."""

import math

import pytest
import torch
from torch import distributed
from torch.nn import functional

from xformers import components, ops, sparse
from xformers.components import attention, feedforward, positional_embedding
from xformers.components.attention import attention_patterns, feature_maps, utils
from xformers.components.attention.fourier_mix import FourierMix
from xformers.components.feedforward.mixture_of_experts import GateConfig
from xformers.components.simplicial_embedding import SimplicialEmbedding
from xformers.factory.hydra_helper import import_xformer_config_schema
from xformers.factory.weight_init import get_weight_init_fn, xFormerWeightInit
from xformers.helpers.test_utils import init_torch_distributed_local

X = torch.randn(2, 16, 8, generator=torch.Generator().manual_seed(0))
EARLIER = torch.ones(4, 4).tril().bool()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_an_attention_mask():
    causal = attention.AttentionMask.make_causal(4)
    assert causal.is_causal and torch.equal(causal.to_bool()[0], EARLIER)
    assert torch.equal(causal.make_crop(2, 3).to_bool()[0], EARLIER[:2, :3])
    later = attention.AttentionMask.from_multiplicative(EARLIER.T.float())
    both = (causal + later).to(dtype=torch.float16)
    assert torch.equal(both.values[0], torch.eye(4).half().log())


def test_a_mask_turns_sparse_at_the_threshold():
    count = round(100 * attention._DENSITY_THRESHOLD)
    at, over = (torch.arange(100).view(10, 10) < n for n in (count, count + 1))
    assert isinstance(attention.maybe_sparsify(at), attention.core.SparseCS)
    assert isinstance(attention.maybe_sparsify(over), attention.AttentionMask)


def test_padding_joins_a_mask_for_each_head():
    padding = torch.tensor([[1, 1, 0, 0], [1, 1, 1, 0]]).bool()
    by_head = padding[[0, 0, 0, 1, 1, 1], None]
    assert torch.equal(utils.reshape_key_padding_mask(padding, 6), by_head)
    for mask, merged in [
        (None, by_head.expand(6, 4, 4)),
        (EARLIER, by_head & EARLIER),
        (EARLIER.float().log(), (by_head & EARLIER).float().log()),
    ]:
        assert torch.equal(utils.maybe_merge_masks(mask, padding, 2, 4, num_heads=3), merged)


@pytest.mark.parametrize("original", [False, True])
def test_the_iterated_inverse(original):
    matrix = (3 * torch.eye(8) + X[:, :8] / 4).softmax(-1)
    inverse = utils.iterative_pinv(matrix, n_iter=10, pinverse_original_init=original)
    torch.testing.assert_close(inverse, matrix.inverse(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "kind"), [("sm_orf", feature_maps.SMOrf), ("sm_hyp", feature_maps.SMHyperbolic)]
)
def test_random_features_estimate_the_softmax_kernel(name, kind):
    x = X / 4
    features = kind(dim_features=512)(x)
    estimate, truth = features @ features.mT, (x @ x.mT / math.sqrt(8)).exp()
    shares = [kernel / kernel.sum(-1, keepdim=True) for kernel in (estimate, truth)]
    torch.testing.assert_close(*shares, atol=0, rtol=0.15)
    favor = attention.FavorAttention(dim_head=8, feature_map_type=feature_maps.FeatureMapType(name))
    assert isinstance(favor.feature_map, kind)


def test_uniform_features_have_unit_rows():
    uniform = feature_maps.NormDistribution.Uniform
    rows = feature_maps.SMReg._get_random_ortho_matrix(2, 8, X.device, uniform)
    torch.testing.assert_close(rows @ rows.mT, torch.eye(8).expand(2, 8, 8))


def test_mixers():
    torch.testing.assert_close(FourierMix(0.0)(X), torch.fft.fft2(X).real)
    exact = attention.OrthoFormerAttention(0.0, num_landmarks=16)
    torch.testing.assert_close(exact(X, X, X), (X @ X.mT / math.sqrt(8)).softmax(-1) @ X)
    groups = (X.unflatten(2, (2, 4)) / 0.5).softmax(-1).flatten(2)
    torch.testing.assert_close(SimplicialEmbedding(L=2, temperature=0.5)(X), groups)


def test_quick_layouts():
    """Of 8 blocks. Each has a window, and global blocks."""
    row, column = torch.arange(8)[:, None], torch.arange(8)
    same_four, near = row // 4 == column // 4, (row - column).abs() <= 1
    fixed, variable, longformer, bigbird = (
        getattr(attention_patterns, f"quick_{name}_layout")(2, 16, 128)[1].bool()
        for name in ("fixed", "variable", "bslongformer", "bigbird")
    )
    assert torch.equal(fixed, same_four | (column % 4 == 3))
    assert torch.equal(variable, same_four | (column == 0))
    assert torch.equal(longformer, near | (row * column == 0))
    assert bigbird[longformer].all() and (bigbird & ~longformer).sum(1).max() == 1


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        (None, lambda x: x),
        ("gelu", functional.gelu),
        ("leaky_relu", functional.leaky_relu),
        ("squared_relu", lambda x: x.relu() ** 2),
        ("star_relu", lambda x: 0.8944 * x.relu() ** 2 - 0.4472),
        ("smelu", lambda x: x.where(x > 2, (x + 2).relu() ** 2 / 8)),
    ],
)
def test_activations(name, plain):
    layer = components.build_activation(name and components.Activation(name))
    torch.testing.assert_close(layer(3 * X), plain(3 * X))


def test_projections_and_patches():
    config = components.InputProjectionConfig(8, 6, bias=False)
    projection = components.InputProjection(config, None, config)
    q, k, v = projection(X, X, X)
    assert torch.equal(q, k) and torch.equal(v, projection.v_proj(X))
    patches = components.build_patch_embedding(components.PatchEmbeddingConfig(3, 5, 2, stride=2))
    image = torch.randn(1, 3, 4, 4)
    torch.testing.assert_close(patches(image), patches[1](image).flatten(2).mT)


def test_the_registries_build_by_name():
    sine = positional_embedding.build_positional_embedding({"name": "sine", "dim_model": 8})
    assert isinstance(sine, positional_embedding.POSITION_EMBEDDING_REGISTRY["sine"].constructor)
    angles = torch.arange(16)[:, None] * 10000 ** -(torch.arange(4) / 4)
    torch.testing.assert_close(sine(X), X + torch.stack([angles.sin(), angles.cos()], 2).flatten(1))

    experts = feedforward.FEEDFORWARD_REGISTRY["MixtureOfExperts"].constructor
    layer = experts(8, 0.0, "relu", number_of_experts=2, gate=GateConfig.RoundRobin)
    torch.testing.assert_close(layer(X)[1], layer.moe.experts[1](X[1]))


@pytest.mark.parametrize("scheme", xFormerWeightInit)
def test_weight_schemes(scheme):
    layer = torch.nn.Linear(256, 256)
    get_weight_init_fn(scheme)(layer, name="q_proj")
    fans = 256 + 256 * (4 if scheme is xFormerWeightInit.Small else 1)
    bound = 0.02 * math.sqrt(3) if scheme is xFormerWeightInit.Timm else math.sqrt(6 / fans)
    assert layer.weight.abs().max().item() == pytest.approx(bound, rel=0.01)
    assert not layer.bias.any()


def test_hydra_gets_a_schema_for_each_component():
    store = pytest.importorskip("hydra.core.config_store").ConfigStore.instance()
    import_xformer_config_schema()
    for group, name in [("attention", "local"), ("ff", "MLP"), ("pe", "vocab")]:
        assert f"{name}_schema.yaml" in store.list(f"xformers/{group}")


def test_a_process_group_of_one():
    try:
        init_torch_distributed_local()
        init_torch_distributed_local()
        assert distributed.get_world_size() == 1
    finally:
        distributed.destroy_process_group()


def test_sparse_masks_give_sparse_products():
    layout = torch.tensor([[[1, 0], [1, 1]]])
    visible = attention_patterns.layout_to_pattern(layout, 16)[None]
    a, b = torch.randn(2, 1, 1, 32, 8)
    blocks = attention_patterns.block_sparsify_tensor(visible, layout, 16)
    scores = ops.masked_matmul(a, b.mT, sparse.BlockSparseTensor(blocks.bool(), layout))
    assert scores.values().shape == (1, 3, 16, 16)
    torch.testing.assert_close(scores.to_dense(), a @ b.mT * visible)
    scores = ops.masked_matmul(a[0], b[0].mT, sparse.SparseCSRTensor.from_dense(visible[0].bool()))
    torch.testing.assert_close(scores.values()[0], (a @ b.mT)[visible.bool()])
