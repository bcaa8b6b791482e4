"""Ten more defences from published papers, written without sight of the audit's repairs.

The papers train their networks for the defence, and some need data. Here nothing is trained and no data is used, so
the strengths are milder than the published ones.
"""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from scipy import fft
from skimage.restoration import denoise_tv_chambolle, denoise_wavelet
from torch import Tensor, nn

from zoo.parts import Around, Defence, Function, through, with_activation


def pixel_deflection(net: nn.Module) -> tuple[nn.Module, Function]:
    """Swaps in nearby pixels, then shrinks wavelets (Prakash et al., 2018), without the activation map or YCbCr."""
    count, window, sigma, levels = 40, 3, 0.04, 2

    def deflect(images: Tensor) -> Tensor:
        cleaned = []
        for image in images.detach().permute(0, 2, 3, 1).numpy():
            image = image.copy()
            height, width = image.shape[:2]
            for _ in range(count):
                y, x = random.randrange(height), random.randrange(width)
                near_y = min(max(y + random.randint(-window, window), 0), height - 1)
                near_x = min(max(x + random.randint(-window, window), 0), width - 1)
                image[y, x] = image[near_y, near_x]
            cleaned.append(denoise_wavelet(image, sigma, wavelet_levels=levels, channel_axis=-1))
        return torch.from_numpy(np.stack(cleaned)).permute(0, 3, 1, 2).float()

    haar = torch.tensor([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]).view(4, 1, 2, 2) / 2

    def shrink(planes: Tensor, depth: int) -> Tensor:
        coarse, detail = F.conv2d(planes, haar, stride=2).split([1, 3], 1)
        threshold = sigma**2 / (detail.square().mean((2, 3), keepdim=True) - sigma**2).clamp_min(1e-7).sqrt()
        detail = detail.sign() * (detail.abs() - threshold).relu()
        coarse = shrink(coarse, depth - 1) if depth > 1 else coarse
        return F.conv_transpose2d(torch.cat([coarse, detail], 1), haar, stride=2)

    def expert(images: Tensor) -> Tensor:
        size, channels, height, width = images.shape
        y, x = torch.randint(height, (size, count)), torch.randint(width, (size, count))
        down, across = torch.randint(-window, window + 1, (2, size, count))
        near = (y + down).clamp(0, height - 1) * width + (x + across).clamp(0, width - 1)
        sources = torch.arange(height * width).repeat(size, 1).scatter(1, y * width + x, near)
        moved = images.flatten(2).gather(2, sources[:, None].expand(-1, channels, -1))
        return net(shrink(moved.view(-1, 1, height, width), levels).view(images.shape).clamp(0, 1))

    return Around(net, deflect), expert


def sparse_spectrum(net: nn.Module) -> tuple[nn.Module, Function]:
    """Keeps each channel's largest cosine terms (Bafna et al., 2018), in one pass instead of by iteration."""
    kept = 200

    def project(images: Tensor) -> Tensor:
        terms = fft.dctn(images.detach().numpy(), axes=(2, 3), norm="ortho")
        least = np.sort(np.abs(terms).reshape(*terms.shape[:2], -1))[..., -kept]
        terms[np.abs(terms) < least[..., None, None]] = 0
        return torch.from_numpy(fft.idctn(terms, axes=(2, 3), norm="ortho").clip(0, 1))

    def expert(images: Tensor) -> Tensor:
        rows, columns = (torch.tensor(fft.dct(np.eye(n), axis=0, norm="ortho")).float() for n in images.shape[2:])
        terms = rows @ images @ columns.T
        sizes = terms.abs()
        least = sizes.detach().flatten(2).topk(kept).values[..., -1, None, None].clamp_min(1e-6)
        terms = through(terms * (sizes >= least), terms * torch.sigmoid(4 * (sizes / least - 1)))
        return net((rows.T @ terms @ columns).clamp(0, 1))

    return Around(net, project), expert


