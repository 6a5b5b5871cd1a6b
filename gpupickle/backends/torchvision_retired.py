"""Transforms that round as an earlier torchvision did, which no state of today's classes does.

Saved again, they are named in `gpupickle.stored`, so these names are frozen.
"""

from typing import Any

import torch
from torchvision import transforms
from torchvision.transforms.functional import to_pil_image, to_tensor
from torchvision.transforms.v2.functional import perspective

from gpupickle.imports import frozen


@frozen
class GaussianBlur(transforms.GaussianBlur):  # type: ignore[misc]
    """Blurs PIL's images as floats and rounds down, as until 0.13."""

    def forward(self, img: Any) -> Any:
        if isinstance(img, torch.Tensor):
            return super().forward(img)
        return to_pil_image(super().forward(to_tensor(img)))


@frozen
class RandomPerspective(transforms.RandomPerspective):  # type: ignore[misc]
    """Solves for its coefficients in float32, as until 0.18."""

    def forward(self, img: Any) -> Any:
        if torch.rand(1) >= self.p:
            return img
        width, height = transforms.functional.get_image_size(img)
        starts, ends = self.get_params(width, height, self.distortion_scale)
        rows: list[list[int]] = []
        for (x, y), (u, v) in zip(ends, starts, strict=True):
            rows += [x, y, 1, 0, 0, 0, -u * x, -u * y], [0, 0, 0, x, y, 1, -v * x, -v * y]
        matrix, wanted = (torch.tensor(each, dtype=torch.float32) for each in (rows, starts))
        solved = torch.linalg.lstsq(matrix, wanted.view(8), driver="gels").solution.tolist()
        return perspective(img, None, None, self.interpolation, self.fill, coefficients=solved)
