"""What each transform should do to one `(H, W, 3)` image, in calls of scikit-image, SciPy and Pillow."""

import io
from functools import cache
from itertools import product

import numpy as np
import PIL.Image
import skimage.data
import torch
from scipy import ndimage
from skimage import color, exposure, filters, img_as_ubyte, morphology, restoration, transform


@cache
def photos(height, width, noise=0.0):
    """Three 8-bit photos as float32 `(3, 3, height, width)`, with Gaussian noise of that deviation."""
    sources = skimage.data.astronaut(), skimage.data.chelsea(), skimage.data.coffee()
    pixels = np.stack([PIL.Image.fromarray(source).resize((width, height)) for source in sources]) / 255
    pixels = (pixels + np.random.default_rng(0).normal(0, noise, pixels.shape)).clip(0, 1)
    return torch.from_numpy(pixels).permute(0, 3, 1, 2).float().contiguous()


def expected(name, images, params):
    results = []
    for i, image in enumerate(images.double().permute(0, 2, 3, 1).numpy()):
        row = {
            key: values[i].double().numpy() if values.is_floating_point() else values[i].numpy()
            for key, values in params.items()
        }
        results.append(globals()[name](image, **row))
    return torch.from_numpy(np.stack(results).clip(0, 1)).permute(0, 3, 1, 2)


def channelwise(function, image, *columns):
    return np.dstack([function(*arguments) for arguments in zip(np.moveaxis(image, 2, 0), *columns, strict=True)])


def color_precision(image, levels):
    return np.rint(image * levels) / levels


def jpeg(image, quality):
    with io.BytesIO() as file:
        PIL.Image.fromarray(img_as_ubyte(image).squeeze()).save(file, "JPEG", quality=int(quality))
        return np.atleast_3d(PIL.Image.open(file)) / 255


def swirl(image, strength, center, radius):
    return transform.swirl(image, center, strength, radius)


def fft(image, keep, gain):
    def one(plane, share):
        rows, columns = (~np.isin(np.arange(n), range(int(n * share), int(n * (1 - share)))) for n in plane.shape)
        return np.fft.ifft2(np.fft.fft2(plane) * gain * np.outer(rows, columns)).real

    return channelwise(one, image, keep)


def zoom(image, crop):
    return transform.resize(image[crop[0] : -crop[1], crop[2] : -crop[3]], image.shape)


def seam_carve(image, columns, rows):
    carved = image
    for count in (columns, rows):
        energy = filters.sobel(color.rgb2gray(carved))
        for _ in range(count):
            costs = [energy[0]]
            for line in energy[1:]:
                costs.append(line + ndimage.minimum_filter1d(costs[-1], 3))
            stays, allowed = [], True
            for cost in reversed(costs):
                away = abs(np.arange(len(cost)) - np.where(allowed, cost, np.inf).argmin())
                stays.insert(0, away > 0)
                allowed = away <= 1
            carved = carved[np.array(stays)].reshape(len(carved), -1, 3)
            energy = energy[np.array(stays)].reshape(len(carved), -1)
        carved = carved.swapaxes(0, 1)
    return transform.resize(carved, image.shape)


def hsv(image, shift):
    return color.hsv2rgb((color.rgb2hsv(image) + shift).clip(0, 1))


def xyz(image, shift):
    return color.xyz2rgb((color.rgb2xyz(image) + shift).clip(0, 1))


def lab(image, shift):
    moved = color.rgb2lab(image) + shift
    moved[..., 0] = moved[..., 0].clip(0, 100)
    return color.lab2rgb(moved)


def yuv(image, shift):
    moved = color.rgb2yuv(image) + shift
    moved[..., 0] = moved[..., 0].clip(0, 1)
    return color.yuv2rgb(moved)


def equalize(image, bins):
    return channelwise(lambda plane: exposure.equalize_hist(plane, int(bins)), image)


def clahe(image, per_channel, kernel, limit):
    if per_channel:
        return channelwise(exposure.equalize_adapthist, image, kernel, limit)
    return exposure.equalize_adapthist(image, kernel[0], limit[0])


def stretch(image, per_channel, low, high):
    def one(values, *shares):
        return np.interp(values, np.quantile(values, shares), [0, 1])

    return channelwise(one, image, low, high) if per_channel else one(image, low[0], high[0])


def grey_mix(image, weights):
    return grey_partial(image, weights, 0)


def grey_partial(image, weights, keep):
    grey = np.average(image, 2, weights, keepdims=True)
    return grey + keep * (image - grey)


def grey_two(image, spared, weights):
    return grey_partial(image, np.insert(weights, spared, 0), np.arange(3) == spared)


def grey_one(image, channel, weights, amount):
    return grey_partial(image, np.insert(weights, channel, 0), 1 - amount * (np.arange(3) == channel))


def gaussian_blur(image, sigma):
    return channelwise(filters.gaussian, image, sigma)


def median(image, radius):
    return channelwise(filters.rank.median, img_as_ubyte(image), map(morphology.disk, radius)) / 255


def mean(image, radius):
    return channelwise(filters.rank.mean, img_as_ubyte(image), map(morphology.disk, radius)) / 255


def bilateral(image, radius, s0, s1):
    def one(plane, disc, above, below):
        return filters.rank.mean_bilateral(plane, disc, s0=above, s1=below) / 255

    return channelwise(one, img_as_ubyte(image), map(morphology.disk, radius), s0, s1)


def chambolle(image, weight, per_channel):
    return restoration.denoise_tv_chambolle(image, float(weight), channel_axis=2 if per_channel else None)


def wavelet(image, ycbcr, hard, shifts):
    def one(move):
        moved, mode = np.roll(image, move, (0, 1)), "hard" if hard else "soft"
        denoised = restoration.denoise_wavelet(moved, mode=mode, convert2ycbcr=ycbcr, channel_axis=-1)
        return np.roll(denoised, np.negative(move), (0, 1))

    return np.mean([one(move) for move in product(range(shifts + 1), repeat=2)], 0)


def nl_means(image, strength, per_channel, patch, distance):
    def one(values):
        values = np.atleast_3d(values)
        sigma = restoration.estimate_sigma(values, average_sigmas=True, channel_axis=-1)
        return restoration.denoise_nl_means(values, int(patch), int(distance), strength * sigma, channel_axis=-1)

    return channelwise(one, image) if per_channel else one(image)
