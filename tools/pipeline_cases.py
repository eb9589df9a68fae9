"""For `record_pipelines.py`: how each diffusers transformer is called, with the ids and tables of its own pipeline."""

import importlib
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.models import embeddings
from PIL import Image

CPU, FLOAT = torch.device("cpu"), torch.float32
WIDTH = 16  # of text and of other conditions
ONE = torch.ones(1)

Grid = tuple[int, int, int]
Inputs = dict[str, Any]


class Call(NamedTuple):
    grids: list[Grid]
    text_tokens: int = 0
    fps: float | None = None
    config: dict[str, Any] = {}  # noqa: RUF012


class Case(NamedTuple):
    inputs: Callable[[torch.nn.Module, Call], Inputs]  # `forward` gets those that it takes.
    calls: list[Call]
    config: dict[str, Any] = {}  # noqa: RUF012  Part of every recorded config.
    unrelated: dict[str, Any] = {}  # noqa: RUF012  Only needed to build the model.

    def but(self, **fields: Any) -> "Case":
        return self._replace(**fields)

    def also(self, *calls: Call) -> "Case":
        return self._replace(calls=[*self.calls, *calls])


IMAGES = [(1, 1, 1), (1, 3, 5), (1, 8, 4), (1, 19, 10)]
VIDEOS = [(1, 1, 1), (2, 3, 5), (5, 4, 2), (3, 6, 13)]
REFERENCES = [[(1, 3, 5), (1, 9, 2)], [(1, 12, 12), (1, 4, 7)]]
MORE_REFERENCES = [*REFERENCES, [(1, 2, 3), (1, 5, 13), (1, 1, 1), (1, 6, 4)]]
CROPS = [(1, 1, 1), (2, 4, 6), (3, 9, 6), (2, 7, 13), (1, 8, 8), (2, 17, 3), (1, 4, 50), (1, 1, 8)]


def alone(grids: list[Grid], **config: Any) -> list[Call]:
    return [Call([grid], config=config) for grid in grids]


def with_text(grids: list[Any], **config: Any) -> list[Call]:
    lists = [each if isinstance(each, list) else [each] for each in grids]
    return [Call(each, (3, 32, 1, 45, 7)[number % 5], config=config) for number, each in enumerate(lists)]


def common(model: torch.nn.Module, call: Call) -> Inputs:
    """What most classes take under the same names. Where text has cross-attention, there is some all the same."""
    tokens = call.text_tokens or 2
    return {
        "encoder_hidden_states": torch.ones(1, tokens, WIDTH),
        "encoder_attention_mask": torch.ones(1, tokens, dtype=torch.bool),
        "pooled_projections": torch.ones(1, WIDTH),
        **dict.fromkeys(("timestep", "timesteps", "r_timestep", "t"), ONE),
        **dict.fromkeys(("original_size", "target_size", "crop_coords"), torch.ones(1, 2)),
    }


def _pipeline(name: str, model: torch.nn.Module) -> Any:
    """A pipeline with no text encoder, whose VAE passes latents through."""
    pipeline = object.__new__(getattr(diffusers, name))
    parts = {"transformer": model, "vae_scale_factor": 1, "vae_scale_factor_spatial": 1, "latent_channels": 1}
    parts |= dict.fromkeys(("text_encoder", "text_encoder_2"))
    vars(pipeline).update(parts, _encode_vae_image=lambda image, generator: image)
    return pipeline


def _latent(grid: tuple[int, ...], patch: tuple[int, ...] = (1, 2, 2)) -> torch.Tensor:
    return torch.ones(1, 4, *(size * each for size, each in zip(grid, patch, strict=True)))


def _image(grid: Grid, patch: int = 2) -> torch.Tensor:
    return _latent(grid[1:], (patch, patch))


def _tokens(call: Call) -> torch.Tensor:
    return torch.ones(1, sum(frames * rows * columns for frames, rows, columns in call.grids), 4)


