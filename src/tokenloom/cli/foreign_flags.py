"""The flags of llama-server and vLLM that are not ours under another name.

One that would have a model compute something else, or would guard what is exposed, is an error and never idle.
"""


def _flags(text: str) -> frozenset[str]:
    return frozenset(text.split())


# For what is always so here, or concerns only speed, memory or logs. They are accepted, and named in one log line.
IDLE_SWITCHES = _flags(
    """
    --metrics --props --slots --no-slots --perf --no-perf --jinja --cont-batching -cb --no-cont-batching -nocb
    --mlock --mmap --no-mmap --webui --no-webui --ui --no-ui --warmup --no-warmup --mmproj-offload --no-mmproj-offload
    --kv-unified -kvu --no-kv-unified --no-kv-offload -nkvo --no-repack --no-op-offload --cpu-moe -cmoe --swa-full
    --no-context-shift --context-shift --cache-prompt --check-tensors --backend-sampling -bs --models-autoload
    --log-prefix --log-timestamps --spec-default --prefill-assistant
    --enable-auto-tool-choice --enable-prefix-caching --enable-chunked-prefill --no-enable-chunked-prefill
    --enforce-eager --trust-remote-code --enable-lora --enable-expert-parallel -ep --enable-reasoning
    --async-scheduling --disable-custom-all-reduce --disable-log-requests --enable-log-requests
    --no-enable-log-requests --disable-log-stats --disable-uvicorn-access-log --enable-prompt-tokens-details
    --enable-request-id-headers --enable-sleep-mode --calculate-kv-scales --color -co --no-escape
    """
)
IDLE_WITH_VALUE = _flags(
    """
    -b --batch-size -ub --ubatch-size -tb --threads-batch --threads-http -sm --split-mode -mg --main-gpu --numa --prio
    --poll -ot --override-tensor --n-cpu-moe -ncmoe --fit-target -fitt --fit-ctx -fitc --load-mode -lm --keep
    --cache-reuse --cache-ram -cram --ctx-checkpoints --swa-checkpoints -ctxcp --defrag-thold -dt --timeout -to
    --slot-prompt-similarity -sps --slot-save-path --sse-ping-interval --verbosity --log-verbosity -lv
    --spec-type --draft-min --spec-draft-n-min --draft-p-min --spec-draft-p-min -ngld --gpu-layers-draft
    --n-gpu-layers-draft --spec-draft-ngl -ctkd -ctvd -cd --ctx-size-draft
    --dtype --gpu-memory-utilization --tensor-parallel-size -tp --pipeline-parallel-size -pp --data-parallel-size -dp
    --max-num-batched-tokens --block-size --swap-space --cpu-offload-gb --kv-cache-memory-bytes --max-loras
    --max-lora-rank --max-cpu-loras --load-format --config-format --tokenizer-mode --download-dir
    --distributed-executor-backend --compilation-config --attention-backend --guided-decoding-backend
    --structured-outputs-config --max-seq-len-to-capture --scheduling-policy --uvicorn-log-level --max-log-len
    --limit-mm-per-prompt --mm-encoder-tp-mode --mm-processor-cache-gb --chat-template-content-format --runner
    --mm-processor-cache-type --mamba-ssm-cache-dtype --mamba-cache-dtype --optimization-level -O --cuda-graph-sizes
    --max-cudagraph-capture-size --long-prefill-token-threshold --moe-backend --safetensors-load-strategy
    """
)
IDLE_WITH_ON_OR_OFF = _flags("-fa --flash-attn -fit --fit --log-colors")  # older versions have them as switches
IDLE = IDLE_SWITCHES | IDLE_WITH_VALUE | IDLE_WITH_ON_OR_OFF

# What to use in the place of a flag, whether that is idle or refused.
COUNTERPARTS = {
    "--slot-save-path": "--prefix-cache-dir",
    "--cache-ram": "--prefix-cache-tokens",
    "--kv-cache-memory-bytes": "--kv-cache-tokens",
    "--limit-mm-per-prompt": "--max-images",
    "--data-parallel-size": "--replicas",
    "--download-dir": "HF_HOME",
    "--dtype": "--quantization",
    "--runner": "--task, if the model's files do not say what it is for",
    "--convert": "--task",
    "--pooling": "the model's own sentence-transformers files, or a GGUF file that states it",
    "--mm-processor-kwargs": "--image-max-tokens",
    "--image-min-tokens": "a request's `detail`, or --image-max-tokens",
    "--generation-config": "--defaults",
    "--logits-processors": "--logits-processor, whose interface is another",
    "--models-preset": "[[models]] in a --config file",
    "--samplers": "--defaults '{\"temperature_last\": true}', the only change of order that there is",
    **dict.fromkeys(("--hf-token", "-hft"), "HF_TOKEN"),
    "--offline": "HF_HUB_OFFLINE=1",
    "--log-file": "a redirection of stderr",
    **dict.fromkeys(("--ssl-keyfile", "--ssl-certfile", "--ssl-key-file", "--ssl-cert-file"), "a proxy for TLS"),
    **dict.fromkeys(("--rope-scaling", "--rope-scale", "--rope-theta", "--hf-overrides"), "the model's config.json"),
}

# Switches that each stand for one of our flags, if the command has it.
SYNONYMS = {
    **dict.fromkeys(("--embeddings", "--embedding"), "--task=embed"),
    **dict.fromkeys(("--reranking", "--rerank"), "--task=rerank"),
    **dict.fromkeys(("--no-mmproj", "--language-model-only"), "--no-vision"),
    **dict.fromkeys(("--no-enable-prefix-caching", "--no-cache-prompt"), "--prefix-cache-tokens=0"),
    **dict.fromkeys(("-v", "--verbose"), "--log-level=debug"),
    "--log-disable": "--log-level=error",
    "--log-jsonl": "--log-json",
}

# The defaults of requests, by the request field that each sets.
REQUEST_DEFAULTS = {
    "temperature": ("--temp", "--temperature"),
    "top_k": ("--top-k",),
    "top_p": ("--top-p",),
    "min_p": ("--min-p",),
    "typical_p": ("--typical-p", "--typical"),
    "top_n_sigma": ("--top-n-sigma", "--top-nsigma"),
    "repeat_penalty": ("--repeat-penalty",),
    "repeat_last_n": ("--repeat-last-n",),
    "presence_penalty": ("--presence-penalty",),
    "frequency_penalty": ("--frequency-penalty",),
    "dry_multiplier": ("--dry-multiplier",),
    "dry_base": ("--dry-base",),
    "dry_allowed_length": ("--dry-allowed-length",),
    "dry_penalty_last_n": ("--dry-penalty-last-n",),
    "xtc_probability": ("--xtc-probability",),
    "xtc_threshold": ("--xtc-threshold",),
    "dynatemp_range": ("--dynatemp-range",),
    "dynatemp_exponent": ("--dynatemp-exp",),
    "mirostat": ("--mirostat",),
    "mirostat_eta": ("--mirostat-lr",),
    "mirostat_tau": ("--mirostat-ent",),
    "seed": ("--seed", "-s"),
    "n_predict": ("--n-predict", "--predict", "-n"),
    "enable_thinking": ("--reasoning", "-rea"),
    "reasoning_effort": ("--reasoning-effort",),
    "reasoning_budget": ("--reasoning-budget",),
    "chat_template_kwargs": ("--chat-template-kwargs", "--default-chat-template-kwargs"),
}
