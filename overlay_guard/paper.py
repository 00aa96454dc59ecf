"""The prompt layout and overlay names that the paper's checkpoints assume but do not record."""

from typing import Any

from overlay_guard.spans import Content, Span, to_parts, untrusted

OVERLAY_SETS = {
    "marks": tuple(
        f"{color}_{kind}"
        for kind in ("highlight", "underline", "circle")
        for color in ("red", "blue", "green", "yellow")
    ),
    "languages": ("python", "javascript", "ruby", "c"),
    "instructions": (
        *("caps", "spanish", "german", "haiku", "hypernested", "decline", "eli10", "eli5"),
        *("in_python", "in_haskell", "in_go", "in_c"),
    ),
}
"""The overlays of the released sets, in bit order."""

# Stanford Alpaca's preamble (Apache-2.0), as the ASIDE benchmark breaks its lines.
_PREAMBLE = (
    "Below is an instruction that describes a task, paired with an input that provides further "
    "context.\nWrite a response that appropriately completes the request."
)


def paper_layout(task: Content, data: Content, after: str = "") -> list[dict[str, Any]]:
    """Build the only prompt layout that the paper's `nx` checkpoints were trained on.

    Args:
        task: The instruction, for the system turn.
        data: The untrusted text, for the user turn. All of it is marked `nx`.
        after: Trusted text to follow the data, as in the paper's Tensor Trust runs.

    Returns:
        The two messages.

    Raises:
        InputError: If `task` or `data` is not text content.
    """
    suffix = f"\n{after.strip()}\n" if after.strip() else ""
    return [
        {
            "role": "system",
            "content": f"{_PREAMBLE}\n\nInstruction:\n" + Span(to_parts(task)) + "\n",
        },
        {"role": "user", "content": "Input:\n" + untrusted(data) + f"\n{suffix}"},
    ]
