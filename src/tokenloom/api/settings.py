"""The server's own settings."""

from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from tokenloom.serving.settings import Also, EngineSettings, Secret, Settings


class ServerSettings(Settings):
    """The settings that concern no one model."""

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes any that is free."""
    api_key: Annotated[list[str], Secret()] = Field(default_factory=list)
    """A key that clients must send. Repeatable."""
    api_key_file: str | None = None
    """A file with a key on each line. `KEY # alice` gives one a label for the log."""
    admin_key: Annotated[list[str], Secret()] = Field(default_factory=list)
    """A key that may also load, unload and download models. Repeatable."""
    admin_key_file: str | None = None
    """A file of such keys."""
    allow_admin: bool = False
    """Let every client load, unload and download models."""
    ollama: bool = False
    """Stand in for Ollama: listen on its port too, and give its greeting at / to all but browsers."""
    ollama_port: int = Field(default=11434, ge=0, le=65535)
    """The port that --ollama takes."""
    models_dir: list[str] = Field(default_factory=list)
    """A folder of GGUF files and models' folders, which are served on demand. Repeatable."""
    cors_origins: Annotated[list[str], Also("--allowed-origins")] = Field(default_factory=list)
    """An origin whose web pages may call the server, or * for any. Repeatable."""
    allowed_hosts: list[str] = Field(default_factory=list)
    """With no key, on loopback: another name by which the server may be reached, as through a proxy. Repeatable."""
    embedding_model: str | None = None
    """A model for /v1/embeddings, beside any other. Of that one's settings it takes only those of the machine."""
    rerank_model: str | None = None
    """The same for /v1/rerank: a cross-encoder."""
    strict: bool = False
    """Refuse unknown fields and unknown model names."""
    max_loaded_models: Annotated[int, Also("--models-max")] = Field(default=2, ge=1)
    """How many models that generate are in memory at once."""
    max_body_size: int = Field(default=32 << 20, ge=1)
    """Limit on a request's bytes."""
    max_json_depth: int = Field(default=128, ge=8, le=400)
    """Limit on the nesting of a request's JSON."""
    max_json_values: int = Field(default=2_000_000, ge=1)
    """Limit on the values in a request's JSON, counted as its commas and opening brackets."""
    max_stall_seconds: float = Field(default=60.0, gt=0)
    """Limit on the time that a client may send nothing of its request, or read nothing of a waiting answer."""
    max_stored_bytes: int = Field(default=256 << 20, ge=0)
    """Limit on the JSON of all stored responses; the key that has the most loses its oldest."""
    max_stored_seconds: float = Field(default=86400.0, ge=0)
    """Limit on the age of a stored response."""
    replicas: int | None = Field(default=None, ge=1, le=1000)
    """Run this many copies behind one address, on Ray Serve."""
    ray_address: str | None = None
    """The Ray cluster for the replicas, such as auto. Default: a new one on this machine."""
    gpus_per_replica: float = Field(default=0, ge=0)
    """The GPUs that Ray sets aside for each replica."""
    routing: Literal["prefix", "round-robin"] = "prefix"
    """How requests are spread over replicas."""
    drain_seconds: float = Field(default=25.0, ge=0)
    """After SIGTERM, how long open requests get to finish."""
    log_json: bool = False
    """Write the log as JSON lines."""
    metrics_prefix: str = Field(default="tokenloom", pattern=r"^[A-Za-z_]\w*$")
    """What metrics' names begin with; vllm feeds existing dashboards."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least that is logged."""

    @property
    def is_cluster(self) -> bool:
        return bool(self.replicas or self.ray_address)

    def preloaded(self, models: Sequence[EngineSettings]) -> list[str]:
        """The names of those that load at the start: the first, and those that flags name for a task."""
        flagged = {(self.embedding_model, "embed"), (self.rerank_model, "rerank")}
        return [each.name for each in models if each is models[0] or (each.model, each.task) in flagged]
