"""A Llama model with random weights, small enough that a real llama.cpp server answers in milliseconds."""

import gguf
import numpy as np

from benchmarks.workloads.text import WORDS

WIDTH, HIDDEN, HEADS, LAYERS = 256, 512, 4, 4


def write_tiny_model(path):
    rng = np.random.default_rng(0)
    # The tokenizer joins pieces only into other pieces, so each word needs all its beginnings.
    pieces = sorted({f"▁{word}"[:end] for word in WORDS for end in range(1, len(word) + 2)})
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)} | dict.fromkeys(pieces, kinds.NORMAL)

    writer = gguf.GGUFWriter(path, "llama")
    numbers = {
        "context_length": 4096,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
        "block_count": LAYERS,
        "attention.head_count": HEADS,
    }
    for key, number in numbers.items():
        writer.add_uint32(f"llama.{key}", number)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))
    writer.add_token_scores([float(len(token)) for token in tokens])

    shapes = {"token_embd": (len(tokens), WIDTH), "output": (len(tokens), WIDTH), "output_norm": (WIDTH,)}
    block = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,), "ffn_down": (WIDTH, HIDDEN)}
    block |= dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_output"], (WIDTH, WIDTH))
    block |= dict.fromkeys(["ffn_gate", "ffn_up"], (HIDDEN, WIDTH))
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in block.items()}
    for name, shape in shapes.items():
        weights = np.ones(shape) if len(shape) == 1 else rng.normal(0, 0.1, shape)
        if name == "output":
            weights[: -len(pieces)] = 0  # It must say words: a lone byte is no text.
        writer.add_tensor(f"{name}.weight", weights.astype(np.float32))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    return path
