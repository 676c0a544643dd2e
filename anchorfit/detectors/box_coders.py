"""The offsets that a head predicts for a box at an anchor, and their inverse."""

from dataclasses import dataclass
from math import log

import numpy as np

from anchorfit.arrays import Floats, Row
from anchorfit.errors import OptionError

type _Halves = tuple[Floats, Floats]  # the first two and the last two of four values

_MAX_LOG_SCALE = log(1000 / 16)  # the R-CNN family's clamp on a decoded side


@dataclass(frozen=True)
class BoxCoder:
    """The R-CNN family's coder. Boxes, anchors and offsets are (..., 4); strides are (..., 1)."""

    weights: Row = (1, 1, 1, 1)

    def encode_boxes(self, box_xyxy: Floats, anchor_xyxy: Floats, stride: Floats | None) -> Floats:
        (center, wh), (anchor_center, anchor_wh) = _split_box(box_xyxy), _split_box(anchor_xyxy)
        shift = (center - anchor_center) / self._get_shift_unit(anchor_wh, stride)
        offsets: Floats = np.concatenate(self._encode_pair(shift, wh / anchor_wh), axis=-1)
        return np.asarray(offsets * self.weights)

    def decode_boxes(self, offsets: Floats, anchor_xyxy: Floats, stride: Floats | None) -> Floats:
        anchor_center, anchor_wh = _split_box(anchor_xyxy)
        shift, scale = self._decode_pair(*np.split(offsets / self.weights, 2, axis=-1))
        center = anchor_center + shift * self._get_shift_unit(anchor_wh, stride)
        half = scale * anchor_wh / 2
        return np.concatenate([center - half, center + half], axis=-1)

    def _get_shift_unit(self, anchor_wh: Floats, stride: Floats | None) -> Floats:
        return anchor_wh

    def _encode_pair(self, shift: Floats, scale: Floats) -> _Halves:
        return shift, np.log(scale)

    def _decode_pair(self, first: Floats, second: Floats) -> _Halves:
        return first, np.exp(np.minimum(second, _MAX_LOG_SCALE))


class DarknetBoxCoder(BoxCoder):
    """Shifts are in cells, after the sigmoid."""

    def _get_shift_unit(self, anchor_wh: Floats, stride: Floats | None) -> Floats:
        if stride is None:
            raise OptionError("YOLO measures shifts in cells, so give each anchor's stride.")
        return stride

    def _encode_pair(self, shift: Floats, scale: Floats) -> _Halves:
        return shift + 0.5, np.log(scale)

    def _decode_pair(self, first: Floats, second: Floats) -> _Halves:
        return first - 0.5, np.exp(second)


class Yolov5BoxCoder(DarknetBoxCoder):
    """All four offsets are after the sigmoid, so they are finite for any box and anchor."""

    def _encode_pair(self, shift: Floats, scale: Floats) -> _Halves:
        return shift / 2 + 0.5, np.sqrt(scale) / 2

    def _decode_pair(self, first: Floats, second: Floats) -> _Halves:
        return 2 * first - 1, (2 * second) ** 2


class FcosBoxCoder(BoxCoder):
    """The distances to the left, top, right and bottom edges."""

    def _encode_pair(self, shift: Floats, scale: Floats) -> _Halves:
        return scale / 2 - shift, scale / 2 + shift

    def _decode_pair(self, first: Floats, second: Floats) -> _Halves:
        return (second - first) / 2, first + second


class CornerBoxCoder(BoxCoder):
    """keras-retinanet's: the displacement of each corner, in the anchor's sides."""

    def _encode_pair(self, shift: Floats, scale: Floats) -> _Halves:
        return shift - (scale - 1) / 2, shift + (scale - 1) / 2

    def _decode_pair(self, first: Floats, second: Floats) -> _Halves:
        return (first + second) / 2, second - first + 1


def _split_box(xyxy: Floats) -> _Halves:
    return (xyxy[..., :2] + xyxy[..., 2:]) / 2, xyxy[..., 2:] - xyxy[..., :2]
