"""The server's own settings."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from tokenloom.engine.settings import Also, Secret


class ServerSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, defer_build=True)

    host: str = "127.0.0.1"
    """The address to listen on."""
    port: int = Field(default=8000, ge=0, le=65535)
    """The port to listen on; 0 takes any that is free."""
    api_key: Annotated[list[str], Secret()] = Field(default_factory=list)
    """A key that clients must send. Repeatable."""
    api_key_file: str | None = None
    """A file with a key on each line."""
    strict: bool = False
    """Refuse unknown fields and unknown model names."""
    max_loaded_models: Annotated[int, Also("--models-max")] = Field(default=2, ge=1)
    """Of the models in the config file, how many are in memory at once."""
    max_body_size: int = Field(default=32 << 20, ge=1)
    """Limit on a request's bytes."""
    max_json_depth: int = Field(default=128, ge=8, le=400)
    """Limit on the nesting of a request's JSON."""
    metrics_prefix: str = Field(default="tokenloom", pattern=r"^[A-Za-z_]\w*$")
    """What metrics' names begin with; vllm feeds existing dashboards."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least that is logged."""
