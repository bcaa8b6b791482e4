import pytest
import torch
from torch import nn

from squall import InputError
from squall.nets.registry import build
from squall.nets.resnet import ConvNorm


@pytest.mark.parametrize(("name", "count"), [("resnet20", 269_722), ("wrn-28-4", 5_849_050), ("wrn-34-10", 46_160_474)])
def test_the_networks_have_their_published_sizes(name, count):
    with torch.device("meta"), pytest.MonkeyPatch.context() as patch:
        patch.setattr("squall.nets.resnet.Normalize", nn.Identity)  # it checks its values, and meta tensors have none
        assert sum(parameter.numel() for parameter in build(name, classes=10).parameters()) == count


@pytest.mark.parametrize("name", ["resnet20", "wrn-10-2"])
@pytest.mark.parametrize("shape", [(1, 8, 8), (3, 13, 7), (4, 2, 2)])
def test_any_channels_and_size(name, shape):
    assert build(name, classes=3, channels=shape[0], width=3)(torch.rand(2, *shape)).shape == (2, 3)


@pytest.mark.parametrize(("name", "smooth"), [("resnet8", False), ("resnet8-silu", True)])
def test_the_name_chooses_the_activation(name, smooth):
    with torch.profiler.profile() as profile:
        build(name, classes=3, width=2)(torch.rand(2, 3, 8, 8))
    called = {event.name for event in profile.events()}
    assert ("aten::silu" in called, "aten::relu_" in called) == (smooth, not smooth)


def test_folding_changes_neither_value_nor_gradient_and_yields_to_hooks():
    layer, x = ConvNorm(2, 3, stride=2), torch.rand(4, 2, 5, 5, requires_grad=True)
    for value in (layer.norm.weight, layer.norm.bias, layer.norm.running_mean, layer.norm.running_var):
        nn.init.uniform_(value, 0.5, 2)
    assert not layer.foldable() and layer.eval().foldable()
    folded, plain = layer(x), layer.norm(layer.conv(x))
    torch.testing.assert_close(folded, plain)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.square().sum(), (x, layer.conv.weight)) for y in (folded, plain))
    )
    layer.conv.register_forward_hook(lambda module, inputs, output: output + 1)
    torch.testing.assert_close(layer(x), layer.norm(layer.conv(x)))


@pytest.mark.parametrize(
    ("name", "message"), [("resnet18", r"6n \+ 2"), ("wrn-20-4", r"6n \+ 4"), ("vgg", "timm:NAME")]
)
def test_an_unknown_network_is_refused(name, message):
    with pytest.raises(InputError, match=message):
        build(name, classes=10)
