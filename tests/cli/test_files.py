"""Reading and writing tensors, as `nki-kernels matmul` meets them."""

import io
import json
import pickle
import subprocess
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from nki_kernels.cli.main import main
from nki_kernels.cli.reading import open_tensor
from tests.cli.running import refusal, run

A = np.arange(6, dtype=np.float32).reshape(2, 3)
B = np.arange(12, dtype=np.float32).reshape(3, 4)
PRODUCT = [[20, 23, 26, 29], [56, 68, 80, 92]]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", A)
    np.save("b.npy", B)
    np.savez_compressed("both.npz", a=A, b=B)
    safetensors.numpy.save_file({"h.0.a": A, "dense/kernel:0": B}, "both.safetensors")
    return tmp_path


def product(line, *more):
    finished = run(f"matmul -o out.npy {line}", *more)
    assert (finished.status, finished.err) == (0, "")
    return np.load("out.npy").tolist()


@pytest.mark.parametrize(
    "files",
    [
        "a.npy b.npy",
        "both.npz:a both.npz:b",
        "both.safetensors:h.0.a both.safetensors:dense/kernel:0",
    ],
)
def test_each_format_is_read(files):
    assert product(files) == PRODUCT


@pytest.mark.parametrize(
    "saved",
    [
        np.asfortranarray(A),
        A.astype(">f4"),
        A.astype(np.float64),
        A.astype(np.int64),
        A.astype(ml_dtypes.bfloat16),
        np.asfortranarray(A.astype(ml_dtypes.float8_e5m2)),
    ],
)
def test_an_array_reads_the_same_however_numpy_saved_it(saved):
    np.save("a.npy", saved)
    np.savez("one.npz", saved)
    assert product("a.npy b.npy --dtype fp32") == PRODUCT
    assert product("one.npz b.npy --dtype fp32") == PRODUCT


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_safetensors_keeps_narrow_dtypes(dtype):
    safetensors.numpy.save_file({"first": B, "x": A.astype(dtype)}, "x.safetensors")
    loaded = open_tensor("x.safetensors:x").load()
    assert (loaded.dtype.name, loaded.astype(np.float32).tolist()) == (dtype, A.tolist())


@pytest.mark.parametrize(
    ("descr", "dtype"),
    [
        *[(name, name) for name in ("bfloat16", "float8_e4m3", "float8_e4m3fn", "float8_e5m2")],
        ("<bfloat16", "bfloat16"),
        ("<V2", "bfloat16"),
        ("|float8_e4m3fnuz", "float8_e4m3fnuz"),
        ([("bfloat16", "<u2")], "bfloat16"),
        ([("e4m3fn", "|u1")], "float8_e4m3fn"),
    ],
)
@pytest.mark.parametrize("order", "CF")
def test_a_npy_header_may_name_a_narrow_dtype(descr, dtype, order):
    with open("a.npy", "wb") as file:
        header = {"descr": descr, "fortran_order": order == "F", "shape": A.shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.write(A.astype(dtype).tobytes(order))
    with zipfile.ZipFile("a.npz", "w") as archive:
        archive.write("a.npy")
    assert open_tensor("a.npy").load().dtype.name == dtype
    assert product("a.npz b.npy --dtype fp32") == PRODUCT


INDEX = "model/model.safetensors.index.json"


def save_sharded(folder, encoding="utf-8", **weight_map):
    """As in the hub's cache: the shards are links to files with other names."""
    (folder / "model").mkdir()
    for name, array in {"a": A, "b": B}.items():
        safetensors.numpy.save_file({name: array}, f"blob-{name}", {"format": "pt"})
        (folder / f"model/{name}.safetensors").symlink_to(f"../blob-{name}")
    weight_map |= {"a": "a.safetensors", "b": "b.safetensors", "c": "absent.safetensors"}
    text = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2)
    (folder / INDEX).write_text(text, encoding, newline="\r\n")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_sharded_checkpoint_is_read_by_its_index_or_its_folder(folder, encoding):
    save_sharded(folder, encoding)
    assert product(f"{INDEX}:a model/:b") == PRODUCT
    assert "one of the inputs" in refusal(f"matmul {INDEX}:a b.npy -o model/a.safetensors")


