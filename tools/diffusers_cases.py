"""For `record_diffusers.py`: how each diffusers transformer makes its tables, and for which positions."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from diffusers.models import embeddings
from diffusers.models.transformers import ace_step_transformer

FRAMES, ROWS, COLUMNS = GRID = (3, 5, 7)
CPU = torch.device("cpu")
RANGES = [torch.arange(size) for size in GRID]
VIDEO = torch.cartesian_prod(*RANGES)  # [tokens, axes]
IMAGE = torch.cartesian_prod(*RANGES[1:])
CENTRED = VIDEO - torch.tensor([0, (ROWS + 1) // 2, (COLUMNS + 1) // 2])
IDS = VIDEO * torch.tensor([97, 61, 43]) + 1  # For those that take any positions: far apart, to show the slow pairs.
IDS4 = torch.cat([IDS, IDS.sum(1, keepdim=True)], 1)
LINE = torch.arange(300)[:, None]
WHOLE = ((0, 0), (ROWS, COLUMNS))  # A crop that leaves the positions whole numbers.


class Case(NamedTuple):
    tables: Callable[[torch.nn.Module], Any]
    positions: torch.Tensor = VIDEO
    head: int = 128
    config: dict[str, Any] = {}  # noqa: RUF012  Part of every recorded config.
    unrelated: dict[str, Any] = {}  # noqa: RUF012  Only needed to build the model.
    changes: dict[str, Any] = {}  # noqa: RUF012  Beyond theta and the axes' widths.
    changed_head: int | None = None
    attention: str | None = None  # its path, if it is not the first
    arguments: Callable[[torch.Tensor], dict[str, Any]] = lambda x: {}
    leading_text: int = 0  # tokens before those at `positions`
    # For a layer that cannot run alone on a CPU: from its module, q [1, S, H, D] and the tables to [S, D].
    turn: Callable[[ModuleType, torch.Tensor, Any], torch.Tensor] | None = None

    def but(self, **fields: Any) -> "Case":
        return self._replace(**fields)


def _head(changed: int) -> dict[str, Any]:
    return {"changes": {"attention_head_dim": changed}, "changed_head": changed}


def _latent(*sizes: int) -> torch.Tensor:
    return torch.ones(1, 1, *sizes)


def _no_text(x: torch.Tensor) -> dict[str, Any]:
    return {"encoder_hidden_states": x[:, :0]}


def _one_word(x: torch.Tensor) -> dict[str, Any]:
    return {"encoder_hidden_states": x[:, :1]}


def _itself(x: torch.Tensor) -> dict[str, Any]:
    return {"encoder_hidden_states": x}


def _cosmos3(model: torch.nn.Module) -> tuple[torch.Tensor, ...]:
    cos, sin = model.rotary_emb(IDS.T[:, None], CPU, torch.float32)
    return cos[0], sin[0], cos[0], sin[0]


def _allegro(model: torch.nn.Module) -> tuple:
    scales = tuple(model.config[f"interpolation_scale_{axis}"] for axis in "thw")
    tables = embeddings.get_3d_rotary_pos_embed_allegro(
        model.config.attention_head_dim, WHOLE, GRID[1:], FRAMES, scales
    )
    return tables[:3], VIDEO.T[:, None]


def _lumina2(model: torch.nn.Module) -> torch.Tensor:
    return model.rope_embedder._get_freqs_cis(IDS[None])


_FLUX = Case(lambda model: model.pos_embed(IDS), IDS, arguments=_no_text)
_FLUX2 = Case(lambda model: model.pos_embed(IDS4), IDS4, arguments=_no_text)
_WAN = Case(lambda model: model.rope(_latent(FRAMES, 2 * ROWS, 2 * COLUMNS)), **_head(64))
_HUNYUAN = Case(_WAN.tables, arguments=_one_word)
_QWEN = Case(
    lambda model: model.pos_embed([GRID], device=CPU, max_txt_seq_len=1), CENTRED, arguments=_one_word, leading_text=1
)
_COSMOS = _WAN.but(changes={"attention_head_dim": 64, "rope_scale": [1.0, 4.0, 3.0]})
_COGVIDEO = Case(
    lambda model: embeddings.get_3d_rotary_pos_embed(model.config.attention_head_dim, WHOLE, GRID[1:], FRAMES),
    head=64,
    config={"use_rotary_positional_embeddings": True},
    arguments=_no_text,
    **_head(128),
)
_COGVIEW = Case(lambda model: model.rope(_latent(2 * ROWS, 2 * COLUMNS)), IMAGE, 40, arguments=_no_text, **_head(64))
_DIT = Case(
    lambda model: embeddings.get_2d_rotary_pos_embed(
        model.config.attention_head_dim, WHOLE, GRID[1:], output_type="pt"
    ),
    IMAGE,
    88,
    unrelated={"in_channels": 4, "patch_size": 2, "hidden_size": 176},
)
_Z_IMAGE = Case(lambda model: model.rope_embedder(IDS)[None], IDS, config={"dim": 256})
_KANDINSKY = Case(
    lambda model: model.visual_rope_embeddings((1, *GRID), RANGES).flatten(1, 3), head=64, config={"model_dim": 128}
)
_JOY = Case(
    lambda model: model.get_rotary_pos_embed(list(GRID)),
    config={"hidden_size": 256},
    arguments=_one_word,
)
_MINIMAX = Case(lambda model: model.rope(IDS), IDS, unrelated={"hidden_size": 64}, changes={"rope_freq_dim": 8})
_ANYFLOW_SIZES = {
    "total_frames": FRAMES,
    "full_frame_shape": GRID[1:],
    "compressed_frame_shape": (1, 1),
    "num_compressed_frames": 0,
}
_ANYFLOW = _WAN.but(tables=lambda model: model.rope(_ANYFLOW_SIZES, CPU))
_LONG = {"type": "su", "short_factor": [1 + j / 32 for j in range(48)], "long_factor": [1 + j / 4 for j in range(48)]}

CASES = {
    "AceStepTransformer1DModel": Case(
        lambda model: ace_step_transformer._ace_step_rotary_freqs(
            len(LINE), model.head_dim, model.rope_theta, CPU, torch.float32
        ),
        LINE,
        config={"hidden_size": 256},
    ),
    "AllegroTransformer3DModel": Case(_allegro, head=96, changes={"interpolation_scale_w": 1.5}),
    "AnyFlowFARTransformer3DModel": _ANYFLOW.but(
        turn=lambda module, q, tables: module.apply_rotary_emb(q.transpose(1, 2), tables["query"])[0, 0]
    ),
    "AnyFlowTransformer3DModel": _ANYFLOW,
    "BriaFibo2Transformer2DModel": _Z_IMAGE,
    "BriaFiboTransformer2DModel": _FLUX.but(unrelated={"guidance_embeds": False}),
    "BriaTransformer2DModel": _FLUX,
    "ChromaTransformer2DModel": _FLUX.but(unrelated={"approximator_hidden_dim": 64}),
    "ChronoEditTransformer3DModel": _WAN.but(**_head(96)),
    "CogVideoXTransformer3DModel": _COGVIDEO,
    "CogView4Transformer2DModel": _COGVIEW.but(
        positions=IMAGE * 256 // torch.tensor(GRID[1:]), changes={"attention_head_dim": 64, "rope_axes_dim": [256, 256]}
    ),
    "ConsisIDTransformer3DModel": _COGVIDEO,
    "Cosmos3OmniTransformer": Case(
        _cosmos3,
        IDS,
        unrelated={"hidden_size": 64},
        changes={"rope_axes_dim": [32, 16, 16]},
        arguments=lambda x: {"und_seq": x[0], "gen_seq": x[0]},
    ),
    "CosmosControlNetModel": _COSMOS.but(
        unrelated={"model_channels": 256}, changes={"rope_scale": [1.0, 4.0, 3.0]}, changed_head=None
    ),
    "CosmosTransformer3DModel": _COSMOS,
    "EasyAnimateTransformer3DModel": Case(
        lambda model: model.rope_embedding(_latent(1, 60, 90)),
        torch.cartesian_prod(torch.arange(1), torch.arange(30), torch.arange(45)),
        64,
        unrelated={"in_channels": 4, "out_channels": 4, "patch_size": 2},
        arguments=_no_text,
        **_head(128),
    ),
    "Flux2Transformer2DModel": _FLUX2,
    "Flux3Transformer2DModel": _FLUX2.but(arguments=lambda x: {}),
    "FluxControlNetModel": _FLUX,
    "FluxTransformer2DModel": _FLUX,
    "GlmImageTransformer2DModel": _COGVIEW,
    "HeliosTransformer3DModel": Case(
        lambda model: model.rope(RANGES[0][None], ROWS, COLUMNS, CPU).flatten(2).transpose(1, 2)
    ),
    "HiDreamImageTransformer2DModel": Case(
        lambda model: model.pe_embedder(IDS[None]),
        IDS,
        config={"axes_dims_rope": [64, 32, 32]},
        unrelated={"patch_size": 2, "caption_channels": [8, 8]},
        changes={"attention_head_dim": 256},
        changed_head=256,
        attention="single_stream_blocks.0.block.attn1",
    ),
    "HunyuanDiT2DControlNetModel": _DIT.but(
        unrelated=_DIT.unrelated | {"transformer_num_layers": 4}, attention="blocks.0.attn1"
    ),
    "HunyuanDiT2DModel": _DIT,
    "HunyuanImageTransformer2DModel": Case(
        lambda model: model.rope(_latent(ROWS, COLUMNS)), IMAGE, arguments=_one_word
    ),
    "HunyuanVideo15Transformer3DModel": _HUNYUAN.but(
        tables=lambda model: model.rope(_latent(*GRID)),
        arguments=lambda x: _one_word(x) | {"attention_mask": torch.ones(1, 1, dtype=torch.bool)},
    ),
    "HunyuanVideoFramepackTransformer3DModel": _HUNYUAN.but(
        tables=lambda model: model.rope(RANGES[0], 2 * ROWS, 2 * COLUMNS, CPU)
    ),
    "HunyuanVideoTransformer3DModel": _HUNYUAN,
    "Ideogram4Transformer2DModel": Case(
        lambda model: model.rotary_emb(IDS[None]), IDS, 256, changes={"mrope_section": [32, 16, 16]}
    ),
    "JoyImageEditPlusTransformer3DModel": _JOY.but(
        tables=lambda model: [table[None] for table in model._get_rotary_pos_embed_for_range((0, 0, 0), GRID)]
    ),
    "JoyImageEditTransformer3DModel": _JOY,
    "Kandinsky5Transformer3DModel": _KANDINSKY,
    "Kandinsky6SRTransformer3DModel": _KANDINSKY.but(
        tables=lambda model: model.visual_rope_embeddings(RANGES).flatten(0, 2),
        turn=lambda module, q, tables: module.apply_rotary(q, tables)[0, :, 0],
    ),
    "Kandinsky6Transformer3DModel": Case(
        lambda model: model.visual_rope_embeddings(RANGES).flatten(0, 2), config={"model_dim": 256}
    ),
    "KandinskyS2VTransformer3DModel": _KANDINSKY.but(
        tables=lambda model: model.visual_rope_embeddings(GRID, RANGES).flatten(0, 2),
        turn=lambda module, q, tables: module.apply_rotary(q, tables)[0, :, 0],
    ),
    "Krea2Transformer2DModel": Case(lambda model: model.rotary_emb(IDS), IDS),
    "LongCatAudioDiTTransformer": Case(
        lambda model: model.rotary_embed(LINE[None].float()), LINE, 64, {"dit_dim": 128}
    ),
    "LongCatImageTransformer2DModel": _FLUX,
    "Lumina2Transformer2DModel": Case(_lumina2, IDS, 96, {"hidden_size": 192}, arguments=_itself),
    "LuminaNextDiT2DModel": Case(
        lambda model: embeddings.get_2d_rotary_pos_embed_lumina(model.head_dim, ROWS, COLUMNS).flatten(0, 1)[None],
        IMAGE,
        72,
        {"hidden_size": 144},
        arguments=lambda x: _itself(x) | {"attention_mask": torch.ones(x.shape[:2])},
    ),
    "MiniMaxH3ImageTransformer2DModel": _MINIMAX,
    "MiniMaxH3Transformer3DModel": _MINIMAX,
    "MiniMaxMusic3Transformer1DModel": Case(
        lambda model: model.rotary_emb(len(LINE), CPU), LINE, 64, changes={"rotary_dim": 16}
    ),
    "MotifVideoTransformer3DModel": _HUNYUAN,
    "NucleusMoEImageTransformer2DModel": _QWEN.but(
        tables=lambda model: model.pos_embed([GRID], CPU, 1), arguments=lambda x: {}, leading_text=0
    ),
    "OmniGenTransformer2DModel": Case(
        lambda model: model.rope(LINE.float(), LINE.T),
        LINE,
        96,
        {"hidden_size": 192, "max_position_embeddings": 131072, "rope_scaling": _LONG},
        {"pad_token_id": 0},
        {"original_max_position_embeddings": 64},
        arguments=_itself,
    ),
    "OvisImageTransformer2DModel": _FLUX,
    "PAN2Transformer3DModel": _HUNYUAN.but(changes={"rope_temporal_scale": 0.25}),
    "PRXTransformer2DModel": Case(
        lambda model: model.pe_embedder(IDS[None, :, 1:]),
        IDS[:, 1:],
        64,
        {"hidden_size": 128},
        changes={"axes_dim": [24, 40]},
        arguments=_one_word,
    ),
    "QwenImage21Transformer2DModel": Case(
        lambda model: model.pos_embed([(1, ROWS, COLUMNS)], torch.arange(2 + len(IMAGE)) >= 2, CPU)[2:],
        CENTRED[: len(IMAGE)] + torch.tensor([2, 0, 0]),
    ),
    "QwenImageControlNetModel": _QWEN,
    "QwenImageTransformer2DModel": _QWEN,
    "SanaVideoTransformer3DModel": _WAN.but(
        head=112, unrelated={"num_cross_attention_heads": 2, "cross_attention_dim": None}
    ),
    "SanaWMTransformer3DModel": Case(
        lambda model: model.rope(GRID, CPU),
        head=112,
        config={"hidden_size": 224},
        turn=lambda module, q, tables: module._apply_rotary_emb(q.permute(0, 2, 3, 1), tables)[0, 0].T,
    ),
    "SkyReelsV2Transformer3DModel": _WAN,
    "StableAudio3DiTModel": Case(lambda model: model.rotary_pos_emb(len(LINE), CPU), LINE, 64, {"embed_dim": 128}),
    "StableAudioDiTModel": Case(
        lambda model: embeddings.get_1d_rotary_pos_embed(
            model.config.attention_head_dim // 2, len(LINE), use_real=True, repeat_interleave_real=False
        ),
        LINE,
        64,
        **_head(128),
    ),
    "WanAnimate2Transformer3DModel": Case(
        lambda model: model._rope_freqs((0, 0, 0), CPU),
        config={"dim": 256},
        changes={"dim": 128},
        changed_head=64,
        turn=lambda module, q, tables: module.rope_apply(q, torch.tensor([GRID]), tables)[0, :, 0],
    ),
    "WanAnimateTransformer3DModel": _WAN,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN.but(unrelated={"vace_layers": [0]}),
    "ZImageTransformer2DModel": _Z_IMAGE,
}
