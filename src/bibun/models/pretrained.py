"""Builds whichever model a config.json describes."""

import functools

from bibun import nn
from bibun.models.gpt2 import GPT2
from bibun.models.resnet import DEPTHS, ResNet
from bibun.models.vgg import VGG16
from bibun.models.weights import Source, expect_depth, read_config, require_settings, with_weights


def from_pretrained(source: Source, revision: str | None = None) -> nn.Module:
    """A ResNet, VGG-16 or GPT-2 from a folder or the Hugging Face hub, in evaluation mode."""
    config = read_config(source, revision)
    kind = config.get("architecture") or config.get("model_type")  # The first is timm's word, the second transformers'.
    if kind == "gpt2":
        return GPT2.from_pretrained(source, revision)
    if kind == "resnet":
        require_settings(config, hidden_act="relu", downsample_in_first_stage=False, downsample_in_bottleneck=False)
        classes = len(config["id2label"]) if "id2label" in config else config.get("num_labels", 2)
        depths, bottleneck = config.get("depths", (3, 4, 6, 3)), config.get("layer_type") != "basic"
        expect_depth(sum(depths))
        return with_weights(lambda: ResNet(depths, bottleneck, classes), source, revision)
    if kind not in (*DEPTHS, "vgg16"):
        raise ValueError(f"{source} holds a {kind!r} model, but bibun builds only {', '.join(DEPTHS)}, vgg16 and gpt2.")
    require_settings(config, model_args={}, global_pool="avg")
    build = VGG16 if kind == "vgg16" else functools.partial(ResNet, *DEPTHS[kind])
    return with_weights(lambda: build(config.get("num_classes", 1000)), source, revision)