def test_a_folder_with_one_file_of_weights_is_read(folder):
    safetensors.numpy.save_file({"a": A, "b": B}, "diffusion_pytorch_model.safetensors")
    assert product(".:a .:b") == PRODUCT


@pytest.mark.parametrize(
    ("name", "message"),
    [
        (INDEX, "pick one with FILE:NAME"),
        (f"{INDEX}:c", "'absent.safetensors', which is not beside it"),
        (f"{INDEX}:outside", "outside its folder"),
        (f"{INDEX}:moved", "a.safetensors' has no tensor 'moved'"),
        (f"{INDEX}:pickled", "old.bin' holds pickled objects"),
        (f"{INDEX}:number", "index.json' is damaged"),
        ("config.json:a", "has no weight_map"),
    ],
)
def test_a_wrong_index_is_refused(folder, name, message):
    save_sharded(folder, outside="../blob-a", moved="a.safetensors", pickled="old.bin", number=1)
    (folder / "model/old.bin").write_bytes(pickle.dumps(A))
    (folder / "config.json").write_text("{}")
    assert message in refusal("matmul", name, "b.npy")


@pytest.mark.skipif(sys.platform != "linux", reason="needs sparse files and a cap on memory")
def test_one_tensor_of_a_shard_larger_than_memory_is_read():
    large = 5 * 2**30
    entries = {
        "large": {"dtype": "U8", "shape": [large], "data_offsets": [0, large]},
        "a": {"dtype": "F32", "shape": A.shape, "data_offsets": [large, large + A.nbytes]},
    }
    header = json.dumps(entries).encode()
    with open("shard.safetensors", "wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek(large, io.SEEK_CUR)
        file.write(A.tobytes())
    code = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))\n"
    code += "from nki_kernels.cli.main import main; main()"
    line = "matmul shard.safetensors:a b.npy -o out.npy"
    subprocess.run([sys.executable, "-c", code, *line.split()], check=True)
    assert np.load("out.npy").tolist() == PRODUCT


def test_fp8_in_npy_needs_its_type_named():
    np.save("a.npy", A.astype(ml_dtypes.float8_e4m3))
    assert "--dtype float8_e4m3" in refusal("matmul a.npy b.npy")
    assert product("a.npy b.npy --dtype float8_e4m3") == PRODUCT


def test_a_name_is_only_text_and_the_content_decides_the_format(folder):
    name = "[red] 12:30 $(é)\x1b.bin"
    (folder / "a.npy").rename(name)
    finished = run("matmul", name, "b.npy")
    assert finished.status == 0
    assert "[red] 12:30 $(" in finished.out
    assert "\x1b" not in finished.out


@pytest.mark.parametrize("name", ["a.npy", "both.npz:a", "both.safetensors:h.0.a"])
def test_a_file_cut_anywhere_is_refused(folder, name):
    path = folder / name.partition(":")[0]
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"truncated|empty"):
            open_tensor(name).load()


@pytest.mark.parametrize("name", ["a.npy", "both.npz:a", "both.safetensors:h.0.a"])
def test_a_changed_byte_gives_an_array_or_one_line_that_names_the_file(folder, name):
    path = folder / name.partition(":")[0]
    whole, messages = path.read_bytes(), []
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 0x11]) + whole[place + 1 :])
        try:
            tensor = open_tensor(name)
            assert tensor.load().shape == tensor.spec.shape
        except ValueError as error:
            messages.append(str(error))
    assert messages
    assert all(path.name in message and "\n" not in message for message in messages)


