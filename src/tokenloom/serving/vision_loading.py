"""Finds the part of a model that sees, and loads it."""

import json
import logging
from importlib import metadata
from pathlib import Path

from tokenloom.backends.encoder import Kernels
from tokenloom.backends.formats import choose_formats, packed_bytes
from tokenloom.backends.native import check_limits, choose_instruction_set
from tokenloom.backends.runtime import Cores
from tokenloom.backends.vision_tower import VisionTower
from tokenloom.backends.weight_cache import remembered_digest
from tokenloom.cache_folder import CacheFolder
from tokenloom.engine.image_queue import KEPT_BYTES
from tokenloom.errors import SetupError
from tokenloom.models.checkpoint import Checkpoint
from tokenloom.models.graph import GivenRows, Linear
from tokenloom.models.vision import build_vision, closing_tokens
from tokenloom.models.vision.model import VisionModel
from tokenloom.serving.backend_selection import Progress, runs_natively
from tokenloom.serving.cache_folders import packed_file
from tokenloom.serving.images import budgets
from tokenloom.serving.settings import EngineSettings
from tokenloom.text.tokenizer_file import TokenizerFile

log = logging.getLogger(__name__)


class NoTower(SetupError):
    """Nothing is wrong: none was wanted, or there is none."""


class VisionLoader:
    """As with `ModelLoader`, making one checks all but the weights."""

    def __init__(
        self, text: Checkpoint, mmproj: Path | None, settings: EngineSettings, folder: CacheFolder | None
    ) -> None:
        self.model, self._source = build_vision(text, mmproj)
        check_limits(self._source.name, self.model.tower)
        self._settings = settings
        self._folder = folder
        # A tower is bound by arithmetic, and nearly all mmproj files have 16 bits whatever their model has.
        self._quantization = "none" if settings.quantization == "none" else "q8_0"
        self.tower_bytes = packed_bytes(choose_formats(self.model.tower, self._quantization))
        most = max(budgets(self.model, settings, settings.max_model_len or 1 << 30).values())
        largest = self.model.largest_tile(most)
        self.block_tokens = largest if self.model.is_bidirectional else 0
        projector_bytes = packed_bytes(choose_formats(self.model.projector, self._quantization))
        self.weight_bytes = self.tower_bytes + projector_bytes + _working_bytes(self.model, largest) + KEPT_BYTES

    def load(self, progress: Progress) -> VisionTower:
        settings = self._settings
        cores = Cores(settings.threads, settings.pin_threads)
        kernels = Kernels(cores, choose_instruction_set(settings.kernels), self._quantization)
        tower = VisionTower(self.model, kernels, progress, packed_file(self._folder, [self._source], self.tower_bytes))
        where = self._source.path.name if self._source.is_gguf else "its own tower"
        log.info("The model sees images, through %s: %s", where, tower.description)
        return tower

    def identity(self) -> str:
        """All that decides an image's embeddings, beside its pixels and its layout."""
        digests = [remembered_digest(file, self._folder) for file in self._source.files if self._source.is_gguf]
        return json.dumps([digests, self._source.config, self._quantization, metadata.version("pillow")], default=repr)


def find_vision(
    text: Checkpoint, tokenizer: TokenizerFile, settings: EngineSettings, folder: CacheFolder | None
) -> VisionLoader | None:
    """None for a model of text alone. Raises a SetupError if it should be able to see, and cannot."""
    has_tokens = any(tokenizer.tokenizer.token_to_id(token) is not None for token in closing_tokens(text))
    has_tower = isinstance(text.config.get("vision_config"), dict)
    if not (settings.mmproj or has_tower or (text.is_gguf and has_tokens)):
        return None
    if not settings.vision:
        raise NoTower("it was loaded with --no-vision")
    if not runs_natively(text, settings):
        raise SetupError("only the native backend sees")
    if settings.mmproj or has_tower:
        loader = VisionLoader(text, Path(settings.mmproj).expanduser() if settings.mmproj else None, settings, folder)
        if not has_tokens:
            raise SetupError(f"{text.name} lacks the token {loader.model.closing_token}, which goes with its images")
        return loader
    errors = []
    for path in text.projectors():
        try:
            return VisionLoader(text, path, settings, folder)
        except SetupError as error:  # it may well be another model's
            errors.append(error)
    if errors:
        raise SetupError(f"no mmproj file fits it ({errors[0]}); --mmproj names one")
    raise NoTower("it has no mmproj file; --mmproj names one")


def _working_bytes(model: VisionModel, num_tokens: int) -> int:
    """About what the tower's buffers take while it reads a tile of so many tokens."""
    operations = model.tower.operations
    widths = {out: matrix.shape[0] for op in operations if isinstance(op, Linear) for out, matrix in op.targets.items()}
    given = sum(op.width for op in operations if isinstance(op, GivenRows))
    return 4 * (3 * given + 2 * sum(widths.values())) * num_tokens * model.merge_size**2
