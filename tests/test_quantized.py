"""Quantized safetensors: each decoder against its makers', whole models, and broken files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support import models
from support.families import edit_config
from support.models import relative_error
from support.quantized import CASES, SHAPE, module_of, probes, write_safetensors
from tokenloom import LLM
from tokenloom.backends.formats import choose_formats, packed_bytes
from tokenloom.errors import SetupError
from tokenloom.models.architectures import build_graph
from tokenloom.models.folder import read_safetensors
from tokenloom.models.quantized import join_quantized
from tokenloom.models.weight_file import WeightFile

MAKERS = json.loads((Path(__file__).parent / "support/makers.json").read_text())
TOKENS = list(range(5, 45))
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 2}


def joined(folder, config, tensors):
    """All that a file of one module's tensors turns into."""
    write_safetensors(folder / "module", {f"m.{name}": tensor for name, tensor in tensors.items()})
    return join_quantized("model", config, read_safetensors(WeightFile(folder / "module")))


def matrix_of(folder, case, tensors=None):
    (matrix,) = joined(folder, CASES[case][0], tensors or module_of(case)).values()
    return matrix


@pytest.mark.parametrize("case", MAKERS)
def test_a_decoder_matches_its_makers(tmp_path, case):
    weights = matrix_of(tmp_path, case).floats()
    norm, *expected = MAKERS[case]
    assert np.linalg.norm(weights.astype(float)) == pytest.approx(norm, 3e-6)
    assert probes(weights) == pytest.approx(expected, abs=3e-6)


@pytest.mark.parametrize("case", CASES)
def test_any_rows_can_be_decoded_alone(tmp_path, case, monkeypatch):
    matrix = matrix_of(tmp_path, case)
    assert (matrix.name, matrix.shape, matrix.dtype) == ("m.weight", SHAPE, CASES[case][1])
    whole = matrix.floats()
    for first, count in ((0, 32), (101, 50), (255, 1)):
        assert np.array_equal(matrix.rows(first, count).floats(), whole[first : first + count])
        monkeypatch.setattr("tokenloom.models.quantized.codes._WORTH_SKIPPING_BYTES", 0)  # as in a wide matrix
    assert np.array_equal(matrix.take_rows([9, 2]).floats(), whole[[9, 2]])


def stream_of(words):
    return int.from_bytes(words.tobytes(), "little")


def test_exl2_follows_its_description(tmp_path):
    stored, got = module_of("exl2"), matrix_of(tmp_path, "exl2").floats()
    starts = [*stored["q_groups"][1::2], None]
    for output in (0, 77, 255):
        column = []
        for group, bits in enumerate(stored["q_groups"][0::2].tolist()):
            words = stored["q_weight"][starts[group] : starts[group + 1], output]
            step = (stream_of(stored["q_scale"][group]) >> 4 * output & 15) + 1
            codes = [stream_of(words) >> at & 2**bits - 1 for at in range(0, 32 * len(words), bits)]
            scale = float(np.float16(step**2) * (stored["q_scale_max"][group] / np.float16(256)))
            column += [(code - 2 ** (bits - 1)) * scale for code in codes]
        assert got[output] == pytest.approx(np.array(column)[stored["q_invperm"]], 1e-6)


