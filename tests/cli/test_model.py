"""`nki-kernels model`"""

import json

import pytest

from tests.cli.running import refusal, run

pytest.importorskip("transformers")

TINY = {"model_type": "llama", "hidden_size": 32, "intermediate_size": 48, "vocab_size": 64}
TINY |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
WEIGHTS = 2 * 64 * 32 + 32 + 3 * (3 * 32 * 48 + 2 * 32 * 32 + 2 * 16 * 32 + 2 * 32)


def folder(tmp_path, encoding="utf-8", **changes):
    (tmp_path / "config.json").write_text(json.dumps(TINY | changes), encoding=encoding)
    return tmp_path


def test_times_memory_and_kernels(tmp_path):
    found = run("model --batch 2 --prompt 8 --context 20 --json", folder(tmp_path)).json
    prefill, decode, training = found["steps"].values()
    assert (found["source"], found["weight_bytes"]) == ("modelled", 2 * WEIGHTS)
    assert decode["memory_bytes"] == 2 * WEIGHTS + 3 * 2 * (2 * 20 * 16 * 2)
    assert training["memory_bytes"] > 12 * WEIGHTS
    assert prefill["kernels"]["gated_mlp"]["launches"] == 3
    assert decode["kernels"]["decode_attention"]["launches"] == 3
    assert "linear_cross_entropy" in training["kernels"]
    for step in (prefill, decode, training):
        assert step["ms"] == pytest.approx(sum(each["ms"] for each in step["kernels"].values()))


def test_the_text_says_what_is_modelled_and_what_is_left_out(tmp_path):
    line = "model --prompt 8 --tensor-parallel 2 --weights int8 --target trn1"
    text = run(line, folder(tmp_path, "utf-8-sig") / "config.json").out
    for part in ("Times are modelled", "2 logical cores of trn1", "all-reduce", "are frozen"):
        assert part in text


@pytest.mark.parametrize(
    "changes",
    [
        {"return_dict": False},
        {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}},
        {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}, "max_position_embeddings": 8},
    ],
)
def test_fields_that_change_no_kernel(tmp_path, changes):
    line = "model --prompt 8 --context 20 --weights int8 --json"
    plain = run(line, folder(tmp_path)).json["steps"]["decode"]["ms"]
    assert run(line, folder(tmp_path, **changes)).json["steps"]["decode"]["ms"] == plain


def test_a_checkpoint_in_fp8_is_modelled_in_fp8(tmp_path):
    stored = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    found = run("model --prompt 1 --json", folder(tmp_path, quantization_config=stored)).json
    in_16_bits, scales = 2 * 64 * 32 + 7 * 32, 3 * 7  # The embedding, the head and the norms.
    assert found["weights"] == "float8_e4m3"
    assert found["weight_bytes"] == WEIGHTS + in_16_bits + 4 * scales


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ("", {"hidden_size": 2**17, "head_dim": 2**15}, "doesn't fit: a logical core has 24 GiB"),
        ("--batch 9000000", {}, "a smaller --batch"),
        ("", {"model_type": "unheard_of"}, "'unheard_of', which transformers doesn't know"),
        ("", {"model_type": "t5"}, "give a causal language model"),
        ("", {"hidden_size": "wide"}, "is no llama config"),
        ("", {"num_hidden_layers": 10**6}, "give 1 to 1024"),
        ("--tensor-parallel 3", {}, "can't be split 3 ways"),
        ("--prompt 5000", {"model_type": "gpt2"}, "has 1024 positions"),
        ("--weights int16", {}, "use bf16"),
        ("--weights int4", {}, "use bf16"),
        ("", {"model_type": None}, "has no model_type"),
        ("", {"num_attention_heads": 0}, "num_attention_heads=0"),
        ("", {"num_key_value_heads": 3}, "no multiple of its num_key_value_heads=3"),
        ("", {"hidden_act": "zorp"}, "it knows no 'zorp'"),
        ("", {"model_type": "bloom"}, "attention in code of its own"),
        ("", {"quantization_config": {"quant_method": "awq"}}, "quantized by 'awq'"),
    ],
)
def test_refusals(tmp_path, options, changes, message):
    assert message in refusal(f"model {options}", folder(tmp_path, "utf-16", **changes))


def test_a_folder_without_a_config(tmp_path):
    assert "config.json doesn't exist" in refusal("model", tmp_path)
    (tmp_path / "config.json").write_text("{")
    assert "is not JSON" in refusal("model", tmp_path)
