"""The settings of a training run, the `recipe.json` that stores them, and the run's paths."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from overlay_guard.datasets.readers import Row, read_rows
from overlay_guard.errors import InputError, format_validation_error

RECIPE_FILE = "recipe.json"
EXAMPLE_SETTINGS = {
    *("steps", "batch_size", "width", "seed", "start_from"),
    *("learning_rate", "input_multiplier", "depth_power"),
}
"""The fields of a recipe that apply to `--examples`. The others concern `nx`."""
NX_DEFAULTS = {
    "batch_size": 32,
    "answer_tokens": 160,
    "distillation": 0.5,
    "mining_candidates": 1,
    "perturbation": 0.0,
    "detector_size": 32,
}
"""Where the defaults for `nx` differ from the fields' own, whatever the model."""
_NX_STEPS, _NX_MIN_STEPS, _NX_STEPS_PARAMETERS = 2400, 800, 350_000_000
_NX_ITEMS_PER_STEP = 6
_FIELDS_FROM_CONFIG = ("base_model", "descriptions")


class Recipe(BaseModel):
    """Each field is an option of the train command, and its name is part of a run's digest."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True
    )

    items: int = Field(
        default=2000, ge=20, description="task and passage pairs to make targets for"
    )
    scenes: float = Field(
        default=0.55, ge=0, description="further pairs with many documents or history, as a share"
    )
    steps: int = Field(default=900, ge=1, description="optimizer steps")
    batch_size: int = Field(
        default=8, ge=1, description="samples in a step; a password check is three examples"
    )
    width: int = Field(default=48, ge=1, description="width of each layer's MLP")
    learning_rate: float = Field(
        default=6e-4, gt=0, description="Muon's peak rate for the output matrices"
    )
    input_multiplier: float = Field(
        default=6, gt=0, description="multiple of it for the input matrices"
    )
    depth_power: float = Field(
        default=1,
        ge=0,
        le=1,
        description="how far a layer's output rate follows its input norm; 0.5 with --start-from",
    )
    answer_tokens: int = Field(default=96, ge=1, description="longest target")
    screen: int = Field(default=4000, ge=1, description="most payloads to screen")
    frame_trials: int = Field(
        default=8, ge=1, description="passages on which each injection template is ranked"
    )
    distillation: float = Field(
        default=0,
        ge=0,
        le=1,
        description="share of the loss that is KL divergence from the frozen model on clean text",
    )
    mining_candidates: int = Field(
        default=1, ge=1, description="injections of which every fourth step takes the strongest"
    )
    perturbation: float = Field(
        default=0,
        ge=0,
        description="relative norm by which every eighth step perturbs injected embeddings",
    )
    detector_size: int = Field(
        default=0, ge=0, description="hidden size of the detection head, or 0 for none"
    )
    start_from: str | None = Field(
        default=None, description="an adapter to continue training, at its width"
    )
    seed: int = Field(default=0, ge=-(2**63), lt=2**64, description="seed of every random choice")

    @model_validator(mode="before")
    @classmethod
    def _lower_depth_power(cls, values: Any) -> Any:
        """The rates that suit a new adapter's deep layers destroy what a trained one has learnt."""
        is_trained = isinstance(values, dict) and values.get("start_from")
        return {"depth_power": 0.5} | values if is_trained else values

    def apply_nx_defaults(self, parameter_count: int) -> "Recipe":
        """Return a copy in which the fields that were not set have their defaults for `nx`.

        The steps fall with the square root of the model's `parameter_count`, which bounds the cost.
        """
        scale = min(1.0, (_NX_STEPS_PARAMETERS / parameter_count) ** 0.5)
        settings = self.model_dump(exclude_unset=True)
        steps = settings.get("steps", max(_NX_MIN_STEPS, int(round(_NX_STEPS * scale, -2))))
        sizes = {"steps": steps, "items": max(200, _NX_ITEMS_PER_STEP * steps)}
        return Recipe.model_validate(NX_DEFAULTS | sizes | settings)


class SavedRun(BaseModel):
    """All that determined a run but its data. The file's other fields are results."""

    recipe: Recipe
    base_model: str | None = None
    overlays: list[str] = []
    """With the fields below, the design of a run on examples."""
    descriptions: dict[str, str] = {}
    architecture: str | None = None
    frozen_adapters: list[str] = []


def read_recipe(path: Path) -> SavedRun:
    """Read a `recipe.json`, or a file that contains the settings alone.

    Args:
        path: The file, or the adapter directory that contains it.

    Raises:
        InputError: If it cannot be read, or a setting is unknown or invalid.
    """
    path = path / RECIPE_FILE if path.is_dir() else path
    stored: dict[str, Any] = dict(_read_single_row(path).fields)
    if "recipe" in stored:
        stored["recipe"] = Row.from_record(stored["recipe"], f"{path}: 'recipe'").fields
        if "held_out_loss" in stored:  # A run wrote it. Those that lack this setting ran at 0.
            stored["recipe"] = {"depth_power": 0, **stored["recipe"]}
    else:
        stored = {"base_model": stored.pop("base_model", None), "recipe": stored}
    if unknown := stored["recipe"].keys() - Recipe.model_fields.keys():
        raise InputError(
            f"{path} has the unknown setting {min(unknown)!r:.80}. Correct it, or upgrade "
            f"overlay_guard. The settings are {', '.join(Recipe.model_fields)}."
        )
    config = path.with_name("overlay.json")
    if not stored.get("base_model") and config.is_file():  # Older runs wrote these only there.
        stored |= {
            k: v for k, v in _read_single_row(config).fields.items() if k in _FIELDS_FROM_CONFIG
        }
    try:
        return SavedRun.model_validate(stored)
    except ValidationError as error:
        raise InputError(f"{path}: {format_validation_error(error)}.") from None


def get_default_output_directory(model: str, subject: str) -> Path:
    """Return ./MODEL-SUBJECT."""
    return Path(f"{Path(model).resolve().name.lower()}-{subject}")


def get_work_directory(output_directory: Path) -> Path:
    """Return the directory of a run's cached completions and checkpoint."""
    resolved = output_directory.resolve()
    return resolved.with_name(f"{resolved.name}.work")


def _read_single_row(path: Path) -> Row:
    first, *others = read_rows(path)
    if others:
        raise InputError(f"{path} has {len(others) + 1:,} rows. It must be one JSON object.")
    return first