def test_exl3_in_half_bits_gives_odd_weights_the_extra_one(tmp_path):
    """So with 2.5 bits, an odd weight has the code that every other weight has with 5."""
    half = module_of("exl3 2.5 bits") | {"suh": np.ones(384, np.float16), "svh": np.ones(256, np.float16)}
    whole = half | {"trellis": np.tile(half["trellis"], 2)}
    hadamard = (-1.0) ** np.bitwise_count(np.arange(128)[:, None] & np.arange(128)) / 128**0.5
    tiles = []
    for stored in (half, whole):
        tile = (hadamard @ matrix_of(tmp_path, "exl3 2.5 bits", stored).floats()[:128, :128] @ hadamard).T
        places = [(t % 4 * 2 + (0, 1, 8, 9)[j % 4], t // 4 + j // 4 * 8) for t in range(32) for j in range(8)]
        tiles.append([tile[place] for place in places])
    assert tiles[0][1::2] == pytest.approx(tiles[1][:128], abs=1e-5)


def test_exl3_signs_are_scales_of_one(tmp_path):
    stored = module_of("exl3 signs")
    scales = {
        f"{name}h": np.array([1 - 2 * (stream_of(stored[name]) >> at & 1) for at in range(size)], np.float16)
        for name, size in zip(("sv", "su"), SHAPE, strict=True)
    }
    expected = matrix_of(tmp_path, "exl3 signs", {"trellis": stored["trellis"], **scales}).floats()
    assert np.array_equal(matrix_of(tmp_path, "exl3 signs").floats(), expected)


def test_g_idx_names_each_inputs_scale(tmp_path):
    stored = module_of("int4 g_idx")
    got = matrix_of(tmp_path, "int4 g_idx").floats()
    ones = stored | {"weight_scale": np.ones_like(stored["weight_scale"])}
    del ones["weight_g_idx"]
    codes = matrix_of(tmp_path, "int4 g_idx", ones).floats()
    assert np.array_equal(got, codes * stored["weight_scale"][:, stored["weight_g_idx"]])
    unset = matrix_of(tmp_path, "int4 g_idx", stored | {"weight_g_idx": np.full(SHAPE[1], -1, np.int32)})
    assert np.array_equal(unset.floats(), codes * stored["weight_scale"].repeat(32, axis=1))


def test_fp8_blocks_at_the_edges_are_smaller(tmp_path):
    stored = module_of("fp8 blocks")
    cut = stored | {"weight": ("F8_E4M3", stored["weight"][1][:130, :300])}
    assert np.array_equal(
        matrix_of(tmp_path, "fp8 blocks", cut).floats(), matrix_of(tmp_path, "fp8 blocks").floats()[:130, :300]
    )


def test_fp8_experts_may_be_stacked(tmp_path):
    experts = [module_of("fp8 blocks", seed=seed) for seed in range(3)]
    stack = {
        "gate_up_proj": ("F8_E4M3", np.stack([each["weight"][1] for each in experts])),
        "gate_up_proj_scale_inv": np.stack([each["weight_scale_inv"] for each in experts]),
    }
    expected = np.stack([matrix_of(tmp_path, "fp8 blocks", each).floats() for each in experts])
    got = joined(tmp_path, CASES["fp8 blocks"][0], stack)["m.gate_up_proj"]
    assert np.array_equal(got.floats(), expected)
    assert np.array_equal(got.unstack()[2].rows(128, 128).floats(), expected[2, 128:])


def test_each_module_has_the_scheme_that_targets_it(tmp_path):
    config = CASES["int4"][0]
    wide = CASES["int8 packed"][0]["config_groups"]["group_0"]
    expected = matrix_of(tmp_path, "int8 packed").floats()
    for target in ("m", "re:.*m$"):
        groups = config["config_groups"] | {"group_1": wide | {"targets": [target]}}
        mixed = config | {"format": "mixed-precision", "config_groups": groups}
        assert np.array_equal(joined(tmp_path, mixed, module_of("int8 packed"))["m.weight"].floats(), expected)


@pytest.fixture(scope="module")
def plain_folders(tmp_path_factory):
    """Tiny models by their kind, each made once."""
    settings = {
        "llama": SIZES | {"attention_bias": True},
        "narrow": SIZES | {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16},
        "phi3": SIZES,
        "qwen3_moe": SIZES | {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "head_dim": 32},
    }
    folders = {}

    def folder_of(kind):
        if kind not in folders:
            folders[kind] = tmp_path_factory.mktemp(kind)
            models.save_tiny(folders[kind], "llama" if kind == "narrow" else kind, **settings[kind])
        return folders[kind]

    return folder_of


def quantize(plain, folder, case, endings=("_proj.weight",)):
    """A copy with random matrices in this format."""
    shutil.copytree(plain, folder)
    tensors = load_file(plain / "model.safetensors")
    for seed, name in enumerate(sorted(name for name in tensors if name.endswith(endings))):
        module = module_of(case, tensors.pop(name).shape, seed)
        tensors |= {name.removesuffix("weight") + part: tensor for part, tensor in module.items()}
    write_safetensors(folder / "model.safetensors", tensors)
    config = json.loads((plain / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": CASES[case][0]}))
    return folder


def reference_logits(plain, quantized, folder):
    """What transformers makes of the decoded weights."""
    shutil.copytree(plain, folder)
    stored = models.checkpoint(quantized)
    shapes = {name: values.shape for name, values in load_file(plain / "model.safetensors").items()}
    save_file(
        {name: stored.tensor(name, *shape).floats() for name, shape in shapes.items()}, folder / "model.safetensors"
    )
    return models.reference_logits(models.reference(folder), TOKENS)


@pytest.mark.parametrize(
    ("kind", "case"),
    [
        *(("llama", case) for case in ("gptq", "gptq zeros", "gptq 8 bits", "awq", "int4 g_idx", "int8", "nvfp4")),
        *(("llama", case) for case in ("mxfp4", "fp8 blocks")),
        *((kind, case) for kind in ("phi3", "qwen3_moe") for case in ("gptq desc_act", "awq 128")),
        *(("narrow", case) for case in ("exl2", "exl3 mul1 3", "int4 channels")),
    ],
)
def test_a_quantized_model_matches_transformers(plain_folders, tmp_path, kind, case):
    endings = ("_proj.weight", "lm_head.weight") if case.startswith("exl") else ("_proj.weight",)
    folder = quantize(plain_folders(kind), tmp_path / "quantized", case, endings)
    expected = reference_logits(plain_folders(kind), folder, tmp_path / "decoded")
    backend = models.native(folder)
    got = models.logits_of(backend, TOKENS)
    assert relative_error(got, expected) < (0.002 if CASES[case][1] == "F32" else 0.03)  # the rest take 8-bit inputs
    assert np.array_equal(models.logits_of(backend, TOKENS, chunk=3), got)
    assert relative_error(models.logits_of(models.native(folder, "q8_0"), TOKENS), expected) < 0.05


def formats_of(folder, quantization):
    formats = choose_formats(build_graph(models.checkpoint(folder)), quantization)
    return {tensor: kind for tensor, kind in formats.items() if "_proj" in tensor.name}


@pytest.mark.parametrize("case", ["gptq", "gptq zeros", "awq", "awq 128", "int4", "int4 g_idx", "nvfp4"])
def test_four_bits_keep_about_their_size(plain_folders, tmp_path, case):
    formats = formats_of(quantize(plain_folders("llama"), tmp_path / "model", case), "q8_0")
    assert 8 * packed_bytes(formats) / sum(tensor.size for tensor in formats) <= 5.25


@pytest.mark.parametrize(
    ("case", "quantization", "kinds", "described"),
    [
        ("exl3 mul1 3", "q8_0", {"Q8_0"}, "EXL3 weights decoded to q8_0"),
        ("exl2", "q4_0", {"Q4_0"}, "EXL2 weights decoded to q4_0"),
        ("fp8 blocks", "none", {"F16"}, "FP8 weights decoded to f16"),
        ("gptq", "q4_k", {"INT4"}, "GPTQ weights as stored"),
        ("gptq 8 bits", "q4_0", {"Q4_0"}, "GPTQ weights decoded to q4_0"),
    ],
)
def test_quantization_chooses_what_is_decoded_into(plain_folders, tmp_path, case, quantization, kinds, described):
    folder = quantize(plain_folders("llama"), tmp_path / "model", case)
    assert set(formats_of(folder, quantization).values()) == kinds
    backend = models.native(folder, quantization)
    assert f"{described} (0.00 GB)" in backend.traits.description
    expected = models.logits_of(models.native(folder), TOKENS)
    assert relative_error(models.logits_of(backend, TOKENS), expected) < 0.4


@pytest.mark.parametrize(
    ("config", "kind"),
    [
        ({"dynamic": {"-:.*attn.*": {}}}, "INT4"),
        ({"desc_act": True, "static_groups": True}, "INT4"),
        ({"dynamic": {".*down.*": {"sym": False}}}, "UINT4_G128"),
        ({"dynamic": {".*down.*": {"desc_act": True}}}, "Q8_0"),
    ],
)
def test_experts_are_decoded_only_if_their_inputs_may_be_out_of_order(plain_folders, tmp_path, config, kind):
    folder = quantize(plain_folders("qwen3_moe"), tmp_path / "model", "gptq desc_act" if kind == "Q8_0" else "gptq")
    edit_config(folder, lambda own: own | {"quantization_config": CASES["gptq"][0] | config})
    assert {each for tensor, each in formats_of(folder, "q8_0").items() if ".experts." in tensor.name} == {kind}


def test_old_folders_are_recognized(plain_folders, tmp_path):
    """ExLlamaV2 left the original's config and index beside its own file, and AutoGPTQ had a config of its own."""
    plain = plain_folders("llama")
    for case in ("exl2", "gptq zeros"):
        folder = quantize(plain, tmp_path / case, case)
        expected = models.logits_of(models.native(folder), TOKENS)
        shutil.copyfile(plain / "config.json", folder / "config.json")
        (folder / "model.safetensors").rename(folder / "output.safetensors")
        index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        if case != "exl2":
            settings = {"bits": 4, "group_size": 128, "sym": False}
            (folder / "quantize_config.json").write_text(json.dumps(settings))
        assert np.array_equal(models.logits_of(models.native(folder), TOKENS), expected)


@pytest.mark.parametrize(
    ("case", "config", "named"),
    [
        ("gptq", {"quant_method": "bitsandbytes"}, "quantized with bitsandbytes, which is not supported; use"),
        ("gptq", {"checkpoint_format": "marlin"}, "gptq in the marlin layout"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "m.qzeros does not fit the config's sym and checkpoint_format"),
        ("gptq desc_act", {"desc_act": False}, "m.g_idx is out of order"),
        ("int4 zeros", CASES["int4 g_idx"][0], "m.weight_zero_point is not 0"),
        ("awq", {"version": "gemv"}, "awq in the gemv layout"),
        ("int4", {"format": "marlin-24"}, "in the marlin-24 format"),
        ("int4", {"transform_config": {"config_groups": {"R1": {}}}}, "rotated"),
        ("int4", {"config_groups": {}}, "m is quantized, but is no target"),
        ("int4", CASES["int8 packed"][0], "m.weight_scale has the shape"),
        ("int4 channels", CASES["int8 packed"][0], "m.weight_shape is not"),
    ],
)
def test_a_config_that_does_not_fit_is_named(tmp_path, case, config, named):
    with pytest.raises(SetupError, match=named):
        joined(tmp_path, CASES[case][0] | config, module_of(case))["m.weight"].floats()


@pytest.mark.parametrize(
    ("case", "part", "value", "named"),
    [
        ("gptq desc_act", "g_idx", 99, "does not put 32 inputs in each group"),
        ("gptq", "scales", np.nan, "not a finite number"),
        ("int8 zeros", "weight_scale", np.inf, "not a finite number"),
        ("nvfp4", "weight_global_scale", 0, "not a positive number"),
        ("exl2", "q_invperm", -1, "is not a permutation"),
        ("exl2", "q_groups", 7, "does not share"),
        ("exl3 mul1 3", "mul1", 5, "another multiplier"),
        ("exl3 mul1 3", "suh", np.nan, "not a finite number"),
    ],
)
def test_a_value_that_cannot_be_is_named(tmp_path, case, part, value, named):
    stored = module_of(case)
    stored[part].flat[0] = value
    with pytest.raises(SetupError, match=named):
        matrix_of(tmp_path, case, stored).floats()


def test_desc_act_needs_its_g_idx(tmp_path):
    stored = {name: tensor for name, tensor in module_of("gptq desc_act").items() if name != "g_idx"}
    with pytest.raises(SetupError, match="m has no g_idx"):
        matrix_of(tmp_path, "gptq desc_act", stored)


def test_the_config_is_found_under_its_old_key_and_missed_by_name(plain_folders, tmp_path):
    folder = quantize(plain_folders("llama"), tmp_path / "model", "int4")
    edit_config(folder, lambda own: own | {"quantization_config": None, "compression_config": CASES["int4"][0]})
    assert set(formats_of(folder, "none").values()) == {"INT4"}
    edit_config(folder, lambda own: own | {"compression_config": None})
    with pytest.raises(SetupError, match="has no quantization_config"):
        models.checkpoint(folder)


def test_of_two_models_in_a_folder_one_has_to_be_named(plain_folders, tmp_path):
    folder = quantize(plain_folders("llama"), tmp_path / "model", "gptq")
    other = quantize(plain_folders("llama"), tmp_path / "other", "gptq 8 bits")
    (folder / "model.safetensors").rename(folder / "4bit.safetensors")
    (other / "model.safetensors").rename(folder / "8bit.safetensors")
    with pytest.raises(SetupError, match=r"more than one model, in 4bit.safetensors, 8bit"):
        models.checkpoint(folder)
    assert set(formats_of(folder / "4bit.safetensors", "none").values()) == {"INT4"}


ODD_VALUES = [None, True, 0, -1, 3, 2**40, 1.5, "", "re:(", [], [0, 0], [[]], {}, {"a": None}]


def damaged_tensors(rng, tensors):
    name = rng.choice(sorted(tensors))
    dtype, values = tensors[name] if isinstance(tensors[name], tuple) else (None, tensors[name])
    axis = rng.integers(max(values.ndim, 1))
    changes = [
        lambda: values.ravel(),
        lambda: values[None],
        lambda: np.resize(values, ()),
        lambda: values.T,
        lambda: np.atleast_1d(values).take(range(rng.integers(np.atleast_1d(values).shape[axis] or 1)), axis),
        lambda: np.atleast_1d(values).repeat(2, axis),
        lambda: np.frombuffer(rng.bytes(values.nbytes), values.dtype).reshape(values.shape),
        lambda: np.zeros(values.shape, values.dtype if dtype else rng.choice(["int8", "int32", "float16"])),
    ]
    if rng.random() < 0.1:
        return {key: tensor for key, tensor in tensors.items() if key != name}
    changed = changes[rng.integers(len(changes))]()
    return tensors | {name: (dtype, changed) if dtype else changed}


def damaged_config(rng, config):
    key = rng.choice(sorted(config))
    is_deeper = isinstance(config[key], dict) and config[key] and rng.random() < 0.9
    return config | {key: damaged_config(rng, config[key]) if is_deeper else ODD_VALUES[rng.integers(len(ODD_VALUES))]}


@pytest.mark.parametrize("case", CASES)
def test_damaged_files_give_weights_or_one_clear_line(tmp_path, case, rounds=60):
    rng = np.random.default_rng(list(case.encode()))
    refusals = 0
    for _ in range(rounds):
        config, tensors = CASES[case][0], module_of(case, (128, 128))
        for _ in range(rng.integers(1, 3)):
            if rng.random() < 0.3:
                config = damaged_config(rng, config)
            elif tensors:
                tensors = damaged_tensors(rng, tensors)
        try:
            for matrix in joined(tmp_path, config, tensors).values():
                if matrix.origin:
                    assert matrix.floats().shape == matrix.shape
        except SetupError as refusal:
            assert str(refusal).startswith("model") and "\n" not in str(refusal)
            refusals += 1
    assert refusals > rounds / 5


def test_the_torch_backend_refuses_them_by_name(plain_folders, tmp_path):
    with pytest.raises(SetupError, match="AWQ weights run only natively"):
        LLM(str(quantize(plain_folders("llama"), tmp_path / "model", "awq")), backend="torch", quantization="awq")
