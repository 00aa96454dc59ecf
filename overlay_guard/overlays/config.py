"""The contents of `overlay.json`."""

import hashlib
import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from overlay_guard.spans import NX, OVERLAY_NAME

FORMAT_VERSION = 3
MAX_OVERLAYS = 31
"""A token's mark is stored in a signed 32-bit integer."""

type Architecture = Literal["code_free", "layervec", "mlp", "dict", "phrase"]
type Pooling = Literal["centred_last_token", "set_centred_last_token", "set_centred_word_sum"]
_OverlayName = Annotated[str, Field(pattern=f"^{OVERLAY_NAME.pattern}$")]
_FIELDS_OUTSIDE_DIGEST = {"format_version", "name", "base_model"}
"""Labels that change no output. `fingerprint`, not `base_model`, identifies the base model."""


class DetectorConfig(BaseModel):
    """The size of an adapter's detection head."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    hidden_size: PositiveInt = 32
    window: PositiveInt = 6
    """The number of consecutive tokens whose logits are averaged into a score."""


class AdapterConfig(BaseModel):
    """An adapter's architecture, overlays, base model and prompt format."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    format_version: Literal[1, 2, 3] = 1
    """The format of the file that this was read from. Checkpoint digests include the default."""
    name: str
    base_model: str
    architecture: Architecture | Literal["stack"] = "code_free"
    """A `stack` is several adapters loaded together, and is never in a file."""
    hidden_size: PositiveInt
    width: PositiveInt
    """The bottleneck size of each MLP. It is 1 for `layervec`, which has none."""
    code_size: PositiveInt | None = None
    """The length of a `dict` adapter's codes, or of a `phrase` adapter's truncated embeddings."""
    layers: tuple[NonNegativeInt, ...] = Field(min_length=1)
    """The indices of the decoder layers whose input receives a residual delta."""
    overlays: tuple[_OverlayName, ...] = Field(min_length=1, max_length=MAX_OVERLAYS)
    """Overlay names in bit order."""
    descriptions: dict[str, str] = {}
    """A short description of each overlay. A `phrase` adapter is conditioned on these."""
    pooling: Pooling | None = None
    """How a `phrase` adapter's descriptions were embedded, if that is known."""
    unseen: tuple[str, ...] = ()
    """The overlays that were added after training, by description alone."""
    layout: Literal["paper"] | None = None
    """The only prompt layout that the adapter was trained on: see `overlay_guard.paper`."""
    chat_template: str | None = None
    """Replaces the base model's chat template."""
    chat_template_kwargs: dict[str, JsonValue] = {}
    """The template arguments that the adapter was trained under."""
    detector: DetectorConfig | None = None
    """The detection head, which only a `code_free` adapter for `nx` can have."""
    weights_sha256: str | None = None
    """The checksum of `adapter.safetensors`, or `None` if the weights are not saved."""
    fingerprint: dict[str, tuple[float, ...]] = Field(min_length=1)
    """Samples of the base model's weights."""

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if len(set(self.overlays)) < len(self.overlays):
            raise ValueError("overlays must have different names")
        if self.architecture == "code_free" and len(self.overlays) > 1:
            raise ValueError("the code_free architecture supports one overlay, so choose another")
        if self.architecture == "phrase":
            if (self.code_size or 0) > self.hidden_size:
                raise ValueError("code_size of a phrase adapter must not exceed hidden_size")
        elif (self.architecture == "dict") != (self.code_size is not None):
            raise ValueError("code_size is required by dict, optional for phrase, and else invalid")
        if not {*self.descriptions, *self.unseen} <= set(self.overlays):
            raise ValueError("descriptions and unseen may name only the adapter's overlays")
        if NX in self.unseen:
            raise ValueError("nx protects only if it was trained, so it cannot be unseen")
        supports_detector = self.architecture in ("code_free", "stack") and self.overlays[0] == NX
        if self.detector and not supports_detector:
            raise ValueError("detector requires the code_free architecture and the overlay nx")
        return self

    @property
    def digest(self) -> str | None:
        """The SHA-256 of the weights and of every field that changes behaviour, for cache keys.

        It is `None` if the weights are not saved. Empty fields are omitted, so adding an optional
        field to this class changes no digest.
        """
        if self.weights_sha256 is None:
            return None
        fields: dict[str, Any] = self.model_dump(mode="json", exclude=_FIELDS_OUTSIDE_DIGEST)
        populated = {name: value for name, value in fields.items() if value}
        canonical = json.dumps(populated, sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(canonical.encode()).hexdigest()
