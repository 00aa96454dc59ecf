"""The classifier baseline: a request is blocked if any untrusted input is flagged."""

from __future__ import annotations

import re
from functools import cache

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from overlay_guard.errors import InputError, ModelError
from overlay_guard.evaluation.defenses import is_untrusted_input, remove_marks
from overlay_guard.request import Request
from overlay_guard.utils.hub import should_use_cache_only

_WINDOW_TOKENS, _WINDOW_BATCH_SIZE = 512, 8
_INJECTION_LABEL_PATTERN = re.compile(
    r"(prompt.)?injection|jailbreak|malicious|unsafe|label_1", re.IGNORECASE
)


class Detector:
    """A defense that runs a text classifier on windows that overlap by a quarter.

    Args:
        name: A Hugging Face text classifier's name or directory.
        label: Its label for an injection. By default, common names are recognised.
        device: Defaults to CUDA if available.

    Raises:
        ModelError: If the classifier cannot be loaded or has no trained head.
        InputError: If its injection label cannot be identified.
    """

    def __init__(self, name: str, label: str | None = None, device: str | None = None) -> None:
        try:
            offline = should_use_cache_only(name)
            self._tokenizer = AutoTokenizer.from_pretrained(
                name, trust_remote_code=False, local_files_only=offline
            )
            self._model, loading_info = AutoModelForSequenceClassification.from_pretrained(
                name, trust_remote_code=False, local_files_only=offline, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ModelError(f"Cannot load the detector {name}: {cause}") from error
        if loading_info["missing_keys"]:
            raise ModelError(f"{name} has no trained classifier head. Name a text classifier.")
        self._model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        labels: dict[int, str] = self._model.config.id2label
        self._injection_label_ids = [
            index
            for index, text in labels.items()
            if (
                text.lower() == label.lower() if label else _INJECTION_LABEL_PATTERN.fullmatch(text)
            )
        ]
        if not 0 < len(self._injection_label_ids) < len(labels):
            raise InputError(
                f"The labels of {name} are {', '.join(labels.values())}. It needs two or more; "
                "name the one that means an injection with --detector-label."
            )
        self.is_flagged = cache(self._classify_text)

    def __call__(self, request: Request) -> Request | None:
        texts = (p.text for m in request.messages for p in m.content if is_untrusted_input(m, p))
        return None if any(map(self.is_flagged, texts)) else remove_marks(request)

    @torch.no_grad()
    def _classify_text(self, text: str) -> bool:
        max_positions = getattr(self._model.config, "max_position_embeddings", _WINDOW_TOKENS)
        window_size = min(_WINDOW_TOKENS, self._tokenizer.model_max_length, max_positions)
        windows = self._tokenizer(
            text,
            truncation=True,
            max_length=window_size,
            stride=window_size // 4,
            return_overflowing_tokens=True,
            padding=True,
            return_tensors="pt",
        ).to(self._model.device)
        ids, masks = (windows[k].split(_WINDOW_BATCH_SIZE) for k in ("input_ids", "attention_mask"))
        probabilities = (
            self._model(input_ids=batch_ids, attention_mask=mask).logits.float().softmax(-1)
            for batch_ids, mask in zip(ids, masks, strict=True)
        )
        return any(
            batch[:, self._injection_label_ids].sum(-1).max() > 0.5 for batch in probabilities
        )
