"""diffusers' transformers, by `_class_name`.

`tools/record_diffusers.py` checks every row's rope, and `record_pipelines.py` its positions and step.
"""

import dataclasses
from collections.abc import Sequence

from jax_rope._base.checks import shown, static_integer, static_positive
from jax_rope._config import schedules
from jax_rope._config.families import axes, positions, steps
from jax_rope._config.families.layers import needs
from jax_rope._config.family import Family, LayerConfig, Refusal, Step, by_name
from jax_rope._config.keys import Config, count, list_of, width
from jax_rope._specs.norms import LayerNorm, RMSNorm
from jax_rope._specs.rope import Rope

_HEAD = "attention_head_dim"
# These size a table or choose the positions, and leave the rope as it is.
_ABOUT_POSITIONS = (
    "axes_lens rope_max_seq_len rope_temporal_skip_len use_layer3d_rope text_rope_max_pos index_rope_ref_image "
    "unified_3d_mrope_reset_spatial_ids unified_3d_mrope_temporal_modality_margin"
)
BASE = Family(
    pairing="interleaved",
    keys={"head_dim": (_HEAD,), "rope_theta": ()},  # Most classes fix theta in their code.
    harmless=dict.fromkeys(_ABOUT_POSITIONS.split(), ...),
    step=None,
)
HALF = BASE.but(pairing="half")
_THETA_KEY = {"rope_theta": ("rope_theta",)}


def _widths(config: Config, key: str, default: Sequence[int]) -> Sequence[int]:
    widths = config.read(key, list_of(static_integer), default)
    if any(each % 2 for each in widths):
        raise ValueError(f"the config's {key} must give each axis an even width, got {shown(widths)}")
    width(sum(widths), f"the width that the config's {key} gives")
    return widths


def _axial(key: str, *default: int, theta: float | None = None, theta_key: str = "rope_theta") -> Family:
    """A class whose config gives each axis's width, and also theta if that has a default here."""
    return BASE.but(
        theta=theta or BASE.theta,
        head_dim=lambda config: sum(_widths(config, key, default)),
        keys={"head_dim": (), "rope_theta": (theta_key,) if theta else ()},
        arrange=lambda layer, dim, theta: Rope.axial(_widths(layer.config, key, default), theta=theta),
    )


def _sixths(dim: int) -> tuple[int, int, int]:
    side = dim // 6 * 2
    return dim - 2 * side, side, side


def _cosmos(layer: LayerConfig, dim: int, theta: float) -> Rope:
    scales = layer.config.read("rope_scale", list_of(static_positive), (2.0, 1.0, 1.0))
    if len(scales) != 3:
        raise ValueError(f"the config's rope_scale must have 3 entries, got {shown(scales)}")
    thetas = [theta * scale ** (each / max(each - 2, 1)) for each, scale in zip(_sixths(dim), scales, strict=True)]
    return axes.rescaled(_sixths(dim), thetas, [1] * 3)


