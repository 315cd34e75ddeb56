"""Entry points for nki-library's RMSNorm and RoPE, some of which are given their results."""

import nki
import nki.language as nl
from nkilib.core.embeddings.rope import RoPE
from nkilib.core.embeddings.rope_hf import rope_hf
from nkilib.core.rmsnorm.rmsnorm_quant import RmsNormQuantKernelArgs, rmsnorm_quant_kernel
from nkilib.core.subkernels.rmsnorm_tkg import rmsnorm_tkg


@nki.jit
def norm_for_decode(x: nl.NkiTensor, weight: nl.NkiTensor) -> nl.NkiTensor:
    _, tokens, hidden = x.shape
    out = nl.ndarray((128, tokens, hidden // 128), x.dtype, nl.shared_hbm)
    rmsnorm_tkg(x, weight, out)
    return out


@nki.jit
def norm_to_fp8(x: nl.NkiTensor, weight: nl.NkiTensor) -> nl.NkiTensor:
    return rmsnorm_quant_kernel(x, weight, RmsNormQuantKernelArgs())


@nki.jit
def rope_for_prefill(
    q: nl.NkiTensor, k: nl.NkiTensor, cos: nl.NkiTensor, sin: nl.NkiTensor
) -> tuple:
    q_out, k_out = (nl.ndarray(x.shape, x.dtype, nl.shared_hbm) for x in (q, k))
    return rope_hf(q, k, q_out, k_out, cos, sin)


@nki.jit
def rope_for_decode(x: nl.NkiTensor, cos: nl.NkiTensor, sin: nl.NkiTensor) -> nl.NkiTensor:
    return RoPE(x, cos, sin, lnc_shard=x.shape[3] > 1)
