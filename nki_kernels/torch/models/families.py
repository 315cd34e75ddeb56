"""The families of transformers whose layers are fused, by the name of their package."""

from typing import Any

_LLAMA = {"nki_offset": 0.0, "nki_promotes": True}
_LLAMA |= {"nki_caps_logits": False, "nki_has_softcap": False}
_GEMMA = _LLAMA | {"nki_offset": 1.0, "nki_promotes": False}
FAMILIES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _LLAMA),
    **dict.fromkeys(("mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3"), _LLAMA),
    "gpt_oss": _LLAMA | {"nki_promotes": False},
    "gemma": _GEMMA,
    "gemma2": _GEMMA | {"nki_caps_logits": True, "nki_has_softcap": True},
    "gemma3": _GEMMA | {"nki_caps_logits": True},
}
"""How each differs. The rest shows in the parts that its modules have."""
