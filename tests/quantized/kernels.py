"""A product that keeps its weight stationary, as the fused layers do."""

import nki
import nki.language as nl

from nki_kernels.kernels.matmul.epilogue import Epilogue
from nki_kernels.kernels.matmul.main_loop import Product, main_loop
from nki_kernels.kernels.matmul.operands import Operand
from nki_kernels.kernels.matmul.partition import Block
from nki_kernels.kernels.matmul.results import Writer
from nki_kernels.kernels.matmul.schedule import Stream, Strips
from nki_kernels.kernels.tiles import span, spans


@nki.jit
def weight_first(x, w, w_scales, stream):
    (depth, channels), tokens = stream.sizes(w.shape), x.shape[-1]
    out = nl.ndarray((1, channels, tokens), dtype=nl.float32, buffer=nl.shared_hbm)
    sink = Writer(out, Strips(2, 128, tokens, "float32"), Epilogue())
    x_stream = Stream("copy", "bfloat16", "bfloat16", stream.depth, tokens, 2, 1)
    product = Product(Operand(w, stream, w_scales), Operand(x, x_stream), sink)
    block = Block((1,), 0, span(0, channels), span(0, tokens))
    main_loop(list(product.steps([block], spans(0, depth, stream.depth))), stream.prefetch)
    return out
