"""Flash attention for transformers' paged cache, with nothing to download or build.

transformers would fetch its kernels from the Hub, which a compute node often cannot reach. PyTorch's own kernel serves
the passes that have prompts in them. It takes no table of pages before 2.12, so a Triton kernel serves the rest.
"""

from typing import Any

import torch
import transformers
import triton
import triton.language as tl
from transformers import modeling_flash_attention_utils
from transformers.integrations.flash_attention import flash_attention_forward

NAME = "flash_attention_2_of_torch"  # transformers reads the kind and the version from it
KEYS_AT_A_TIME = 64  # it divides a page
LEAST_TILE = 16  # of a matrix product in Triton


def switch_on(network: Any) -> None:
    transformers.AttentionInterface.register(NAME, flash_attention_forward)
    # transformers has no way to register the kernels themselves. It keeps those that it loaded last.
    load = modeling_flash_attention_utils._lazy_imports
    kernels = (_attend_to_one_row, _attend_packed, _attend_to_pages, None, None)  # no row is padded
    modeling_flash_attention_utils._lazy_imports = lambda *_, **__: kernels
    try:
        network.set_attn_implementation(NAME)
    finally:
        modeling_flash_attention_utils._lazy_imports = load


def _attend_to_one_row(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, **options: Any) -> Any:
    """transformers runs a single row with no pages, to learn the shapes of the cache."""
    length = queries.shape[1]
    bounds = torch.tensor([0, length], dtype=torch.int32, device=queries.device)
    options.update(cu_seqlens_q=bounds, cu_seqlens_k=bounds, max_seqlen_q=length, max_seqlen_k=length)
    return _attend_packed(queries[0], keys[0], values[0], **options)[None]


def _attend_packed(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int] | None = None,
) -> Any:
    """The keywords are those of flash-attn's `flash_attn_varlen_func`."""
    window = {} if window_size is None else {"window_size_left": window_size[0], "window_size_right": 0}
    rows = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    return torch.ops.aten._flash_attention_forward(
        queries, keys, values, *rows, 0.0, causal, False, scale=softmax_scale, **window
    )[0]


def _attend_to_pages(
    queries: torch.Tensor,
    key_pages: torch.Tensor,
    value_pages: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    *,
    cache_seqlens: torch.Tensor,
    block_table: torch.Tensor,
    softmax_scale: float | None,
    causal: bool,
) -> torch.Tensor:
    """One new token a row, which joins the cache. The keywords are those of flash-attn's `flash_attn_with_kvcache`."""
    rows, _, query_heads, width = queries.shape
    _, page_tokens, key_heads, _ = key_pages.shape
    group = query_heads // key_heads
    queries, keys, values = queries.contiguous(), keys.contiguous(), values.contiguous()
    out = torch.empty_like(queries)
    _pages_kernel[rows, key_heads](
        *(queries, keys, values, key_pages, value_pages, block_table, cache_seqlens, out),
        width**-0.5 if softmax_scale is None else softmax_scale,
        block_table.stride(0),
        key_heads=key_heads,
        group=group,
        width=width,
        page_tokens=page_tokens,
        tile_heads=max(LEAST_TILE, triton.next_power_of_2(group)),
        tile_width=max(LEAST_TILE, triton.next_power_of_2(width)),
        tile_keys=min(KEYS_AT_A_TIME, page_tokens),
    )
    return out


@triton.jit  # type: ignore[untyped-decorator]
def _pages_kernel(
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    key_pages: tl.tensor,
    value_pages: tl.tensor,
    page_tables: tl.tensor,
    cached_counts: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    table_stride: tl.tensor,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    width: tl.constexpr,
    page_tokens: tl.constexpr,
    tile_heads: tl.constexpr,
    tile_width: tl.constexpr,
    tile_keys: tl.constexpr,
) -> None:
    """For one row and one key head, with the query heads that share it. A row that only pads has a count of -1."""
    row, head = tl.program_id(0), tl.program_id(1)
    cached = tl.load(cached_counts + row)
    page_table = page_tables + row * table_stride
    heads, columns, tokens = tl.arange(0, tile_heads), tl.arange(0, tile_width), tl.arange(0, tile_keys)
    is_column = columns < width

    query_at = ((row * key_heads + head) * group + heads[:, None]) * width + columns[None, :]
    is_query = (heads[:, None] < group) & is_column[None, :]
    query = tl.load(queries + query_at, is_query, other=0.0)
    new_at = (row * key_heads + head) * width + columns
    new_key = tl.load(new_keys + new_at, is_column, other=0.0)
    new_value = tl.load(new_values + new_at, is_column, other=0.0)

    # The running softmax starts from the new token, so nothing that this kernel writes is read back.
    highest = tl.sum(query.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale
    total = tl.full([tile_heads], 1.0, tl.float32)
    weighted = total[:, None] * new_value.to(tl.float32)[None, :]
    for start in range(0, cached, tile_keys):
        first = tl.load(page_table + start // page_tokens).to(tl.int64) * page_tokens + start % page_tokens
        cached_at = ((first + tokens[:, None]) * key_heads + head) * width + columns[None, :]
        is_token = start + tokens < cached
        is_cached = is_token[:, None] & is_column[None, :]
        key = tl.load(key_pages + cached_at, is_cached, other=0.0)
        value = tl.load(value_pages + cached_at, is_cached, other=0.0)
        scores = tl.where(is_token[None, :], tl.dot(query, tl.trans(key)) * scale, float("-inf"))
        new_highest = tl.maximum(highest, tl.max(scores, 1))
        shrink = tl.exp(highest - new_highest)
        weights = tl.exp(scores - new_highest[:, None])
        total = total * shrink + tl.sum(weights, 1)
        weighted = weighted * shrink[:, None] + tl.dot(weights.to(value.dtype), value)
        highest = new_highest
    tl.store(out + query_at, (weighted / total[:, None]).to(query.dtype), is_query)

    if cached >= 0:
        place = tl.load(page_table + cached // page_tokens).to(tl.int64) * page_tokens + cached % page_tokens
        tl.store(key_pages + (place * key_heads + head) * width + columns, new_key, is_column)
        tl.store(value_pages + (place * key_heads + head) * width + columns, new_value, is_column)
