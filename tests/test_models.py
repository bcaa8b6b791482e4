import json
import sys
from dataclasses import asdict

import numpy as np
import pytest
import torch
from PIL import Image

from squall import InputError
from squall.data import Resize, read_image
from squall.models import open_model
from squall.nets import registry
from squall.nets.normalize import Normalize
from squall.nets.pretrained import gives_embedding, timm_classifier

USER_FILE = """
from __future__ import annotations
from dataclasses import dataclass
from torch import nn
from sibling_of_model import WIDTH

@dataclass
class Settings:
    width: int = WIDTH

def load():
    model = nn.Sequential(nn.Flatten(), nn.Dropout().eval())
    model.classes = ["class"] * Settings().width
    return model
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


def write_model(folder, text=USER_FILE, width=2):
    folder.mkdir(exist_ok=True)
    (folder / "sibling_of_model.py").write_text(f"WIDTH = {width}")
    (folder / "model.py").write_text(text)
    return f"{folder / 'model.py'}:load"


@pytest.fixture
def photo(tmp_path):
    blotches = np.random.default_rng(1).integers(0, 256, (9, 9, 3), np.uint8)
    Image.fromarray(blotches).resize((71, 50)).save(tmp_path / "photo.png")
    return tmp_path / "photo.png"


def test_each_file_gets_its_own_siblings(tmp_path):
    opened = [open_model(write_model(tmp_path / f"m{width}", width=width)) for width in (2, 3)]
    assert [len(classifier.classes) for classifier in opened] == [2, 3]


def test_mean_std_and_size_wrap_a_model_and_keep_its_modes(tmp_path):
    classifier = open_model(write_model(tmp_path), mean=[0.5, 0.25, 0], std=0.5, size=8)
    assert classifier.module(torch.ones(1, 3, 1, 1)).tolist() == [[1, 1.5, 2]]
    assert [layer.training for layer in classifier.module.modules()] == [True, True, True, True, False]
    assert classifier.resize == Resize((8, 8))


def test_a_package_is_found_in_the_working_folder(tmp_path, monkeypatch):
    write_model(tmp_path / "my_nets", "from torch import nn\nfrom . import sibling_of_model\nload = nn.Identity")
    monkeypatch.chdir(tmp_path)
    assert isinstance(open_model("my_nets.model:load").module, torch.nn.Identity)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("def load():\n    return 1 / 0", r"ZeroDivisionError at .*model\.py, line 2"),
        ("def load(:", r"SyntaxError.*model\.py, line 1"),
        ("import no_such_library", "no_such_library.*install it"),
        ("from . import other", "package.module:function"),
        ("raise SystemExit(2)", "__main__"),
        ("def build(): ...", "no `load`; choose from build"),
        ("def load(path): ...", "with no arguments.*'path'"),
        ("def load(): return {}", "gave a dict"),
    ],
)
def test_faults_in_a_file_are_one_message(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        open_model(write_model(tmp_path, text))


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        *[(f"weights{suffix}", {}, f"weights{suffix} is a pickle") for suffix in (".pt", ".PTH", ".pkl", ".ckpt")],
        ("model.safetensors", {}, "only weights"),
        ("model.py", {}, "model.py:load"),
        ("gone.py:load", {}, "does not exist"),
        ("resnet50", {}, "timm:NAME"),
        ("no_such.package:load", {}, "No module named"),
        ("timm:no_such_net", {}, "cannot be loaded"),
        ("timm:resnet18", {"mean": 0.5, "std": 0.5}, "normalises its own"),
        ("torch.nn:Identity", {"mean": 0.5}, "give both"),
        ("torch.nn:Identity", {"size": (1, 2, 3)}, "height and a width"),
    ],
)
def test_bad_requests_are_refused(spec, options, message):
    with pytest.raises(InputError, match=message):
        open_model(spec, **options)


def test_a_run_brings_its_weights_resize_and_classes(tmp_path):
    from squall.models import checkpoints

    net, resize = registry.build("resnet20", classes=2, channels=1, width=4).eval(), Resize((8, 8), channels=1)
    architecture = checkpoints.Architecture(
        net="resnet20",
        width=4,
        shape=(1, 8, 8),
        outputs=2,
        noise="none",
        rank=0,
        per_layer=False,
        barrage=0,
        exclude=(),
    )
    checkpoints.save(tmp_path, net.state_dict(), architecture, {"classes": ["b", "a"], "resize": asdict(resize)})
    classifier, images = open_model(str(tmp_path)), torch.rand(2, 1, 8, 8)
    assert (classifier.resize, classifier.classes) == (resize, ["b", "a"])
    assert torch.equal(classifier.module(images), net(images))


def test_a_folder_that_is_not_a_run_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"config\.json does not exist"):
        open_model(str(tmp_path))


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [(125, 60, "divide"), (0.5, 0, "above 0"), ((0, 0), (1, 1, 1), "each channel"), ("0.5", 1, "finite number")],
)
def test_bad_normalisation_is_refused(mean, std, message):
    with pytest.raises(InputError, match=message):
        Normalize(mean, std)


def test_timm_models_see_what_timm_would_give_them(photo):
    from timm.data import create_transform, resolve_model_data_config

    classifier = timm_classifier("test_resnet", pretrained=False)
    normalize, net = classifier.module
    with Image.open(photo) as image:
        theirs = create_transform(**resolve_model_data_config(net))(image)
    torch.testing.assert_close(normalize(read_image(photo, classifier.resize) / 255), theirs)
    assert classifier.classes[1].startswith("goldfish")
    assert not any(layer.training for layer in classifier.module.modules())


def test_a_new_head_has_no_class_names():
    classifier = timm_classifier("test_resnet", pretrained=False, classes=7)
    assert classifier.module(torch.rand(1, 3, 32, 32)).shape == (1, 7)
    assert classifier.classes is None


def test_of_timms_weights_just_those_trained_on_no_classes_give_embeddings():
    import timm

    names = timm.list_pretrained(["*clip*", "vit_pe_*", "resmlp*", "resnet50.*"])
    configs = {name: timm.get_pretrained_cfg(name).to_dict() for name in names[::4]}
    for name, config in configs.items():
        if (outputs := config["num_classes"]) and "dino" not in name:
            assert gives_embedding(config | {"architecture": name.split(".")[0]}) == (outputs not in (1000, 11821))
    tower = {"architecture": "convnext_base", "tag": "clip_laion2b", "num_classes": 640}
    assert gives_embedding(tower)
    assert not gives_embedding(tower | {"num_classes": 10})
    assert not gives_embedding(tower | {"tag": "fb_in22k"})


def test_a_clip_tower_serves_only_under_a_new_head():
    name = "vit_xsmall_patch16_clip_224.tinyclip_yfcc15m"
    with pytest.raises(InputError, match="embedding and has no classifier"):
        timm_classifier(name, pretrained=False)
    assert timm_classifier(name, pretrained=False, classes=3).module[1].num_classes == 3
    assert timm_classifier(name, pretrained=False, any_head=True).classes is None


@pytest.mark.parametrize(
    ("config", "first"),
    [
        ({"num_classes": 1001}, ["background", "tench, Tinca tinca"]),
        ({"num_classes": 1000, "label_names": {"1": "dog", "0": "cat"}}, ["cat", "dog"]),
    ],
)
def test_a_timm_head_is_named_in_its_own_order(tmp_path, config, first):
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "test_resnet", "pretrained_cfg": {}, **config}))
    assert timm_classifier(f"local-dir:{tmp_path}", pretrained=False).classes[:2] == first


class TestTransformers:
    @pytest.fixture
    def save(self, tmp_path):
        transformers = pytest.importorskip("transformers")

        def save(processor, settings, architecture="ResNetForImageClassification", **head):
            head = head or {"id2label": {0: "dog", 1: "cat"}}
            config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], **head)
            getattr(transformers, architecture)(config).save_pretrained(tmp_path / "net")
            processor = getattr(transformers, processor)(**settings)
            processor.save_pretrained(tmp_path / "net")
            return f"hf:{tmp_path / 'net'}", processor

        return save

    @pytest.mark.parametrize(
        ("processor", "settings"),
        [
            ("ViTImageProcessor", {"size": {"height": 24, "width": 20}}),
            ("ConvNextImageProcessor", {"size": {"shortest_edge": 28}, "crop_pct": 0.875}),
            ("ConvNextImageProcessor", {"size": {"shortest_edge": 384}}),
            ("BitImageProcessor", {"size": {"shortest_edge": 31}, "crop_size": {"height": 24, "width": 24}}),
        ],
    )
    def test_models_see_what_their_processor_would_give_them(self, save, photo, processor, settings):
        spec, processor = save(processor, settings)
        classifier = open_model(spec)
        images = read_image(photo, classifier.resize)[None] / 255
        with Image.open(photo) as image:
            theirs = processor(image, return_tensors="pt").pixel_values
        torch.testing.assert_close(classifier.module[0](images), theirs, atol=0.04, rtol=0)
        assert classifier.module(images).shape == (1, 2)
        assert classifier.classes == ["dog", "cat"]

    def test_an_unnamed_head_of_1001_has_the_background_first(self, save):
        classes = open_model(save("ViTImageProcessor", {}, num_labels=1001)[0]).classes
        assert classes[:2] == ["background", "tench, Tinca tinca"]

    def test_a_head_of_no_classes_is_refused(self, save):
        with pytest.raises(InputError, match="gives features"):
            open_model(save("ViTImageProcessor", {}, num_labels=0)[0])

    def test_steps_that_cannot_be_reproduced_are_refused(self, save):
        with pytest.raises(InputError, match="cannot reproduce"):
            open_model(save("ViTImageProcessor", {"rescale_factor": 1})[0])

    def test_a_backbone_without_a_trained_head_is_refused(self, save):
        with pytest.raises(InputError, match="no trained weights for classifier"):
            open_model(save("ViTImageProcessor", {}, "ResNetModel")[0])