def _video(model: torch.nn.Module, call: Call) -> Inputs:
    return {"hidden_states": _latent(call.grids[0])}


def _picture(model: torch.nn.Module, call: Call) -> Inputs:
    return {"hidden_states": _image(call.grids[0])}


def _with(base: Callable, more: Callable[[Call], Inputs]) -> Callable:
    return lambda model, call: base(model, call) | more(call)


def _latent_ids(pipeline: Any, grid: Grid) -> torch.Tensor:
    patch = 1 if isinstance(pipeline, diffusers.BriaPipeline) else 2  # Bria counts it in the VAE's scale.
    return pipeline.prepare_latents(1, 1, patch * grid[1], patch * grid[2], FLOAT, CPU, None)[1]


def _flux(name: str, text_ids: Callable[[Any, torch.Tensor], torch.Tensor] | None = None) -> Callable:
    def inputs(model: torch.nn.Module, call: Call) -> Inputs:
        pipeline, text = _pipeline(name, model), torch.ones(1, call.text_tokens, WIDTH)
        ids = _latent_ids(pipeline, call.grids[0])
        return {
            "hidden_states": _tokens(call),
            "controlnet_cond": _tokens(call),
            "controlnet_mode": torch.zeros(1, 1, dtype=torch.long),
            "img_ids": ids,
            # These pipelines make their zeros while they run the text encoder.
            "txt_ids": text_ids(pipeline, text) if text_ids else torch.zeros(call.text_tokens, 3),
        }

    return inputs


def _flux_text(pipeline: Any, text: torch.Tensor) -> torch.Tensor:
    return pipeline.encode_prompt(None, None, CPU, prompt_embeds=text)[2]


def _kontext(model: torch.nn.Module, call: Call) -> Inputs:
    inputs = _flux("FluxPipeline", _flux_text)(model, call)
    if len(call.grids) > 1:
        (_, rows, columns), reference = call.grids[0], _image(call.grids[1])[:, :1]
        pipeline = _pipeline("FluxKontextPipeline", model)
        ids = pipeline.prepare_latents(reference, 1, 1, 2 * rows, 2 * columns, FLOAT, CPU)[2:]
        inputs["img_ids"] = torch.cat(ids)
    return inputs


