"""The table of diffusers' transformers, by `_class_name`. `tools/record_diffusers.py` checks every row.

Positions are (frame, row, column) or (row, column), unless docs/families.md says otherwise.
"""

from collections.abc import Callable, Sequence

from jax_rope._base.checks import shown, static_integer, static_positive, static_tuple
from jax_rope._base.pairs import DEFAULT_THETA, axial_frequencies, chunked_axes
from jax_rope._config import _arrangements as arrangements
from jax_rope._config import _rules as rules
from jax_rope._config._families import NOT_A_ROTATION
from jax_rope._config._family import Family, Fields
from jax_rope._config._keys import Config, count, width

Axial = Callable[[Config, float], Fields]
_HEAD = "attention_head_dim"


def _axial(widths: Sequence[int], theta: float, source: str) -> Fields:
    if not widths or any(each % 2 for each in widths):
        raise ValueError(f"the config's {source} must give each axis an even width, got {shown(widths)}")
    dim, pairs = width(sum(widths), f"the width that the config's {source} gives"), [each // 2 for each in widths]
    return {"dim": dim, "span": None, "axes": chunked_axes(pairs), "frequencies": axial_frequencies(pairs, theta)}


def _stated(key: str, *default: int) -> Axial:
    return lambda config, theta: _axial(config.read(key, static_tuple, default, item=static_integer), theta, key)


def _sixths(head: int) -> tuple[int, int, int]:
    side = head // 6 * 2
    return head - 2 * side, side, side


def _eighths(head: int) -> tuple[int, int, int]:
    return head // 4, head // 8 * 3, head // 8 * 3


def _shared(split: Callable[[int], Sequence[int]], default: int, key: str = _HEAD) -> Axial:
    """The axes' widths follow from the head's."""
    return lambda config, theta: _axial(split(config.read(key, width, default)), theta, key)


def _rescaled(widths: Sequence[int], thetas: Sequence[float], speeds: Sequence[float], source: str) -> Fields:
    """Each axis has a theta of its own, and a factor on its frequencies."""
    fields = _axial(widths, DEFAULT_THETA, source)
    if not len(widths) == len(thetas) == len(speeds):
        raise ValueError(f"the config's {source} must have 3 entries, one each for frames, rows and columns")
    runs = zip(widths, thetas, speeds, strict=True)
    frequencies = tuple(speed * f for each, theta, speed in runs for f in axial_frequencies([each // 2], theta))
    return fields | {"frequencies": frequencies, "theta": DEFAULT_THETA}


def _allegro(config: Config, theta: float) -> Fields:
    scales = [config.read(f"interpolation_scale_{axis}", static_positive, scale) for axis, scale in _ALLEGRO_SCALES]
    widths = [config.read(_HEAD, width, 96) // 3] * 3
    return _rescaled(widths, [theta] * 3, [1 / scale for scale in scales], _HEAD) | {"blocks": 3}


def _cosmos(config: Config, theta: float) -> Fields:
    widths = _sixths(config.read(_HEAD, width, 128))
    scales = config.read("rope_scale", static_tuple, (2.0, 1.0, 1.0), item=static_positive)
    if len(scales) != 3:
        raise ValueError(f"the config's rope_scale must have 3 entries, got {shown(scales)}")
    thetas = [theta * scale ** (each / max(each - 2, 1)) for each, scale in zip(widths, scales, strict=True)]
    return _rescaled(widths, thetas, [1] * 3, _HEAD)


def _minimax_h3(config: Config, theta: float) -> Fields:
    return _axial([2 * config.read("rope_freq_dim", width, 16)] * 3, theta, "rope_freq_dim")


def _in_front(axial: Axial) -> Axial:
    """For classes whose heads may be wider than their axes."""

    def fields(config: Config, theta: float) -> Fields:
        found = axial(config, theta)
        return found | {"span": None if found["dim"] == config.read(_HEAD, width, 128) else "front"}

    return fields


def _pan2(config: Config, theta: float) -> Fields:
    widths = config.read("rope_axes_dim", static_tuple, (16, 56, 56), item=static_integer)
    speed = config.read("rope_temporal_scale", static_positive, 2 / 3)
    return _rescaled(widths, [theta] * 3, [speed, 1, 1], "rope_axes_dim")


def _wan_animate_2(config: Config, theta: float) -> Fields:
    return _axial(_sixths(config.read("dim", count, 5120) // config.read("num_heads", count, 40)), theta, "dim")


def _sizes(hidden_size: str, heads: str) -> dict[str, tuple[str, ...]]:
    return {"head_dim": (), "hidden_size": (hidden_size,), "num_attention_heads": (heads,), "rope_theta": ()}


def _theta(theta: float, key: str = "rope_theta") -> Family:
    """Most classes fix theta in their code. These have a key for it."""
    return BASE.but(theta=theta, keys={**BASE.keys, "rope_theta": (key,)})


_ALLEGRO_SCALES = (("t", 2.2), ("h", 2.0), ("w", 2.0))
# These size a table or choose the positions, which are the caller's.
_ABOUT_POSITIONS = (
    "axes_lens rope_max_seq_len rope_temporal_skip_len use_layer3d_rope text_rope_max_pos index_rope_ref_image "
    "unified_3d_mrope_reset_spatial_ids unified_3d_mrope_temporal_modality_margin"
)
BASE = Family(
    pairing="interleaved",
    keys={"head_dim": (_HEAD,), "rope_theta": ()},
    inert=dict.fromkeys(_ABOUT_POSITIONS.split(), ...),
)
HALF = BASE.but(pairing="half")


def _also_inert(*keys: str) -> dict[str, object]:
    return {**BASE.inert, **dict.fromkeys(keys, ...)}


_FLUX_AXES = _stated("axes_dims_rope", 16, 56, 56)
_COGVIDEO = BASE.but(axial=_shared(_eighths, 64))
_MROPE = HALF.but(theta=5e6, sections=(24, 20, 20), arrange=arrangements.interleaved)

# Each key lists the classes that share a row.
_ROWS = {
    # The config gives each axis's width.
    "FluxTransformer2DModel FluxControlNetModel ChromaTransformer2DModel": BASE.but(axial=_FLUX_AXES),
    "LongCatImageTransformer2DModel OvisImageTransformer2DModel": BASE.but(axial=_FLUX_AXES),
    "QwenImageTransformer2DModel QwenImageControlNetModel QwenImage21Transformer2DModel": BASE.but(axial=_FLUX_AXES),
    "NucleusMoEImageTransformer2DModel": BASE.but(axial=_FLUX_AXES),
    "BriaTransformer2DModel BriaFiboTransformer2DModel": _theta(1e4).but(
        axial=_FLUX_AXES, inert=_also_inert("time_theta")
    ),
    "Flux2Transformer2DModel": _theta(2000).but(axial=_stated("axes_dims_rope", 32, 32, 32, 32)),
    "Flux3Transformer2DModel": _theta(1e4).but(axial=_stated("axes_dims_rope", 32, 32, 32, 32)),
    "Krea2Transformer2DModel": _theta(1000).but(axial=_stated("axes_dims_rope", 32, 48, 48)),
    "HiDreamImageTransformer2DModel": BASE.but(axial=_in_front(_stated("axes_dims_rope", 32, 32))),
    "Lumina2Transformer2DModel": BASE.but(axial=_stated("axes_dim_rope", 32, 32, 32)),
    "ZImageTransformer2DModel BriaFibo2Transformer2DModel": _theta(256).but(axial=_stated("axes_dims", 32, 48, 48)),
    "HunyuanVideoTransformer3DModel HunyuanVideo15Transformer3DModel HunyuanVideoFramepackTransformer3DModel "
    "MotifVideoTransformer3DModel": _theta(256).but(axial=_stated("rope_axes_dim", 16, 56, 56)),
    "HunyuanImageTransformer2DModel": _theta(256).but(axial=_stated("rope_axes_dim", 64, 64)),
    "PAN2Transformer3DModel": _theta(256).but(axial=_pan2),
    "HeliosTransformer3DModel": _theta(1e4).but(axial=_stated("rope_dim", 44, 42, 42)),
    "JoyImageEditTransformer3DModel JoyImageEditPlusTransformer3DModel": _theta(256, "theta").but(
        axial=_stated("rope_dim_list", 16, 56, 56), inert=_also_inert("rope_type")
    ),
    "Kandinsky5Transformer3DModel Kandinsky6SRTransformer3DModel KandinskyS2VTransformer3DModel": BASE.but(
        axial=_stated("axes_dims", 16, 24, 24)
    ),
    "Kandinsky6Transformer3DModel": BASE.but(
        axial=_stated("axes_dims", 32, 48, 48), inert=_also_inert("axes_dims_a", "ca_rope")
    ),
    "PRXTransformer2DModel": _theta(1e4, "theta").but(axial=_stated("axes_dim", 32, 32)),
    "MiniMaxH3Transformer3DModel MiniMaxH3ImageTransformer2DModel": _theta(1e4).but(
        pairing="half", axial=_in_front(_minimax_h3)
    ),
    # The head is shared out by a rule.
    "WanTransformer3DModel WanVACETransformer3DModel WanAnimateTransformer3DModel ChronoEditTransformer3DModel "
    "SkyReelsV2Transformer3DModel AnyFlowTransformer3DModel AnyFlowFARTransformer3DModel": BASE.but(
        axial=_shared(_sixths, 128)
    ),
    "WanAnimate2Transformer3DModel": BASE.but(axial=_wan_animate_2),
    "SanaVideoTransformer3DModel": BASE.but(axial=_shared(_sixths, 112)),
    "SanaWMTransformer3DModel": BASE.but(
        axial=_shared(_sixths, 112, "linear_head_dim"), inert=_also_inert("pos_embed_type")
    ),
    "CosmosTransformer3DModel CosmosControlNetModel": HALF.but(
        axial=_cosmos, inert=_also_inert("extra_pos_embed_type")
    ),
    "CogVideoXTransformer3DModel ConsisIDTransformer3DModel": _COGVIDEO.but(
        switched_off=rules.needs("use_rotary_positional_embeddings", True)
    ),
    "EasyAnimateTransformer3DModel": _COGVIDEO.but(inert=_also_inert("time_position_encoding_type")),
    "AllegroTransformer3DModel": HALF.but(axial=_allegro),
    "CogView4Transformer2DModel GlmImageTransformer2DModel": HALF.but(
        head_dim=40, arrange=arrangements.rows_then_columns, inert=_also_inert("rope_axes_dim")
    ),
    "HunyuanDiT2DModel HunyuanDiT2DControlNetModel": BASE.but(head_dim=88, arrange=arrangements.columns_then_rows),
    "LuminaNextDiT2DModel": BASE.but(
        keys=_sizes("hidden_size", "num_attention_heads"), arrange=arrangements.row_and_column_in_turn
    ),
    # As in a language model.
    "Cosmos3OmniTransformer": _MROPE.but(head_dim=128, keys={"mrope_section": ("rope_axes_dim",)}),
    "Ideogram4Transformer2DModel": _MROPE.but(
        head_dim=256, keys={"head_dim": (_HEAD,), "mrope_section": ("mrope_section",)}
    ),
    "OmniGenTransformer2DModel": HALF.but(
        keys={"rope_theta": ("rope_base",)}, original_length=4096, rope_types={"su": "longrope"}
    ),
    "AceStepTransformer1DModel": HALF.but(theta=1e6, head_dim=128, keys={}),
    "LongCatAudioDiTTransformer": HALF.but(theta=1e5, keys=_sizes("dit_dim", "dit_heads")),
    "MiniMaxMusic3Transformer1DModel": HALF.but(
        head_dim=64, rotary_dim=32, keys={**BASE.keys, "rotary_dim": ("rotary_dim",)}
    ),
    "StableAudioDiTModel": HALF.but(head_dim=64, partial=0.5),
    "StableAudio3DiTModel": HALF.but(partial=0.5, keys=_sizes("embed_dim", "num_heads")),
}

DIFFUSERS = {name: family for names, family in _ROWS.items() for name in names.split()}

_EACH_HEAD = "each head has angles of its own. Pass its cos and sin as Tables, shaped [B, S, H, W]"
REFUSED_CLASSES = {
    "ErnieImageTransformer2DModel": NOT_A_ROTATION,
    "LTXVideoTransformer3DModel": _EACH_HEAD,
    "LTX2VideoTransformer3DModel": _EACH_HEAD,
    "MochiTransformer3DModel": _EACH_HEAD,
    "SanaWMLTX2RefinerTransformer3DModel": _EACH_HEAD,
}
