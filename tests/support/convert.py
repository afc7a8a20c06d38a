"""Runs llama.cpp's own converter on a model that has SmolLM2's tokenizer in place of its family's.

    convert.py LLAMA_CPP_SOURCE TYPE FOLDER...        writes FOLDER/model-TYPE.gguf for each

A TYPE such as f32-mtp writes only the MTP head, and f32-mmproj only the vision tower.

It needs a process of its own, since the converter comes with its own version of the gguf package.
"""

import json
import sys
from pathlib import Path

source, kind, *folders = sys.argv[1:]
sys.path[:0] = [source, f"{source}/gguf-py", str(Path(__file__).parents[1])]

import conversion  # noqa: E402
import convert_hf_to_gguf  # noqa: E402

from support.gguf_files import add_tokenizer  # noqa: E402

for folder in map(Path, folders):
    config = json.loads((folder / "config.json").read_text())
    is_smolvlm = config["model_type"] == "idefics3"  # whose text model is named apart, as the converter wants it
    converter = conversion.get_model_class((config["text_config"] if is_smolvlm else config)["architectures"][0])
    converter = getattr(converter, "Ministral3Model", converter)  # to which that one hands its work
    converter.set_vocab = lambda model: add_tokenizer(model.gguf_writer, model.dir_model, model.hparams["vocab_size"])
    lacks_mtp = config["model_type"].startswith("qwen3_5") and "mtp_num_hidden_layers" not in json.dumps(config)
    precision, _, only = kind.partition("-")
    sys.argv = ["convert", str(folder), "--outtype", precision, "--outfile", str(folder / f"model-{kind}.gguf")]
    sys.argv += ["--no-mtp"] if lacks_mtp and only != "mmproj" else [f"--{only}"] if only else []
    convert_hf_to_gguf.main()