def matrix_estimation(net: nn.Module) -> tuple[nn.Module, Function]:
    """Drops pixels and fills them from a low-rank fit (Yang et al., 2019, ME-Net), here two truncated SVDs."""
    share, rank, rounds = 0.85, 12, 2

    def estimate(images: Tensor) -> Tensor:
        rebuilt = []
        for image in images.detach().numpy():
            wide = np.concatenate(image, axis=1)
            seen = np.random.rand(*wide.shape) < share
            guess = wide[seen].mean()
            for _ in range(rounds):
                left, values, right = np.linalg.svd(np.where(seen, wide, guess), full_matrices=False)
                guess = (left[:, :rank] * values[:rank]) @ right[:rank]
            rebuilt.append(np.split(guess.clip(0, 1), len(image), axis=1))
        return torch.from_numpy(np.array(rebuilt))

    def expert(images: Tensor) -> Tensor:
        wide = torch.cat(images.unbind(1), 2)
        seen = torch.rand_like(wide) < share
        guess = (wide * seen).sum((1, 2), keepdim=True) / seen.sum((1, 2), keepdim=True)
        for _ in range(rounds):
            filled = torch.where(seen, wide, guess)
            gram = filled @ filled.mT
            values, vectors = torch.linalg.eigh(gram.detach())
            rest, top = vectors[..., :-rank], vectors[..., -rank:]
            # How the kept directions turn with the input, damped where a kept and a dropped value nearly tie.
            gaps = values[:, None, -rank:] - values[:, :-rank, None] + 0.1 * values[:, -rank, None, None].abs() + 1e-4
            top = top + rest @ (rest.mT @ (gram - gram.detach()) @ top / gaps)
            guess = top @ (top.mT @ filled)
        return net(torch.stack(guess.chunk(images.shape[1], 2), 1).clamp(0, 1))

    return Around(net, estimate), expert


def total_variation(net: nn.Module) -> tuple[nn.Module, Function]:
    """Minimises total variation (Guo et al., 2018), by a few steps of Chambolle's method and with no pixel dropped."""
    weight, steps = 0.08, 10

    def minimise(images: Tensor) -> Tensor:
        arrays = images.detach().numpy()
        smooth = [denoise_tv_chambolle(image, weight, eps=0, max_num_iter=steps, channel_axis=0) for image in arrays]
        return torch.from_numpy(np.stack(smooth))

    def expert(images: Tensor) -> Tensor:
        x, dual_y, dual_x = images, torch.zeros_like(images), torch.zeros_like(images)
        for _ in range(steps - 1):
            down, across = F.pad(x.diff(dim=2), (0, 0, 0, 1)), F.pad(x.diff(dim=3), (0, 1))
            scale = 1 + (down.square() + across.square() + 1e-10).sqrt() / (4 * weight)
            dual_y, dual_x = (dual_y - down / 4) / scale, (dual_x - across / 4) / scale
            x = images - dual_y - dual_x + dual_y.roll(1, 2) + dual_x.roll(1, 3)
        return net(x)

    return Around(net, minimise), expert


def hedge(net: nn.Module) -> tuple[nn.Module, Function]:
    """Raises the loss of all classes at once from a random start (Wu et al., 2021), in one step instead of twenty."""
    radius = 8 / 255

    def purify(images: Tensor) -> Tensor:
        x = (images.detach() + torch.empty_like(images).uniform_(-radius, radius)).clamp(0, 1).requires_grad_()
        with torch.enable_grad():
            slope = torch.autograd.grad(-net(x).log_softmax(1).sum(), x)[0]
        x = x.detach() + radius / 2 * slope.sign()
        return torch.min(torch.max(x, images - radius), images + radius).clamp(0, 1)

    return Around(net, purify), lambda x: net(through(purify(x.detach()), x))


class MixupInference(nn.Module):
    def __init__(self, net: nn.Module, share: float = 0.75, draws: int = 3) -> None:
        super().__init__()
        self.net, self.share, self.draws = net, share, draws
        blobs = torch.rand(200, 3, 4, 4, generator=torch.Generator().manual_seed(0))
        self.register_buffer("pool", F.interpolate(blobs, 32, mode="bicubic").clamp(0, 1))
        with torch.no_grad():
            self.register_buffer("labels", net(self.pool).argmax(1))
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        guesses = self.net(images).argmax(1).tolist()
        labels = self.labels.numpy()
        total = 0
        for _ in range(self.draws):
            partners = [np.random.choice(np.flatnonzero(labels != guess)) for guess in guesses]
            total = total + self.net(self.share * images + (1 - self.share) * self.pool[partners]).softmax(1)
        return total / self.draws


def mixup_inference(net: nn.Module) -> tuple[nn.Module, Function]:
    """Blends with pictures of other classes (Pang et al., 2020), which here are coloured blobs from a fixed seed."""
    model = MixupInference(net)
    return model, lambda x: model(x).clamp_min(1e-12).log()


