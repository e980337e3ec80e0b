"""Writes torchvision's outputs for fixed parameters. Run it where torchvision is installed."""

from pathlib import Path

import numpy as np
import torch
from torchvision.transforms import InterpolationMode, v2

LEVELS = (-23, 4, 30)

rng = np.random.default_rng(0)
coarse = torch.from_numpy(rng.uniform(20, 200, (3, 3, 5, 5)))
noise = torch.from_numpy(rng.uniform(0, 20, (3, 36, 36)))
images = (torch.nn.functional.interpolate(coarse, 36, mode="bilinear") + noise).to(torch.uint8)
trivial, outputs = v2.TrivialAugmentWide(), []
for name, (magnitudes_of, signed) in trivial._AUGMENTATION_SPACE.items():
    magnitudes = magnitudes_of(31, 36, 36)
    for level in LEVELS:
        magnitude = 0.0 if magnitudes is None else float(magnitudes[abs(level)])
        magnitude *= -1 if signed and level < 0 else 1
        outputs.append(
            trivial._apply_image_or_video_transform(
                images[0], name, magnitude, InterpolationMode.BILINEAR, trivial._fill
            )
        )

floats, labels, common = images.float(), torch.tensor([2, 0, 1]), {"batch_size": 3}
mixup, cutmix = v2.MixUp(num_classes=3), v2.CutMix(num_classes=3)
blend = common | {"lam": 0.25, "labels": labels}
cut = common | {"box": (5, 2, 30, 11), "lam_adjusted": 1 - 25 * 9 / 36**2, "labels": labels}
torch.manual_seed(0)
erasing = v2.RandomErasing(p=1)
boxes = [erasing.make_params([floats[0]]) for _ in range(20_000)]
cuts = [cutmix.make_params([floats])["lam_adjusted"] for _ in range(20_000)]
quantiles = np.linspace(0.1, 0.9, 5)


def last(batch):
    return np.moveaxis(np.asarray(batch), -3, -1)


np.savez_compressed(
    Path(__file__).with_suffix(".npz"),
    images=last(images),
    levels=LEVELS,
    trivial=last(torch.stack(outputs)),
    erased=last(v2.functional.erase(images[0], 3, 7, 10, 20, torch.tensor(0))),
    mixup=last(mixup.transform(floats, blend)),
    mixup_targets=mixup.transform(labels, blend),
    cutmix=last(cutmix.transform(floats, cut)).astype(np.uint8),
    cutmix_targets=cutmix.transform(labels, cut),
    quantiles=quantiles,
    erased_boxes=np.quantile([[box[key] for key in "ijhw"] for box in boxes], quantiles, axis=0),
    cutmix_shares=np.quantile(cuts, quantiles),
)