def _allegro(layer: LayerConfig, dim: int, theta: float) -> Rope:
    defaults = {"interpolation_scale_t": 2.2, "interpolation_scale_h": 2.0, "interpolation_scale_w": 2.0}
    speeds = [1 / layer.config.read(key, static_positive, scale) for key, scale in defaults.items()]
    return dataclasses.replace(axes.rescaled([dim // 3] * 3, [theta] * 3, speeds), blocks=3)


def _minimax_h3(layer: LayerConfig, dim: int, theta: float) -> Rope:
    return Rope.axial([2 * layer.config.read("rope_freq_dim", width, 16)] * 3, theta=theta)


def _pan2(layer: LayerConfig, dim: int, theta: float) -> Rope:
    widths = _widths(layer.config, "rope_axes_dim", (16, 56, 56))
    speeds = [layer.config.read("rope_temporal_scale", static_positive, 2 / 3)] + [1] * (len(widths) - 1)
    return axes.rescaled(widths, [theta] * len(widths), speeds)


def _sizes(hidden_size: str, heads: str) -> dict[str, tuple[str, ...]]:
    return {"head_dim": (), "hidden_size": (hidden_size,), "num_attention_heads": (heads,)}


# The norms are those of the image stream. Most classes fix eps in their code too.
RMS = Step(norm=RMSNorm(eps=1e-6), eps_key=())
RMS5 = Step(norm=RMSNorm(eps=1e-5), eps_key=())
ALL_HEADS = Step(norm=RMSNorm(eps=1e-6, over="all_heads"), weight="each_head", eps_key="eps")
LAYER = Step(norm=LayerNorm(eps=1e-6), bias=True, eps_key=())
WEIGHTLESS = Step(norm=LayerNorm(eps=1e-5), weight=None, eps_key=())
_RELU = Refusal("has a ReLU between its norm and its rotation", "Do both yourself, and pass q and k to apply_rope")

FLUX = _axial("axes_dims_rope", 16, 56, 56).but(step=RMS)
BRIA = _axial("axes_dims_rope", 16, 56, 56, theta=1e4).but(step=RMS, harmless={"time_theta": ...})
Z_IMAGE = _axial("axes_dims", 32, 48, 48, theta=256)
HUNYUAN = _axial("rope_axes_dim", 16, 56, 56, theta=256)
_HUNYUAN_STEP = RMS.but(steps.norm_unless_null)
JOY = _axial("rope_dim_list", 16, 56, 56, theta=256, theta_key="theta").but(step=RMS, harmless={"rope_type": ...})
SIXTHS = BASE.but(head_dim=128, arrange=lambda layer, dim, theta: Rope.axial(_sixths(dim), theta=theta))
WAN = SIXTHS.but(step=ALL_HEADS, positions=positions.WAN, harmless={"qk_norm": ...})
EIGHTHS = BASE.but(
    head_dim=64,
    arrange=lambda layer, dim, theta: Rope.axial((dim // 4, dim // 8 * 3, dim // 8 * 3), theta=theta),
    step=LAYER,
)
COGVIDEO = EIGHTHS.but(switched_off=needs("use_rotary_positional_embeddings", True))
COGVIEW = HALF.but(head_dim=40, arrange=axes.rows_then_columns, step=WEIGHTLESS, harmless={"rope_axes_dim": ...})
MROPE = HALF.but(theta=5e6, keys=_THETA_KEY, sections=(24, 20, 20), arrange=axes.interleaved)

_ROWS = {
    # The config gives each axis's width.
    "FluxTransformer2DModel": FLUX.but(positions=positions.KONTEXT),
    "FluxControlNetModel": FLUX.but(positions=positions.FLUX_CONTROL),
    "ChromaTransformer2DModel": FLUX.but(positions=positions.FLUX),
    "LongCatImageTransformer2DModel": FLUX.but(positions=positions.LONGCAT),
    "OvisImageTransformer2DModel": FLUX.but(positions=positions.OVIS),
    "QwenImageTransformer2DModel": FLUX.but(positions=positions.QWEN_OR_LAYERED),
    "QwenImageControlNetModel": FLUX.but(positions=positions.QWEN),
    "QwenImage21Transformer2DModel": FLUX.but(step=None),
    "NucleusMoEImageTransformer2DModel": FLUX.but(positions=positions.NUCLEUS),
    "BriaTransformer2DModel": BRIA.but(positions=positions.FLUX),
    "BriaFiboTransformer2DModel": BRIA.but(positions=positions.FIBO),
    "Flux2Transformer2DModel": _axial("axes_dims_rope", 32, 32, 32, 32, theta=2000).but(
        step=RMS.but(eps_key="eps"), positions=positions.FLUX2
    ),
    "Flux3Transformer2DModel": _axial("axes_dims_rope", 32, 32, 32, 32, theta=1e4),
    "Krea2Transformer2DModel": _axial("axes_dims_rope", 32, 48, 48, theta=1000).but(
        kv_heads=12, step=Step(norm=RMSNorm(eps=1e-5, weight_offset=1.0), eps_key="norm_eps"), positions=positions.FLUX
    ),
    "HiDreamImageTransformer2DModel": _axial("axes_dims_rope", 32, 32).but(
        head_dim=128,
        keys=BASE.keys,
        step=ALL_HEADS.but(norm=RMSNorm(eps=1e-5, over="all_heads"), eps_key=()),
        positions=positions.HIDREAM,
    ),
    "Lumina2Transformer2DModel": _axial("axes_dim_rope", 32, 32, 32).but(
        kv_heads=8, keys={"num_key_value_heads": ("num_kv_heads",)}, step=RMS5, positions=positions.LUMINA
    ),
    "ZImageTransformer2DModel": Z_IMAGE.but(
        keys={"num_attention_heads": ("n_heads",)},
        harmless={"n_kv_heads": ...},
        step=RMS5.but(steps.norm_if("qk_norm", True), steps.norm_unless_null),
        positions=positions.Z_IMAGE,
    ),
    "BriaFibo2Transformer2DModel": Z_IMAGE,
    "HunyuanVideoTransformer3DModel HunyuanVideo15Transformer3DModel MotifVideoTransformer3DModel": HUNYUAN.but(
        step=_HUNYUAN_STEP, positions=positions.HUNYUAN
    ),
    "HunyuanVideoFramepackTransformer3DModel": HUNYUAN,
    "HunyuanImageTransformer2DModel": _axial("rope_axes_dim", 64, 64, theta=256).but(
        step=_HUNYUAN_STEP, positions=positions.HUNYUAN_IMAGE
    ),
    "PAN2Transformer3DModel": HUNYUAN.but(arrange=_pan2, step=RMS, positions=positions.HUNYUAN),
    "HeliosTransformer3DModel": _axial("rope_dim", 44, 42, 42, theta=1e4),
    "JoyImageEditTransformer3DModel": JOY.but(positions=positions.JOY),
    "JoyImageEditPlusTransformer3DModel": JOY.but(positions=positions.JOY_PLUS),
    "Kandinsky5Transformer3DModel Kandinsky6SRTransformer3DModel KandinskyS2VTransformer3DModel": _axial(
        "axes_dims", 16, 24, 24
    ),
    "Kandinsky6Transformer3DModel": _axial("axes_dims", 32, 48, 48).but(harmless={"axes_dims_a": ..., "ca_rope": ...}),
    "PRXTransformer2DModel": _axial("axes_dim", 32, 32, theta=1e4, theta_key="theta").but(
        keys={"num_attention_heads": ("num_heads",)}, step=RMS, positions=positions.FLAT
    ),
    "MiniMaxH3Transformer3DModel MiniMaxH3ImageTransformer2DModel": HALF.but(
        head_dim=128, keys=_THETA_KEY, arrange=_minimax_h3
    ),
    # The head is shared out by a rule.
    "WanTransformer3DModel WanVACETransformer3DModel WanAnimateTransformer3DModel SkyReelsV2Transformer3DModel "
    "AnyFlowTransformer3DModel": WAN,
    "ChronoEditTransformer3DModel": WAN.but(positions=positions.CHRONO),
    "AnyFlowFARTransformer3DModel": SIXTHS,
    "WanAnimate2Transformer3DModel": SIXTHS.but(
        head_dim=lambda config: config.read("dim", count, 5120) // config.read("num_heads", count, 40),
        keys={"head_dim": ()},
    ),
    "SanaVideoTransformer3DModel": SIXTHS.but(head_dim=112, step=_RELU, positions=positions.WAN),
    "SanaWMTransformer3DModel": SIXTHS.but(
        head_dim=112,
        keys={"head_dim": ("linear_head_dim",)},
        harmless={"pos_embed_type": ...},
        positions=positions.VIDEO,
    ),
    "CosmosTransformer3DModel CosmosControlNetModel": HALF.but(
        head_dim=128, arrange=_cosmos, harmless={"extra_pos_embed_type": ...}, step=RMS5, positions=positions.COSMOS
    ),
    "CogVideoXTransformer3DModel": COGVIDEO.but(positions=positions.COGVIDEO),
    "ConsisIDTransformer3DModel": COGVIDEO.but(positions=positions.CONSIS),
    "EasyAnimateTransformer3DModel": EIGHTHS.but(
        harmless={"time_position_encoding_type": ...}, positions=positions.EASY_ANIMATE
    ),
    "AllegroTransformer3DModel": HALF.but(head_dim=96, arrange=_allegro, step=Step(), positions=positions.VIDEO),
    "CogView4Transformer2DModel": COGVIEW.but(positions=positions.COGVIEW),
    "GlmImageTransformer2DModel": COGVIEW.but(positions=positions.FLAT),
    "HunyuanDiT2DModel HunyuanDiT2DControlNetModel": BASE.but(
        head_dim=88, arrange=axes.columns_then_rows, step=LAYER, positions=positions.HUNYUAN_DIT
    ),
    "LuminaNextDiT2DModel": BASE.but(keys={"head_dim": ()}, arrange=axes.row_and_column_in_turn),
    # As in a language model.
    "Cosmos3OmniTransformer": MROPE.but(
        head_dim=128, keys={"head_dim": ("head_dim",), "mrope_section": ("rope_axes_dim",)}
    ),
    "Ideogram4Transformer2DModel": MROPE.but(head_dim=256, keys={"mrope_section": ("mrope_section",)}),
    "OmniGenTransformer2DModel": HALF.but(
        keys={"head_dim": ("head_dim",), "rope_theta": ("rope_base",)},
        original_length=4096,
        rope_types={"su": schedules.longrope},
    ),
    "AceStepTransformer1DModel": HALF.but(theta=1e6, head_dim=128, keys={"head_dim": ("head_dim",), **_THETA_KEY}),
    "LongCatAudioDiTTransformer": HALF.but(theta=1e5, keys=_sizes("dit_dim", "dit_heads")),
    "MiniMaxMusic3Transformer1DModel": HALF.but(head_dim=64, rotary_dim=32, keys={"rotary_dim": ("rotary_dim",)}),
    "StableAudioDiTModel": HALF.but(head_dim=64, partial=0.5),
    "StableAudio3DiTModel": HALF.but(partial=0.5, keys=_sizes("embed_dim", "num_heads")),
}
FAMILIES = by_name(_ROWS)
