"""The models against PyTorch, with published weights where the hub can be reached."""

import os

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download

import bibun as bb
from bibun import models, nn

VGG_STAGES = [(0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28)]
large = pytest.mark.skipif(not os.environ.get("BIBUN_TEST_LARGE"), reason="a large download; set BIBUN_TEST_LARGE=1")


def images(batch, side):
    return np.random.default_rng(0).normal(size=(batch, 3, side, side)).astype(np.float32)


def published(name):
    try:
        return hf_hub_download(name, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the hub did not give {name}: {error}")


def torch_resnet(weights, x):
    def layer(x, convolution, norm, stride=1):
        kernel = weights[f"{convolution}.weight"]
        x = F.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        return F.batch_norm(x, *(weights[f"{norm}.{key}"] for key in ("running_mean", "running_var", "weight", "bias")))

    x = F.max_pool2d(layer(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in sorted({key[:8] for key in weights if key.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        y = x
        for index, step in enumerate([1, stride, 1] if f"{block}.conv3.weight" in weights else [stride, 1], 1):
            y = layer(y if index == 1 else y.relu(), f"{block}.conv{index}", f"{block}.bn{index}", step)
        if f"{block}.downsample.0.weight" in weights:
            x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = (x + y).relu()
    return F.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])


@pytest.mark.parametrize(
    ("name", "side"), [("timm/resnet18.a1_in1k", 224), pytest.param("timm/resnet50.a1_in1k", 96, marks=large)]
)
def test_published_resnets(name, side):
    x = images(1, side)
    expected = torch_resnet(safetensors.torch.load_file(published(name)), torch.tensor(x)).numpy()
    model = models.from_pretrained(name)
    compiled = bb.compile(lambda x: model(x))
    with bb.no_grad():
        for run in (model, compiled, compiled):
            np.testing.assert_allclose(run(x).data, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("kind", "first"), [("basic", 64), ("bottleneck", 256)])
def test_resnets_of_transformers_train_alike(kind, first, tmp_path):
    torch.manual_seed(0)
    sizes = [first << stage for stage in range(4)]
    config = transformers.ResNetConfig(depths=[1, 2, 1, 1], hidden_sizes=sizes, layer_type=kind, num_labels=3)
    theirs = transformers.ResNetForImageClassification(config)
    theirs.save_pretrained(tmp_path)
    ours, x, labels = models.from_pretrained(tmp_path).double().train(), images(3, 40).astype(float), np.arange(3)
    nn.functional.cross_entropy(ours(x), labels).backward()
    theirs.double().train()(torch.tensor(x), torch.tensor(labels)).loss.backward()
    stem = theirs.resnet.embedder.embedder
    np.testing.assert_allclose(ours.conv1.weight.grad.data, stem.convolution.weight.grad, atol=1e-8)
    np.testing.assert_allclose(ours.bn1.running_var, stem.normalization.running_var, atol=1e-10)


def torch_vgg(weights, x):
    """Under timm's keys, where the first two linear layers are convolutions."""

    def layer(name):
        return weights[f"{name}.weight"], weights[f"{name}.bias"]

    for stage in VGG_STAGES:
        for position in stage:
            x = F.conv2d(x, *layer(f"features.{position}"), padding=1).relu()
        x = F.max_pool2d(x, 2)
    x = F.conv2d(F.adaptive_avg_pool2d(x, 7), *layer("pre_logits.fc1")).relu()
    return F.linear(F.conv2d(x, *layer("pre_logits.fc2")).relu().flatten(1), *layer("head.fc"))


@large
def test_published_vgg():
    name, x = "timm/vgg16.tv_in1k", images(1, 224)
    expected = torch_vgg(safetensors.torch.load_file(published(name)), torch.tensor(x)).numpy()
    model = models.from_pretrained(name)
    with bb.no_grad():
        np.testing.assert_allclose(model(x).data, expected, atol=1e-3, rtol=0)


def test_vgg_under_the_keys_of_timm():
    with nn.init.skipped():
        model = models.vgg16(num_classes=5).eval()
    torch.manual_seed(0)
    shapes, inputs, x = {"pre_logits.fc1": (4096, 512, 7, 7), "pre_logits.fc2": (4096, 4096, 1, 1)}, 3, images(1, 32)
    for channels, positions in zip((64, 128, 256, 512, 512), VGG_STAGES, strict=True):
        for position in positions:
            shapes[f"features.{position}"], inputs = (channels, inputs, 3, 3), channels
    state = {}
    for name, shape in {**shapes, "head.fc": (5, 4096)}.items():
        state[f"{name}.weight"] = torch.nn.init.kaiming_uniform_(torch.empty(shape))
        state[f"{name}.bias"] = torch.randn(shape[0]) / 10
    expected = torch_vgg(state, torch.tensor(x))
    model.load_state_dict({key: value.numpy() for key, value in state.items()})
    with bb.no_grad():
        np.testing.assert_allclose(model(x).data, expected, atol=1e-3, rtol=0)


def test_distilgpt2():
    name = "distilbert/distilgpt2"
    published(name)
    ours, theirs = models.from_pretrained(name), transformers.GPT2LMHeadModel.from_pretrained(name)
    tokens = transformers.AutoTokenizer.from_pretrained(name)("The derivative of a product is", return_tensors="pt")
    with torch.no_grad(), bb.no_grad():
        np.testing.assert_allclose(ours(tokens.input_ids.numpy()).data, theirs(**tokens).logits, atol=1e-3, rtol=0)
    expected = theirs.generate(**tokens, max_new_tokens=12, do_sample=False)
    np.testing.assert_array_equal(ours.generate(tokens.input_ids.numpy(), 12), expected)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False, "n_inner": 7, "activation_function": "gelu"}])
def test_gpt2_gradients(settings, compiled, tmp_path):
    torch.manual_seed(0)
    size = {"vocab_size": 13, "n_positions": 9, "n_embd": 12, "n_layer": 2, "n_head": 3, "initializer_range": 0.3}
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**size, **settings)).eval()
    theirs.save_pretrained(tmp_path)
    ours, tokens = models.from_pretrained(tmp_path), np.random.default_rng(0).integers(13, size=(2, 7))
    assert ours.state_dict().keys() == theirs.state_dict().keys()

    def backward(tokens):
        ours.zero_grad()
        nn.functional.cross_entropy(ours(tokens[:, :-1]).reshape(12, 13), tokens[:, 1:].reshape(12)).backward()

    run = bb.compile(backward) if compiled else backward
    run(tokens)
    run(tokens)
    theirs(torch.tensor(tokens), labels=torch.tensor(tokens)).loss.backward()
    for name, parameter in ours.named_parameters():
        np.testing.assert_allclose(parameter.grad.data, theirs.get_parameter(name).grad, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_checkpoints_pass_both_ways(dtype, tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2)).to(dtype)
    safetensors.torch.save_file(theirs.state_dict(), tmp_path / "theirs")
    ours = models.MLP([3, 4, 2])
    ours.load_state_dict(bb.load(tmp_path / "theirs"))
    bb.save(ours.state_dict(), tmp_path / "ours")
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "ours"), theirs.float().state_dict(), rtol=0, atol=0
    )
    torch.save(theirs.state_dict(), tmp_path / "pickled")
    with pytest.raises(ValueError, match="PyTorch pickle"):
        bb.load(tmp_path / "pickled")