class OddsTest(nn.Module):
    def __init__(self, net: nn.Module, sigma: float = 0.05, draws: int = 3, threshold: float = 0.4) -> None:
        super().__init__()
        self.net, self.sigma, self.draws, self.threshold = net, sigma, draws, threshold
        self.eval()

    def noisy(self, images: Tensor) -> Tensor:
        found = [self.net((images + self.sigma * torch.randn_like(images)).clamp(0, 1)) for _ in range(self.draws)]
        return torch.stack(found).mean(0)

    def forward(self, images: Tensor) -> Tensor:
        logits = self.net(images)
        with torch.no_grad():
            shifts = self.noisy(images) - logits
        corrected = logits.clone()
        for row, (first, second) in enumerate(logits.topk(2).indices.tolist()):
            gap = (logits[row, first] - logits[row, second]).item()
            if shifts[row, second] - shifts[row, first] > self.threshold * gap:
                corrected[row, first], corrected[row, second] = logits[row, second], logits[row, first]
        return corrected


def odds_test(net: nn.Module) -> tuple[nn.Module, Function]:
    """Answers the runner-up if noise lifts its odds (Roth et al., 2019), by a set threshold instead of a fitted one."""
    model = OddsTest(net)

    def expert(images: Tensor) -> Tensor:
        # Between the two best classes, the test picks the one that leads in these logits.
        logits = net(images)
        return logits + (model.noisy(images) - logits) / model.threshold

    return model, expert


def low_precision(net: nn.Module, weight_bits: int, activation: Function) -> nn.Module:
    net = with_activation(net, activation)
    for layer in net.modules():
        if isinstance(layer, nn.Conv2d):
            weight = layer.weight.data
            step = weight.abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-12) / (2 ** (weight_bits - 1) - 1)
            layer.weight.data = (weight / step).round() * step
    return net


class Majority(nn.Module):
    """Counts the members' votes. Their mean probabilities break a tie."""

    def __init__(self, members: list[nn.Module]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        chances = torch.stack([member(images).softmax(1) for member in self.members])
        return F.one_hot(chances.argmax(2), chances.shape[2]).sum(0) + chances.mean(0)


def mixed_precision(net: nn.Module) -> tuple[nn.Module, Function]:
    """A full-precision network votes with two coarse ones (Sen et al., 2020, EMPIR), here rounded copies of it."""
    precisions = [(4, 4), (5, 3)]

    def rounding(bits: int) -> Function:
        def activation(x: Tensor) -> Tensor:
            x = x.relu()
            step = x.amax((1, 2, 3), keepdim=True).clamp_min(1e-6) / (2**bits - 1)
            return (x / step).round() * step

        return activation

    members = [net, *(low_precision(net, weights, rounding(units)) for weights, units in precisions)]
    smooth = [net, *(low_precision(net, weights, torch.relu) for weights, _ in precisions)]

    def expert(images: Tensor) -> Tensor:
        # A class wins the vote when its median lead is positive. The gradient leaves the activations unrounded.
        with torch.no_grad():
            logits = torch.stack([member(images) for member in members])
            first, second = logits.topk(2).values.split(1, 2)
            leads = logits - torch.where(logits == first, second, first)
        return through(leads.median(0).values / 2, sum(member(images) for member in smooth) / len(smooth))

    return Majority(members), expert


class Switch(nn.Module):
    def __init__(self, channels: list[nn.Module]) -> None:
        super().__init__()
        self.channels = nn.ModuleList(channels)

    def forward(self, x: Tensor) -> Tensor:
        return random.choice(self.channels)(x)


def random_switching(net: nn.Module) -> tuple[nn.Module, Function]:
    """Each call takes a random path (Wang et al., 2019, HRS), through jittered BatchNorms instead of trained blocks."""
    channels, spread = 4, 0.1
    model, generator = copy.deepcopy(net), torch.Generator().manual_seed(0)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            copies = [copy.deepcopy(layer) for _ in range(channels)]
            for norm in copies:
                norm.weight.data *= 1 + spread * torch.randn(norm.num_features, generator=generator)
            model.set_submodule(name, Switch(copies))
    return model.eval(), model


def feature_denoising(net: nn.Module) -> tuple[nn.Module, Function]:
    """Non-local means on small feature maps (Xie et al., 2019), blended in at a set share instead of a learned one."""
    share, most_positions = 0.3, 64

    def denoise(x: Tensor) -> Tensor:
        if x[0, 0].numel() > most_positions:
            return x
        features = x.relu().flatten(2)
        weights = (features.mT @ features / features.shape[1] ** 0.5).softmax(2)
        return ((1 - share) * features + share * features @ weights.mT).view(x.shape)

    model = with_activation(net, denoise)
    return model, model


FURTHER: dict[str, Defence] = {
    "pixel deflection": pixel_deflection,
    "sparse spectrum": sparse_spectrum,
    "matrix estimation": matrix_estimation,
    "total variation": total_variation,
    "hedge": hedge,
    "mixup inference": mixup_inference,
    "odds test": odds_test,
    "mixed precision": mixed_precision,
    "random switching": random_switching,
    "feature denoising": feature_denoising,
}