def test_pickles_are_refused_in_every_wrapping(folder):
    np.save("objects.npy", np.array([{}], object))
    np.savez("objects.npz", np.array([{}], object))
    (folder / "plain.npy").write_bytes(pickle.dumps(A))
    with zipfile.ZipFile("model.pt", "w") as archive:
        archive.writestr("model/data.pkl", pickle.dumps(A))
    for name in ("objects.npy", "objects.npz", "plain.npy", "model.pt"):
        assert f"'{name}' holds pickled objects" in refusal("matmul", name, "b.npy")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (A.astype(np.float64), "holds float64, which Trainium lacks: convert it on loading"),
        (A.astype(np.complex64), "not real numbers"),
        (np.array(["1"]), "not real numbers"),
        (b"1,2\r\n3,4\r\n", "is not a .npy"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (np.float32(1), "a "),
    ],
)
def test_other_content_is_refused(folder, content, message):
    (folder / "a.npy").write_bytes(content) if type(content) is bytes else np.save("a.npy", content)
    assert message in refusal("matmul a.npy b.npy")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("none.npy b.npy", "'none.npy': no such file"),
        (". b.npy", "not a regular file"),
        ("both.npz b.npy", "holds 2 tensors: pick one with FILE:NAME, from 'a', 'b'"),
        ("both.safetensors:h.0.b b.npy", "has no tensor 'h.0.b': it has 'h.0.a'"),
        ("a.npy:a b.npy", "has no name"),
        ("a.npy a.npy", "(2, 3)"),
    ],
)
def test_a_wrong_input_leaves_an_earlier_output_as_it_was(folder, line, message):
    (folder / "out.npy").write_text("earlier")
    assert message in refusal(f"matmul {line} -o out.npy")
    assert (folder / "out.npy").read_text() == "earlier"


@pytest.mark.parametrize(
    ("value", "dtype"), [(1e5, "fp16"), (300, "fp8"), (0.5, "int8"), (128, "int8")]
)
def test_a_conversion_that_would_lose_a_value_is_refused(value, dtype):
    np.save("a.npy", np.full((2, 3), value, np.float32))
    assert f"holds {float(value)}, which doesn't fit" in refusal(
        f"matmul a.npy b.npy --dtype {dtype}"
    )


@pytest.mark.parametrize(
    ("name", "stored"), [("c.npy", "float32"), ("c.NPZ", "float32"), ("c.safetensors", "bfloat16")]
)
def test_bfloat16_is_widened_where_the_format_has_no_name_for_it(name, stored):
    finished = run("matmul a.npy b.npy --dtype bf16 --json -o", name)
    assert finished.json["output"] == {"path": name, "dtypes": {"out": stored}}
    written = open_tensor(name).load()
    assert (written.dtype.name, written.astype(np.float32).tolist()) == (stored, PRODUCT)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.txt", "must end in"),
        ("both.npz:c", "must end in"),
        ("none/out.npy", "doesn't exist"),
        ("folder.npy", "not a regular file"),
        ("a.npy", "one of the inputs"),
        ("link.npy", "one of the inputs"),
    ],
)
def test_a_wrong_output_is_refused(folder, name, message):
    (folder / "folder.npy").mkdir()
    (folder / "link.npy").symlink_to("a.npy")
    assert message in refusal("matmul a.npy b.npy -o", name)
    assert np.load("a.npy").tolist() == A.tolist()


def test_a_full_disk_leaves_no_part_of_a_file(folder, monkeypatch):
    def fill_the_disk(file, *args, **kwargs):
        file.write(b"\x93NUMPY")
        raise OSError(28, "No space left on device")

    before = set(folder.iterdir())
    monkeypatch.setattr(np, "save", fill_the_disk)
    assert "'out.npy' was not written: No space" in refusal("matmul a.npy b.npy -o out.npy")
    assert set(folder.iterdir()) == before


def test_a_name_that_the_terminal_cannot_encode_is_escaped(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr("sys.stdout", terminal)
    with pytest.raises(SystemExit, match="0"):
        main(["matmul", "a.npy", "b.npy", "-o", "\xe9.npy"])
    assert rb"'\xe9.npy'" in terminal.buffer.getvalue()
