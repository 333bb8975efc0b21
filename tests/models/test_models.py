import copy
import gc
import json
import pickle
import weakref

import numpy as np
import pytest

import bibun as bb
from bibun import models, nn
from bibun.models.sampling import Sampler

TINY = {"vocab_size": 11, "n_positions": 16, "n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.7}
PROMPTS = np.array([[1, 2, 3], [7, 7, 0]])


@pytest.fixture
def gpt():
    bb.seed(0)
    return models.GPT2(**TINY).eval()


@pytest.mark.parametrize(
    ("build", "count"),
    [
        (lambda: models.MLP([784, 128, 10], dropout=0.1), 101_770),
        (models.LeNet, 44_426),
        (models.resnet18, 11_689_512),
        (models.resnet50, 25_557_032),
        (models.vgg16, 138_357_544),
        (models.GPT2, 124_439_808),
    ],
)
def test_published_parameter_counts(build, count):
    with nn.init.skipped():
        assert sum(parameter.size for parameter in build().parameters()) == count


def test_lenet_names_a_wrong_shape():
    assert models.LeNet()(np.zeros((2, 1, 28, 28), np.float32)).shape == (2, 10)
    with pytest.raises(ValueError, match=r"LeNet.*\(batch, 1, 28, 28\).*\(2, 28, 28\)"):
        models.LeNet()(np.zeros((2, 28, 28), np.float32))


def test_a_cache_gives_the_logits_of_the_whole_sequence(gpt):
    tokens, cache = np.random.default_rng(0).integers(11, size=(2, 9)), gpt.new_cache(2, 9)
    parts = [gpt(part, cache).data for part in np.split(tokens, [4, 5], axis=1)]
    np.testing.assert_allclose(np.concatenate(parts, axis=1), gpt(tokens).data, atol=2e-5)
    with pytest.raises(IndexError, match="cache holds 9"):
        gpt(tokens[:, :1], cache)
    assert cache.length == 9


def test_generation_matches_recomputing_and_compiles_once(gpt):
    expected = PROMPTS
    for _ in range(13):
        expected = np.column_stack([expected, gpt(expected).data[:, -1].argmax(1)])
    gpt.train()
    np.testing.assert_array_equal(gpt.generate(PROMPTS, 13), expected)
    np.testing.assert_array_equal(gpt.generate(expected[:, :5], 6), expected[:, :11])
    assert len(gpt._compiled_next_logits.executables) == 1 and all(module.training for module in gpt.modules())
    for twin in (copy.deepcopy(gpt), pickle.loads(pickle.dumps(gpt))):
        assert twin.lm_head.weight is twin.transformer.wte.weight
        np.testing.assert_array_equal(twin.generate(PROMPTS, 1), expected[:, :4])


def test_a_model_that_has_generated_can_be_freed():
    model = models.GPT2(**TINY)
    model.generate(PROMPTS, 3)
    weights = weakref.ref(model.lm_head.weight.data)
    del model
    gc.collect()
    assert weights() is None


def test_generation_stops_at_the_end_token(gpt):
    first = gpt.generate([1, 2, 3], 1)
    np.testing.assert_array_equal(gpt.generate([1, 2, 3], 9, eos_token_id=first[-1]), first)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ((1, None, 1), [1, 4, 2, 3]),
        ((0.5, None, 1), [1, 16, 4, 9]),
        ((1, 2, 1), [0, 4, 0, 3]),
        ((1, None, 0.75), [0, 4, 2, 3]),
    ],
)
def test_sampling_frequencies(settings, weights):
    bb.seed(0)
    drawn = Sampler(True, *settings)(np.tile(np.log([1, 4, 2, 3]), (20000, 1)))
    np.testing.assert_allclose(np.bincount(drawn) / 20000, np.divide(weights, sum(weights)), rtol=0.1)


def test_loading_from_a_folder(gpt, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", **TINY}))
    with pytest.raises(FileNotFoundError, match=r"no model\.safetensors"):
        models.from_pretrained(tmp_path)
    published = gpt.transformer.state_dict() | {"h.0.attn.bias": np.ones((1, 1, 16, 16))}
    bb.save(published, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(models.from_pretrained(tmp_path)(PROMPTS).data, gpt(PROMPTS).data)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"architecture": "resnet50d"}', "resnet50d"),
        ('{"model_type": "gpt2", "scale_attn_weights": false}', "scale_attn_weights=False"),
        ("{", "not valid JSON"),
    ],
)
def test_a_config_that_is_not_supported(config, message, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match=message):
        models.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda gpt: gpt(np.zeros((1, 17), int)), "16 tokens"),
        (lambda gpt: gpt([[11]]), "index 11"),
        (lambda gpt: gpt([[1.0]]), "integers"),
        (lambda gpt: gpt.generate(PROMPTS, 14), "16 positions"),
        (lambda gpt: gpt.generate(PROMPTS, 2, temperature=0.5), "do_sample=True"),
        (lambda gpt: gpt.load_state_dict(gpt.state_dict() | {"lm_head.weight": np.zeros((11, 8))}), "differ"),
    ],
)
def test_bad_input(call, message, gpt):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call(gpt)


@pytest.mark.parametrize(
    "config", ['{"model_type": "gpt2", "n_layer": 9999999}', '{"model_type": "resnet", "depths": [1, 1, 1, 9999999]}']
)
def test_an_absurd_depth_is_refused_before_anything_is_built(config, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match="limit is 1000"):
        models.from_pretrained(tmp_path)