def _fibo(model: torch.nn.Module, call: Call) -> Inputs:
    pipeline = _pipeline("BriaFiboEditPipeline", model)
    vars(pipeline).update(
        image_processor=SimpleNamespace(preprocess=lambda _, height, width: _image((1, height // 16, width // 16), 1)),
        vae=SimpleNamespace(
            parameters=lambda: iter([ONE]),
            config=SimpleNamespace(latents_mean=[0.0], latents_std=[1.0]),
            encode=lambda image: SimpleNamespace(latent_dist=SimpleNamespace(mean=image)),
        ),
    )
    ids = [pipeline.prepare_latents(1, 4, *call.grids[0][1:], FLOAT, CPU, None)[1]]
    for number, (_, rows, columns) in enumerate(call.grids[1:], start=1):
        image = Image.new("RGB", (16 * columns, 16 * rows))
        ids.append(pipeline.prepare_reference_latents(image, 4, FLOAT, CPU, reference_index=number)[1])
    return {
        "hidden_states": _tokens(call),
        "img_ids": torch.cat(ids),
        "txt_ids": torch.zeros(call.text_tokens, 3),
        "text_encoder_layers": [torch.ones(1, call.text_tokens, WIDTH)] * 2,
    }


def _longcat(model: torch.nn.Module, call: Call) -> Inputs:
    module = importlib.import_module(diffusers.LongCatImagePipeline.__module__)
    if len(call.grids) == 1:
        pipeline = diffusers.LongCatImagePipeline(None, None, None, None, None, model)
        pipeline.vae_scale_factor = 1
        ids = _latent_ids(pipeline, call.grids[0])
    else:
        pipeline, (_, rows, columns) = _pipeline("LongCatImageEditPipeline", model), call.grids[0]
        vars(pipeline).update(vae=SimpleNamespace(config=SimpleNamespace(latent_channels=1)))
        reference = _image(call.grids[1])[:, :1]
        ids = pipeline.prepare_latents(reference, 1, 1, 2 * rows, 2 * columns, FLOAT, call.text_tokens, CPU, None)[2:]
        ids = torch.cat(ids)
    return {
        "hidden_states": _tokens(call),
        "img_ids": ids,
        "txt_ids": module.prepare_pos_ids(num_token=call.text_tokens),
    }


def _flux2(model: torch.nn.Module, call: Call) -> Inputs:
    pipeline, (target, *references) = diffusers.Flux2Pipeline, [_image(grid, 1) for grid in call.grids]
    ids = [pipeline._prepare_latent_ids(target), *([pipeline._prepare_image_ids(references)] if references else [])]
    text_ids = pipeline._prepare_text_ids(torch.ones(1, call.text_tokens, 1))
    return {"hidden_states": _tokens(call), "img_ids": torch.cat(ids, 1), "txt_ids": text_ids}


def _krea2(model: torch.nn.Module, call: Call) -> Inputs:
    return {
        "hidden_states": _tokens(call),
        "encoder_hidden_states": torch.ones(1, call.text_tokens, 1, WIDTH),
        "position_ids": diffusers.Krea2Pipeline.prepare_position_ids(call.text_tokens, *call.grids[0][1:], CPU),
    }


def _hidream(model: torch.nn.Module, call: Call) -> Inputs:
    """Its text is T5's, Llama's last layer and the block's own layer of Llama."""
    return _picture(model, call) | {
        "encoder_hidden_states": None,
        "encoder_hidden_states_t5": torch.ones(1, call.text_tokens - 2, WIDTH),
        "encoder_hidden_states_llama3": torch.ones(1, 1, 1, WIDTH),
        "pooled_embeds": torch.ones(1, WIDTH),
    }


def _qwen(model: torch.nn.Module, call: Call) -> Inputs:
    return {"hidden_states": _tokens(call), "controlnet_cond": _tokens(call), "img_shapes": [call.grids]}


def _z_image(model: torch.nn.Module, call: Call) -> Inputs:
    return {"x": [_latent(call.grids[0])[0]], "cap_feats": [torch.ones(call.text_tokens, WIDTH)]}


def _hunyuan15(call: Call) -> Inputs:
    """Its text is the image encoder's, ByT5's and the language model's."""
    one = {"encoder_hidden_states_2": torch.ones(1, 1, WIDTH), "encoder_attention_mask_2": torch.ones(1, 1)}
    return (
        common(None, call._replace(text_tokens=call.text_tokens - 2)) | one | {"image_embeds": torch.ones(1, 1, WIDTH)}
    )


def _hunyuan_image(model: torch.nn.Module, call: Call) -> Inputs:
    grid = call.grids[0][-len(model.config.patch_size) :]
    return {"hidden_states": _latent(grid, model.config.patch_size)}


def _joy(model: torch.nn.Module, call: Call) -> Inputs:
    return {"hidden_states": torch.stack([_latent(grid) for grid in call.grids], 1)}


def _joy_plus(model: torch.nn.Module, call: Call) -> Inputs:
    return {
        "hidden_states": _tokens(call)[..., None, None, None].expand(-1, -1, -1, 1, 2, 2),
        "shape_list": [call.grids],
    }


def _wan_animate(model: torch.nn.Module, call: Call) -> Inputs:
    frames, *sides = call.grids[0]  # The first frame is the reference.
    return {
        "hidden_states": _latent(call.grids[0]).repeat(1, 3, 1, 1, 1),
        "pose_hidden_states": _latent((frames - 1, *sides)),
        "face_pixel_values": torch.ones(1, 3, 4 * frames - 7, 16, 16),
    }


def _cosmos(model: torch.nn.Module, call: Call) -> Inputs:
    latent = _latent(call.grids[0])
    inputs = {"hidden_states": latent, "fps": call.fps}
    if "ControlNet" in type(model).__name__:
        # It resizes a padding mask with torchvision, which does nothing here.
        transforms = SimpleNamespace(functional=SimpleNamespace(resize=lambda mask, *_, **__: mask))
        transforms.InterpolationMode = SimpleNamespace(NEAREST=None)
        importlib.import_module(type(model).__module__).transforms = transforms
        inputs["padding_mask"] = latent[:, :1, 0]
        inputs |= {"latents": latent, "controls_latents": latent, "condition_mask": latent[:, :1]}
    return inputs


def _cogvideo(name: str) -> Callable:
    def inputs(model: torch.nn.Module, call: Call) -> Inputs:
        patch = model.config.patch_size
        latent = _latent(call.grids[0], (model.config.get("patch_size_t") or 1, patch, patch))
        frames, height, width = latent.shape[2:]
        tables = _pipeline(name, model)._prepare_rotary_positional_embeddings(height, width, frames, CPU)
        return {"hidden_states": latent.transpose(1, 2), "image_rotary_emb": tables}

    return inputs


def _allegro(model: torch.nn.Module, call: Call) -> Inputs:
    latent = _latent(call.grids[0])
    frames, height, width = latent.shape[2:]
    tables = _pipeline("AllegroPipeline", model)._prepare_rotary_positional_embeddings(1, height, width, frames, CPU)
    return {"hidden_states": latent, "image_rotary_emb": tables}


def _hunyuan_dit(model: torch.nn.Module, call: Call) -> Inputs:
    """The pipeline makes its tables in the middle of `__call__`, so its two steps are repeated here."""
    module, sides = importlib.import_module(diffusers.HunyuanDiTPipeline.__module__), call.grids[0][1:]
    crop = module.get_resize_crop_region_for_grid(sides, 512 // 8 // model.config.patch_size)
    latent, text, mask = _image(call.grids[0], model.config.patch_size), torch.ones(1, 2, WIDTH), torch.ones(1, 2)
    return {
        "hidden_states": latent,
        "controlnet_cond": latent,
        "text_embedding_mask": mask,
        "encoder_hidden_states_t5": text,
        "text_embedding_mask_t5": mask,
        "image_rotary_emb": embeddings.get_2d_rotary_pos_embed(model.config.attention_head_dim, crop, sides),
    }


_FLUX = Case(_flux("FluxPipeline", _flux_text), with_text(IMAGES))
_QWEN = Case(_qwen, with_text(IMAGES))
_WAN = Case(_video, [*alone(VIDEOS), *alone(VIDEOS[1:2], attention_head_dim=48)])
_WAN_NORMS = alone(VIDEOS[1:2], qk_norm=None)
_HUNYUAN = Case(_video, with_text(VIDEOS), unrelated={"guidance_embeds": False})
_COSMOS = Case(_cosmos, [*alone(VIDEOS), *(Call([(7, 2, 3)], fps=fps) for fps in (16, 24, 30, 12.5))])
_COGVIDEO = Case(
    _cogvideo("CogVideoXPipeline"),
    [*with_text(CROPS), *with_text(CROPS[3:6], sample_height=26, sample_width=21)],
    {"use_rotary_positional_embeddings": True},
)
_DIT = Case(
    _hunyuan_dit,
    [*alone([*IMAGES, (1, 8, 8), (1, 5, 40)]), *alone(IMAGES[1:2], patch_size=4)],
    {"patch_size": 2},
    {"hidden_size": 176, "text_len": 2, "text_len_t5": 2, "use_style_cond_and_image_meta_size": False},
)
_LAYERS = [[(1, 2, 3)] * 7, [(1, 5, 8)] * 3, [(1, 3, 3), (1, 3, 3), (1, 11, 4)]]
_STACKS = [[(1, 3, 5)] * 2, [(1, 2, 1)] * 4]

CASES = {
    "AllegroTransformer3DModel": Case(_allegro, alone(VIDEOS[1:]), unrelated={"cross_attention_dim": 192}),
    "AnyFlowTransformer3DModel": _WAN.but(
        inputs=lambda model, call: {
            "hidden_states": _latent(call.grids[0]).transpose(1, 2),
            **dict.fromkeys(("timestep", "r_timestep"), torch.ones(1, call.grids[0][0])),
        }
    ),
    "BriaFiboTransformer2DModel": Case(_fibo, with_text([*IMAGES, *MORE_REFERENCES])),
    "BriaTransformer2DModel": _FLUX.but(inputs=_flux("BriaPipeline")),
    "ChromaTransformer2DModel": _FLUX.but(inputs=_flux("ChromaPipeline"), unrelated={"approximator_hidden_dim": 64}),
    "ChronoEditTransformer3DModel": _WAN.also(*alone(VIDEOS[1:2], rope_temporal_skip_len=5)),
    "CogVideoXTransformer3DModel": _COGVIDEO.also(*with_text(CROPS[:5], patch_size_t=2, sample_height=96)),
    "CogView4Transformer2DModel": Case(_picture, [*with_text(IMAGES), *with_text(IMAGES[1:], rope_axes_dim=[20, 100])]),
    "ConsisIDTransformer3DModel": _COGVIDEO.but(inputs=_cogvideo("ConsisIDPipeline")),
    "CosmosControlNetModel": _COSMOS.but(
        unrelated={"model_channels": 256, "in_channels": 6, "latent_channels": 6, "n_controlnet_blocks": 1}
    ),
    "CosmosTransformer3DModel": _COSMOS.but(unrelated={"concat_padding_mask": False}),
    "EasyAnimateTransformer3DModel": Case(
        _video,
        [*with_text(CROPS), *with_text(CROPS[3:5], sample_height=26, sample_width=21)],
        {"patch_size": 2},
    ),
    "Flux2Transformer2DModel": Case(
        _flux2, with_text([*IMAGES, *MORE_REFERENCES]), unrelated={"guidance_embeds": False}
    ),
    "FluxControlNetModel": _FLUX.also(*with_text(IMAGES[1:2], num_mode=3)),
    "FluxTransformer2DModel": Case(_kontext, with_text([*IMAGES, *REFERENCES])),
    "GlmImageTransformer2DModel": Case(
        _with(
            _picture,
            lambda call: {
                "prior_token_id": _tokens(call)[..., 0].long(),
                "prior_token_drop": _tokens(call)[..., 0] < 0,
            },
        ),
        with_text(IMAGES),
    ),
    "HiDreamImageTransformer2DModel": Case(
        _hidream,
        [Call([grid], 7, config={"max_resolution": [24, 20]}) for grid in [*IMAGES[:3], (1, 13, 13), (1, 12, 10)]]
        + [Call([(1, 2, 3)], 4)],
        {"axes_dims_rope": [64, 32, 32], "patch_size": 2},
        {"caption_channels": [WIDTH, WIDTH], "llama_layers": [0, 0]},
    ),
    "HunyuanDiT2DControlNetModel": _DIT.but(unrelated=_DIT.unrelated | {"transformer_num_layers": 4}),
    "HunyuanDiT2DModel": _DIT,
    "HunyuanImageTransformer2DModel": Case(
        _hunyuan_image,
        [
            *with_text(IMAGES),
            *with_text(VIDEOS[1:3], patch_size=[1, 1, 1], rope_axes_dim=[16, 56, 56]),
            *with_text(IMAGES[1:2], qk_norm=None),
        ],
    ),
    "HunyuanVideo15Transformer3DModel": Case(
        _with(_video, _hunyuan15),
        [Call([grid], 6) for grid in VIDEOS],
        unrelated={"patch_size": 2},
    ),
    "HunyuanVideoTransformer3DModel": _HUNYUAN.also(*with_text(VIDEOS[1:2], qk_norm=None)),
    "JoyImageEditPlusTransformer3DModel": Case(
        _joy_plus, with_text([*IMAGES, *MORE_REFERENCES, VIDEOS[1:3]]), {"hidden_size": 256}
    ),
    "JoyImageEditTransformer3DModel": Case(
        _joy,
        [*with_text([*IMAGES, *_STACKS]), *with_text([VIDEOS[2], *_STACKS], rope_type="mrope")],
        {"hidden_size": 256},
    ),
    "Krea2Transformer2DModel": Case(
        _krea2,
        [*with_text(IMAGES), *with_text(IMAGES[1:2], num_key_value_heads=1)],
        unrelated={"text_num_attention_heads": 2, "text_num_key_value_heads": 2},
    ),
    "LongCatImageTransformer2DModel": Case(_longcat, with_text([*IMAGES, [(1, 3, 5)] * 2, [(1, 8, 4)] * 2])),
    "Lumina2Transformer2DModel": Case(
        _picture, [*with_text(IMAGES), *with_text(IMAGES[1:2], num_kv_heads=1)], {"hidden_size": 192}
    ),
    "MotifVideoTransformer3DModel": _HUNYUAN.but(unrelated={"num_decoder_layers": 0}),
    "NucleusMoEImageTransformer2DModel": _QWEN.but(unrelated={"moe_enabled": False}).also(
        *with_text(IMAGES[1:2], num_key_value_heads=1)
    ),
    "OvisImageTransformer2DModel": _FLUX.but(
        inputs=_flux(
            "OvisImagePipeline", lambda pipeline, text: pipeline._prepare_prompt_embeds(None, text, 1, 256, CPU)[1]
        )
    ),
    "PAN2Transformer3DModel": Case(_video, with_text(VIDEOS)),
    "PRXTransformer2DModel": Case(_picture, with_text(IMAGES), {"hidden_size": 128}),
    "QwenImageControlNetModel": _QWEN.also(*with_text(MORE_REFERENCES)),
    "QwenImageTransformer2DModel": _QWEN.also(
        *with_text([*MORE_REFERENCES, VIDEOS[1:3]]), *with_text(_LAYERS, use_layer3d_rope=True)
    ),
    "SanaVideoTransformer3DModel": Case(
        _video,
        alone(VIDEOS),
        {"qk_norm": None},
        {"num_cross_attention_heads": 2, "cross_attention_dim": 224},
    ),
    "SanaWMTransformer3DModel": Case(
        _with(_video, lambda call: {"timestep": torch.ones(1, 1, call.grids[0][0])}),
        alone(VIDEOS),
        {"qk_norm": False, "hidden_size": 224},
        {"softmax_every_n": 1, "patch_size": (1, 2, 2)},
    ),
    "SkyReelsV2Transformer3DModel": _WAN.also(*_WAN_NORMS),
    "WanAnimateTransformer3DModel": Case(
        _wan_animate,
        alone(VIDEOS[1:]),
        unrelated={
            "in_channels": 12,
            "latent_channels": 4,
            "motion_encoder_size": 16,
            "motion_dim": 4,
            "motion_encoder_channel_sizes": {"4": 8, "8": 8, "16": 8},
            "inject_face_latents_blocks": 1,
        },
    ),
    "WanTransformer3DModel": _WAN.also(*_WAN_NORMS),
    "WanVACETransformer3DModel": _WAN.but(
        inputs=_with(_video, lambda call: {"control_hidden_states": _latent(call.grids[0])}),
        unrelated={"vace_layers": [0], "vace_in_channels": 4},
    ),
    "ZImageTransformer2DModel": Case(
        _z_image, [*with_text([*IMAGES, VIDEOS[1]]), *with_text(IMAGES[1:2], qk_norm=False, n_kv_heads=1)], {"dim": 256}
    ),
}
