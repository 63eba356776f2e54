"""A Llama as functions of arrays, in JAX or NumPy, with heads on an axis of their own. `record` dumps it."""

import tensordrift


def run(np, setup, ids, folder, dtype="float32"):
    """Return the folder, with a recording of the model on a batch. `np` is numpy or jax.numpy."""

    def array(weight):
        return np.asarray(weight.detach().float().numpy()).astype(dtype)

    def norm(x, weight, epsilon=setup.epsilon):
        wide = x.astype("float32")
        return (wide / np.sqrt((wide * wide).mean(-1, keepdims=True) + epsilon)).astype(dtype) * array(weight)

    def heads(x, count):
        return x.reshape(*ids.shape, count, -1).transpose(0, 2, 1, 3)

    def turned(x, layer):
        width, base = x.shape[-1], setup.base / 10 if setup.has("rope_base", layer) else setup.base
        angles = np.outer(np.arange(ids.shape[1]), base ** (np.arange(0, width, 2) / -width)).astype("float32")
        in_pairs = setup.has("rope_layout", layer)
        a, b = (x[..., ::2], x[..., 1::2]) if in_pairs else np.split(x, 2, -1)
        both = a * np.cos(angles) - b * np.sin(angles), b * np.cos(angles) + a * np.sin(angles)
        return (np.stack(both, -1).reshape(x.shape) if in_pairs else np.concatenate(both, -1)).astype(dtype)

    def block(x, layer):
        def add(name, value):
            return dump.add(f"block_{layer + 1}.{name}", value)

        def product(x, part):
            return x @ array(setup.weight(layer, part)).T

        h = add("pre_norm", norm(x, setup.weight(layer, "input_layernorm")))
        counts = {"q": setup.heads, "k": setup.kv_heads, "v": setup.kv_heads}
        q, k, v = (add(part, heads(product(h, f"self_attn.{part}_proj"), count)) for part, count in counts.items())
        q, k = add("q_rotary", turned(q, layer)), add("k_rotary", turned(k, layer))
        k, v = (np.repeat(each, setup.heads // setup.kv_heads, 1) for each in (k, v))
        scale = (q.shape[-1] * (2 if setup.has("attention_scale", layer) else 1)) ** -0.5
        scores = (q @ k.transpose(0, 1, 3, 2)).astype("float32") * scale
        if not setup.has("no_mask", layer):
            scores = np.where(np.tri(ids.shape[1], dtype=bool), scores, -1e9)
        shares = np.exp(scores - scores.max(-1, keepdims=True))
        mixed = add("attn", add("attn_probs", (shares / shares.sum(-1, keepdims=True)).astype(dtype)) @ v)
        h = add("attn_out", product(mixed.transpose(0, 2, 1, 3).reshape(x.shape), "self_attn.o_proj"))
        x, before = x + h, x
        middle = add("mid", before if setup.has("stale_residual", layer) else x)
        epsilon = 1.0 if setup.has("norm_epsilon", layer) else setup.epsilon
        h = add("ffn_norm", norm(x, setup.weight(layer, "post_attention_layernorm"), epsilon))
        gate, up = (add(part, product(h, f"mlp.{part}_proj")) for part in ("gate", "up"))
        if setup.has("gate_and_up_swapped", layer):
            gate, up = up, gate
        steep = gate * (1.702 if setup.has("gelu", layer) else 1)
        h = product(add("act", gate * (0.5 + 0.5 * np.tanh(steep / 2)) * up), "mlp.down_proj")
        return add("out", middle + add("down", h * (1.1 if setup.has("down_scaled", layer) else 1)))

    with tensordrift.record(folder) as dump:
        x = dump.add("embedded", array(setup.weights["model.embed_tokens.weight"])[dump.add("tokens", ids.numpy())])
        for layer in range(setup.layers):
            x = block(x, layer)
        x = dump.add("normed", norm(x, setup.weights["model.norm.weight"]))
        dump.add("logits", x @ array(setup.weights["lm_head.weight"]).T)
    return folder
