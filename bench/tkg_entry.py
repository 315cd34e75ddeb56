"""An entry point for nki-library's `attention_tkg`, which is written to be called by a kernel."""

import nki
import nki.isa as nisa
import nki.language as nl
from nkilib.core.attention.attention_tkg import attention_tkg
from nkilib.core.attention.attention_tkg_utils import AttnTKGConfig
from nkilib.core.utils.allocator import SbufManager


def on_chip(allocator: SbufManager, tensor: nl.NkiTensor) -> nl.NkiTensor:
    tile = allocator.alloc_stack(tensor.shape, dtype=tensor.dtype, buffer=nl.sbuf)
    nisa.dma_copy(tile, tensor)
    return tile


@nki.jit
def decode(
    q: nl.NkiTensor,
    k_active: nl.NkiTensor,
    v_active: nl.NkiTensor,
    k_prior: nl.NkiTensor,
    v_prior: nl.NkiTensor,
    mask: nl.NkiTensor,
    cfg: AttnTKGConfig,
    inv_freqs: nl.NkiTensor = None,
    rope_pos_ids: nl.NkiTensor = None,
    sink: nl.NkiTensor = None,
    active_blocks_table: nl.NkiTensor = None,
) -> nl.NkiTensor:
    allocator = SbufManager(0, nl.tile_size.sbuf_fmax_bytes)
    allocator.open_scope()
    out = nl.ndarray((cfg.bs, cfg.q_head, cfg.d_head, cfg.s_active), q.dtype, nl.shared_hbm)
    k_out = nl.ndarray((cfg.bs, 1, cfg.d_head, cfg.s_active), q.dtype, nl.shared_hbm)
    if cfg.qk_in_sb:
        q, k_active = on_chip(allocator, q), on_chip(allocator, k_active)
    attention_tkg(
        q, k_active, v_active, k_prior, v_prior, mask, out, cfg, allocator, inv_freqs,
        rope_pos_ids, None, sink, active_blocks_table, k_out if cfg.fuse_rope else None,
    )  # fmt: skip
    allocator.close_scope()
    return out
