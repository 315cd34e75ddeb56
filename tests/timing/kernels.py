"""Small kernels that each show one trait of the timing model."""

import contextlib

import nki
import nki.isa as nisa
import nki.language as nl


def loaded(x):
    tile = nl.ndarray(x.shape, x.dtype)
    nisa.dma_copy(tile, x)
    return tile


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, buffer=nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


@nki.jit
def matmuls(x, count, reuse=False, zero=False):
    """`count` products, each copied out of PSUM."""
    tile = loaded(x)
    result = nl.ndarray(x.shape, nl.float32)
    for _ in range(count):
        address = (0, 0) if reuse else None
        sums = nl.ndarray(x.shape, nl.float32, buffer=nl.psum, address=address)
        if zero:
            nisa.memset(sums, 0.0)
        for k in range(4):
            nisa.nc_matmul(sums, tile[:, 0:128], tile, accumulate=k > 0)
        nisa.tensor_copy(result, sums, engine=nisa.vector_engine)
    return stored(result)


@nki.jit
def stream(x, buffers, width):
    """Load column blocks into rotating buffers, and square each."""
    ring = nl.ndarray((x.shape[0], buffers, width), x.dtype)
    result = nl.ndarray((x.shape[0], width), x.dtype)
    for i in range(x.shape[1] // width):
        nisa.dma_copy(ring[:, i % buffers], x[:, i * width : (i + 1) * width])
        nisa.activation(result, nl.square, ring[:, i % buffers])
    return stored(result) if nl.num_programs() == 1 else None


@nki.jit
def load_rows(x):
    for i in range(x.shape[0]):
        loaded(x[i])


@nki.jit
def functions(x, other):
    tile = loaded(x)
    for i in range(10):
        nisa.activation(tile, getattr(nl, other) if i % 2 else nl.exp, tile)
    return stored(tile)


@nki.jit
def two_readers(x, same_bank):
    """The vector and the scalar engine read PSUM at once."""
    tile = loaded(x)
    sums = nl.ndarray((128, 2, 512), nl.float32, buffer=nl.psum)
    for bank in range(2):
        nisa.nc_matmul(sums[:, bank], tile[:, 0:128], tile, accumulate=False)
    left, right = nl.ndarray(x.shape, nl.float32), nl.ndarray(x.shape, nl.float32)
    for _ in range(50):
        nisa.tensor_copy(left, sums[:, 0], engine=nisa.vector_engine)
        nisa.activation(right, nl.copy, sums[:, 0 if same_bank else 1])


@nki.jit
def late_partner(x, delay):
    """Core 1 works before a swap, and core 0 after it."""
    tile = loaded(x)
    theirs = nl.ndarray(x.shape, x.dtype)
    other = 1 - nl.program_id()
    for _ in range(delay * nl.program_id()):
        nisa.activation(tile, nl.square, tile)
    nisa.sendrecv(tile, theirs, other, other, 0)
    for _ in range(delay * other):
        nisa.activation(theirs, nl.square, theirs)


@nki.jit
def maxima(x, count, chained):
    tile = loaded(x)
    for _ in range(count):
        result = tile if chained else nl.ndarray(x.shape, x.dtype)
        nisa.tensor_tensor(result, tile, tile, nl.maximum, engine=nisa.vector_engine)


@nki.jit
def behind_a_load(x, count, forbid):
    """The vector engine's first instruction waits for a long load, and its others for nothing."""
    with nl.no_reorder() if forbid else contextlib.nullcontext():
        tile = loaded(x)
        nisa.tensor_copy(tile[:, 0:1], tile[:, 1:2], engine=nisa.vector_engine)
        for _ in range(count):
            nisa.memset(nl.ndarray((128, 512), nl.uint8), 0, engine=nisa.vector_engine)


@nki.jit
def tiled(x, count, tiles):
    """Matmuls of 32 columns, which take turns at so many tiles of the array."""
    tile = loaded(x)
    for i in range(count):
        sums = nl.ndarray(x.shape, nl.float32, buffer=nl.psum)
        column = i % tiles * 32
        part = sums[column : column + 32]
        place = {"tile_position": (0, column), "tile_size": (128, 32)}
        nisa.nc_matmul(part, tile[:, 0:32], tile, accumulate=False, **place)


@nki.jit
def overwritten(x):
    tile = loaded(x)
    for _ in range(20):
        nisa.activation(nl.ndarray(x.shape, x.dtype), nl.square, tile)
    nisa.memset(tile[:, 100:101], 0, engine=nisa.vector_engine)


@nki.jit
def row_blocks(x, count, unrolled=0):
    """Load the first blocks of rows, in a run-time loop or so many of them unrolled."""

    def body(i):
        loaded(x[nl.ds(i * 128, 128)])

    end = nisa.scalar_load(loaded(count))
    for i in range(unrolled):
        body(i)
    if not unrolled:
        nl.fori_loop(0, end, body)


@nki.jit
def every_row_block(x, blocks, nested):
    """A loop with fixed bounds, whose body has a loop too, or needs two activation tables."""

    def body(i):
        tile = loaded(x[nl.ds(i * 128, 128)])
        if nested:
            nl.fori_loop(0, 2, lambda _: nisa.tensor_scalar(tile, tile, nl.add, 1.0))
        for function in () if nested else (nl.exp, nl.gelu):
            nisa.activation(tile, function, tile)
        nisa.nc_matmul(nl.ndarray((128, 128), nl.float32, nl.psum), tile[:, :128], tile[:, :128])

    nl.fori_loop(0, blocks, body)


@nki.jit
def gather(table, rows, skip=False):
    """128 rows of the table for each column of `rows`."""
    offsets, width = loaded(rows), table.shape[1]
    mode = nisa.oob_mode.skip if skip else nisa.oob_mode.error
    for i in range(rows.shape[1]):
        chosen = table.ap([[width, 128], [1, width]], vector_offset=offsets[:, i : i + 1])
        nisa.dma_copy(nl.ndarray((128, width), table.dtype), chosen, oob_mode=mode)


@nki.jit
def copies(x, steps):
    """Each step is an engine, and the first columns of a target and a source in one tile."""
    tile = loaded(x)
    for engine, target, source, width in steps:
        dst, src = tile[:, target : target + width], tile[:, source : source + width]
        if engine == "dma":
            nisa.dma_copy(dst, src)
        else:
            nisa.tensor_copy(dst, src, engine=getattr(nisa.engine, engine))


@nki.jit
def strided_stationary(x, step):
    """Matmuls whose stationary tile is every so many columns of `x`."""
    tile = loaded(x)
    for _ in range(100):
        sums = nl.ndarray((128, 4), nl.float32, buffer=nl.psum)
        nisa.nc_matmul(sums, tile[:, 0 : 128 * step : step], tile[:, 0:4])
