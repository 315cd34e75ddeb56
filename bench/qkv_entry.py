"""An entry point for nki-library's `qkv`, which takes its options as enums."""

import nki
import nki.language as nl
from nkilib.core.qkv.qkv import qkv
from nkilib.core.utils.common_types import NormType


@nki.jit
def normed_qkv(x: nl.NkiTensor, weights: nl.NkiTensor, norm_weight: nl.NkiTensor) -> nl.NkiTensor:
    return qkv(x, weights, fused_norm_type=NormType.RMS_NORM, gamma_norm_weights=norm_weight)
